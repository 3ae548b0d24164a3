"""A kernel on histograms: counts and proportions."""

from typing import override

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import divide_or_zero
from rkhs_jax._runtime.pytree import positive
from rkhs_jax._runtime.types import HostOrDeviceArray
from rkhs_jax.backends.elementwise import exp_negative
from rkhs_jax.backends.pairs import Pairs
from rkhs_jax.kernels.base import ArrayField
from rkhs_jax.kernels.distances import prepare_feature_sum
from rkhs_jax.kernels.domain import RestrictedDomainKernel
from rkhs_jax.kernels.vectors import as_matrices, as_per_feature_parameter


class ChiSquared(RestrictedDomainKernel):
    """k(x, z) = exp(−Σ gamma (x − z)²/(x + z)), with the sum over features.

    Features must be non-negative, and 0/0 is defined as 0.

    Args:
        gamma: Positive. A scalar, or shape (d,) for one per feature.

    Example:
        >>> round(float(rk.kernels.ChiSquared()([1.0, 0.0], [3.0, 0.0])), 3)
        0.368
    """

    gamma: ArrayField = positive(default=1.0)
    is_standard = True

    @property
    @override
    def domain_description(self) -> str:
        return "non-negative features"

    @override
    def is_in_domain[A: (jax.Array, np.ndarray)](self, X: A) -> A:
        return X >= 0

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        X, Z = as_matrices(X, Z, self)
        X = X * self.compute_validity_factor(X, X.dtype)
        Z = Z * self.compute_validity_factor(Z, Z.dtype)
        gamma = as_per_feature_parameter(self.gamma, "gamma", X)
        return prepare_feature_sum(_compute_term, X, Z, gamma).map_entries(exp_negative)

    @override
    def evaluate_pair(self, X: HostOrDeviceArray, Z: HostOrDeviceArray) -> jax.Array:
        X, Z = as_matrices(jnp.asarray(X), jnp.asarray(Z), self)
        terms = _compute_term(
            X * self.compute_validity_factor(X, X.dtype),
            Z * self.compute_validity_factor(Z, Z.dtype),
        )
        return jnp.exp(-jnp.sum(as_per_feature_parameter(self.gamma, "gamma", X) * terms))


@jax.custom_jvp
def _compute_term(x: jax.Array, z: jax.Array) -> jax.Array:
    """Compute (x − z)²/(x + z) element-wise, which is 0 at x = z = 0."""
    return (x - z) * ((x - z) / (x + jnp.maximum(z, jnp.finfo(z.dtype).tiny)))


@_compute_term.defjvp
def _compute_term_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    x, z = primals
    dx, dz = tangents
    ratio = divide_or_zero(x - z, x + z)  # In [−1, 1], so tiny features cause no overflow.
    return _compute_term(x, z), ratio * (2 - ratio) * dx - ratio * (2 + ratio) * dz
