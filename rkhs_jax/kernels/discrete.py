"""Kernels on integers: category codes, and row indices of a stored matrix."""

import functools
from collections.abc import Callable
from typing import cast, override

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rkhs_jax._runtime.arrays import (
    as_array,
    copy_host_arrays,
    dot,
    get_concrete_value,
    get_float_dtype,
    has_tracer,
    is_float,
    promote_preserving_integers,
    put_on_device,
    to_float,
)
from rkhs_jax._runtime.precision import SplitFloat64, split_float64
from rkhs_jax._runtime.pytree import format_value, untuned
from rkhs_jax._runtime.types import HostOrDeviceArray
from rkhs_jax.backends.pairs import Pairs, build_elementwise_pairs
from rkhs_jax.kernels.base import ArrayField, TiledProduct
from rkhs_jax.kernels.distances import prepare_feature_sum
from rkhs_jax.kernels.domain import RestrictedDomainKernel
from rkhs_jax.kernels.vectors import flatten_point_sets

# Gathering an entry of a stored matrix costs more than reading this many entries sequentially.
_GATHER_COST_RATIO = 10


class Categorical(RestrictedDomainKernel):
    """k(x, z) = 1 if all features of x and z are equal, and 0 otherwise.

    Features are integer-valued category codes.

    Example:
        >>> k = rk.kernels.Categorical()
        >>> [float(k(3, z)) for z in (3, 4)]
        [1.0, 0.0]
    """

    is_standard = True
    is_discrete = True

    @property
    @override
    def domain_description(self) -> str:
        return (
            "integer values, below 2^24 if they are float32 and otherwise below 2^48 "
            "(numpy.unique(return_inverse=True) returns such codes)"
        )

    @override
    def is_in_domain[A: (jax.Array, np.ndarray)](self, X: A) -> A:
        if not is_float(X):
            return X == X
        # From 2^bit_count on, distinct codes may have been rounded to the same value.
        bit_count = min(jnp.finfo(X.dtype).nmant + 1, 53 if get_float_dtype() == np.float64 else 48)
        return (X % 1 == 0) & (abs(X) < 2.0**bit_count)

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        dtype = get_float_dtype(X, Z)
        X, Z = flatten_point_sets(X, Z)
        mismatch_counts = prepare_feature_sum(lambda x, z: (x != z).astype(dtype), X, Z)
        # Not `(count == 0).astype(dtype)`: XLA rewrites a product with a converted comparison as a
        # select, which drops NaN.
        matches = mismatch_counts.map_entries(lambda count: jnp.maximum(1 - count, 0))
        return matches.scale_entries(
            self.compute_validity_factor(X, dtype), self.compute_validity_factor(Z, dtype)
        )

    @override
    def evaluate_pair(self, X: HostOrDeviceArray, Z: HostOrDeviceArray) -> jax.Array:
        concrete_X = get_concrete_value(X)
        concrete_Z = get_concrete_value(Z)
        if concrete_X is None or concrete_Z is None:
            return super().evaluate_pair(
                *(A if has_tracer(A) else promote_preserving_integers(A) for A in (X, Z))
            )
        # Compare on the host, where the codes have their full precision.
        X, Z = flatten_point_sets(concrete_X, concrete_Z)
        value = np.nan if np.isnan(X + Z).any() else (X == Z).all()
        return jnp.asarray(value, get_float_dtype(X, Z))


