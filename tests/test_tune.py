import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from problems import make_points, make_targets
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

import rkhs_jax as rk
from rkhs_jax.kernels import Custom, Gaussian, Linear, Periodic, Polynomial

X = make_points(120, 2)
Y = make_targets("squared", X)


@pytest.fixture(scope="module")
def sklearn_gp():
    return GaussianProcessRegressor(1.0 * RBF(1.0) + WhiteKernel(0.1)).fit(X.astype(float), Y)


@pytest.mark.parametrize("start, lam", [(0.01, None), (1.0, 1e-6), (100.0, 10.0)])
def test_tune_finds_sklearn_optimum_from_distant_start(start, lam, sklearn_gp):
    tuned = rk.tune(1.0 * Gaussian(start), X, Y, lam=lam)
    actual = [tuned.kernel.amplitude, tuned.kernel.kernel.lengthscale, tuned.lam]
    assert_allclose(actual, np.exp(sklearn_gp.kernel_.theta), rtol=0.02)
    assert_allclose(tuned.history[-1], -sklearn_gp.log_marginal_likelihood_value_, atol=1e-2)
    assert_allclose(tuned.solution.predict(X), sklearn_gp.predict(X), atol=1e-2)


def test_tune_is_invariant_to_target_units_without_amplitude(sklearn_gp):
    small, large = (rk.tune(Gaussian(), X, unit * Y) for unit in (1e-3, 1e4))
    assert_allclose(large.solution.predict(X) / 1e4, small.solution.predict(X) / 1e-3, atol=1e-3)
    assert_allclose(large.scale * large.lam / 1e8, np.exp(sklearn_gp.kernel_.theta[-1]), rtol=0.02)


def test_initial_grid_search_is_robust_to_outlier(sklearn_gp):
    with_outlier = np.vstack([[1e9, 0], 1e3 * X[1:]]).astype("f4")
    lengthscale = rk.tune(Gaussian(), with_outlier, Y).kernel.lengthscale
    assert_allclose(lengthscale / 1e3, np.exp(sklearn_gp.kernel_.theta[1]), rtol=0.1)


def test_fixed_parameters_are_unchanged():
    kernel = 2.0 * Gaussian() + Periodic(period=3.0)
    tuned = rk.tune(kernel, X, Y, lam=0.5, fixed=["period", "left.amplitude", "lam"])
    assert (tuned.kernel.right.period, tuned.kernel.left.amplitude, tuned.lam) == (3, 2, 0.5)
    assert tuned.history[-1] < rk.criteria.marginal_likelihood(kernel, X, Y, lam=0.5) - 1
    with pytest.raises(ValueError, match="'periode'.*right.period"):
        rk.tune(kernel, X, Y, fixed="periode")


@pytest.mark.slow
def test_logistic_loss_reaches_leave_one_out_minimum():
    y = make_targets("logistic", X)
    loss = rk.losses.Logistic()
    tuned = rk.tune(Gaussian(100.0), X, y, loss=loss)
    for a, b in [(1.3, 1), (0.77, 1), (1, 1.5), (1, 0.67)]:
        nearby = rk.criteria.leave_one_out(
            Gaussian(a * tuned.kernel.lengthscale), X, y, lam=b * tuned.lam, loss=loss
        )
        assert tuned.history[-1] < nearby


@pytest.mark.slow
def test_user_criterion_and_optimizer():
    def compute_validation_loss(kernel, X, y, *, lam):
        return jnp.mean((rk.fit(kernel, X[:80], y[:80], lam=lam).predict(X[80:]) - y[80:]) ** 2)

    grid = min(
        compute_validation_loss(Gaussian(s), X, Y, lam=lam)
        for s in (0.5, 1, 2)
        for lam in (0.01, 0.1, 1)
    )
    for optimizer in (None, optax.adam(0.1)):
        tuned = rk.tune(
            Gaussian(100.0),
            X,
            Y,
            criterion=compute_validation_loss,
            optimizer=optimizer,
            max_steps=40,
        )
        assert compute_validation_loss(tuned.kernel, X, Y, lam=tuned.lam) <= grid


@pytest.mark.slow
def test_custom_parameters_are_tuned_but_closures_are_not(sklearn_gp):
    ones = np.ones(2, "f4")
    kernel = Custom(
        lambda p, x, z: jnp.exp(-0.5 * ones @ (x - z) ** 2 / p["scale"] ** 2), {"scale": 2.0}
    )
    tuned = rk.tune(kernel, X, Y, optimizer=optax.lbfgs(), max_steps=30)
    assert_allclose(
        abs(tuned.kernel.params["scale"]), np.exp(sklearn_gp.kernel_.theta[1]), rtol=0.02
    )


@pytest.mark.parametrize("centers", [None, 40])
@pytest.mark.slow
def test_tune_on_large_input(centers):
    x = np.random.default_rng(0).uniform(0, 30, 2200).astype("f4")
    tuned = rk.tune(
        1.0 * Gaussian(100.0), x, make_targets("squared", x[:, None], np.sin(x)), centers=centers
    )
    assert_allclose(tuned.lam, 0.3**2, rtol=0.1)
    assert np.std(tuned.solution.predict(x) - np.sin(x)) < 0.05


@pytest.mark.slow
def test_neighborhoods_with_single_class():
    X_large = make_points(1100, 2)
    X_test = make_points(500, 2, seed=1)
    tuned = rk.tune(
        Gaussian(), X_large, X_large.sum(1) > 1.5, loss=rk.losses.Logistic(), intercept=True
    )
    assert np.mean((tuned.solution.predict(X_test) > 0) != (X_test.sum(1) > 1.5)) < 0.02


def test_noise_free_data():
    y = np.sin(X[:, 0])
    assert_allclose(rk.tune(Gaussian(), X, y).solution.predict(X), y, atol=1e-3)


def test_unconstrain_and_constrain_round_trip():
    kernel = 2.0 * Gaussian([1.0, 3.0]) * Polynomial(offset=0.0) + Custom(
        lambda p, x, z: p * Linear()(x, z), -4.0
    )
    unconstrained = rk.unconstrain(kernel)
    assert_allclose(unconstrained.left.left.amplitude, np.log(2), rtol=1e-6)
    assert unconstrained.right.params == -4
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6), rk.constrain(unconstrained), kernel)


@pytest.mark.slow
def test_tuned_logistic_fit_approaches_bayes_error(load_dataset):
    X, y = load_dataset("esl_mixture")
    grid, p, mass = load_dataset("esl_mixture", keys=("grid", "grid_prob", "grid_marginal"))
    tuned = rk.tune(rk.kernels.Gaussian(), X, y, loss=rk.losses.Logistic(), intercept=True)
    assert mass @ np.where(tuned.solution.predict(grid) > 0, 1 - p, p) < 0.210 + 0.02
