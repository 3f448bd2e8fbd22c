"""Models in files."""

from ._load import load

__all__ = ["load"]
