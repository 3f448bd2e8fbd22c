"""Deciding how much to carry over: stocks of goods and of wealth."""
