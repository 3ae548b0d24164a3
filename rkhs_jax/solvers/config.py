"""The static choices that shape a compiled solver, and the size thresholds behind them."""

import dataclasses
import math

import optax

from rkhs_jax._runtime.arrays import get_padded_size
from rkhs_jax.backends import tiles
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.data.points import (
    is_factored,
    is_standard,
)
from rkhs_jax.solvers.problem import Problem

MAX_DENSE_ROWS = 2048  # The row count up to which K + noise is factorized as a dense matrix.


MAX_IN_MEMORY_ROWS = (
    2**17
)  # The row count up to which a fit on few centers stores a value for each row.


@dataclasses.dataclass(frozen=True)
class SolverConfig:
    """The static choices that determine the compiled solver. They depend only on shapes.

    Attributes:
        padded_row_count: The number of rows after padding.
        dense: Whether to factorize K + noise as a dense matrix.
        rank: The number of whitened features, as centers or as a preconditioner, or 0 for none.
        candidate_count: The number of rows from which pivots are selected.
        is_small: Whether the fit is so cheap that float64 adds little time.
        optimizer: The user's optimizer, or None for Newton steps.
        recompute_features: Whether a float64 fit reads the features too rarely to store them.
        differentiated: Whether the result is used for implicit differentiation.
        soft_intercept: Whether criteria on partitions replace the intercept by a constant kernel.
        estimate_center_gains: Whether to estimate how much more centers would reduce the loss.
        has_float64_fallback: Whether float64 is tried next. If so, the solver stops early where
            float32 is probably insufficient.
        max_cg_steps: If set, the solver stops after this many kernel products in one linear solve,
            and a `dense` solver is tried next.
    """

    padded_row_count: int
    dense: bool
    rank: int
    candidate_count: int
    is_small: bool
    optimizer: optax.GradientTransformation | None = None
    recompute_features: bool = False
    differentiated: bool = False
    regularize_intercept: bool = False
    estimate_center_gains: bool = False
    has_float64_fallback: bool = False
    max_cg_steps: int | None = None


def build_solver_config(
    problem: Problem, optimizer: optax.GradientTransformation | None = None, rows: int | None = None
) -> SolverConfig:
    """Configure the solver from the shapes of `problem`, or for the row count `rows` if given.

    Raises:
        ValueError: If the factors would exceed the device's memory.
    """
    samples = problem.samples
    row_count = rows or len(samples.X)
    n = get_padded_size(row_count)
    factor_count = 1 if samples.loss.is_quadratic else samples.output_count
    has_few_rows = problem.center_count is None and n**3 * factor_count <= MAX_DENSE_ROWS**3
    # Rows on a kink add nothing to the diagonal of K, which a low-rank preconditioner relies on.
    is_exact_nonsmooth = problem.center_count is None and samples.loss.is_piecewise_linear
    dense = has_few_rows or (
        is_exact_nonsmooth
        and problem.mesh is None
        and n**2 * factor_count <= (4 * MAX_DENSE_ROWS) ** 2
    )
    if problem.center_count is not None:
        rank = problem.center_count
        candidate_count = rank if problem.centers is not None else _get_candidate_count(rank)
        description = f"A fit on {rank:,} centers"
        remedy = "Use fewer centers, or centers=None."
    elif optimizer is not None:
        rank = candidate_count = n
        description = f"Whitening {len(samples.X):,} points for this optimizer"
        remedy = "Pass centers=, or omit optimizer=."
    else:
        max_rank = get_device_config().max_preconditioner_rank
        rank = 0
        if not dense:
            target_rank = int(n / (4 if is_exact_nonsmooth else 10) / factor_count**0.25)
            rank = min(get_padded_size(target_rank), max_rank, row_count)
        candidate_count = get_padded_size(2 * rank)
        description = f"An exact fit with {factor_count:,} outputs"
        remedy = "Pass centers=."
    byte_count = 8 * rank * (2 * min(candidate_count, n) + (2 * factor_count + 2) * rank)
    tiles.require_memory(byte_count, description, remedy)
    d = math.prod(samples.X.shape[1:])
    recompute_features = (
        bool(problem.center_count)
        and samples.loss.is_quadratic
        and optimizer is None
        and d <= tiles.MAX_RECOMPUTED_FEATURES
    )
    if problem.center_count is None:
        is_linear = (
            is_factored(problem.kernel)
            and is_standard(problem.kernel)
            and d <= tiles.MAX_RECOMPUTED_FEATURES
        )
        # An optimizer needs all points whitened, which is too inaccurate in float32.
        is_small = has_few_rows or is_linear or optimizer is not None
    else:
        is_small = (
            recompute_features or samples.loss.is_piecewise_linear or n * rank * (rank + d) <= 3e9
        )
    return SolverConfig(n, dense, rank, candidate_count, is_small, optimizer, recompute_features)


def get_sample_size(row_count: int, center_count: int) -> int:
    """The size of the in-memory sample if a fit streams `row_count` rows, or else 0."""
    is_streamed = get_padded_size(row_count) > max(MAX_IN_MEMORY_ROWS, 128 * center_count)
    return 4 * _get_candidate_count(center_count) if is_streamed else 0


def _get_candidate_count(center_count: int) -> int:
    return get_padded_size(max(4 * center_count, 4096))
