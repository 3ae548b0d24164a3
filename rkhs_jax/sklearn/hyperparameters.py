"""Hyperparameter selection for the squared loss: `tune`'s search on a subsample, with a prior."""

import dataclasses
import math
from typing import NamedTuple, override

import numpy as np

from rkhs_jax.gp import criteria
from rkhs_jax.gp.partitions import bisect_rows
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.sklearn.dataset import Dataset
from rkhs_jax.sklearn.nested_parameters import get_lengthscale, replace_lengthscale
from rkhs_jax.sklearn.scaling import compute_alternative_scales
from rkhs_jax.solvers.problem import read_problem
from rkhs_jax.space.objective import SQUARED
from rkhs_jax.tuning import optimizers
from rkhs_jax.tuning.grid_search import search_grid
from rkhs_jax.tuning.objective import BuiltInObjective
from rkhs_jax.tuning.parameters import ParameterLayout, iterate_tunable_parameters

# The row counts of a neighborhood. There are few, because each takes seconds to compile.
_NEIGHBORHOOD_SIZES = 64, 128, 192, 256, 384, 512
_MAX_NEIGHBORHOODS = 16
_SMALL_DATASET_ROWS = 4096
_MAX_STEPS = 30
_MAX_LENGTHSCALES = 128  # With more features than this, all share one lengthscale.
# The prior's standard deviations: of each log lengthscale about their mean, and of that mean.
_PRIOR_FEATURE_STD = 0.35
_PRIOR_MEAN_STD = 1.5
# Below this λ per row, a large fit needs float64, so the criterion is penalized quadratically in
# log λ, with the coefficient `_SMALL_LAM_PENALTY`.
_MIN_LAM_PER_ROW = 1e-6
_SMALL_LAM_PENALTY = 0.004


@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    """A kernel, and the λ for the dataset's weights.

    The maximum-likelihood Gaussian process has the kernel `amplitude * kernel`, and the variance
    `noise_variance` at a row of median weight.
    """

    kernel: Kernel
    lam: float
    amplitude: float = 1.0
    noise_variance: float = 0.0


@dataclasses.dataclass(frozen=True)
class SearchConfig:
    """The data and options of a search. If `lam` is None, it is tuned."""

    dataset: Dataset
    lam: float | None
    criterion: criteria.Criterion
    seed: int
    # False if the user gave λ for another loss: a new amplitude would change its meaning.
    tune_amplitudes: bool = True


class _Neighborhoods(NamedTuple):
    """Row indices of shape (neighborhoods, size), and a mask that is false in their padding."""

    indices: np.ndarray
    mask: np.ndarray


class _SubsampledObjective(BuiltInObjective):
    """The criterion on a sample of the dataset's neighborhoods."""

    def __init__(
        self, kernel: Kernel, config: SearchConfig, *, tune_kernel: bool, intercept: bool
    ) -> None:
        neighborhoods = _sample_neighborhoods(config.dataset, config.seed)
        subsample = config.dataset[neighborhoods.indices.ravel()]
        mask = neighborhoods.mask.ravel()
        self.observation_count = mask.sum()
        # The likelihood counts each unit of weight as one observation.
        total_weight = subsample.sample_weight @ mask
        weight = subsample.sample_weight * mask * self.observation_count / total_weight
        self.mean_loss_weight = subsample.loss_weight @ mask / self.observation_count
        self.median_weight = np.median(weight[mask])
        parameters = tuple(
            parameter
            for parameter in (iterate_tunable_parameters(kernel) if tune_kernel else ())
            if config.tune_amplitudes or not parameter.matches_name("amplitude")
        )
        layout = ParameterLayout(parameters, config.lam is None)
        self.problem = read_problem(
            kernel,
            subsample.X,
            subsample.y.reshape(len(subsample), -1),
            lam=1.0 if config.lam is None else config.lam / self.mean_loss_weight,
            loss=SQUARED,
            sample_weight=weight,
            intercept=intercept,
        )
        group_count = len(neighborhoods.indices)
        super().__init__(
            config.criterion, self.problem, layout, True, "auto", config.seed, group_count
        )

    @override
    def get_tolerance(self, value: float) -> float:
        return max(0.1 / self.observation_count, 5e-4)

    def build_hyperparameters(self, trial: optimizers.Trial, kernel: Kernel) -> Hyperparameters:
        lam = float(trial.evaluation.lam)
        amplitude = float(trial.evaluation.scale)
        kernel, _ = self.layout.unpack(trial.parameter_vector, kernel)
        noise_variance = amplitude * lam / self.median_weight
        return Hyperparameters(kernel, lam * self.mean_loss_weight, amplitude, noise_variance)


