"""Selection of precisions and fallback solvers, shared by fits, criteria and posteriors."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from rkhs_jax._runtime.arrays import get_concrete_value, get_float_dtype, is_eager
from rkhs_jax._runtime.derivatives import detach
from rkhs_jax._runtime.precision import CPU, CPU_AND_GPU, get_float64_platforms, run_compiled
from rkhs_jax._runtime.status import Status, StatusCode
from rkhs_jax._runtime.types import PyTree
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.data.points import build_precision_loss_error, find_lossy_column
from rkhs_jax.solvers.config import MAX_DENSE_ROWS, SolverConfig
from rkhs_jax.solvers.problem import Problem


class SolverAttempt(NamedTuple):
    float64_platforms: tuple[str, ...]
    config: SolverConfig


def get_result_dtype(problem: Problem, precision: str) -> np.dtype:
    if precision not in ("auto", "float32", "float64"):
        raise ValueError(f'precision must be "auto", "float32" or "float64", not {precision!r}.')
    if precision == "float32":
        return np.dtype(np.float32)
    return get_float_dtype(problem.samples.X, problem.samples.y)


def select_precisions(
    problem: Problem, precision: str, *, is_small: bool, eager: bool
) -> list[tuple[str, ...]]:
    """For each attempt in order, the platforms on which it computes in float64.

    If `is_small`, a CPU starts in float64, which is cheaper than risking a second attempt.
    """
    X = problem.samples.X
    backend = get_device_config().platform
    needs_float64 = get_float64_platforms((X, problem.centers))
    if precision == "float32" and needs_float64:
        name, points = ("X", X) if get_float64_platforms(X) else ("centers", problem.centers)
        raise build_precision_loss_error(name, find_lossy_column(problem.kernel, points))
    if precision == "float64" and backend not in CPU_AND_GPU:
        raise ValueError(f'precision="float64" is not available on a {backend}.')
    if precision == "float32" or get_result_dtype(problem, precision) == np.float64:
        return [()]
    if precision == "float64" or needs_float64:
        return [CPU_AND_GPU]
    if (
        problem.samples.loss.is_piecewise_linear and not eager
    ):  # It may be differentiated, which needs float64.
        return [CPU if backend == "cpu" else CPU_AND_GPU]
    if backend == "cpu" and is_small:
        return [CPU]
    return [(), CPU_AND_GPU] if eager and backend in CPU_AND_GPU else [()]


def select_solvers(
    problem: Problem, config: SolverConfig, precision: str, *, eager: bool, dense_fallback: bool
) -> list[SolverAttempt]:
    """A fit's attempts: one in each precision, then with `dense_fallback` a dense factorization."""
    *earlier, last = select_precisions(problem, precision, is_small=config.is_small, eager=eager)
    attempts = [
        SolverAttempt(platforms, dataclasses.replace(config, has_float64_fallback=True))
        for platforms in earlier
    ]
    attempts.append(SolverAttempt(last, config))
    if not (dense_fallback and _supports_dense_fallback(problem, config)):
        return attempts

    def limit_cg_steps(attempt: SolverAttempt) -> SolverAttempt:
        """Allow the number of kernel products that take about as long as the factorization."""
        is_float64 = attempt.float64_platforms or get_result_dtype(problem, precision) == np.float64
        limit = max(config.padded_row_count, 5000) // (150 if is_float64 else 50)
        return attempt._replace(config=dataclasses.replace(attempt.config, max_cg_steps=limit))

    dense_config = dataclasses.replace(config, dense=True, rank=0)
    return [*map(limit_cg_steps, attempts), SolverAttempt(last, dense_config)]


def _supports_dense_fallback(problem: Problem, config: SolverConfig) -> bool:
    """Whether the fit uses conjugate gradients on a K whose dense factors would fit in memory."""
    samples = problem.samples
    is_iterative = not (
        config.dense or problem.center_count or config.optimizer or samples.loss.is_piecewise_linear
    )
    entry_count = config.padded_row_count**2 * (
        1 if samples.loss.is_quadratic else samples.output_count
    )
    max_entry_count = min((8 * MAX_DENSE_ROWS) ** 2, get_device_config().memory_bytes // 128)
    return is_iterative and problem.mesh is None and entry_count <= max_entry_count


def run_with_precision_fallback[T](
    subject: str,
    fn: Callable[..., tuple[T, jax.Array]],
    problem: Problem,
    *args: PyTree,
    precision: str,
    is_small: bool = True,
) -> T:
    """Call `fn(problem, *args) -> (result, status_code)`, and return the first converged result.

    Raises:
        ConvergenceError: If every precision fails. Its message starts with `subject`.
    """
    dtype = get_result_dtype(problem, precision)
    eager = is_eager(detach((problem, args)))
    for platforms in select_precisions(problem, precision, is_small=is_small, eager=eager):
        result, status_code = run_compiled(fn, problem, *args, dtype=dtype, platforms=platforms)
        concrete_code = get_concrete_value(status_code)
        if concrete_code is None or concrete_code == StatusCode.CONVERGED:
            return result
    raise Status(concrete_code).build_error(subject)
