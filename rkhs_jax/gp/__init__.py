"""Gaussian processes: model selection criteria, posteriors and regularization paths."""
