"""Non-smooth losses, against LIBSVM and SciPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from problems import KERNEL, N, make_points, make_targets
from scipy.optimize import lsq_linear
from sklearn.metrics import mean_pinball_loss
from sklearn.svm import SVC, SVR

import rkhs_jax as rk
from rkhs_jax.losses import Absolute, EpsilonInsensitive, Hinge, Kink, Pinball

X = make_points()
X_TEST = make_points(seed=5)
Y = make_targets("squared", X)
LABELS = make_targets("logistic", X)
QUANTILES = np.array([0.1, 0.5, 0.9])
ADAM = optax.adam(0.05)


def gram(A, B):
    return reference.gaussian(A, B, 1.25)


def hinge(f, y):
    return np.maximum(0, 1 - (2 * y - 1) * f)


def epsilon_insensitive(f, y):
    return np.maximum(0, np.abs(f - y) - 0.125)


def compute_objective(s, terms, y, lam, weight=1, X=X):
    """The objective at the solution's predictions."""
    f = s.function
    values = np.asarray(s.predict(X), float)
    w = np.asarray(f.weights, float) + (
        0 if f.remainder is None else np.asarray(f.remainder.weights)
    )
    penalty = np.sum(w * (gram(f.centers, f.centers) @ w))
    return np.sum(weight * terms(values, y)) + lam * penalty


class SvmResult(NamedTuple):
    objective: float
    values: np.ndarray


def solve_libsvm(K, y, lam, weight=None):
    """LIBSVM's minimum of the objective with an intercept, and its fitted values."""
    is_binary = set(y) == {0, 1}
    model = SVC() if is_binary else SVR(epsilon=0.125)
    model.set_params(kernel="precomputed", C=0.5 / lam, tol=1e-7).fit(K, y, sample_weight=weight)
    w = model.dual_coef_[0]
    support = model.support_
    values = K[:, support] @ w + model.intercept_
    terms = (hinge if is_binary else epsilon_insensitive)(values, y) * (
        1 if weight is None else weight
    )
    return SvmResult(terms.sum() + lam * w @ K[np.ix_(support, support)] @ w, values)


@pytest.mark.parametrize("lam", [1e3, 1.0, 1e-3])
@pytest.mark.parametrize(
    ("loss", "terms", "y"),
    [(Hinge(), hinge, LABELS), (EpsilonInsensitive(0.125), epsilon_insensitive, Y)],
)
def test_fit_matches_svc_and_svr(loss, terms, y, lam):
    weight = np.random.default_rng(0).uniform(0.5, 2, N).astype(np.float32)
    s = rk.fit(KERNEL, X, y, lam=lam, loss=loss, intercept=True, sample_weight=weight)
    minimum, values = solve_libsvm(gram(X, X), y, lam, weight)
    assert_allclose([compute_objective(s, terms, y, lam, weight), s.objective], minimum, rtol=1e-3)
    assert np.std(s.predict(X) - values) < 0.03 * values.std()


@pytest.mark.parametrize("lam", [1.0, 1e-3])
@pytest.mark.parametrize("method", ["null space", "centers", "adam"])
def test_every_method_reaches_minimum(method, lam):
    K = gram(X, X)
    options = {"intercept": True, "optimizer": ADAM}
    if method == "null space":
        options = {"null_space": lambda x: 1.0}
    if method == "centers":
        options = {"intercept": True, "centers": X[:20]}
        K = K[:, :20] @ np.linalg.solve(K[:20, :20], K[:20])
    s = rk.fit(KERNEL, X, LABELS, lam=lam, loss=Hinge(), **options)
    assert_allclose(
        compute_objective(s, hinge, LABELS, lam), solve_libsvm(K, LABELS, lam).objective, rtol=1e-3
    )


def compute_pinball_minimum(y, quantile, lam):
    """The dual is a bounded least squares problem."""
    upper = np.linalg.cholesky(gram(X, X)).T
    bounds = (quantile - 1) / (2 * lam), quantile / (2 * lam)
    w = lsq_linear(upper, np.linalg.solve(upper.T, y), bounds, "bvls", 1e-14, max_iter=9999).x
    return lam * (2 * y @ w - np.sum((upper @ w) ** 2))


