"""Small synthetic problems. They have common shapes, so that tests share compilations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import reference

import rkhs_jax as rk

N = 96
KERNEL = rk.kernels.Gaussian(1.25)


class LossCase(NamedTuple):
    loss: rk.losses.Loss
    reference: Callable


LOSSES = {
    "squared": LossCase(rk.losses.Squared(), reference.squared),
    "logistic": LossCase(rk.losses.Logistic(), reference.logistic),
    "poisson": LossCase(rk.losses.Poisson(), reference.poisson),
    "huber": LossCase(rk.losses.Huber(), reference.huber),
    "squared_hinge": LossCase(rk.losses.SquaredHinge(), reference.squared_hinge),
    "softmax": LossCase(rk.losses.Softmax(), reference.cross_entropy),
}


def make_points(n=N, d=3, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d)).astype(np.float32)


def make_targets(name, X, signal=None):
    """Noisy targets for the loss `name`, around `signal` or a smooth function of X."""
    rng = np.random.default_rng(1)
    if signal is None:
        signal = np.sin(2 * X[:, 0]) + 0.5 * X[:, -1] * X[:, 0]
    noisy = signal + 0.3 * rng.normal(size=len(X))
    return {
        "squared": noisy,
        "logistic": noisy > np.median(noisy),
        "poisson": rng.poisson(np.exp(1 + np.clip(signal, -3, 3))),
        "huber": 3 * noisy + rng.standard_t(2, len(X)),
        "squared_hinge": np.sign(noisy - np.median(noisy) + 1e-9),
        "softmax": np.digitize(noisy, np.quantile(noisy, [0.3, 0.7])),
    }[name].astype(np.float32)


def solve_reference(name, X, y, lam, gram=None, centers=None, **options):
    """The reference `Minimum` for the loss `name`. `gram` defaults to that of `KERNEL`."""
    gram = gram or (lambda A, B: reference.gaussian(A, B, 1.25))
    if centers is not None:
        options["K_centers"] = gram(centers, centers)
    if name == "softmax":
        options["outputs"] = 3
    return reference.solve_newton(
        gram(X, X if centers is None else centers), y, lam, LOSSES[name].reference, **options
    )
