"""Estimates of the gradient of a policy's value (book, chapter 11). All have one signature."""
