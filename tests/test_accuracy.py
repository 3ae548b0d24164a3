"""The accuracy guarantee, against an independent float64 Newton solve."""

import jax
import numpy as np
import optax
import pytest
import reference
import scipy.linalg
from backend import FLOAT64_PRECISION
from numpy.testing import assert_allclose
from problems import KERNEL, LOSSES, make_points, make_targets, solve_reference
from reference import compute_relative_error
from sklearn.datasets import load_diabetes

import rkhs_jax as rk

LAMS = (1e-6, 1e-4, 1e-2, 10)
KERNELS = {
    "gaussian": (rk.kernels.Gaussian(3.0), lambda A, B: reference.gaussian(A, B, 3)),
    "matern12": (rk.kernels.Matern(2.0, nu=0.5), lambda A, B: reference.matern(A, B, 2, 0.5)),
    "sum": (
        rk.kernels.Matern(3.0, nu=2.5) + 0.5 * rk.kernels.Polynomial(),
        lambda A, B: reference.matern(A, B, 3, 2.5) + 0.5 * (A.astype(float) @ B.T + 1) ** 2,
    ),
}


def assert_fit_is_accurate(name, kernel, gram, X, y, lam, tolerance=2e-3, **options):
    s = rk.fit(kernel, X, y, lam=lam, loss=LOSSES[name].loss, **options)
    centers = np.asarray(s.function.centers) if "centers" in options else None
    basis = np.ones(len(X)) if options.get("intercept") else None
    values, objective = solve_reference(name, X, y, lam, gram, centers, basis=basis)
    assert s.converged
    assert s.predict(X).dtype == X.dtype
    assert compute_relative_error(s.predict(X), values) < tolerance
    assert_allclose(s.objective, objective, rtol=1e-3)
    return s


@pytest.mark.parametrize(
    "name, kernel",
    [
        *((name, "gaussian") for name in LOSSES),
        ("squared", "matern12"),
        ("logistic", "sum"),
        ("huber", "sum"),
    ],
)
def test_default_fits_on_real_data(name, kernel, load_dataset):
    X, y = (part[:150] for part in load_diabetes(return_X_y=True))
    X = (X[:, :8] / X[:, :8].std(0)).astype(np.float32)
    y = (y - y.mean()) / y.std()
    for source in (None, "concrete", "kin40k", "california_housing"):
        X, y = (X, y) if source is None else load_dataset(source, 150)
        for lam in LAMS:
            assert_fit_is_accurate(
                name,
                *KERNELS[kernel],
                X,
                make_targets(name, X, y),
                lam,
                intercept=kernel == "gaussian",
            )


@pytest.mark.parametrize("name", ["squared", "logistic"])
@pytest.mark.slow
def test_matrix_free_solver(name):
    X = make_points(2100)  # Just above the limit for a dense factorization of K.
    y = make_targets(name, X)
    for lam in (1e-1, 1e-5):
        assert_fit_is_accurate(name, KERNEL, None, X, y, lam, intercept=True)


@pytest.mark.slow
def test_matrix_free_softmax():
    X = make_points(1450)
    assert_fit_is_accurate(
        "softmax", KERNEL, None, X, make_targets("softmax", X), 0.05, intercept=True
    )


@pytest.mark.parametrize("n, lam", [(100, 1e-6), (20_000, 1e-3)])
@pytest.mark.slow
def test_default_fits_that_need_float64(n, lam):
    x = np.random.default_rng(0).uniform(0, 5, n).astype(np.float32)
    y = make_targets("squared", x[:, None])
    # Gaussians on this grid span the space to float64's precision.
    grid = np.linspace(-1, 6, 120)
    eigenvalues, vectors = np.linalg.eigh(reference.gaussian(grid, grid))
    keep = eigenvalues > 1e-14 * eigenvalues[-1]
    features = reference.gaussian(x, grid) @ (vectors[:, keep] / np.sqrt(eigenvalues[keep]))
    normal = features.T @ features + lam * np.eye(keep.sum())
    values = features @ scipy.linalg.solve(normal, features.T @ y, assume_a="pos")
    s = rk.fit(rk.kernels.Gaussian(), x, y, lam=lam)
    assert compute_relative_error(s.predict(x), values) < 2e-3
    assert compute_relative_error(jax.jit(lambda s, x: s.predict(x))(s, x), values) < 2e-3
    assert compute_relative_error((3 * s.function - s.function)(x[:100]) / 2, values[:100]) < 2e-3


@pytest.mark.slow
def test_centers_with_streamed_rows():
    X = make_points(150_001, 2)
    y = make_targets("squared", X)
    s = rk.fit(rk.kernels.Matern(nu=0.5), X, y, lam=1.0, centers=450)
    Z = np.asarray(s.function.centers)
    K = reference.matern(X, Z, 1, 0.5)
    values = K @ np.linalg.solve(K.T @ K + reference.matern(Z, Z, 1, 0.5), K.T @ y)
    assert len(np.unique(Z, axis=0)) == 450
    assert compute_relative_error(s.predict(X), values) < 2e-3


@pytest.mark.parametrize(
    "optimizer, name, options",
    [
        (optax.adam(0.05), "logistic", {}),
        (optax.adam(0.05), "squared", {"centers": 30, "precision": "float32"}),
        (optax.sgd(0.1), "poisson", {"intercept": True}),
        (optax.lbfgs(), "softmax", {"centers": 30}),
    ],
)
@pytest.mark.slow
def test_user_optimizer_reaches_minimum(optimizer, name, options):
    X = make_points()
    for lam in (1e-3, 1):
        assert_fit_is_accurate(
            name,
            KERNEL,
            None,
            X,
            make_targets(name, X),
            lam,
            optimizer=optimizer,
            max_steps=4000,
            **options,
        )


def test_only_user_optimizer_updates_weights():
    X = make_points()
    s = rk.fit(KERNEL, X, make_targets("squared", X), lam=1, optimizer=optax.sgd(0.0), throw=False)
    assert not s.converged
    assert not np.any(s.predict(X))


def test_singular_gram_matrices():
    x = np.linspace(0, 5, 200, dtype=np.float32)
    assert (
        compute_relative_error(rk.fit(KERNEL, x, np.sin(x), lam=1e-10).predict(x), np.sin(x)) < 2e-3
    )
    X = np.repeat(make_points(48), 2, 0)
    y = make_targets("squared", X)
    assert_fit_is_accurate("squared", KERNEL, None, X, y, 1e-6)
    s = rk.fit(rk.kernels.Linear(), X, y, lam=0.1, centers=X[:20], precision=FLOAT64_PRECISION)
    assert len(s.function.centers) == 3
    assert (
        compute_relative_error(
            s.predict(X), X @ np.linalg.solve(X.T @ X + 0.1 * np.eye(3), X.T @ y)
        )
        < 1e-5
    )


def test_fit_on_unix_timestamps(load_dataset):
    X, y = (part[:500] for part in load_dataset("bike_hourly"))
    t = X[:, 0]
    hours = (X[:, 0] - X[0, 0]) / 3600
    values = reference.solve_newton(reference.gaussian(hours, hours), y, 0.01).values
    s = rk.fit(rk.kernels.Gaussian(3600), t, y, lam=0.01)
    assert compute_relative_error(s.predict(t), values) < 1e-5
    with pytest.raises(ValueError, match="Column 0.*offset"):
        rk.fit(rk.kernels.Gaussian(3600), t, y, lam=0.01, precision="float32")
