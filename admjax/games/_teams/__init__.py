"""Solvers for players who share one reward (book, chapter 27)."""
