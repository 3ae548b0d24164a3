"""Kernels that depend only on dot products."""

import functools
from typing import override

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import divide_or_zero, dot, dot_transposed
from rkhs_jax._runtime.pytree import nonnegative, static
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.backends.formula import build_inner_product
from rkhs_jax.backends.pairs import Pairs
from rkhs_jax.kernels.base import ArrayField, Kernel, TiledProduct, as_integer, as_scalar
from rkhs_jax.kernels.vectors import as_matrices, as_vectors


class Linear(Kernel):
    """k(x, z) = x·z.

    A product K(X, Z) @ v takes O((n + m) d) time.

    Example:
        >>> float(rk.kernels.Linear()([1.0, 2.0], [3.0, 4.0]))
        11.0
    """

    is_standard = True
    has_factored_product = True

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        return jnp.sum(jnp.multiply(*as_vectors(x, z)))

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        X, Z = as_matrices(X, Z)
        build_formula = functools.partial(build_inner_product, X, Z)
        return Pairs(X, Z, lambda x, z: dot(x, z.T), build_formula=build_formula)

    @override
    def times(self, X: jax.Array, Z: jax.Array, V: jax.Array, tiled: TiledProduct) -> jax.Array:
        X, Z = as_matrices(X, Z)
        return dot(X, dot_transposed(Z, V))


class Cosine(Kernel):
    """k(x, z) = x·z/(‖x‖ ‖z‖), and 0 if x or z is the zero vector.

    A product K(X, Z) @ v takes O((n + m) d) time.

    Example:
        >>> round(float(rk.kernels.Cosine()([1.0, 0.0], [3.0, 4.0])), 3)
        0.6
    """

    is_standard = True
    has_factored_product = True

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        return Linear()(*map(_normalize_vectors, as_vectors(x, z)))

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        return Linear().prepare(*map(_normalize_vectors, as_matrices(X, Z)))

    @override
    def times(self, X: jax.Array, Z: jax.Array, V: jax.Array, tiled: TiledProduct) -> jax.Array:
        X, Z = map(_normalize_vectors, as_matrices(X, Z))
        return Linear().times(X, Z, V, tiled)


def _normalize_vectors(x: jax.Array) -> jax.Array:
    """Scale `x` to unit norm along its last axis. A zero vector stays zero."""
    # Divide by the largest magnitude first, so that the squares neither overflow nor underflow.
    x = x * jax.lax.stop_gradient(divide_or_zero(1, jnp.abs(x).max(-1, keepdims=True)))
    squared_norm = jnp.sum(x * x, -1, keepdims=True)
    return x / jnp.sqrt(jnp.where(squared_norm == 0, 1, squared_norm))


class Polynomial(Kernel):
    """k(x, z) = (x·z + offset)^degree.

    Args:
        degree: An integer of at least 1. It is static.
        offset: A non-negative scalar.

    Example:
        >>> float(rk.kernels.Polynomial(degree=2, offset=1.0)(1.0, 2.0))
        9.0
    """

    degree: int = static(default=2)
    offset: ArrayField = nonnegative(default=1.0)
    is_standard = True

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__["degree"] = as_integer(self.degree, "Polynomial's degree", minimum=1)

    def _apply_polynomial(self, dot_products: jax.Array) -> jax.Array:
        offset = as_scalar(self.offset, "offset").astype(dot_products.dtype)
        return (dot_products + offset) ** self.degree

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        return self._apply_polynomial(Linear()(x, z))

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        return Linear().prepare(X, Z).map_entries(self._apply_polynomial)
