"""Solvers for simple games (book, chapter 24)."""
