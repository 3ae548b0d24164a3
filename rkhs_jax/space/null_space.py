"""The unpenalized part of a function."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from rkhs_jax._runtime.arrays import dot
from rkhs_jax._runtime.pytree import Pytree, static
from rkhs_jax._runtime.user_functions import get_row_struct
from rkhs_jax.data.points import ArrayOrSplit
from rkhs_jax.kernels.splines import AffineBasis


def is_built_in_null_space(null_space: object) -> bool:
    """Whether `null_space` needs no tracing, and has the same rank on any sample of the rows."""
    return null_space is None or isinstance(null_space, AffineBasis)


class NullSpace(Pytree):
    """The unpenalized basis: the constant if `intercept`, followed by the values of `fn`."""

    fn: Any  # None, an `AffineBasis`, or a `UserFunction`.
    intercept: bool = static()

    def compute_basis(self, X: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The basis at the rows of X, with shape (n, p)."""
        constant = jnp.ones((len(X), int(self.intercept)), dtype)
        if self.fn is None:
            return constant
        columns = jax.vmap(lambda x: jnp.ravel(jnp.asarray(self.fn(x))))(X)
        return jnp.hstack([constant, columns.astype(dtype)])

    def capture(self, X: ArrayOrSplit) -> Self:
        """A copy in which a user's `fn` is traced for points like the rows of X."""
        return (
            self
            if is_built_in_null_space(self.fn)
            else self.replace(fn=self.fn.capture(get_row_struct(X)))
        )


class NullPart(Pytree):
    """The unpenalized component of a fit, with coefficients of shape (p,) or (p, c)."""

    space: NullSpace
    coefficients: Any  # An array, or outside compiled code also a `SplitFloat64`.

    def __call__(self, X: jax.Array) -> jax.Array:
        return dot(self.space.compute_basis(X, self.coefficients.dtype), self.coefficients)
