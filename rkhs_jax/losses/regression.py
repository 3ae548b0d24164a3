"""Smooth losses for real targets and counts."""

from typing import override

import jax
import jax.numpy as jnp
import optax

from rkhs_jax._runtime.pytree import positive
from rkhs_jax._runtime.types import Scalar
from rkhs_jax.losses.base import COUNTS, Loss


class Squared(Loss):
    """L(f, y) = (f − y)², without a factor of ½.

    Example:
        >>> float(rk.losses.Squared()(3.0, 1.0))
        4.0
    """

    is_convex = is_separable = is_quadratic = True

    @override
    def __call__(self, prediction: Scalar, target: Scalar) -> jax.Array:
        return jnp.square(prediction - target)


class Huber(Loss):
    """L(f, y) = ½ (f − y)² if |f − y| ≤ delta, and delta (|f − y| − ½ delta) otherwise.

    Args:
        delta: Positive. The size of the residual at which the loss becomes linear.

    Example:
        >>> float(rk.losses.Huber(delta=1.0)(3.0, 1.0))
        1.5
    """

    delta: Scalar = positive(default=1.0)
    is_convex = is_separable = True

    @override
    def __call__(self, prediction: Scalar, target: Scalar) -> jax.Array:
        return optax.losses.huber_loss(jnp.asarray(prediction - target), delta=self.delta)


class Poisson(Loss):
    """L(f, y) = exp(f) − y f for counts y ≥ 0. The fitted f is the log of the expected count.

    Example:
        >>> float(rk.losses.Poisson()(0.0, 2.0))
        1.0
    """

    is_convex = is_separable = True
    target_domain = COUNTS

    @override
    def __call__(self, prediction: Scalar, target: Scalar) -> jax.Array:
        return jnp.exp(prediction) - target * prediction