@given(st.integers(-8, 3), st.integers(-4, 4))
@pytest.mark.slow
def test_multiple_quantiles_for_any_lam_and_units(power, units):
    y = Y * np.float32(10.0**units)
    lam = 10.0 ** (power - units)
    s = rk.fit(KERNEL, X, y, lam=lam, loss=Pinball(QUANTILES))

    def terms(f, y):
        return N * sum(mean_pinball_loss(y, f[:, i], alpha=q) for i, q in enumerate(QUANTILES))

    f = s.predict(X)
    assert_allclose(Pinball(QUANTILES)(f, y).sum(), terms(f, y), rtol=1e-4, atol=1e-30)
    minimum = sum(compute_pinball_minimum(y.astype(float), q, lam) for q in QUANTILES)
    rounding = 1e-7 * np.abs(y).sum()  # Of float32 predictions.
    assert_allclose(compute_objective(s, terms, y, lam), minimum, rtol=1e-3, atol=rounding)


@pytest.mark.slow
def test_quantile_coverage_and_robustness_to_outlier():
    x = make_points(3000, 1)
    y = np.sin(2 * x[:, 0]) + np.exp(x[:, 0] / 2) * make_points(3000, 1, seed=1)[:, 0]
    fits = []
    for y[0] in (10, 1e8):
        fits.append(
            rk.fit(KERNEL, x, y, lam=0.3, loss=Pinball(QUANTILES), intercept=True).predict(x)
        )
    assert_allclose(np.mean(y[:, None] <= fits[0], 0), QUANTILES, atol=0.005)
    assert np.sqrt(np.mean((fits[0] - fits[1]) ** 2)) < 0.02
    y = np.r_[10, y[1:]].astype(np.float32) + 1e5  # This offset requires float64.
    shifted = rk.fit(KERNEL, x, y, lam=0.3, loss=Pinball(QUANTILES), intercept=True).predict(x)
    assert np.sqrt(np.mean((fits[0] + 1e5 - shifted) ** 2)) < 0.02


def test_large_fit_matches_svc_decisions(load_dataset):
    X, y = load_dataset("magic", 3000)
    s = rk.fit(KERNEL, X, y, lam=0.05, loss=Hinge(), intercept=True)
    minimum, values = solve_libsvm(gram(X, X), y, 0.05)
    assert_allclose(compute_objective(s, hinge, y, 0.05, X=X), minimum, rtol=1e-3)
    assert np.mean((s.predict(X) > 0) == (values > 0)) >= 0.995


@pytest.mark.slow
def test_automatic_centers():
    x = make_points(30_000, 1)
    y = np.sin(2 * x[:, 0]) + 0.1 * make_points(30_000, 1, seed=1)[:, 0]
    s = rk.fit(KERNEL, x, y, lam=1.0, loss=Pinball(0.9), intercept=True, centers="auto")
    assert s.choice.centers < 100 and abs(np.mean(y <= s.predict(x)) - 0.9) < 0.002


@pytest.mark.slow
def test_hinge_loss_on_mesh(mesh_devices):
    mesh = jax.make_mesh((len(mesh_devices),), ("rows",), devices=mesh_devices)
    s = rk.fit(KERNEL, X, LABELS, lam=0.1, loss=Hinge(), intercept=True, mesh=mesh)
    assert_allclose(s.objective, solve_libsvm(gram(X, X), LABELS, 0.1).objective, rtol=1e-3)


@pytest.mark.slow
def test_warm_start_of_smo_takes_one_step(cpu_device):
    options = {"lam": 1e-3, "loss": Hinge(), "intercept": True}
    cold = rk.fit(KERNEL, X, LABELS, **options)
    assert rk.fit(KERNEL, X, LABELS, init=cold, **options).steps == 1 < cold.steps


def test_too_few_steps_raise():
    with pytest.raises(rk.ConvergenceError, match="max_steps"):
        rk.fit(KERNEL, X, LABELS, max_steps=1, lam=1e-3, loss=Hinge(), intercept=True)


def test_targets_within_epsilon_give_zero_objective():
    s = rk.fit(KERNEL, X, 5 + Y / 100, lam=1.0, loss=EpsilonInsensitive(), intercept=True)
    assert s.objective < 1e-6 and np.abs(s.predict(X) - 5 - Y / 100).max() <= 0.1001


