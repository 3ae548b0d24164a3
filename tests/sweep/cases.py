"""The cases. A program is compiled once; its seeds vary the data, λ and the lengthscale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import reference
from optimum import EXTENDED, Kinks
from scipy.special import expit, xlogy

import rkhs_jax as rk

K = rk.kernels
L = rk.losses


class KernelCase(NamedTuple):
    build: Callable  # From a lengthscale to the kernel under test.
    gram: Callable  # From (X, Z, scale) to the reference matrix.


def _sum_features(X, Z, term):
    return sum(
        term(x[:, None].astype(EXTENDED), z.astype(EXTENDED)) for x, z in zip(X.T, Z.T, strict=True)
    )


def _r2(X, Z, scale):
    return _sum_features(X, Z, lambda x, z: (x - z) ** 2) / EXTENDED(scale) ** 2


def _make_matern_case(nu, polynomial):
    def gram(X, Z, scale):
        a = np.sqrt(2 * nu * _r2(X, Z, scale))
        return polynomial(a) * np.exp(-a)

    return KernelCase(lambda scale: K.Matern(scale, nu=nu), gram)


def _gaussian(X, Z, scale):
    return np.exp(-_r2(X, Z, scale) / 2)


def _periodic(X, Z, scale):
    total = _sum_features(X, Z, lambda x, z: np.sin(np.pi * (x - z) / 3) ** 2)
    return np.exp(-2 * total / EXTENDED(scale) ** 2)


def _dot(X, Z):
    return _sum_features(X, Z, np.multiply)


def _make_cauchy_kernel(scale):
    scale = np.ones(1, np.float32) * scale  # An array, so that a new value does not recompile.
    return lambda x, z: 1 / (1 + jnp.sum(((x - z) / scale) ** 2))


KERNELS = {
    "gaussian": KernelCase(K.Gaussian, _gaussian),
    "matern 1/2": _make_matern_case(0.5, lambda a: 1),
    "matern 3/2": _make_matern_case(1.5, lambda a: 1 + a),
    "matern 5/2": _make_matern_case(2.5, lambda a: 1 + a + a * a / 3),
    "rational": KernelCase(
        lambda scale: K.RationalQuadratic(scale, 2.0),
        lambda X, Z, scale: (1 + _r2(X, Z, scale) / 4) ** -2,
    ),
    "periodic": KernelCase(lambda scale: K.Periodic(scale, 3.0), _periodic),
    "linear": KernelCase(lambda scale: K.Linear(), lambda X, Z, scale: _dot(X, Z)),
    "polynomial": KernelCase(
        lambda scale: K.Polynomial(degree=2, offset=1.0),
        lambda X, Z, scale: (_dot(X, Z) + 1) ** 2,
    ),
    "sum": KernelCase(
        lambda scale: 2.0 * K.Gaussian(scale) + K.Linear(),
        lambda X, Z, scale: 2 * _gaussian(X, Z, scale) + _dot(X, Z),
    ),
    "function": KernelCase(_make_cauchy_kernel, lambda X, Z, scale: 1 / (1 + _r2(X, Z, scale))),
    "warped": KernelCase(
        lambda scale: K.Warped(K.Gaussian(scale), lambda a, x: jnp.arcsinh(a * x), 2.0),
        lambda X, Z, scale: _gaussian(*(np.arcsinh(2 * A.astype(EXTENDED)) for A in (X, Z)), scale),
    ),
}


def _pseudo_huber(f, y):
    root = np.sqrt(1 + (f - y) ** 2)
    return reference.LossTerms(root - 1, (f - y) / root, root**-3)


class LossCase(NamedTuple):
    loss: Callable  # The loss under test.
    target_kind: str
    smooth: Callable | None = None  # For a smooth loss: from (f, y) to the reference `LossTerms`.
    kinks: Callable | None = None  # For a non-smooth loss: from y to a list of `Kinks`.
    lower_bound: Callable = np.zeros_like  # From y to the infimum of each term.


LOSSES = {
    "squared": LossCase(L.Squared(), "real", reference.squared),
    "two-output squared": LossCase(L.Squared(), "two outputs", reference.squared),
    "huber": LossCase(L.Huber(), "real", reference.huber),
    "user-defined": LossCase(lambda f, t: jnp.sqrt(1 + (f - t) ** 2) - 1, "real", _pseudo_huber),
    "logistic": LossCase(L.Logistic(), "binary", reference.logistic),
    "optax": LossCase(optax.losses.sigmoid_binary_cross_entropy, "binary", reference.logistic),
    "squared hinge": LossCase(L.SquaredHinge(), "binary", reference.squared_hinge),
    "softmax": LossCase(L.Softmax(), "classes", reference.cross_entropy),
    "poisson": LossCase(
        L.Poisson(), "counts", reference.poisson, lower_bound=lambda y: y - xlogy(y, y)
    ),
    "hinge": LossCase(L.Hinge(), "binary", kinks=lambda y: [Kinks(2 * y - 1, -y, 1 - y)]),
    "absolute": LossCase(L.Absolute(), "real", kinks=lambda y: [Kinks(y, -1, 1)]),
    "pinball": LossCase(L.Pinball(0.875), "real", kinks=lambda y: [Kinks(y, -0.875, 0.125)]),
    "epsilon": LossCase(
        L.EpsilonInsensitive(0.125),
        "real",
        kinks=lambda y: [Kinks(y - 0.125, -1, 0), Kinks(y + 0.125, 0, 1)],
    ),
}


class Shape(NamedTuple):
    rows: int
    features: int


OPTIMIZERS = {"lbfgs": optax.lbfgs(), "adam": optax.adam(0.05)}
METHODS = "exact", "exact", "warm start", "selected centers", "given centers", *OPTIMIZERS
SHAPES = {
    "small": Shape(96, 3),
    "one row": Shape(1, 3),
    "high-dimensional": Shape(32, 200),
    "medium": Shape(1001, 2),
    "matrix-free": Shape(2300, 4),
    "streamed": Shape(140_000, 2),
}


class Program(NamedTuple):
    kernel: str
    loss: str
    method: str
    shape: str
    precision: str  # As in `fit`, or "x64" for float64 inputs under `jax_enable_x64`.
    intercept: bool
    jit: bool
    grad: bool


def draw_program(number):
    """Kernels and losses cycle, with coprime periods. The other fields are random."""
    rng = np.random.default_rng(number)
    kernel = list(KERNELS)[number % len(KERNELS)]
    loss = list(LOSSES)[number % len(LOSSES)]
    shape = str(rng.choice(list(SHAPES), p=[0.56, 0.06, 0.14, 0.1, 0.09, 0.05]))
    method = str(rng.choice(METHODS))
    if shape == "matrix-free":
        method = "exact"
    if shape == "streamed" or (shape == "medium" and method in OPTIMIZERS):
        method = "selected centers"
    if SHAPES[shape].rows > 1000:  # These combinations are too slow for the reference.
        if LOSSES[loss].kinks and (shape != "medium" or loss == "epsilon"):
            shape = "small"
        elif loss == "softmax" and shape == "matrix-free":
            shape = "medium"
    precision = str(rng.choice(["auto", "float32", "float64", "x64"], p=[0.5, 0.25, 0.05, 0.2]))
    # With one row, the intercept of a classification or Poisson loss is unbounded.
    bounded = shape != "one row" or LOSSES[loss].target_kind in ("real", "two outputs")
    intercept = bounded and rng.random() < 0.5
    jit = rng.random() < 0.25
    grad = rng.random() < 0.4 and SHAPES[shape].rows < 1000 and not LOSSES[loss].kinks
    return Program(kernel, loss, method, shape, precision, bool(intercept), jit, grad)


class DataVariant(NamedTuple):
    points: str
    targets: str
    weights: str


VARIANTS = (
    ("normal", "duplicate rows", "outliers", "constant column", "clusters", "offset"),
    ("noisy", "noise-free", "extreme"),
    ("unweighted", "weighted"),
)


@dataclass
class Case:
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    centers: np.ndarray
    lam: float
    lengthscale: float
    variant: DataVariant


def draw_case(program, seed):
    rng = np.random.default_rng(seed)
    n, d = SHAPES[program.shape]
    variant = DataVariant(*(str(rng.choice(choices)) for choices in VARIANTS))
    X = rng.normal(size=(n, d)) / np.sqrt(d)
    if variant.points == "duplicate rows":
        X = X[rng.integers(max(n // 3, 1), size=n)]
    signal = np.sin(3 * X[:, 0]) + 2 * X[:, 1] * X[:, 0] + X.sum(1)
    if variant.points == "outliers":
        X[rng.integers(n, size=2)] *= 300
    if variant.points == "constant column":
        X[:, 1] = 5
    if variant.points == "clusters":
        X = X / 100 + np.sign(X)
    X += 30 * (variant.points == "offset")
    y = _draw_targets(LOSSES[program.loss].target_kind, signal, variant.targets, rng)
    weight = np.ones(n)
    if variant.weights == "weighted":
        weight = rng.lognormal(size=n) * (rng.random(n) < 0.9)
        weight[[y.reshape(n, -1)[:, 0].argmin(), y.reshape(n, -1)[:, 0].argmax()]] = 1
        weight[np.argmax(y.reshape(n, -1)[:, 0] == 1)] = 1  # Every class keeps a row.
    centers = X[rng.integers(n, size=24)] + 0.1 * rng.normal(size=(24, d)) / np.sqrt(d)
    lam = 10 ** rng.uniform(-8, 4)
    lengthscale = 10 ** rng.choice([rng.uniform(-3, 3), rng.uniform(-1, 1)])
    # Round to float32, so that the library and the reference solve the same problem.
    dtype = np.float64 if program.precision == "x64" else np.float32
    arrays = (np.float32(a).astype(dtype) for a in (X, y, weight, centers))
    return Case(*arrays, float(np.float32(lam)), float(np.float32(lengthscale)), variant)


def _draw_targets(kind, signal, variant, rng):
    """Noise-free classes are separable. An extreme class has 0.1% of the rows, or one row."""
    n = len(signal)
    noisy = signal + (variant != "noise-free") * 0.3 * rng.normal(size=n)
    rank = np.argsort(np.argsort(noisy + 1e-9 * rng.normal(size=n)))
    minority_count = max(n // 1000, 1)
    if kind == "binary":
        return rank >= (n - minority_count if variant == "extreme" else n // 2)
    if kind == "classes":
        return np.digitize(rank, [minority_count if variant == "extreme" else n // 3, 2 * n // 3])
    if kind == "counts":
        counts = rng.poisson(expit(noisy) * (2e6 if variant == "extreme" else 5))
        return counts + (rank == n - 1)
    if variant == "extreme":
        noisy = rng.choice([noisy + 1000, noisy * 1e4, noisy + 1000 * (rank % 40 == 7)])
    return np.stack([noisy, signal**2], 1) if kind == "two outputs" else noisy