class Precomputed(RestrictedDomainKernel):
    """k(x, z) = K[x, z] for a stored matrix K. Points are row indices.

    The kernel is differentiable with respect to K, but `tune` does not change K. If K is float64
    and JAX computes in float32, the rounding error is stored in `remainder`.

    Args:
        K: Shape (n, n). It must cover both the training points and the points to predict at.

    Raises:
        ValueError: If K is empty or not square.

    Example:
        >>> float(rk.kernels.Precomputed([[2.0, 0.5], [0.5, 1.0]])(0, 1))
        0.5
    """

    K: ArrayField = untuned()
    remainder: jax.Array | None = untuned(default=None)
    is_discrete = True
    has_factored_product = True

    @override
    def __post_init__(self) -> None:
        K = to_float(as_array(self.K, "K"))
        if K.ndim != 2 or K.shape[0] != K.shape[1] or not K.size:
            raise ValueError(
                f"Precomputed's K must be square, but has shape {K.shape}. Pass the matrix of all "
                "training and prediction points, and use its row indices as points."
            )
        if isinstance(K, np.ndarray) and K.dtype != get_float_dtype(K):
            split = cast(SplitFloat64, split_float64(np.asarray(K, np.float64)))
            self.__dict__.update(K=put_on_device(split.high), remainder=put_on_device(split.low))
        else:
            self.__dict__["K"] = put_on_device(copy_host_arrays(K))

    @property
    @override
    def domain_description(self) -> str:
        return f"integer row indices from 0 to {len(self.K) - 1}"

    @override
    def is_in_domain[A: (jax.Array, np.ndarray)](self, X: A) -> A:
        if X.shape[1] != 1 or X.dtype == bool:
            raise ValueError(
                f"Precomputed takes one row index per point, but the points have {X.shape[1]} "
                f"features of dtype {X.dtype}. Pass indices such as numpy.arange(n)."
            )
        index = X.astype(np.int32) if X.dtype.itemsize < 4 else X
        return (index >= 0) & (index < len(self.K)) & (index % 1 == 0)

    def _apply_linear(self, fn: Callable[[jax.Array], jax.Array], dtype: DTypeLike) -> jax.Array:
        """Apply the linear function `fn` to K, including `remainder` if `dtype` is float64."""
        parts = [self.K]
        if self.remainder is not None and dtype == np.float64:
            parts.append(jax.lax.stop_gradient(self.remainder))
        return functools.reduce(jnp.add, [fn(jnp.asarray(part)).astype(dtype) for part in parts])

    def _as_indices(self, X: jax.Array) -> jax.Array:
        """Convert points of shape (n, 1) to int32 indices, with 0 for each invalid point."""
        return jnp.where(self.is_in_domain(X), X, 0).astype(jnp.int32)[:, 0]

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        dtype = get_float_dtype(X, Z, self)
        X, Z = flatten_point_sets(X, Z)

        def gather_entries(i: jax.Array, j: jax.Array) -> jax.Array:
            return self._apply_linear(lambda K: K.at[i, j].get(mode="promise_in_bounds"), dtype)

        pairs = build_elementwise_pairs(gather_entries, self._as_indices(X), self._as_indices(Z))
        return pairs.scale_entries(
            self.compute_validity_factor(X, dtype), self.compute_validity_factor(Z, dtype)
        )

    @override
    def times(self, X: jax.Array, Z: jax.Array, V: jax.Array, tiled: TiledProduct) -> jax.Array:
        """Compute K(X, Z) @ V, as a product with all of K if K(X, Z) is at least a tenth of it."""
        if self.K.size > _GATHER_COST_RATIO * len(X) * len(Z):
            return tiled(self, X, Z, V)
        dtype = get_float_dtype(X, Z, V, self)
        X, Z = flatten_point_sets(X, Z)
        validity = (
            self.compute_validity_factor(X, dtype) * self.compute_validity_factor(Z, dtype).prod()
        )

        def multiply_dense() -> jax.Array:
            W = jnp.zeros((len(self.K), V.shape[1]), dtype)
            W = W.at[self._as_indices(Z)].add(V)
            return self._apply_linear(lambda K: dot(K, W), dtype)[self._as_indices(X)] * validity

        # A NaN in an entry of K that X and Z do not index must not propagate to the result.
        is_finite = jnp.isfinite(self.K.sum())
        return jax.lax.cond(is_finite, multiply_dense, lambda: tiled(self, X, Z, V))

    @override
    def __repr__(self) -> str:
        return f"Precomputed(K={format_value(self.K)})"