@pytest.mark.parametrize("centers", [None, X_TEST[:20]], ids=["exact", "centers"])
@pytest.mark.slow
def test_derivatives_match_finite_differences_of_libsvm(centers):
    def compute_actual(p):
        kernel = rk.kernels.Gaussian(p[0])
        y = Y + p[2] * X[:, 0]
        loss = EpsilonInsensitive(p[3])
        s = rk.fit(kernel, X, y, lam=p[1], loss=loss, intercept=True, centers=centers)
        return jnp.sum(s.predict(X) ** 2)

    def compute_expected(p):
        K = reference.gaussian(X, X, p[0])
        if centers is not None:
            K_cross = reference.gaussian(X, centers, p[0])
            K = K_cross @ np.linalg.solve(reference.gaussian(centers, centers, p[0]), K_cross.T)
        model = SVR(kernel="precomputed", C=0.5 / p[1], epsilon=p[3], tol=1e-10)
        return np.sum(model.fit(K, Y + p[2] * X[:, 0].astype(float)).predict(K) ** 2)

    p = np.array([1.25, 0.25, 0, 0.125])
    expected = [
        (compute_expected(p + h) - compute_expected(p - h)) / 2e-3 for h in 1e-3 * np.eye(4)
    ]
    error = jax.jit(jax.grad(compute_actual))(p) - np.array(expected)
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(expected)


def test_vmap_over_lam_reaches_each_minimum():
    def compute_minimum(lam):
        return rk.fit(KERNEL, X, Y, lam=lam, loss=Absolute()).objective

    lams = np.array([1, 1e-7], np.float32)
    expected = [
        2 * compute_pinball_minimum(Y.astype(float), 0.5, lam / 2) for lam in lams.astype(float)
    ]
    assert_allclose(jax.vmap(compute_minimum)(lams), expected, rtol=1e-3)


@pytest.mark.slow
def test_tune_matches_grid_search_in_any_units():
    signal = np.sin(2 * X_TEST[:, 0]) + 0.5 * X_TEST[:, -1] * X_TEST[:, 0]
    errors = []
    for unit in (1, 1e4):
        tuned = rk.tune(KERNEL, X, np.float32(unit) * Y, loss=Absolute(), intercept=True)
        errors.append(np.abs(tuned.solution.predict(X_TEST) / unit - signal).mean())
    grid = [SVR(epsilon=0, C=C, gamma=g) for C in (1, 10, 100) for g in (0.03, 0.1, 0.3, 1)]
    assert errors[0] < 1.15 * min(np.abs(m.fit(X, Y).predict(X_TEST) - signal).mean() for m in grid)
    assert_allclose(errors[1], errors[0], rtol=0.02)


class Interval(rk.losses.Kinked):
    """The distance from an interval."""

    slope: float

    def kinks(self, target):
        return [Kink(target["low"], -1.0, 0.0), Kink(target["high"], 0.0, self.slope)]


def test_user_defined_nonsmooth_loss_converges_or_raises():
    y = {"low": Y - 0.125, "high": Y + 0.125}
    options = {"lam": 0.1, "intercept": True}
    s = rk.fit(KERNEL, X, y, loss=Interval(jnp.array(1.0)), **options)
    assert_allclose(
        compute_objective(s, epsilon_insensitive, Y, 0.1),
        solve_libsvm(gram(X, X), Y, 0.1).objective,
        rtol=1e-3,
    )
    with pytest.raises(ValueError, match="slopes"):
        rk.fit(KERNEL, X, y, loss=Interval(jnp.array(-0.5)), **options)
    with pytest.raises(ValueError, match="Override kinks"):
        type("OverridesCall", (Hinge,), {"__call__": lambda self, f, y: 0})
    s = rk.fit(KERNEL, X, 2 * LABELS - 1, loss=optax.hinge_loss, **options)
    assert_allclose(s.objective, solve_libsvm(gram(X, X), LABELS, 0.1).objective, rtol=1e-3)


@pytest.mark.parametrize("quantile", [0, 1, 90, [0.5, 1.5], [[0.5]]])
def test_quantile_out_of_range_raises(quantile):
    with pytest.raises(ValueError, match="between 0 and 1"):
        Pinball(quantile)
