"""Standardization of features and targets, in float64."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from rkhs_jax.losses import Absolute, EpsilonInsensitive, Huber, Loss, Pinball, Squared

# The losses that are homogeneous functions of f − y: L(f, y) = s^degree · L(f/s, y/s), where the
# loss on the right has its threshold parameter, if any, divided by s.
_HOMOGENEITY_DEGREES = {Squared: 2, Huber: 2, Absolute: 1, Pinball: 1, EpsilonInsensitive: 1}
_THRESHOLD_PARAMETERS = {Huber: "delta", EpsilonInsensitive: "epsilon"}


@dataclasses.dataclass(frozen=True)
class Scaler:
    """The affine map from a value v to (v − offset)/scale."""

    offset: float | np.ndarray = 0.0
    scale: float | np.ndarray = 1.0

    def transform(self, values: np.ndarray) -> np.ndarray:
        return (values - self.offset) / self.scale

    def inverse_transform(self, values: ArrayLike) -> np.ndarray:
        return np.asarray(values, float) * self.scale + self.offset


def _compute_rms_deviation(
    values: np.ndarray, offset: float | np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Compute the weighted RMS of values − offset, or 0 where that is only rounding error."""
    deviation = np.sqrt(np.average((values - offset) ** 2, 0, weight))
    return np.where(deviation > 1e-15 * np.abs(offset), deviation, 0)


def _compute_mean(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Compute the weighted mean of each column, without rounding error for a constant column."""
    return values[0] + np.average(values - values[0].astype(float), 0, weight)


def fit_feature_scaler(X: np.ndarray, weight: np.ndarray, per_feature: bool) -> Scaler:
    """Scale to a variance of 1, `per_feature` or on average. A constant feature maps to 0."""
    std = _compute_rms_deviation(X, _compute_mean(X, weight), weight)
    pooled_std = np.sqrt(np.mean(std[std > 0] ** 2)) if std.any() else 1
    # The offset is the median. An outlier would shift the mean, and so cost the other rows digits.
    return Scaler(np.median(X, 0), np.where(std > 0, std if per_feature else pooled_std, np.inf))


def compute_alternative_scales(X: np.ndarray) -> list[np.ndarray]:
    """Compute the ranges and the median nonzero magnitudes of the standardized features X.

    Each of the two is returned only if some entry is far from 1. Division by the standard deviation
    inflates a feature that is rarely nonzero, such as a border pixel, and shrinks one that has an
    outlier.
    """
    ranges = np.ptp(X, axis=0)
    magnitudes = np.sort(np.abs(X[:: len(X) // 4096 + 1]), 0)
    median_indices = (len(magnitudes) - 1 + np.sum(magnitudes == 0, 0)) // 2
    medians = magnitudes[median_indices, np.arange(len(ranges))]
    candidates = [ranges * np.sqrt(np.mean(ranges[ranges > 0] ** -2.0)), 1.5 * medians]
    scales = [np.where(scale > 0, scale, 1) for scale in candidates]
    return [scale for scale in scales if np.abs(np.log(scale)).max() > 0.7]


def fit_target_scaler(
    y: np.ndarray, weight: np.ndarray, loss: Loss, intercept: bool, per_target: bool = True
) -> Scaler:
    """Scale y so that `rescale_loss` and `get_lam_factor` give an equivalent problem.

    `per_target` allows a scale for each target, which is valid if λ may differ between targets.
    """
    if type(loss) not in _HOMOGENEITY_DEGREES:
        return Scaler()
    if type(loss) is Squared:  # λ is dimensionless, so each target can always have its own scale.
        offset = _compute_mean(y, weight) if intercept else 0.0
        scale = _compute_rms_deviation(y, offset, weight)
    else:
        offset = np.median(y, 0) if intercept else 0.0
        deviations = np.ma.masked_equal(np.abs(y - offset), 0)
        scale = np.ma.filled(np.ma.median(deviations, 0 if per_target else None), 0)
    return Scaler(offset, np.where(scale > 0, scale, 1))


def rescale_loss(scaler: Scaler, loss: Loss) -> Loss:
    """Convert the loss's threshold parameter, if it has one, to standardized units."""
    if (name := _THRESHOLD_PARAMETERS.get(type(loss))) is None:
        return loss
    threshold = np.asarray(getattr(loss, name), float) / scaler.scale
    return type(loss)(threshold)  # type: ignore[call-arg]


def get_lam_factor(scaler: Scaler, loss: Loss) -> float | np.ndarray:
    """Return the factor that converts the user's λ to standardized units."""
    return np.asarray(scaler.scale)[()] if _HOMOGENEITY_DEGREES.get(type(loss)) == 1 else 1.0
