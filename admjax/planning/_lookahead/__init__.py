"""Searches to a fixed depth."""
