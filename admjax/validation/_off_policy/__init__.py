"""A policy's value from the log of another."""
