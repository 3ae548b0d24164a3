"""The base class of kernels with a restricted domain."""

from typing import override

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from rkhs_jax._runtime.arrays import as_array, get_concrete_value
from rkhs_jax._runtime.types import ArrayInput, HostOrDeviceArray
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.kernels.vectors import flatten_points


class RestrictedDomainKernel(Kernel):
    """A kernel that raises for a concrete point outside its domain, and is NaN for a traced one."""

    @property
    def domain_description(self) -> str:
        """A description of the valid points, for error messages."""
        raise NotImplementedError

    def is_in_domain[A: (jax.Array, np.ndarray)](self, X: A) -> A:
        """Return the boolean mask of the valid entries of X, which has shape (n, d)."""
        raise NotImplementedError

    def require_domain(self, X: np.ndarray, columns: np.ndarray) -> None:
        """Raise if `X[:, columns]` has an invalid entry.

        A NaN is accepted, and propagates as it does for any other kernel.
        """
        X = X[:, columns]
        with np.errstate(invalid="ignore"):
            is_invalid = ~(self.is_in_domain(X) | np.isnan(X))
        for row, column in np.argwhere(is_invalid)[:1]:
            raise ValueError(
                f"{type(self).__name__} takes {self.domain_description}, but the points contain "
                f"{X[row, column]} at row {row}, column {columns[column]}."
            )

    def compute_validity_factor(
        self, X: Shaped[Array, "n d"], dtype: DTypeLike
    ) -> Float[Array, "n 1"]:
        """Return 1 for each valid row of X and NaN for the others.

        Multiplying by this factor propagates NaN to derivatives as well as values.
        """
        return jnp.where(self.is_in_domain(X).all(1, keepdims=True), 1, jnp.nan).astype(dtype)

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        X = flatten_points(as_array(x, "x")[None])
        Z = flatten_points(as_array(z, "z")[None])
        for point in (X, Z):
            if (concrete_point := get_concrete_value(point)) is not None:
                self.require_domain(concrete_point, np.arange(concrete_point.size))
        return self.evaluate_pair(X, Z)

    def evaluate_pair(self, X: HostOrDeviceArray, Z: HostOrDeviceArray) -> jax.Array:
        """Evaluate the kernel on one pair of points, each of shape (1, d)."""
        pairs = self.prepare(jnp.asarray(X), jnp.asarray(Z))
        return pairs.compute_entries(pairs.compute_intermediates(pairs.rows, pairs.columns))[0, 0]
