"""The discounted sum of rewards, for `gamma < 1`."""
