"""Construction of a problem's parameterization and initial iterate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import divide_or_zero, dot
from rkhs_jax._runtime.derivatives import detach
from rkhs_jax._runtime.pytree import Pytree, select_leaves
from rkhs_jax._runtime.types import DeviceMesh
from rkhs_jax.backends import tiles
from rkhs_jax.data.sampling import sample_indices, sample_strata
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg import products
from rkhs_jax.linalg.nystrom import NystromMatrix
from rkhs_jax.linalg.operators import KernelMatrix
from rkhs_jax.linalg.pivoting import Pivots, choose_pivots
from rkhs_jax.solvers.config import SolverConfig, get_sample_size
from rkhs_jax.solvers.curvature import is_shift_invariant
from rkhs_jax.solvers.parameterization import (
    DualParameterization,
    Iterate,
    NystromParameterization,
    Parameterization,
)
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.space.null_space import NullPart

MAX_PROBE_ROWS = 96


class RoundingProbe(Pytree):
    """A sample of the rows of K(X, centers), on which rounding errors are measured."""

    row_indices: jax.Array
    importance_weights: jax.Array  # Proportional to the number of rows that each one represents.
    kernel_rows: jax.Array
    entry_error: jax.Array  # The relative rounding error of one entry of K.
    null_basis: jax.Array  # The user's null-space basis on these rows.
    to_user_basis: jax.Array  # Maps the solver's null-space coefficients to the user's.

    def estimate_mean(self, values: jax.Array) -> jax.Array:
        """The mean over all entries of all rows, estimated from `values` on the sampled rows."""
        return jnp.mean(self.importance_weights * values) / self.importance_weights.mean()


class SolverSetup(NamedTuple):
    parameterization: Parameterization
    probe: RoundingProbe


class Centers(NamedTuple):
    pivots: Pivots
    points: jax.Array


class NullBasis(NamedTuple):
    values: jax.Array  # The user's basis at the data, with shape (n, p).
    orthogonalizer: jax.Array  # A constant M such that `values` @ M has orthogonal columns.


class Initialization(NamedTuple):
    iterate: Iterate
    linearization_point: jax.Array  # The values around which the first step expands the loss.


def build_parameterization(problem: Problem, config: SolverConfig, key: jax.Array) -> SolverSetup:
    """The dual parameterization for an exact fit, or the Nyström one for a fit on centers."""
    kernel = problem.kernel
    samples = problem.samples
    mesh = problem.mesh
    X = samples.X
    n = len(X)
    dtype = problem.lam.dtype
    user_basis, to_user_basis = compute_null_basis(problem)
    diagonal = products.compute_kernel_diagonal(kernel, X).astype(dtype)
    null_basis = dot(user_basis, to_user_basis)
    common_fields = samples, problem.lam, null_basis, diagonal, is_shift_invariant(samples)

    features = pivots = None
    if config.rank:
        pivots, Z = find_centers(problem, config, key)
        rows_per_device = n if mesh is None else n // mesh.size
        store = tiles.should_store_matrix(rows_per_device, config.rank, dtype, X[0].size)
        if config.recompute_features and dtype == jnp.float64:
            store = rows_per_device * config.rank <= 2**20
        features = NystromMatrix(kernel, X, Z, pivots.whitener, mesh=mesh)
        if store:
            features = features.store_features()

    # A few rows of large norm may account for most of the rounding error.
    sampling_mass = (samples.weight > 0) * (
        1 + divide_or_zero(diagonal, samples.compute_mean(diagonal[:, None]))
    )
    row_indices = sample_indices(sampling_mass, min(MAX_PROBE_ROWS, max(n // 4, 4)))
    parameterization: Parameterization
    if problem.center_count is not None:
        assert features is not None and pivots is not None
        has_many_factors = samples.output_count >= 6 and not samples.loss.is_quadratic
        share_hessian = (has_many_factors and config.rank >= 256) and not (
            problem.stream or config.estimate_center_gains or samples.loss.is_piecewise_linear
        )
        correction_rank = min(config.rank // 3, 512, n) if share_hessian else 0
        parameterization = NystromParameterization(
            *common_fields, features, pivots, correction_rank
        )
        kernel_rows = features.compute_kernel_rows(row_indices)
    else:
        Z = X
        kernel_matrix = KernelMatrix.build(
            kernel, X, dtype, None if config.dense else mesh, will_factorize=config.dense
        )
        kernel_rows = kernel_matrix.compute_rows(row_indices)
        diagonal_correction = None
        if not config.dense:
            assert features is not None
            # Woodbury's identity has cancellation, so the diagonal must exceed K's rounding error.
            rounding_error = 8 * jnp.finfo(dtype).eps * jnp.abs(kernel_rows).sum(1).mean()
            residual = jnp.maximum(diagonal - features.compute_diagonal(), 0)[:, None]
            # A constant correction converges fastest. Only outliers need a larger one.
            mean_residual = samples.compute_mean(residual)
            diagonal_correction = (
                jnp.maximum(mean_residual, residual - 3 * mean_residual) + rounding_error
            )
        parameterization = DualParameterization(
            *common_fields, features, pivots, kernel_matrix, diagonal_correction, config.dense
        )
    entry_error = jnp.finfo(dtype).eps * jnp.asarray(kernel.prepare(Z, Z).rounding_error, dtype)
    probe = RoundingProbe(
        row_indices=row_indices,
        importance_weights=1 / sampling_mass[row_indices, None],
        kernel_rows=kernel_rows,
        entry_error=entry_error,
        null_basis=user_basis[row_indices],
        to_user_basis=to_user_basis,
    )
    return SolverSetup(parameterization, probe)


def find_centers(problem: Problem, config: SolverConfig, key: jax.Array) -> Centers:
    """Select pivots among the user's centers or the data. Only the points carry derivatives."""
    if problem.centers is None:
        candidates = problem.samples.X
        weight = problem.samples.weight
    else:
        candidates = problem.centers
        weight = jnp.ones(len(candidates), problem.samples.weight.dtype)
    kernel, points, weight = detach((problem.kernel, candidates, weight))
    if problem.center_count and (
        sample_size := get_sample_size(len(candidates), problem.center_count)
    ):
        # Select the centers of a streamed fit, so that the criteria evaluate the same model.
        row_indices, stratum_sizes = sample_strata(weight > 0, sample_size)
        sample = points[row_indices], weight[row_indices] * stratum_sizes
        pivots = choose_pivots(kernel, *sample, config.rank, config.candidate_count, key)
        pivots = pivots.replace(index=row_indices[pivots.index])
    else:
        pivots = choose_pivots(kernel, points, weight, config.rank, config.candidate_count, key)
    return Centers(pivots, candidates[pivots.index])


