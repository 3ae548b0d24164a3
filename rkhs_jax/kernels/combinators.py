"""Kernels that restrict another kernel to some columns, or normalize it to a unit diagonal."""

from typing import override

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import as_array
from rkhs_jax._runtime.jax_internals import Tracer
from rkhs_jax._runtime.pytree import static
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.backends.pairs import Pairs
from rkhs_jax.kernels.base import Combinator, Kernel, TiledProduct, as_kernel
from rkhs_jax.kernels.vectors import flatten_point_sets


class OnColumns(Combinator):
    """k(x, z) = kernel(x[columns], z[columns]).

    Args:
        kernel: A kernel, or a function of two points.
        columns: An integer index, or a sequence of them. −1 is the last column. It is static.

    Example:
        >>> k = rk.kernels.OnColumns(rk.kernels.Linear(), -1)
        >>> float(k([1.0, 2.0], [3.0, 4.0]))
        8.0
    """

    kernel: Kernel
    columns: tuple[int, ...] = static()

    @override
    def __post_init__(self) -> None:
        if isinstance(self.columns, Tracer):
            raise ValueError("OnColumns' columns are static, so they cannot be traced.")
        columns = np.atleast_1d(self.columns)
        if columns.dtype.kind not in "iu" or columns.ndim > 1 or not columns.size:
            raise ValueError(
                f"OnColumns' columns must be one or more integer indices, not {self.columns!r}."
            )
        self.__dict__.update(kernel=as_kernel(self.kernel), columns=tuple(columns.tolist()))

    @override
    def select_features[A: (jax.Array, np.ndarray)](self, features: A) -> A:
        d = features.shape[-1]
        if out_of_range := [column for column in self.columns if not -d <= column < d]:
            raise ValueError(
                f"OnColumns selects column {out_of_range[0]}, but the points have {d} features."
            )
        return features[..., np.array(self.columns) % d]

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        X, Z = flatten_point_sets(as_array(x, "x")[None], as_array(z, "z")[None])
        return self.kernel(self.select_features(X[0]), self.select_features(Z[0]))

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        X, Z = flatten_point_sets(X, Z)
        return self.kernel.prepare(self.select_features(X), self.select_features(Z))

    @override
    def times(self, X: jax.Array, Z: jax.Array, V: jax.Array, tiled: TiledProduct) -> jax.Array:
        X, Z = flatten_point_sets(X, Z)
        return self.kernel.times(self.select_features(X), self.select_features(Z), V, tiled)

    @override
    def capture(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return super().capture(jax.ShapeDtypeStruct((len(self.columns),), point.dtype))

    @override
    def __repr__(self) -> str:
        column_count = len(self.columns)
        if column_count <= 8:
            return f"OnColumns({self.kernel}, {list(self.columns)})"
        column_range = range(self.columns[0], self.columns[0] + column_count)
        if self.columns == tuple(column_range):
            return f"OnColumns({self.kernel}, {column_range})"
        return f"OnColumns({self.kernel}, {column_count} columns)"


class Normalized(Combinator):
    """k(x, z) = kernel(x, z)/√(kernel(x, x) kernel(z, z)), and 0 where the denominator is 0.

    Args:
        kernel: A kernel, or a function of two points.

    Example:
        >>> k = rk.kernels.Normalized(rk.kernels.Polynomial())
        >>> round(float(k(1.0, 2.0)), 3)
        0.9
    """

    kernel: Kernel

    @override
    def __post_init__(self) -> None:
        self.__dict__["kernel"] = as_kernel(self.kernel)

    def _compute_inverse_norm(self, x: ArrayInput) -> jax.Array:
        """Compute 1/√kernel(x, x), or 0 where kernel(x, x) is 0."""
        squared_norm = self.kernel(x, x)
        is_zero = squared_norm == 0
        # An overflow must give NaN: 1/√inf would be a silently wrong factor of 0.
        divisor = jnp.where(is_zero, 1, jnp.where(squared_norm < jnp.inf, squared_norm, jnp.nan))
        return jnp.where(is_zero, 0, 1 / jnp.sqrt(divisor))

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        return self.kernel(x, z) * self._compute_inverse_norm(x) * self._compute_inverse_norm(z)

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        compute_factors = jax.vmap(self._compute_inverse_norm)
        return self.kernel.prepare(X, Z).scale_entries(compute_factors(X), compute_factors(Z))

    @override
    def __repr__(self) -> str:
        return f"Normalized({self.kernel})"