class _PenalizedObjective(_SubsampledObjective):
    """The criterion plus a log-normal prior, which shrinks the lengthscales toward their mean.

    Without the prior, many lengthscales would overfit few rows.
    """

    def __init__(self, kernel: Kernel, config: SearchConfig) -> None:
        # The targets are centered, and an intercept in each neighborhood would absorb their trend.
        super().__init__(kernel, config, tune_kernel=True, intercept=False)
        self.varying_features = np.flatnonzero(config.dataset.X.any(0))
        self.lengthscale_indices = self.varying_features if get_lengthscale(kernel).ndim else [0]
        self.prior_mean = math.log(len(self.varying_features)) / 2
        row_count = min(len(config.dataset), 2 * _SMALL_DATASET_ROWS)
        self.min_log_lam = math.log(_MIN_LAM_PER_ROW * row_count)

    @override
    def __call__(self, free: np.ndarray) -> optimizers.Trial:
        trial = super().__call__(free)
        log_lengthscales = trial.parameter_vector[self.lengthscale_indices]
        gradient = trial.gradient.copy()
        z_features = (log_lengthscales - log_lengthscales.mean()) / _PRIOR_FEATURE_STD
        z_mean = (log_lengthscales.mean() - self.prior_mean) / _PRIOR_MEAN_STD
        prior_penalty = (z_features @ z_features + z_mean**2) / 2 / self.observation_count
        gradient[self.lengthscale_indices] += (
            z_features / _PRIOR_FEATURE_STD + z_mean / _PRIOR_MEAN_STD / len(log_lengthscales)
        ) / self.observation_count
        log_lam_deficit = (
            max(self.min_log_lam - trial.parameter_vector[-1], 0) if self.layout.tunes_lam else 0
        )
        gradient[-1] -= _SMALL_LAM_PENALTY * log_lam_deficit
        value = trial.value + prior_penalty + _SMALL_LAM_PENALTY * log_lam_deficit**2 / 2
        return optimizers.Trial(trial.parameter_vector, value, gradient, trial.evaluation)

    def find_initial_trial(self, lengthscale_count: int) -> optimizers.Trial:
        """Search a grid of equal lengthscales. With fewer features, it includes shorter ones."""
        min_step = {1: -4, 2: -3, 3: -2, 4: -2}.get(len(self.varying_features), -1)
        log_lams = np.log([[0.1], [1e-3]]) if self.layout.tunes_lam else np.empty((1, 0))
        grid = (
            np.append(np.full(lengthscale_count, self.prior_mean + step * math.log(3)), log_lam)
            for step in range(min_step, 2)
            for log_lam in log_lams[: 2 if step >= 0 or min_step == -4 else 1]
        )
        return min(map(self, grid))


def tune_user_kernel(
    kernel: Kernel, config: SearchConfig, *, tune_kernel: bool, intercept: bool
) -> Hyperparameters:
    """Select the hyperparameters for a kernel, whose parameters are fixed unless `tune_kernel`."""
    objective = _SubsampledObjective(kernel, config, tune_kernel=tune_kernel, intercept=intercept)
    best_trial, _ = objective.minimize(
        search_grid(objective, kernel, objective.problem), _MAX_STEPS
    )
    return objective.build_hyperparameters(best_trial, kernel)


def tune_kernel_family(
    family: Kernel, config: SearchConfig, *, per_feature: bool
) -> Hyperparameters:
    """Select one lengthscale, or one `per_feature`, for a standardized dataset."""
    X = config.dataset.X
    d = X.shape[1]
    # Padding with zero features costs less than a compilation for each d.
    padded_d = 1 if d == 1 else 4 * math.ceil(d / 4)
    shape = (padded_d,) if per_feature and d <= _MAX_LENGTHSCALES else ()
    kernel = replace_lengthscale(family, np.ones(shape))

    def build_objective(scales: float | np.ndarray) -> _PenalizedObjective:
        dataset = config.dataset.replace(X=np.pad(X / scales, ((0, 0), (0, padded_d - d))))
        return _PenalizedObjective(kernel, dataclasses.replace(config, dataset=dataset))

    best_scales: float | np.ndarray = 1.0
    objective = build_objective(best_scales)
    initial_trial = objective.find_initial_trial(math.prod(shape))
    best_trial, _ = objective.minimize(initial_trial, _MAX_STEPS)
    margin = 0.5 / math.sqrt(objective.observation_count)  # About the criterion's sampling error.
    for scales in compute_alternative_scales(X) if per_feature else ():
        alternative = build_objective(scales)
        if (
            trial := alternative(initial_trial.parameter_vector)
        ).value < initial_trial.value - margin:
            trial, _ = alternative.minimize(trial, _MAX_STEPS)
            if trial.value < best_trial.value - margin:
                best_trial = trial
                best_scales = scales
    hyperparameters = objective.build_hyperparameters(best_trial, kernel)
    lengthscale = get_lengthscale(hyperparameters.kernel)
    lengthscale = best_scales * (lengthscale[:d] if shape else lengthscale)
    return dataclasses.replace(hyperparameters, kernel=replace_lengthscale(family, lengthscale))


def _sample_neighborhoods(dataset: Dataset, seed: int) -> _Neighborhoods:
    """Partition the rows by recursive bisection, and sample up to `_MAX_NEIGHBORHOODS` parts."""
    n = len(dataset)
    # The smaller size keeps the cost of the search proportional to that of the fit.
    max_size = 256 if 512 < n <= _SMALL_DATASET_ROWS else 512
    depth = (math.ceil(n / max_size) - 1).bit_length()
    size = next(size for size in _NEIGHBORHOOD_SIZES if size << depth >= n)
    padded_rows = np.arange(size << depth)
    shifted_X = dataset.X[padded_rows % n] - dataset.X[0].astype(float)
    indices = bisect_rows(shifted_X, padded_rows < n, depth)
    indices = indices[np.random.default_rng(seed).permutation(len(indices))]
    mask = indices < n
    indices = np.where(mask, indices, indices.min(1, keepdims=True))
    # A neighborhood with constant y, such as one in the interior of a class, is uninformative.
    is_constant = ~np.ptp(dataset.y[indices], axis=1).reshape(len(indices), -1).any(1)
    selected = np.argsort(is_constant, kind="stable")[:_MAX_NEIGHBORHOODS]
    return _Neighborhoods(indices[selected], mask[selected])
