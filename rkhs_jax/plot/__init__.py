"""Matplotlib plots of fitted models. Each function returns the axes on which it drew.

A model is a `Function`, `Solution`, `Posterior` or `Tuned`, a fitted estimator, or any function of
a batch of points. Matplotlib is imported on first use.
"""

from rkhs_jax.plot.contours import boundary, surface
from rkhs_jax.plot.lines import curve, history

__all__ = ["boundary", "curve", "history", "surface"]
