"""The optimization problem, its solvers, their selection, and implicit differentiation."""
