"""Dense Cholesky factorizations."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import linalg
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import dot, dot_transposed, index_leaves
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax.backends.config import get_device_config


class _JitterState(NamedTuple):
    next_jitter: jax.Array  # Relative to each diagonal entry.
    upper: jax.Array


class Cholesky(Pytree):
    """A = RᵀR. Row-major R is column-major Rᵀ, which LAPACK reads without a copy."""

    upper: Float[Array, "n n"]

    @classmethod
    def factorize(cls, A: Float[Array, "n n"]) -> "Cholesky":
        """Factorize A. The factor is NaN if A is not positive definite."""
        return cls(linalg.cholesky(A.T, symmetrize_input=False).T)

    @classmethod
    def factorize_symmetrized(cls, A: Float[Array, "n n"]) -> "Cholesky":
        """Factorize (A + Aᵀ)/2, for differentiation: JAX reads both triangles of the tangent."""
        return cls.factorize((A + A.T) / 2)

    @classmethod
    def factorize_with_jitter(cls, A: Float[Array, "n n"]) -> "Cholesky":
        """Factorize A for a preconditioner, increasing the diagonal jitter until that succeeds."""

        def factorize(state: _JitterState) -> _JitterState:
            jitter = state.next_jitter
            jittered = jnp.where(jnp.eye(len(A), dtype=bool), A * (1 + jitter), A)
            next_jitter = jnp.maximum(16 * jitter, 16 * jnp.finfo(A.dtype).eps)
            return _JitterState(next_jitter, cls.factorize(jittered).upper)

        def should_retry(state: _JitterState) -> jax.Array:
            return ~(state.upper[-1, -1] > 0) & (state.next_jitter < 1)

        initial_state = _JitterState(jnp.zeros((), A.dtype), jnp.zeros_like(A))
        return cls(jax.lax.while_loop(should_retry, factorize, initial_state).upper)

    def compute_logdet(self) -> jax.Array:
        """Compute log det A."""
        return 2 * jnp.log(jnp.diagonal(self.upper)).sum()

    def whiten(self, B: jax.Array) -> jax.Array:
        """Compute R⁻ᵀB."""
        return linalg.triangular_solve(self.upper.mT, B, left_side=True, lower=True)

    def unwhiten(self, B: jax.Array) -> jax.Array:
        """Compute R⁻¹B."""
        lower = self.upper.mT
        return linalg.triangular_solve(lower, B, left_side=True, lower=True, transpose_a=True)

    def solve(self, B: jax.Array) -> jax.Array:
        """Compute A⁻¹B."""
        return self.unwhiten(self.whiten(B))


class Whitener(Pytree):
    """The explicit inverse factor T = R⁻ᵀ of A = RᵀR, for solves between large products.

    A triangular solve would leave LAPACK's threads busy-waiting on the cores that XLA needs next.
    """

    lower: Float[Array, "n n"]

    @classmethod
    def from_cholesky(cls, factor: Cholesky) -> "Whitener":
        """Invert a Cholesky factor."""
        return cls(factor.whiten(jnp.eye(len(factor.upper), dtype=factor.upper.dtype)))

    def compute_logdet(self) -> jax.Array:
        """Compute log det A."""
        return -2 * jnp.log(jnp.diagonal(self.lower)).sum()

    def unwhiten(self, B: jax.Array) -> jax.Array:
        """Compute R⁻¹B."""
        return dot_transposed(self.lower, B)

    def solve(self, B: jax.Array) -> jax.Array:
        """Compute A⁻¹B."""
        return self.unwhiten(dot(self.lower, B))


class _Panel(NamedTuple):
    """One column panel of the lower Cholesky factor."""

    diagonal_inverse: Whitener
    subdiagonal: jax.Array


class PanelCholesky(Pytree):
    """The lower Cholesky factor of A in column panels, without its zero half."""

    panels: list[_Panel]

    def compute_logdet(self) -> jax.Array:
        """Compute log det A."""
        return jnp.stack([panel.diagonal_inverse.compute_logdet() for panel in self.panels]).sum()

    def solve(self, B: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """Compute A⁻¹B."""
        whitened_blocks = []
        for diagonal_inverse, subdiagonal in self.panels:
            width = len(diagonal_inverse.lower)
            whitened_blocks.append(dot(diagonal_inverse.lower, B[:width]))
            B = B[width:] - dot(subdiagonal, whitened_blocks[-1])
        for diagonal_inverse, subdiagonal in reversed(self.panels):
            rhs = whitened_blocks.pop() - dot_transposed(subdiagonal, B)
            B = jnp.vstack([diagonal_inverse.unwhiten(rhs), B])
        return B


def factorize_by_panels(
    compute_block: Callable[[slice, slice], jax.Array], n: int, dtype: DTypeLike
) -> Cholesky | PanelCholesky:
    """Factorize an n × n matrix A by the left-looking blocked Cholesky algorithm.

    `compute_block(rows, columns)` returns a block of A whose first entry is on the diagonal. On a
    CPU, a large A is never materialized: allocating its memory costs as much as factorizing it.
    """
    if n <= 512 or not get_device_config().is_cpu:
        return Cholesky.factorize(compute_block(slice(n), slice(n)))
    width = -(-n // 128) * 16
    L = jnp.zeros((n, 0), dtype)  # The rows of the lower factor that later panels need.
    panels = []
    for start in range(0, n, width):
        columns = compute_block(slice(start, n), slice(start, start + width)) - dot(L, L[:width].T)
        diagonal_inverse = Whitener.from_cholesky(Cholesky.factorize(columns[:width]))
        subdiagonal = dot(columns[width:], diagonal_inverse.lower.T)
        L = jnp.hstack([L[width:], subdiagonal])
        panels.append(_Panel(diagonal_inverse, subdiagonal))
    return PanelCholesky(panels)


def map_columns[T](fn: Callable[[jax.Array], T], columns: Float[Array, "n k"]) -> T:
    """Stack the results of `fn` on each column, along a new leading axis."""
    if columns.shape[1] == 1:
        return jax.tree.map(lambda leaf: leaf[None], fn(columns[:, 0]))
    return jax.lax.map(fn, columns.T)


def count_factors(factors: object) -> int:
    """Return the length of the leading axis of a stack of factors."""
    return len(jax.tree.leaves(factors)[0])


def apply_per_column[Factor](
    apply: Callable[[Factor, jax.Array], jax.Array], factors: Factor, B: jax.Array
) -> jax.Array:
    """Apply factor j of a stack to column j of B. A stack of one is applied to every column."""
    if count_factors(factors) == 1:
        return apply(index_leaves(factors, 0), B)

    def apply_to_column(operands: tuple[Factor, jax.Array]) -> jax.Array:
        factor, column = operands
        return apply(factor, column[:, None])[:, 0]

    return jax.lax.map(apply_to_column, (factors, B.T)).T


def solve_per_column(factors: Whitener, B: jax.Array) -> jax.Array:
    """Solve system j of a stack for column j of B."""
    return apply_per_column(Whitener.solve, factors, B)


def get_panel_slices(size: int) -> list[slice]:
    """Split `size` columns into at most 4 panels, each wide enough for a fast matrix product.

    A product by panels can skip the zero half of a triangular matrix, or half of a symmetric one.
    """
    panel_count = min(max(size // 128, 1), 4)
    boundaries = [16 * (size * i // (16 * panel_count)) for i in range(panel_count)] + [size]
    return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]


def assemble_symmetric(blocks: list[list[jax.Array]]) -> jax.Array:
    """Build the symmetric matrix that has `blocks` on and below its diagonal."""
    indices = range(len(blocks))
    return jnp.block(
        [[blocks[i][j] if j <= i else blocks[j][i].T for j in indices] for i in indices]
    )
