import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
import reference
from backend import FLOAT64_PRECISION
from numpy.testing import assert_allclose
from problems import KERNEL, LOSSES, make_points, make_targets
from scipy.spatial.distance import pdist
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import rkhs_jax as rk
from rkhs_jax.kernels import Gaussian, Periodic, RationalQuadratic

X = make_points(60, 2)
Y = make_targets("squared", X)
WEIGHT = np.resize([1.0, 2, 0, 1], 60)
CRITERIA = rk.criteria.marginal_likelihood, rk.criteria.leave_one_out, rk.criteria.gcv


class CriterionValues(NamedTuple):
    marginal_likelihood: float
    leave_one_out: float
    gcv: float


def compute_prior_covariance(A, B, scale, Z):
    if Z is None:
        return reference.gaussian(A, B, scale)
    K_centers = reference.gaussian(Z, Z, scale)
    return reference.gaussian(A, Z, scale) @ np.linalg.solve(
        K_centers, reference.gaussian(Z, B, scale)
    )


def compute_reference_criteria(scale, lam, Z):
    """The criteria on explicitly repeated rows, with the intercept as a high-variance constant."""
    rows = np.repeat(np.arange(60), WEIGHT.astype(int))
    intercept_variance = 1e6
    K = compute_prior_covariance(X[rows], X[rows], scale, Z) + intercept_variance
    y = Y[rows].astype(float)
    n = len(rows)
    A = K + lam * np.eye(n)
    likelihood = (
        y @ np.linalg.solve(A, y)
        + np.linalg.slogdet(A / 1)[1]
        + (n - 1) * np.log(2 * np.pi)
        - np.log(intercept_variance)
    )
    held_out = [
        K[i, rows != r] @ np.linalg.solve(A[rows != r][:, rows != r], y[rows != r])
        for i, r in enumerate(rows)
    ]
    S = np.linalg.solve(A, K)
    return CriterionValues(
        likelihood / 2,
        np.mean((held_out - y) ** 2),
        n * np.sum((y - S @ y) ** 2) / (n - np.trace(S)) ** 2,
    )


@pytest.mark.parametrize("Z", [None, make_points(12, 2, seed=5)])
def test_ridge_criteria_gradients_and_path_match_reference(Z):
    options = {
        "sample_weight": WEIGHT,
        "intercept": True,
        "centers": Z,
        "precision": FLOAT64_PRECISION,
    }

    def compute_criteria(v):
        kernel = Gaussian(v[0])
        return jax.numpy.stack([c(kernel, X, Y + 100, lam=v[1], **options) for c in CRITERIA])

    v = np.array([1.25, 0.125])
    jacobian, value = jax.jit(jax.jacrev(lambda v: (compute_criteria(v),) * 2, has_aux=True))(v)
    assert_allclose(value, compute_reference_criteria(*v, Z), rtol=1e-4)
    differences = [
        np.subtract(
            compute_reference_criteria(*(v + h), Z), compute_reference_criteria(*(v - h), Z)
        )
        / 2e-3
        for h in 1e-3 * np.eye(2)
    ]
    assert_allclose(jacobian.T, differences, rtol=3e-3)

    path = rk.ridge_path(KERNEL, X, Y + 100, lams=[0.125, 2], **options)
    scores = np.array([path.marginal_likelihood, path.leave_one_out, path.gcv]).T
    assert_allclose(
        scores, [compute_reference_criteria(1.25, lam, Z) for lam in (0.125, 2)], rtol=1e-4
    )
    assert_allclose(
        path.predict(X)[:, 1], rk.fit(KERNEL, X, Y + 100, lam=2, **options).predict(X), atol=1e-4
    )


