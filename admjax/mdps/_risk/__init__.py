"""Doubt about a model's probabilities, and the spread of a policy's returns."""
