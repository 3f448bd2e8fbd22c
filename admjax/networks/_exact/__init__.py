"""Exact inference: variable elimination is planned on the host, and run in NumPy or compiled."""
