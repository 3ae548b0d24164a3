"""Initialization by grid search, because a criterion is flat far from the scale of the data."""

from collections.abc import Iterator

import numpy as np

from rkhs_jax._runtime.arrays import get_concrete_value, index_leaves
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.types import Scalar
from rkhs_jax.api.products import diag
from rkhs_jax.data.points import iterate_kernel_columns
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.kernels.geographic import KM_PER_DEGREE, Geographic
from rkhs_jax.kernels.vectors import flatten_points
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.tuning.objective import TuningObjective
from rkhs_jax.tuning.optimizers import Trial
from rkhs_jax.tuning.parameters import ParameterLayout


def search_grid(
    objective: TuningObjective, kernel: Kernel, problem: Problem, lam: Scalar | None = None
) -> Trial:
    """Return the best trial of a grid of lengthscales, and then of a grid of λ.

    The parameters of `kernel` are among the candidates, and so is `problem.lam` unless `lam` is
    None.
    """
    samples = problem.samples
    layout = objective.layout
    points = index_leaves(samples.X, slice(None, None, max(len(samples.X) // 512, 1)))
    weight = np.asarray(samples.weight)
    # A λ at which the signal is well above the noise, but the fit is far from interpolating.
    mean_diagonal = float(np.asarray(diag(kernel, points)).mean())
    default_lam = 0.1 * mean_diagonal * weight[weight > 0].mean() or 1.0
    initial = layout.pack(kernel, default_lam / float(samples.loss.typical_scale))
    concrete_points = get_concrete_value(round_to_float32(points))
    assert concrete_points is not None  # Tuning is eager.
    feature_scales = _compute_feature_scales(kernel, concrete_points)
    best = min(map(objective, _generate_lengthscale_grid(initial, layout, feature_scales)))
    if not layout.tunes_lam:
        return best
    candidates = [] if lam is None else [layout.pack(kernel, float(problem.lam))]
    candidates += [
        np.append(best.parameter_vector[:-1], initial[-1] + np.log(factor)) for factor in (1e-2, 30)
    ]
    return min(best, *map(objective, candidates))


def _generate_lengthscale_grid(
    initial: np.ndarray, layout: ParameterLayout, feature_scales: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield `initial`, and copies of it with all lengthscales multiplied by a common factor."""
    yield initial
    sizes = [int(np.prod(p.shape)) for p in layout.parameters] + [layout.tunes_lam]
    is_lengthscale = [
        p.positive and p.matches_name("lengthscale", "gamma") for p in layout.parameters
    ]
    if not (mask := np.repeat([*is_lengthscale, False], sizes)).any():
        return
    paths = [set(p.path.split(".")) for p in layout.parameters if p.matches_name("lengthscale")]
    if len(paths) == 1 and paths[0] <= {"kernel", "lengthscale"} and feature_scales.any():
        # With one lengthscale, or one per feature, position the grid by the scale of the data.
        d = len(feature_scales)
        per_feature = np.where(feature_scales > 0, feature_scales, feature_scales.max()) * np.sqrt(
            d
        )
        initial = initial.copy()
        initial[mask] = np.log(per_feature if mask.sum() == d else np.linalg.norm(feature_scales))
        # With fewer features, the same rows resolve shorter lengthscales.
        log_factors = np.log(3) * np.arange(-{1: 5, 2: 3, 3: 3}.get(d, 2), 2)
    else:
        log_factors = np.log(10) * np.array([-2, -1.3, -0.7, 0.7, 1.3, 2])
    yield from (initial + mask * log_factor for log_factor in log_factors)


def _compute_feature_scales(kernel: Kernel, points: np.ndarray) -> np.ndarray:
    """Compute the standard deviation of each feature that the kernel's first component reads.

    The result is in that component's units. Outliers are clipped, unless the clipped feature is
    constant.
    """
    component, columns = next(iterate_kernel_columns(kernel, points))
    table = flatten_points(points)[:, columns].astype(float)
    scales = np.clip(table, *np.quantile(table, [0.02, 0.98], axis=0, method="nearest")).std(0)
    scales = np.where(scales > 1e-12 * np.abs(np.median(table, 0)), scales, table.std(0))
    return KM_PER_DEGREE * scales if isinstance(component, Geographic) else scales
