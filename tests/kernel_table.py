"""Every kernel, with a reference formula for its Gram matrix and a map into its domain."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import reference
from numpy.testing import assert_allclose
from scipy.special import xlogy
from sklearn.gaussian_process import kernels as sk
from sklearn.metrics import pairwise

from rkhs_jax.kernels import (
    Categorical,
    ChiSquared,
    Constant,
    Cosine,
    CubicSpline,
    Custom,
    Gaussian,
    Geographic,
    Laplacian,
    Linear,
    Matern,
    Normalized,
    OnColumns,
    Periodic,
    Polynomial,
    Precomputed,
    RationalQuadratic,
    SpectralMixture,
    ThinPlate,
    Warped,
)


def assert_close(actual, expected, tolerance):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@dataclasses.dataclass
class Case:
    kernel: Callable
    formula: Callable  # From two float64 or integer arrays of points to the Gram matrix.
    to_domain: Callable = lambda X: X  # From a real matrix to points in the domain.
    has_high_dimensional_path: bool = True  # Whether many features select another code path.


def cauchy(x, z):
    return 1 / (1 + jnp.sum((x - z) ** 2))


def cauchy_gram(X, Z):
    return 1 / (1 + reference.compute_distances(X, Z, 1) ** 2)


def periodic_gram(X, Z):
    parts = [sk.ExpSineSquared(1.5, 2.5)(X[:, [i]], Z[:, [i]]) for i in range(X.shape[1])]
    return np.prod(parts, 0)


def composite_gram(X, Z):
    return 2 * (sk.RBF(2)(X, Z) + 0.5 * X @ Z.T) * sk.Matern(3, nu=2.5)(X, Z) + cauchy_gram(X, Z)


def spectral_gram(X, Z, *parameters):
    return sum(
        amplitude * sk.RBF(scale)(X, Z) * np.cos(2 * np.pi * frequency * (X[:, None] - Z)).prod(2)
        for amplitude, scale, frequency in zip(*parameters, strict=True)
    )


def geographic_gram(X, Z, chordal_gram):
    def to_cartesian(coordinates):
        lat, lon = np.radians(coordinates).T
        return 6371 * np.c_[np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]

    return chordal_gram(to_cartesian(X), to_cartesian(Z))


def normalized_gram(X, Z):
    return pairwise.cosine_similarity(X, Z) ** 3


def cubic_gram(x, z):
    """∫ (|x| − t)₊ (|z| − t)₊ dt over t > 0, by Simpson's rule, which is exact for it."""
    a = np.abs(x)[:, None]
    b = np.abs(z)
    end = np.minimum(a, b)
    return (x[:, None] * z > 0) * end / 6 * (a * b + 4 * (a - end / 2) * (b - end / 2))


def thin_plate_gram(X, Z):
    def subtract_interpolant(points):
        lagrange = np.c_[1 - points.sum(1), points]
        return np.vstack([points, np.eye(3, 2, -1)]), np.c_[np.eye(len(points)), -lagrange]

    A, P = subtract_interpolant(X)
    B, Q = subtract_interpolant(Z)
    r = reference.compute_distances(A, B, 1)
    return P @ xlogy(r * r, r) @ Q.T


def zero_second_row(X):
    return X * (np.arange(len(X)) != 1)[:, None]


def make_matern_case(nu, **options):
    def formula(X, Z):  # For a general ν, scikit-learn changes a distance of 0 to 2e-16.
        return np.where(reference.compute_distances(X, Z, 1) == 0, 1, sk.Matern(2, nu=nu)(X, Z))

    return Case(Matern(2.0, nu=nu), formula, **options)


MIXTURE_PARAMETERS = [1, 0.5], [2, 3], [0.125, 0.25]
PRECOMPUTED_GRAM = np.minimum.outer(*[np.arange(1, 41, dtype=np.float32)] * 2) / 8
SINGLE_PATH = {"has_high_dimensional_path": False}