def test_path_and_derivative_with_duplicate_rows_and_small_lam():
    """The null space's eigenvalue must not mix with K's small, repeated eigenvalues."""
    duplicated = np.vstack([X[:30]] * 2)
    options = {"sample_weight": WEIGHT, "intercept": True}

    def predict_path(scale, lam, precision="auto"):
        path = rk.ridge_path(
            Gaussian(scale), duplicated, Y, lams=[lam, 2], precision=precision, **options
        )
        return path.predict(X)[:, 0]

    def compute_expected(scale, lam):
        rows = WEIGHT > 0
        K = reference.gaussian(duplicated[rows], duplicated[rows], scale)
        ones = np.ones((rows.sum(), 1))
        bordered = np.block([[K + np.diag(lam / WEIGHT[rows]), ones], [ones.T, 0]])
        *w, constant = np.linalg.solve(bordered, np.r_[Y[rows], 0])
        return reference.gaussian(X, duplicated[rows], scale) @ w + constant

    assert (
        reference.compute_relative_error(predict_path(8.0, 1e-8), compute_expected(8, 1e-8)) < 2e-3
    )
    derivative = jax.jvp(
        lambda scale: predict_path(scale, 0.1, FLOAT64_PRECISION), (1.25,), (1.0,)
    )[1]
    differences = (compute_expected(1.251, 0.1) - compute_expected(1.249, 0.1)) / 2e-3
    assert reference.compute_relative_error(derivative, differences) < 1e-3


def test_mauna_loa_likelihood_matches_published_value(load_dataset):
    X, y = load_dataset("co2_1959_1997")
    kernel = (
        34.4**2 * Gaussian(41.8)
        + 3.27**2 * Gaussian(180) * Periodic(1.44, period=1)
        + 0.446**2 * RationalQuadratic(0.957, alpha=17.7)
        + 0.197**2 * Gaussian(0.138)
    )
    assert_allclose(
        rk.criteria.marginal_likelihood(
            kernel, X, y - y.mean(), lam=0.0336, precision=FLOAT64_PRECISION
        ),
        83.215,
        atol=1e-3,
    )


def test_float32_likelihood_is_accurate_or_nan():
    X_large = make_points(500, 4)
    y = make_targets("squared", X_large)
    scales = np.array([1, 2, 3, 4.0])

    @jax.jit
    @jax.value_and_grad
    def compute_actual(log_lengthscales, lam):
        return rk.criteria.marginal_likelihood(
            Gaussian(jax.numpy.exp(log_lengthscales)), X_large, y, lam=lam, precision="float32"
        )

    for lam in (1, 1e-1, 1e-2, 1e-3, 1e-5):
        value, gradient = compute_actual(np.log(scales), lam)
        if lam >= 1e-2 or not np.isnan(value):
            gp = GaussianProcessRegressor(RBF(scales), alpha=lam, optimizer=None).fit(
                X_large.astype(float), y
            )
            expected, derivative = gp.log_marginal_likelihood(np.log(scales), eval_gradient=True)
            assert_allclose(value, -expected, rtol=2e-3)
            assert_allclose(gradient, -derivative, atol=1e-2 * np.abs(derivative).max())
    assert np.isnan(gradient).all()


@pytest.mark.parametrize(
    "name, Z", [("logistic", None), ("huber", make_points(12, 2, seed=5)), ("softmax", None)]
)
@pytest.mark.slow
def test_approximate_leave_one_out_matches_refits(name, Z):
    y = make_targets(name, X)
    loss, reference_loss = LOSSES[name]
    options = {"lam": 0.3, "loss": loss, "intercept": True, "centers": Z}
    held_out = [
        rk.fit(KERNEL, X, y, sample_weight=np.arange(60) != i, **options).predict(X[i])
        for i in range(60)
    ]
    refits = reference_loss(np.reshape(held_out, (60, -1)), y[:, None]).value.mean()
    assert_allclose(rk.criteria.leave_one_out(KERNEL, X, y, **options), refits, rtol=0.02)


@pytest.mark.slow
def test_softmax_leave_one_out_and_derivative_match_general_form():
    y = make_targets("softmax", X)
    options = {
        "outputs": 3,
        "intercept": True,
        "sample_weight": WEIGHT,
        "precision": FLOAT64_PRECISION,
    }

    def build_value_and_grad(loss):
        criterion = functools.partial(rk.criteria.leave_one_out, KERNEL, X, y, loss=loss, **options)
        return jax.jit(jax.value_and_grad(lambda lam: criterion(lam=lam)))

    specialized = build_value_and_grad(rk.losses.Softmax())
    general = build_value_and_grad(lambda f, y: jax.nn.logsumexp(f) - f[y.astype(int)])
    assert_allclose(specialized(0.01), general(0.01), rtol=1e-4)
    assert_allclose(
        specialized(0.01)[1], (specialized(0.0101)[0] - specialized(0.0099)[0]) / 2e-4, rtol=1e-2
    )


