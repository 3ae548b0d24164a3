"""The complete arguments of a fit, and their cross-validation."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from rkhs_jax._runtime.arrays import get_float_dtype, get_padded_size, pad_rows
from rkhs_jax._runtime.precision import run_compiled
from rkhs_jax._runtime.status import ConvergenceError, IllPosedError
from rkhs_jax.api.fit import fit
from rkhs_jax.data.samples import Samples, read_samples
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.losses import Kinked, Loss
from rkhs_jax.sklearn.dataset import Dataset
from rkhs_jax.sklearn.nested_parameters import get_lengthscale, replace_lengthscale
from rkhs_jax.solvers.cost_model import ProblemSize, choose_affordable_center_count
from rkhs_jax.solvers.solution import Solution

# The ratio of consecutive values of λ in cross-validation. For lengthscales, it is the square root.
_GRID_RATIO = 4.0
_MAX_GRID_STEPS = 8

type Centers = int | np.ndarray | Literal["auto"] | None


class FitOptions(TypedDict):
    """The keyword arguments that `fit` and `posterior` share."""

    lam: float
    centers: Centers
    sample_weight: np.ndarray
    intercept: bool
    key: int


class FoldPredictions(NamedTuple):
    """The values, of shape (n, outputs), of a fit without one fold, and that fold's row weights."""

    values: np.ndarray
    weight: np.ndarray


@dataclasses.dataclass(frozen=True)
class FitConfig:
    """The arguments of `fit`, in standardized units."""

    kernel: Kernel
    dataset: Dataset
    lam: float
    loss: Loss
    outputs: int | None
    intercept: bool
    seed: int
    centers: Centers = None

    def replace(self, **changes: Any) -> "FitConfig":
        return dataclasses.replace(self, **changes)

    @property
    def output_count(self) -> int:
        return self.outputs or max(self.dataset.y[0].size, math.prod(self.loss.prediction_shape))

    def choose_center_count(self) -> int | None:
        """Return None if an exact fit meets the time budget, else the most centers that do."""
        is_nonsmooth = isinstance(self.loss, Kinked)
        n, d = self.dataset.X.shape
        return choose_affordable_center_count(
            ProblemSize(n, d, self.output_count, self.loss.is_quadratic, is_nonsmooth, 1)
        )

    def build_options(self, train_fraction: float | np.ndarray = 1.0) -> FitOptions:
        """Build the options, with each row's weight multiplied by its `train_fraction`."""
        return FitOptions(
            lam=self.lam,
            centers=self.centers,
            sample_weight=self.dataset.loss_weight * train_fraction,
            intercept=self.intercept,
            key=self.seed,
        )

    def run_fit(self, train_fraction: float | np.ndarray = 1.0) -> Solution:
        options = self.build_options(train_fraction)
        dataset = self.dataset
        return fit(
            self.kernel, dataset.X, dataset.y, loss=self.loss, outputs=self.outputs, **options
        )

    def iterate_fold_predictions(self) -> Iterator[FoldPredictions]:
        """Fit without each fold in turn, and yield the predictions.

        Rows are held out by lowering their weights, so these fits reuse the full fit's compilation.
        """
        for held_out_fraction in self.dataset.iterate_folds(self.seed):
            values = np.asarray(self.run_fit(1 - held_out_fraction).predict(self.dataset.X))
            weight = held_out_fraction * self.dataset.loss_weight
            yield FoldPredictions(values.reshape(len(values), -1), weight)

    def compute_held_out_loss(self) -> float:
        """Sum the held-out loss over the folds. It is infinite if a fit does not converge."""
        dataset = self.dataset
        padded_size = get_padded_size(len(dataset))
        total_loss = 0.0
        try:
            for fold in self.iterate_fold_predictions():
                samples = read_samples(
                    self.kernel, dataset.X, dataset.y, self.loss, fold.weight, self.outputs
                )
                row_losses = run_compiled(
                    Samples.compute_losses,
                    samples.pad_rows(padded_size).replace(X=None),
                    pad_rows(fold.values, padded_size),
                    dtype=get_float_dtype(),
                )
                total_loss += np.asarray(row_losses, float).sum()
        except IllPosedError:
            raise
        except ConvergenceError:
            return np.inf
        return total_loss


def tune_by_cross_validation(
    config: FitConfig, *, tune_lam: bool, tune_lengthscale: bool
) -> FitConfig:
    """Scale λ, or else the lengthscales, while the held-out loss on a subsample decreases."""
    subsample = config.dataset.sample_rows(2048 if config.output_count <= 2 else 1024, config.seed)
    subsample_config = config.replace(dataset=subsample, centers=None)

    def apply_grid_step(config: FitConfig, step: int) -> FitConfig:
        if tune_lam:
            return config.replace(lam=config.lam * _GRID_RATIO**step)
        lengthscale = get_lengthscale(config.kernel) * _GRID_RATIO ** (step / 2)
        return config.replace(kernel=replace_lengthscale(config.kernel, lengthscale))

    @functools.cache
    def compute_loss(step: int) -> float:
        return apply_grid_step(subsample_config, step).compute_held_out_loss()

    if not (tune_lam or tune_lengthscale):
        return config
    step = 0
    for direction in (-1, 1):
        while abs(step) < _MAX_GRID_STEPS and compute_loss(step + direction) < compute_loss(step):
            step += direction
    return apply_grid_step(config, step)
