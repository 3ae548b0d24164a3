"""Smooth losses for class labels."""

from typing import override

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.types import Scalar
from rkhs_jax.losses.base import BINARY_LABELS, CLASS_INDICES, Loss


def _compute_margin(prediction: Scalar, label: Scalar) -> jax.Array:
    """Compute y f, with the label 0 treated as −1."""
    return jnp.where(label > 0, prediction, -prediction)


class Logistic(Loss):
    """L(f, y) = log(1 + exp(−y f)) for labels 0/1 or ±1. The fitted f is the log-odds.

    The label 0 is treated as −1.

    Example:
        >>> round(float(rk.losses.Logistic()(0.0, 1)), 3)
        0.693
    """

    is_convex = is_separable = True
    target_domain = BINARY_LABELS

    @override
    def __call__(self, prediction: Scalar, target: Scalar) -> jax.Array:
        return jax.nn.softplus(-_compute_margin(prediction, target))


class SquaredHinge(Loss):
    """L(f, y) = max(0, 1 − y f)² for labels 0/1 or ±1.

    The label 0 is treated as −1.

    Example:
        >>> float(rk.losses.SquaredHinge()(0.5, 1))
        0.25
    """

    is_convex = is_separable = True
    target_domain = BINARY_LABELS

    @override
    def __call__(self, prediction: Scalar, target: Scalar) -> jax.Array:
        return jnp.square(jax.nn.relu(1 - _compute_margin(prediction, target)))


class Softmax(Loss):
    """L(f, y) = log Σ exp(f) − f[y] for integer labels 0, 1, ... f has one output per class.

    Example:
        >>> round(float(rk.losses.Softmax()(jnp.zeros(3), 2)), 3)
        1.099
    """

    is_convex = True
    target_domain = CLASS_INDICES

    @override
    def __call__(self, prediction: Scalar, target: Scalar) -> jax.Array:
        logits = jnp.asarray(prediction)
        one_hot = jnp.arange(logits.shape[-1]) == jnp.asarray(target)[..., None]
        # Subtracting f[y] first keeps the derivatives accurate when its probability is near 1.
        return jax.nn.logsumexp(logits - jnp.sum(logits * one_hot, -1, keepdims=True), -1)
