"""Cassandra's formats: `.pomdp`, `.mdp` and `.alpha`."""
