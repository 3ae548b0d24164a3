"""Kernels: pure functions of two points that are also pytrees of their parameters."""

from rkhs_jax._runtime.pytree import nonnegative, positive, static
from rkhs_jax.kernels.base import Constant, Kernel, Power, Product, Scaled, Sum
from rkhs_jax.kernels.combinators import Normalized, OnColumns
from rkhs_jax.kernels.discrete import Categorical, Precomputed
from rkhs_jax.kernels.dot_product import Cosine, Linear, Polynomial
from rkhs_jax.kernels.geographic import Geographic
from rkhs_jax.kernels.histograms import ChiSquared
from rkhs_jax.kernels.spectral import SpectralMixture
from rkhs_jax.kernels.splines import CubicSpline, ThinPlate
from rkhs_jax.kernels.stationary import Gaussian, Laplacian, Matern, Periodic, RationalQuadratic
from rkhs_jax.kernels.user import Custom, Warped

__all__ = [
    "Categorical",
    "ChiSquared",
    "Constant",
    "Cosine",
    "CubicSpline",
    "Custom",
    "Gaussian",
    "Geographic",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Normalized",
    "OnColumns",
    "Periodic",
    "Polynomial",
    "Power",
    "Precomputed",
    "Product",
    "RationalQuadratic",
    "Scaled",
    "SpectralMixture",
    "Sum",
    "ThinPlate",
    "Warped",
    "nonnegative",
    "positive",
    "static",
]
