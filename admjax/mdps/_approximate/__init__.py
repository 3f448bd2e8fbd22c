"""Approximate value functions (book, chapter 8)."""

from .approximator import in_blocks, refuse_huge

__all__ = ["in_blocks", "refuse_huge"]
