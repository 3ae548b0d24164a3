"""Estimated run times of exact and Nyström fits, to choose between them and warn of a slow fit."""

import dataclasses
import math
import warnings
from typing import Self

from rkhs_jax._runtime.status import PACKAGE_DIRECTORY
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.solvers.problem import Problem

SLOW_FIT_WARNING_SECONDS = 300
ESTIMATOR_BUDGET_SECONDS = 30  # For one fit of a scikit-learn estimator.


@dataclasses.dataclass(frozen=True)
class ProblemSize:
    """The properties of a problem that determine its cost."""

    row_count: int
    feature_count: int
    output_count: int
    is_quadratic: bool
    is_nonsmooth: bool
    device_count: int

    @classmethod
    def from_problem(cls, problem: Problem, row_count: int) -> Self:
        """`row_count` includes all rows, of which `problem.samples` may hold only a sample."""
        samples = problem.samples
        return cls(
            row_count=row_count,
            feature_count=math.prod(samples.X.shape[1:]),
            output_count=samples.output_count,
            is_quadratic=samples.loss.is_quadratic,
            is_nonsmooth=samples.loss.is_piecewise_linear,
            device_count=1 if problem.mesh is None else problem.mesh.size,
        )

    @property
    def factor_count(self) -> int:
        """The number of distinct Hessians to factorize."""
        return 1 if self.is_quadratic else self.output_count

    def estimate_seconds(self, kernel_entries: float, multiplications: float) -> float:
        """The time to evaluate entries of K, and for the multiplications of matrix products."""
        config = get_device_config()
        rate = config.multiplications_per_second * (1 if config.is_cpu else self.device_count)
        entry_cost = 40 + self.feature_count + 2 * self.output_count
        return (kernel_entries * entry_cost + multiplications) / rate


def estimate_exact_seconds(size: ProblemSize) -> float:
    n = size.row_count
    if size.is_nonsmooth and get_device_config().is_cpu:  # By SMO.
        return size.estimate_seconds(8 * size.output_count * n**2, 0)
    cg_steps = 60 if size.is_quadratic else 120
    factorizations = (1 if size.is_quadratic else 5) * size.factor_count
    rank = min(n / 10, 3072)
    return size.estimate_seconds(cg_steps * n**2 / 2, factorizations * n * rank**2)


def estimate_nystrom_seconds(size: ProblemSize, m: int) -> float:
    """The time of a fit on `m` centers."""
    n = size.row_count
    passes = 8 if size.is_quadratic else 20
    factorizations = (1 if size.is_quadratic else 5) * size.factor_count
    hessian_cost = min(n, 64 * m) * m**2
    return size.estimate_seconds(passes * n * m, factorizations * hessian_cost + 16 * m**3)


def get_max_center_count(size: ProblemSize) -> int:
    """The largest power of 2 whose factors take at most half the device's memory."""
    bytes_per_entry = 8 * (2 * size.factor_count + 10)
    return 2 ** int(math.log2(get_device_config().memory_bytes / (2 * bytes_per_entry)) / 2)


def choose_affordable_center_count(size: ProblemSize) -> int | None:
    """The largest center count, at least 512, within the budget, or None for the exact fit.

    The exact fit is chosen if it takes at most `ESTIMATOR_BUDGET_SECONDS`. A fit on centers is
    allowed a third of that, because it often needs float64.
    """
    if estimate_exact_seconds(size) <= ESTIMATOR_BUDGET_SECONDS:
        return None
    count = 512
    while (
        2 * count <= get_max_center_count(size)
        and estimate_nystrom_seconds(size, 2 * count) <= ESTIMATOR_BUDGET_SECONDS / 3
    ):
        count *= 2
    return count if count < size.row_count else None


def warn_if_slow(size: ProblemSize, auto_centers: bool) -> None:
    """Warn before a slow exact fit. `auto_centers` is whether `centers="auto"` selected it."""
    if (seconds := estimate_exact_seconds(size)) > SLOW_FIT_WARNING_SECONDS:
        remedy = 'Pass centers="auto" for a fit that predicts as well, and is often much faster.'
        if auto_centers:
            remedy = "A fit on centers predicts worse here. To accept that, pass centers=<count>."
        warnings.warn(
            f"An exact fit of {size.row_count:,} rows may take {seconds / 60:,.0f} minutes or "
            f"more. {remedy}",
            skip_file_prefixes=(PACKAGE_DIRECTORY,),
        )
