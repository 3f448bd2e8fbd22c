"""Inference by messages or by samples, for networks too large for exact answers."""
