"""Models and results in files."""

from ._files import load, save

__all__ = ["load", "save"]
