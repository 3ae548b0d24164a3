"""Calibration of classifier scores that are not log-odds."""

import functools

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from rkhs_jax.sklearn.fit_config import FitConfig
from rkhs_jax.sklearn.scaling import Scaler


def to_class_scores(values: np.ndarray) -> np.ndarray:
    """Convert outputs to one score per class. A single output f becomes the scores (0, f)."""
    values = values.reshape(len(values), -1)
    return values if values.shape[1] > 1 else np.hstack([np.zeros_like(values), values])


class TemperatureScaling:
    """One positive factor on all scores, so that the most probable class is the predicted one.

    The factor requires cross-validation, so it is computed on first use.
    """

    def __init__(self, config: FitConfig, target_scaler: Scaler) -> None:
        self.config = config
        self.target_scaler = target_scaler

    @functools.cached_property
    def inverse_temperature(self) -> float:
        """The factor that minimizes the held-out cross-entropy."""
        folds = list(self.config.iterate_fold_predictions())
        if not folds:
            return 2.0  # The derivative of the log-odds with respect to 2p − 1, at p = ½.
        dataset = self.config.dataset
        values = np.concatenate([fold.values[fold.weight > 0] for fold in folds])
        weight = np.concatenate([fold.weight[fold.weight > 0] for fold in folds])
        class_index = np.concatenate([dataset.class_index[fold.weight > 0] for fold in folds])
        scores = to_class_scores(self.target_scaler.inverse_transform(values))
        n, class_count = scores.shape
        # Laplace smoothing, so that a few correct predictions do not give probabilities of 0 and 1.
        targets = (n * np.eye(class_count)[class_index] + 1) / (n + class_count)
        targets *= weight[:, None]

        def compute_cross_entropy(log_factor: float) -> float:
            return -np.sum(targets * log_softmax(np.exp(log_factor) * scores, 1))

        return float(np.exp(minimize_scalar(compute_cross_entropy, bounds=(-5, 8)).x))
