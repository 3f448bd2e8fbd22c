"""The undiscounted sum of rewards, for `gamma = 1`."""
