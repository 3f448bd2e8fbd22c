"""Agents that learn action values straight from their steps: the book's chapter 17."""
