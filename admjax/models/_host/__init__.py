"""Finite models on the host, for graph algorithms and sparse linear algebra."""
