"""One equilibrium at the end of a path: by pivoting, or by following a curve of solutions."""
