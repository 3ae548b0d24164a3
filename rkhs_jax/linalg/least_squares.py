"""Differentiable weighted least squares on a few basis functions."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rkhs_jax._runtime.arrays import dot
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax.linalg.cholesky import Cholesky


class LeastSquaresBasis(Pytree):
    """A basis B whose columns are independent, except those that are 0 on all active rows.

    Attributes:
        values: B.
        redundancy_matrix: Diagonal, with 1 for each of those redundant columns.
    """

    values: Float[Array, "n q"]
    redundancy_matrix: Float[Array, "q q"]

    @classmethod
    def build(cls, values: Float[Array, "n q"], active_mask: Bool[Array, "n 1"]) -> Self:
        is_redundant = jnp.all(values * active_mask == 0, 0)
        return cls(values, jnp.diag(is_redundant.astype(values.dtype)))

    @property
    def column_count(self) -> int:
        return self.values.shape[1]

    @property
    def rank(self) -> jax.Array:
        return self.column_count - jnp.trace(self.redundancy_matrix)

    def factorize_form(self, form: Float[Array, "q q"]) -> Cholesky:
        """Factorize BᵀPB for a positive definite P, with unit pivots for the redundant columns."""
        return Cholesky.factorize_symmetrized(form + self.redundancy_matrix)

    def factorize_gram(self, weight: Float[Array, " n"]) -> Cholesky:
        """Factorize Bᵀ diag(weight) B."""
        return self.factorize_form(dot(self.values.T, weight[:, None] * self.values))

    def fit_coefficients(
        self, weight: Float[Array, " n"], y: Float[Array, "n c"]
    ) -> Float[Array, "q c"]:
        """Compute the β that minimizes Σ weight (y − Bβ)²."""
        return self.factorize_gram(weight).solve(dot(self.values.T, weight[:, None] * y))

    def remove_fit(self, weight: Float[Array, " n"], y: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """Compute y − Bβ for the β of `fit_coefficients`."""
        return y - dot(self.values, self.fit_coefficients(weight, y))

    def orthonormalize_columns(self, weight: Float[Array, " n"]) -> Float[Array, "n q"]:
        """Compute a basis of the same span, orthonormal in the inner product diag(weight)."""
        return self.factorize_gram(weight).whiten(self.values.T).T
