"""Independent float64 reference implementations, in NumPy and SciPy only."""

from typing import NamedTuple

import numpy as np
import optimum
from scipy.spatial.distance import cdist
from scipy.special import expit, logsumexp, softmax


class LossTerms(NamedTuple):
    """A loss and its derivatives in f, at (f, y) of shape (n, c)."""

    value: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray  # Of shape (n, c), or (n, c, c) if the loss couples the outputs.


class Minimum(NamedTuple):
    values: np.ndarray  # Of the minimizer, at the data.
    objective: float


def as_matrix(X):
    X = np.asarray(X, np.float64)
    return X.reshape(len(X), -1)


def compute_distances(X, Z, lengthscale):
    return cdist(as_matrix(X) / lengthscale, as_matrix(Z) / lengthscale)


def gaussian(X, Z, lengthscale=1.0):
    return np.exp(-0.5 * compute_distances(X, Z, lengthscale) ** 2)


def matern(X, Z, lengthscale=1.0, nu=1.5):
    a = np.sqrt(2 * nu) * compute_distances(X, Z, lengthscale)
    return {0.5: 1, 1.5: 1 + a, 2.5: 1 + a + a * a / 3}[nu] * np.exp(-a)


def squared(f, y):
    return LossTerms((f - y) ** 2, 2 * (f - y), np.full(f.shape, 2.0))


def logistic(f, y):
    sign = np.where(y > 0, 1.0, -1.0)
    return LossTerms(np.logaddexp(0, -sign * f), -sign * expit(-sign * f), expit(f) * expit(-f))


def poisson(f, y):
    with np.errstate(over="ignore"):
        return LossTerms(np.exp(f) - y * f, np.exp(f) - y, np.exp(f))


def huber(f, y, delta=1.0):
    r = f - y
    gradient = np.clip(f - y, -delta, delta)
    return LossTerms(gradient * (r - gradient / 2), gradient, 1.0 * (np.abs(r) <= delta))


def squared_hinge(f, y):
    sign = np.where(y > 0, 1.0, -1.0)
    slack = np.maximum(1 - sign * f, 0)
    return LossTerms(slack**2, -2 * sign * slack, 2.0 * (slack > 0))


def cross_entropy(f, y):
    p = softmax(f, axis=1)
    one_hot = np.arange(f.shape[1]) == y
    value = logsumexp(f, axis=1, keepdims=True) - f[one_hot][:, None]
    curvature = p[:, :, None] * (np.eye(f.shape[1]) - p[:, None, :])
    return LossTerms(value, p - one_hot, curvature)


def solve_newton(K, y, lam, loss=squared, *, K_centers=None, weight=None, basis=None, outputs=None):
    """Minimize the regularized objective. K is K(X, X), or K(X, centers) with `K_centers`."""
    n = len(K)
    shape = np.shape(y) if outputs is None else (len(K), outputs)
    model = optimum.Model(
        A=K if K_centers is None else optimum.whiten_features(K, K_centers),
        exact=K_centers is None,
        basis=np.ones((n, 0)) if basis is None else np.linalg.qr(as_matrix(basis)).Q,
        weight=np.ones((n, 1)) if weight is None else as_matrix(weight),
        lam=lam,
    )
    with np.errstate(all="ignore"):
        result = optimum.minimize_smooth(model, loss, as_matrix(y), np.zeros(shape).reshape(n, -1))
    tolerance = 1e-7 * np.abs(result.values).max()
    assert result.error_estimate <= tolerance, "The reference solver did not converge."
    return Minimum(result.values.astype(float).reshape(shape), float(result.objective))


def compute_relative_error(actual, expected):
    """The RMS error relative to the standard deviation, as the accuracy guarantee defines it."""
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    scale = max(expected.std(), 0.01 * np.sqrt(np.mean(expected**2)))
    return np.sqrt(np.mean((actual - expected) ** 2)) / scale
