"""`check`, and its report."""