CASES = {
    "gaussian": Case(Gaussian(2.0), sk.RBF(2)),
    "matern12": make_matern_case(0.5),
    "matern32": make_matern_case(1.5),
    "matern52": make_matern_case(2.5, **SINGLE_PATH),
    "matern0.3": make_matern_case(0.3, **SINGLE_PATH),
    "matern3.2": make_matern_case(3.2, **SINGLE_PATH),
    "rational": Case(RationalQuadratic(2.0, alpha=0.75), sk.RationalQuadratic(2, 0.75)),
    "laplacian": Case(Laplacian(4.0), lambda X, Z: pairwise.laplacian_kernel(X, Z, 0.25)),
    "periodic": Case(Periodic(1.5, period=2.5), periodic_gram),
    "spectral": Case(
        SpectralMixture(*MIXTURE_PARAMETERS), lambda X, Z: spectral_gram(X, Z, *MIXTURE_PARAMETERS)
    ),
    "constant": Case(Constant(2.0), sk.ConstantKernel(2), **SINGLE_PATH),
    "linear": Case(Linear(), lambda X, Z: X @ Z.T, **SINGLE_PATH),
    "polynomial": Case(
        Polynomial(degree=3, offset=0.5), lambda X, Z: (X @ Z.T + 0.5) ** 3, **SINGLE_PATH
    ),
    "cosine": Case(Cosine(), pairwise.cosine_similarity, zero_second_row, **SINGLE_PATH),
    "chi_squared": Case(
        ChiSquared(0.5), lambda X, Z: pairwise.chi2_kernel(X, Z, 0.5), lambda X: np.maximum(X, 0)
    ),
    "geographic": Case(
        Geographic(5000.0, nu=1.5),
        lambda X, Z: geographic_gram(X, Z, sk.Matern(5000, nu=1.5)),
        lambda X: np.tanh(X[:, :2]) * [90, 270] + [0, 90],
        **SINGLE_PATH,
    ),
    "categorical": Case(
        Categorical(),
        lambda X, Z: 1.0 * (X[:, None] == Z).all(2),
        lambda X: np.rint(X).astype(np.int32),
    ),
    "precomputed": Case(
        Precomputed(PRECOMPUTED_GRAM),
        lambda X, Z: PRECOMPUTED_GRAM[np.ix_(X, Z)].astype(float),
        lambda X: (1e3 * X[:, 0]).astype(np.int32) % len(PRECOMPUTED_GRAM),
        **SINGLE_PATH,
    ),
    "cubic": Case(CubicSpline(), cubic_gram, lambda X: X[:, 0], **SINGLE_PATH),
    "thin_plate": Case(ThinPlate(), thin_plate_gram, lambda X: X[:, :2], **SINGLE_PATH),
    "function": Case(cauchy, cauchy_gram, **SINGLE_PATH),
    "custom": Case(
        Custom(lambda p, x, z: p["a"] * cauchy(x, z), {"a": 3.0}),
        lambda X, Z: 3 * cauchy_gram(X, Z),
        **SINGLE_PATH,
    ),
    "blocks": Case(
        Custom(lambda p, X, Z: (p + X @ Z.T) ** 2, 0.5, blocks=True),
        lambda X, Z: (0.5 + X @ Z.T) ** 2,
        **SINGLE_PATH,
    ),
    "warped": Case(
        Warped(Gaussian(2.0), lambda p, x: jnp.tanh(p * x), 0.5),
        lambda X, Z: sk.RBF(2)(np.tanh(X / 2), np.tanh(Z / 2)),
    ),
    "columns": Case(
        OnColumns(Gaussian([2, 4]), [-1, 0]) ** 2 + OnColumns(cauchy, 1) + 2.0,
        lambda X, Z: (
            sk.RBF([2, 4])(X[:, [-1, 0]], Z[:, [-1, 0]]) ** 2 + cauchy_gram(X[:, 1], Z[:, 1]) + 2
        ),
        **SINGLE_PATH,
    ),
    "normalized": Case(Normalized(Linear() ** 3), normalized_gram, zero_second_row, **SINGLE_PATH),
    "composite": Case(
        2 * (Gaussian(2.0) + 0.5 * Linear()) * Matern(3.0, nu=2.5) + cauchy, composite_gram
    ),
}
