"""MDPs as plain tables: `.csv` and `.npz`."""