def compute_null_basis(problem: Problem) -> NullBasis:
    basis = problem.null_space.compute_basis(problem.samples.X, problem.lam.dtype)
    if problem.null_space.fn is None:
        return NullBasis(basis, jnp.eye(basis.shape[1], dtype=basis.dtype))
    active_basis = jax.lax.stop_gradient(basis * problem.samples.active)
    return NullBasis(basis, _compute_orthonormalizer(active_basis))


def _compute_orthonormalizer(basis: jax.Array) -> jax.Array:
    """M such that the columns of `basis` @ M are orthonormal, or 0 where they are dependent."""
    scale = divide_or_zero(1, jnp.abs(basis).max(0))
    padded = jnp.pad(basis * scale, ((0, max(basis.shape[1] - len(basis), 0)), (0, 0)))
    _, singular_values, Vt = jnp.linalg.svd(padded, full_matrices=False)
    independent = singular_values > 20 * jnp.finfo(basis.dtype).eps * singular_values[0]
    return scale[:, None] * Vt.T * jnp.where(independent, divide_or_zero(1, singular_values), 0)


class WarmStart(Pytree):
    """An earlier solution, with weights of shape (m, c)."""

    kernel: Kernel
    centers: jax.Array
    weights: jax.Array
    null_part: NullPart | None

    def get_matching_weights(self, X: jax.Array) -> jax.Array:
        """For each row i, `weights[i]` if `X[i]` equals `centers[i]`, and otherwise 0."""
        count = min(len(X), len(self.weights))
        weights = jnp.nan_to_num(self.weights)
        matches = (X[:count] == self.centers[:count]).reshape(count, -1).all(1, keepdims=True)
        return jnp.pad(matches * weights[:count], ((0, len(X) - count), (0, 0)))


def initialize_from_warm_start(
    parameterization: Parameterization, warm_start: WarmStart, mesh: DeviceMesh | None
) -> Initialization:
    """The better of `warm_start` and 0, with the earlier predictions as the linearization point.

    With a new kernel or new rows, the earlier predictions are near the minimizer's, but the earlier
    weights are not.
    """
    samples = parameterization.samples
    X = samples.X
    zero = parameterization.build_zero_iterate()
    weights = jnp.nan_to_num(warm_start.weights)
    predictions = products.multiply_kernel(warm_start.kernel, X, warm_start.centers, weights, mesh)
    if warm_start.null_part is not None:
        predictions += jnp.nan_to_num(warm_start.null_part(X)).reshape(predictions.shape)

    if isinstance(parameterization, NystromParameterization):
        features = parameterization.features
        center_values = products.multiply_kernel(
            warm_start.kernel, features.Z, warm_start.centers, weights
        )
        coefficients = dot(features.whitener, center_values)
    else:
        coefficients = parameterization.compute_weights(warm_start.get_matching_weights(X))
    rkhs_values = parameterization.compute_rkhs_values(coefficients)
    B = jnp.where(samples.active, parameterization.null_basis, 0)  # Its columns are orthogonal.
    beta = divide_or_zero(dot(B.T, predictions - rkhs_values), jnp.sum(B * B, 0)[:, None])
    iterate = parameterization.center_outputs(Iterate(coefficients, beta, rkhs_values))

    compute_objective = parameterization.compute_objective
    iterate = select_leaves(compute_objective(zero) < compute_objective(iterate), zero, iterate)
    iterate = select_leaves(jnp.isfinite(compute_objective(iterate)), iterate, zero)
    linearization_point = jnp.where(
        jnp.isfinite(samples.compute_losses(predictions).sum()),
        parameterization.center_outputs(predictions),
        parameterization.compute_values(iterate),
    )
    return Initialization(iterate, linearization_point)
