"""Searches that are guided by bounds."""
