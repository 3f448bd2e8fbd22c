"""Approximate value functions (book, chapter 8)."""

from .approximator import refuse_huge
