"""Agents that count their steps into a model and plan on it: the book's chapter 16."""
