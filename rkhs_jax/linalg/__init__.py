"""Linear operators, their factorizations, and iterative methods."""
