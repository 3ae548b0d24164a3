"""Gradient-based selection of kernel parameters and λ."""
