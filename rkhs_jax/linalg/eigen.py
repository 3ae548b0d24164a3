"""The leading eigenpairs of a positive semidefinite operator, and their derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import dot
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax.data.sampling import sample_uniform
from rkhs_jax.linalg.cholesky import Cholesky, Whitener
from rkhs_jax.linalg.krylov import solve_conjugate_gradients

type Operator = Callable[[jax.Array], jax.Array]  # V -> AV, for V of shape (n, c).


class Eigenpairs(Pytree):
    """Eigenvalues in descending order, and their orthonormal eigenvectors as columns."""

    values: Float[Array, " count"]
    vectors: Float[Array, "n count"]
    converged: jax.Array


class _KrylovSubspace(Pytree):
    """A subspace whose orthonormal basis is the first `dimension` rows of `basis`."""

    basis: Float[Array, "capacity n"]
    projected: Float[Array, "capacity capacity"]  # The lower triangle of A in that basis.
    residual: Float[Array, "block n"]  # The component of A · (last block) outside the subspace.
    dimension: jax.Array
    steps: jax.Array


class _LanczosState(NamedTuple):
    subspace: _KrylovSubspace
    ritz: Eigenpairs  # The vectors are coordinates in `subspace.basis`.


def compute_dense_eigenpairs(A: Float[Array, "n n"], count: int) -> Eigenpairs:
    """Compute the `count` leading eigenpairs from the lower triangle of A."""
    values, vectors = jnp.linalg.eigh(A, symmetrize_input=False)
    return Eigenpairs(values[::-1][:count], vectors[:, ::-1][:, :count], jnp.array(True))


def get_subspace_size(count: int, block_size: int) -> int:
    """Return the maximum number of basis vectors that `compute_leading_eigenpairs` stores."""
    return block_size * (-(-2 * count // block_size) + (8 if block_size <= 16 else 4))


def compute_leading_eigenpairs(
    multiply: Operator,
    template: Float[Array, " n"],
    count: int,
    block_size: int,
    compute_tolerances: Callable[[jax.Array], jax.Array],
    max_steps: int | jax.Array,
) -> Eigenpairs:
    """Compute the `count` leading eigenpairs by the block Lanczos method with thick restarts.

    It may miss copies of an eigenvalue whose multiplicity exceeds `block_size`.

    Args:
        multiply: The product V -> AV.
        template: An array with the length and dtype of an eigenvector.
        count: The number of eigenpairs.
        block_size: The number of vectors that each step multiplies by A.
        compute_tolerances: Maps the eigenvalues to the bound on ‖Av − λv‖ for each of them.
        max_steps: The maximum number of calls to `multiply`.
    """
    n = len(template)
    dtype = template.dtype
    capacity = get_subspace_size(count, block_size)
    restart_dimension = (capacity + count) // (2 * block_size) * block_size
    min_dimension = count + 2 * block_size
    steps_per_check = 1 + 2 * capacity**3 // n**2  # They cost about as much as a convergence check.
    uniform = sample_uniform(jnp.zeros(2, jnp.uint32), block_size * n)
    noise = uniform.reshape(block_size, n).astype(dtype) - 0.5

    def append_block(_: jax.Array, subspace: _KrylovSubspace) -> _KrylovSubspace:
        # Noise of the size of rounding errors initializes the basis, and prevents a breakdown
        # where A has low rank.
        scale = jnp.finfo(dtype).eps * jnp.abs(subspace.projected).max() / n**0.5
        V = subspace.residual + jnp.where(scale > 0, scale, 1) * jnp.roll(noise, subspace.steps, 1)
        V = jnp.linalg.qr(V.T)[0].T
        V = V - dot(dot(V, subspace.basis.T), subspace.basis)
        V = dot(Whitener.from_cholesky(Cholesky.factorize(dot(V, V.T))).lower, V)
        product = multiply(V.T).T
        basis = _update_rows(subspace.basis, V, subspace.dimension)
        coordinates = dot(product, basis.T)
        return _KrylovSubspace(
            basis=basis,
            projected=_update_rows(subspace.projected, coordinates, subspace.dimension),
            residual=product - dot(coordinates, basis),
            dimension=subspace.dimension + block_size,
            steps=subspace.steps + 1,
        )

    def restart_subspace(subspace: _KrylovSubspace, ritz: Eigenpairs) -> _KrylovSubspace:
        padding = (0, capacity - restart_dimension)
        return subspace.replace(
            basis=jnp.pad(dot(ritz.vectors.T, subspace.basis), (padding, (0, 0))),
            projected=jnp.diag(jnp.pad(ritz.values, padding)),
            dimension=jnp.int32(restart_dimension),
        )

    def update_ritz_pairs(state: _LanczosState) -> _LanczosState:
        is_full = state.subspace.dimension == capacity
        subspace = jax.lax.cond(
            is_full, restart_subspace, lambda subspace, _: subspace, state.subspace, state.ritz
        )
        steps = jnp.maximum(
            min(steps_per_check, capacity), -((subspace.dimension - min_dimension) // block_size)
        )
        free_blocks = (capacity - subspace.dimension) // block_size
        steps = jnp.minimum(steps, jnp.minimum(free_blocks, max_steps - subspace.steps))
        subspace = jax.lax.fori_loop(0, steps, append_block, subspace)
        # Give the unused rows an eigenvalue below all others.
        lower_bound = -4 * jnp.linalg.norm(subspace.projected) - ~subspace.projected.any()
        shift = jnp.diag(lower_bound * (jnp.arange(capacity) >= subspace.dimension))
        ritz = compute_dense_eigenpairs(subspace.projected + shift, restart_dimension)
        last_block = jax.lax.dynamic_slice_in_dim(
            ritz.vectors[:, :count], subspace.dimension - block_size, block_size
        )
        residual_norms = jnp.linalg.norm(dot(last_block.T, subspace.residual), axis=1)
        is_accurate = jnp.all(residual_norms <= compute_tolerances(ritz.values[:count]))
        converged = is_accurate & (subspace.dimension >= min_dimension)
        return _LanczosState(subspace, ritz.replace(converged=converged))

    def should_continue(state: _LanczosState) -> jax.Array:
        return (
            ~state.ritz.converged
            & (state.subspace.steps < max_steps)
            & jnp.isfinite(state.ritz.values).all()
        )

    zeros = jnp.zeros((capacity, capacity), dtype)
    zero = jnp.int32(0)
    initial_state = _LanczosState(
        _KrylovSubspace(jnp.zeros((capacity, n), dtype), zeros, 0 * noise, zero, zero),
        Eigenpairs(zeros[0, :restart_dimension], zeros[:, :restart_dimension], jnp.array(False)),
    )
    subspace, ritz = jax.lax.while_loop(should_continue, update_ritz_pairs, initial_state)
    vectors = dot(ritz.vectors[:, :count].T, subspace.basis).T
    return Eigenpairs(ritz.values[:count], vectors, ritz.converged)


def _update_rows(matrix: jax.Array, rows: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(matrix, rows, start, 0)


def compute_eigen_tangents(
    multiply: Operator,
    values: Float[Array, " count"],
    axes: Float[Array, "n count"],
    perturbation: Float[Array, "n count"],
    tolerance: float,
    max_steps: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """Compute the tangents of the leading eigenvalues and `axes`, given `perturbation` = Ȧ @ axes.

    Each axis α is an eigenvector scaled so that αᵀAα = 1, or is 0. Axes whose eigenvalues are equal
    within the relative `tolerance` do not rotate into each other. The component of α̇ orthogonal to
    all axes solves (λ − A) α̇ = Ȧα by conjugate gradients, and is NaN if that does not converge.
    The result has the pytree structure of the primal pair (values, axes).
    """
    projected = dot(axes.T, perturbation)
    gaps = values - values[:, None]
    is_tied = jnp.abs(gaps) <= tolerance * values
    factors = jnp.where(is_tied, -0.5, values[:, None] / jnp.where(is_tied, 1, gaps))
    parallel_component = dot(axes, projected * factors)

    def project_on_complement(V: jax.Array) -> jax.Array:
        return (V - dot(axes * values, dot(axes.T, V))) * (values > 0)

    def multiply_shifted(V: jax.Array) -> jax.Array:
        """Apply λ − A on the complement of the axes and λ on their span: positive definite."""
        scaled = jnp.where(values > 0, values, 1) * V
        return scaled - project_on_complement(multiply(project_on_complement(V)))

    def dot_columns(U: jax.Array, V: jax.Array) -> jax.Array:
        return jnp.sum(U * V, 0)

    def solve(operator: Operator, B: jax.Array) -> jax.Array:
        def is_converged(residual: jax.Array) -> jax.Array:
            return dot_columns(residual, residual) <= tolerance**2 * dot_columns(B, B)

        result = solve_conjugate_gradients(
            operator,
            lambda residual: residual * ~is_converged(residual),
            dot_columns,
            B,
            jnp.zeros_like(B),
            lambda state: is_converged(state.residual).all() | (state.steps >= max_steps),
        )
        return result.x * jnp.where(is_converged(result.residual), 1, jnp.nan)

    orthogonal_component = jax.lax.custom_linear_solve(
        multiply_shifted, project_on_complement(perturbation), solve, symmetric=True
    )
    return values * jnp.diagonal(projected), parallel_component + orthogonal_component