def test_large_inputs_are_partitioned_into_neighborhoods(monkeypatch):
    monkeypatch.setattr(rk.criteria, "MAX_EXACT_ROWS", 256)
    monkeypatch.setattr(rk.criteria, "MAX_DENSE_ROWS", 256)
    x = np.random.default_rng(0).uniform(0, 100, 901).astype("f4")
    y = make_targets("squared", x[:, None], np.sin(x))
    gp = GaussianProcessRegressor(RBF(1.25), alpha=0.1, optimizer=None).fit(
        x[:, None].astype(float), y
    )

    def compute_actual(x):
        return rk.criteria.marginal_likelihood(KERNEL, x, y, lam=0.1, precision=FLOAT64_PRECISION)

    assert_allclose(compute_actual(x), -gp.log_marginal_likelihood_value_, rtol=0.03)
    assert_allclose(jax.jit(compute_actual)(x), compute_actual(x), rtol=1e-6)


def test_posterior_matches_sklearn(compilations):
    X_test = np.vstack([make_points(9, 2, seed=3), X[:3]])
    for lam in (0.1, 1e-6):
        gp = GaussianProcessRegressor(RBF(1.25), alpha=lam, optimizer=None).fit(X.astype(float), Y)
        mean, covariance = gp.predict(X_test.astype(float), return_cov=True)
        posterior = rk.posterior(KERNEL, X, Y, lam=lam, precision=FLOAT64_PRECISION)
        assert_allclose(posterior.mean(X_test), mean, rtol=1e-4)
        assert_allclose(posterior.solution.objective, lam * Y @ gp.alpha_, rtol=1e-4)
        assert_allclose(posterior.variance(X_test), np.diag(covariance), rtol=1e-4)
        assert_allclose(posterior.covariance(X_test), covariance, rtol=1e-4, atol=1e-9)
    assert posterior.variance(X_test[0]).shape == ()
    assert posterior.covariance(X_test[:0]).shape == (0, 0)
    compilations.clear()
    X_large = make_points(128, 2)
    for n in range(1, 129, 9):
        posterior.variance(X_large[:n]), posterior.covariance(X_large[:n])
    assert len(compilations) <= 2


@pytest.mark.parametrize("Z", [None, make_points(12, 2, seed=5)])
def test_posterior_with_weights_intercept_and_centers(Z):
    X_test = make_points(9, 2, seed=3)
    rows = np.repeat(np.arange(60), WEIGHT.astype(int))

    def compute_expected(scale):
        cross = compute_prior_covariance(X_test, X[rows], scale, Z) + 1e6
        A = compute_prior_covariance(X[rows], X[rows], scale, Z) + 1e6 + 0.1 * np.eye(len(rows))
        return 1 + 1e6 - np.sum(cross * np.linalg.solve(A, cross.T).T, 1)

    def compute_actual(scale):
        options = {"sample_weight": WEIGHT, "intercept": True, "centers": Z}
        return rk.posterior(
            Gaussian(scale), X, Y, lam=0.1, precision=FLOAT64_PRECISION, **options
        ).variance(X_test)

    value, derivative = jax.jit(lambda scale: jax.jvp(compute_actual, (scale,), (1.0,)))(1.25)
    assert_allclose(value, compute_expected(1.25), rtol=1e-4)
    assert_allclose(
        derivative, (compute_expected(1.251) - compute_expected(1.249)) / 2e-3, rtol=1e-2, atol=1e-5
    )


def test_median_lengthscale_ignores_duplicates():
    repeated = np.repeat(X[:8], 9, 0)
    distances = pdist(repeated)
    for median in (rk.median_lengthscale, jax.jit(rk.median_lengthscale)):
        assert_allclose(median(repeated), np.median(distances[distances > 0]), rtol=1e-6)
    X_high_dimensional = make_points(30, 40)
    assert_allclose(
        rk.median_lengthscale(X_high_dimensional), np.median(pdist(X_high_dimensional)), rtol=1e-6
    )
    with pytest.raises(ValueError, match="equal"):
        rk.median_lengthscale(np.ones(5))
