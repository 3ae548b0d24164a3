"""`fit` and the kernel products as users call them: validate, run, build the result."""
