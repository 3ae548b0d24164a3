"""Losses: functions `loss(prediction, target)` of one sample, and pytrees of their parameters."""

from rkhs_jax.losses.base import Loss
from rkhs_jax.losses.classification import Logistic, Softmax, SquaredHinge
from rkhs_jax.losses.kinked import Absolute, EpsilonInsensitive, Hinge, Kink, Kinked, Pinball
from rkhs_jax.losses.regression import Huber, Poisson, Squared

__all__ = [
    "Absolute",
    "EpsilonInsensitive",
    "Hinge",
    "Huber",
    "Kink",
    "Kinked",
    "Logistic",
    "Loss",
    "Pinball",
    "Poisson",
    "Softmax",
    "Squared",
    "SquaredHinge",
]
