"""The meaning of each argument of `fit`."""

import functools
import io
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from backend import FLOAT64_PRECISION, TRACED_PRECISION
from numpy.testing import assert_allclose, assert_array_equal
from problems import KERNEL, N, make_points, make_targets, solve_reference
from reference import compute_relative_error
from sklearn.kernel_ridge import KernelRidge

import rkhs_jax as rk
from rkhs_jax._runtime import progress

X = make_points()
Y = make_targets("squared", X)
LABELS = make_targets("logistic", X)
LOGISTIC = rk.losses.Logistic()
fit_float64 = functools.partial(rk.fit, precision=FLOAT64_PRECISION)


def test_lam_equals_sklearn_alpha_for_any_output_count():
    for y in (Y, Y[:, None], np.stack([Y, 2 * LABELS], 1)):
        expected = (
            KernelRidge(0.1, kernel="rbf", gamma=0.5 / 1.25**2)
            .fit(X, y)
            .predict(make_points(seed=3))
        )
        actual = fit_float64(KERNEL, X, y, lam=0.1).predict(make_points(seed=3))
        assert actual.shape == y.shape
        assert_allclose(actual.ravel(), expected.ravel(), atol=1e-4)


def test_fit_accepts_lists_and_dataframes():
    pd = pytest.importorskip("pandas")
    integer_points = np.round(3 * X).astype(int)
    expected = rk.fit(KERNEL, integer_points.astype("f4"), LABELS, lam=0.1, loss=LOGISTIC).predict(
        X
    )
    frame = pd.DataFrame(integer_points).astype({0: "Int64", 1: float})
    for data, y in [
        (integer_points.tolist(), LABELS > 0),
        (frame, pd.Series(2 * LABELS - 1)),
        (integer_points, tuple(LABELS)),
    ]:
        assert_allclose(
            rk.fit(KERNEL, data, y, lam=0.1, loss=LOGISTIC).predict(X.tolist()), expected, atol=1e-5
        )


def test_float64_points_with_large_weights(rng):
    x = rng.uniform(0, 5, (N, 3))
    values = solve_reference("squared", x / 5, Y, 1e-6).values
    assert (
        compute_relative_error(fit_float64(KERNEL, x / 5, Y, lam=1e-6).predict(x / 5), values)
        < 1e-5
    )


def test_weights_drop_and_repeat_rows():
    weight = np.resize([0, 1, 2], N)
    corrupted = np.where(weight[:, None] > 0, X, np.nan), np.where(weight > 0, LABELS, np.inf)
    repeated = np.repeat(X, weight, 0), np.repeat(LABELS, weight)
    values, objective = solve_reference("logistic", *repeated, 0.1)

    def run_fit(X, y, weight):
        return fit_float64(KERNEL, X, y, lam=0.1, loss=LOGISTIC, sample_weight=weight)

    for s in (run_fit(*corrupted, weight), jax.jit(run_fit)(*corrupted, weight)):
        assert compute_relative_error(s.predict(repeated[0]), values) < 1e-4
        assert_allclose(s.objective, objective, rtol=1e-5)


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_intercept_is_not_penalized(precision):
    low, high = (
        rk.fit(KERNEL, X, y, lam=0.1, intercept=True, precision=precision) for y in (Y, Y + 1000)
    )
    assert_allclose(high.predict(X), low.predict(X) + 1000, atol=2e-3)
    assert_allclose(high.predict(X), high.function(X) + high.intercept, atol=2e-3)


@pytest.mark.parametrize("centers", [None, 30])
def test_linearly_dependent_and_badly_scaled_null_space(centers):
    s = fit_float64(
        KERNEL,
        X,
        Y,
        lam=1.0,
        intercept=True,
        centers=centers,
        null_space=lambda x: [1.0, 1e4 * x[0], x[1] + 50],
    )
    Z = np.asarray(s.function.centers) if centers else None
    values = solve_reference(
        "squared", X, Y, 1.0, centers=Z, basis=np.c_[np.ones(N), X[:, :2]]
    ).values
    assert compute_relative_error(s.predict(X), values) < 1e-5


@pytest.mark.slow
def test_softmax_intercepts_sum_to_zero_and_match_optax():
    y = make_targets("softmax", X).astype(int)
    actual = fit_float64(KERNEL, X, y, lam=0.1, loss=rk.losses.Softmax(), intercept=True)
    expected = fit_float64(
        KERNEL, X, y, lam=0.1, loss=optax.softmax_cross_entropy_with_integer_labels, intercept=True
    )
    assert actual.intercept.shape == (3,)
    assert_allclose([actual.intercept.sum(), expected.intercept.sum()], 0, atol=1e-6)
    assert_allclose(actual.predict(X), expected.predict(X), atol=1e-3)


def test_user_defined_losses():
    def manual_logistic_loss(f, y):  # Its automatic derivative is wrong at exactly 0.
        return jnp.maximum(f, 0) - f * y + jnp.log1p(jnp.exp(-jnp.abs(f)))

    values = solve_reference("logistic", X, LABELS, 0.01).values
    for loss in (manual_logistic_loss, optax.sigmoid_binary_cross_entropy):
        assert (
            compute_relative_error(
                fit_float64(KERNEL, X, LABELS, lam=0.01, loss=loss).predict(X), values
            )
            < 1e-4
        )


def test_pytree_targets(rng):
    exposure = rng.uniform(1, 3, N)
    y = {"count": make_targets("poisson", X), "exposure": exposure}
    s = fit_float64(
        KERNEL, X, y, lam=0.1, loss=lambda f, t: t["exposure"] * jnp.exp(f) - t["count"] * f
    )
    values = solve_reference("poisson", X, y["count"] / exposure, 0.1, weight=exposure).values
    assert compute_relative_error(s.predict(X), values) < 1e-4


def test_nonconvex_loss_reaches_stationary_point():
    def heteroscedastic_loss(f, y):
        return f[1] + 0.5 * ((y - f[0]) / jnp.exp(f[1])) ** 2

    s = rk.fit(KERNEL, X, Y, lam=2.0, loss=heteroscedastic_loss, outputs=2)
    loss_gradient = np.asarray(jax.vmap(jax.grad(heteroscedastic_loss))(s.predict(X), Y))
    assert (
        compute_relative_error(reference.gaussian(X, X, 1.25) @ loss_gradient / -4, s.predict(X))
        < 1e-2
    )


def test_selected_and_given_centers():
    first, repeated_fit, other = (
        rk.fit(KERNEL, X, Y, lam=0.1, centers=30, key=k) for k in (None, None, jax.random.key(1))
    )
    assert_array_equal(first.function.weights, repeated_fit.function.weights)
    assert first.function.centers.shape == (30, 3)
    assert not np.array_equal(first.function.centers, other.function.centers)
    given = fit_float64(KERNEL, X, Y, lam=0.1, centers=make_points(20, seed=4))
    assert_array_equal(given.function.centers, make_points(20, seed=4))
    assert (
        compute_relative_error(
            given.predict(X),
            solve_reference("squared", X, Y, 0.1, centers=make_points(20, seed=4)).values,
        )
        < 1e-5
    )


@pytest.mark.parametrize("centers", [None, 30])
@pytest.mark.slow
def test_warm_starts(centers):
    def run_fit(rows, lam, init=None):
        return fit_float64(
            KERNEL, X[rows], LABELS[rows], lam=lam, loss=LOGISTIC, centers=centers, init=init
        )

    cold = run_fit(slice(N), 1e-2)
    assert run_fit(slice(N), 1e-2, cold).steps == 0
    for previous in (run_fit(slice(N), 2e-2), run_fit(slice(5, N), 1e-2)):
        warm = run_fit(slice(N), 1e-2, previous)
        assert warm.steps < cold.steps
        assert compute_relative_error(warm.predict(X), cold.predict(X)) < 1e-3


def test_convergence_failure_raises_or_sets_status():
    def run_fit(y, throw=True, precision="auto"):
        return rk.fit(
            KERNEL, X, y, lam=1e-4, loss=LOGISTIC, max_steps=2, throw=throw, precision=precision
        )

    with pytest.raises(rk.ConvergenceError, match="max_steps"):
        run_fit(LABELS)
    compiled = jax.jit(functools.partial(run_fit, precision=TRACED_PRECISION))(LABELS)
    last_iterate = run_fit(LABELS, throw=False)
    assert not compiled.converged and "max_steps" in str(compiled.status)
    assert np.isnan(compiled.function.weights).all()
    assert (
        not last_iterate.converged
        and last_iterate.steps == 2
        and last_iterate.objective < N * np.log(2)
    )
    with pytest.raises(rk.ConvergenceError, match="smooth"):
        rk.fit(KERNEL, X, Y, lam=0.1, loss=lambda f, y: jnp.abs(f - y))
    with pytest.raises(rk.ConvergenceError, match="float64"):
        rk.fit(KERNEL, X / 10, Y, lam=1e-8, precision="float32")


def replace_entry(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"X": replace_entry(X, (4, 2), np.nan)}, "X .*NaN at row 4, column 2"),
        ({"y": replace_entry(Y, 7, np.inf)}, "y .*infinite value at row 7"),
        ({"y": Y[1:]}, "96 rows.*95"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"X": [[1, 2], [3]], "y": [1, 2]}, "rectangular"),
        ({"lam": 0}, "lam must be positive"),
        ({"lam": [1, 2]}, "lam must be one number"),
        ({"sample_weight": -np.ones(N)}, "negative"),
        ({"sample_weight": np.zeros(N)}, "no rows"),
        ({"centers": 0}, "centers must be"),
        ({"centers": 2.5}, "centers must be"),
        ({"centers": np.ones((4, 2))}, "features"),
        ({"precision": "half"}, "precision must be"),
        ({"optimizer": optax.adam}, "optimizer must be"),
        (
            {
                "X": np.arange(200_000, dtype="f4"),
                "y": np.zeros(200_000),
                "optimizer": optax.sgd(1.0),
            },
            "centers=",
        ),
        ({"y": np.where(LABELS, "a", "b"), "loss": LOGISTIC}, "Encode text labels"),
        ({"y": LABELS + 1, "loss": LOGISTIC}, "0/1 or -1/\\+1.*1, 2"),
        ({"y": np.resize([-1, 0, 1], N), "loss": rk.losses.SquaredHinge()}, "misread"),
        ({"y": np.resize([3, 7, 42], N), "loss": rk.losses.Softmax()}, "3, 7, 42"),
        ({"y": np.resize([0, 1, 5], N), "loss": rk.losses.Softmax(), "outputs": 3}, "misread"),
        ({"y": np.ones(N), "loss": LOGISTIC, "intercept": True}, "class has no rows"),
        ({"loss": rk.losses.Poisson()}, "non-negative counts"),
        ({"y": LABELS, "loss": optax.hinge_loss}, "-1/\\+1"),
        ({"y": 2 * LABELS - 1, "loss": optax.sigmoid_binary_cross_entropy}, "0/1"),
        (
            {"y": 2 * LABELS - 1, "loss": lambda f, y: optax.sigmoid_binary_cross_entropy(f, y)},
            "labels are invalid",
        ),
        ({"loss": lambda y_true, f: (f - y_true) ** 2}, "y_true"),
        ({"loss": lambda f, y: -((f - y) ** 2)}, "unbounded"),
        ({"loss": lambda f, y: f, "intercept": True}, "unbounded"),
        ({"loss": lambda f, y: jnp.log(y) * f**2}, "loss.*NaN"),
        ({"kernel": lambda x, z: KERNEL(x, z + 1)}, "not symmetric"),
        ({"kernel": lambda x, z: jnp.tanh(x @ z - 1), "lam": 1e3}, "indefinite"),
    ],
)
def test_invalid_input_raises(overrides, message):
    with pytest.raises(ValueError, match=message):
        rk.fit(**{"kernel": KERNEL, "X": X, "y": Y, "lam": 0.1, **overrides})


def test_nan_in_dataframe_error_names_row_and_column():
    pd = pytest.importorskip("pandas")
    with pytest.raises(ValueError, match="NaN at row 4, column 2"):
        rk.fit(KERNEL, pd.DataFrame(replace_entry(X, (4, 2), np.nan)), Y, lam=0.1)


def test_pickle_round_trip_is_exact():
    s = rk.fit(KERNEL, X, Y, lam=1e-6, intercept=True)
    assert_array_equal(pickle.loads(pickle.dumps(s)).predict(X), s.predict(X))


def test_progress_bar_is_displayed_only_on_tty(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 1e-9)
    X_large = make_points(1100)
    for stream, is_displayed in ((Terminal(), True), (io.StringIO(), False)):
        monkeypatch.setattr(sys, "stderr", stream)
        assert rk.fit(
            KERNEL, X_large, make_targets("squared", X_large), lam=0.1, max_steps=9
        ).converged
        assert ("fit: 100%" in stream.getvalue()) == is_displayed


@pytest.mark.parametrize("loss", [rk.losses.Squared(), rk.losses.Logistic(), rk.losses.Hinge()])
def test_last_history_entry_equals_error(loss):
    s = rk.fit(KERNEL, X, LABELS, lam=0.01, loss=loss)
    history = s.history[~np.isnan(s.history)]
    assert s.steps <= len(history) <= s.steps + 1
    assert_allclose(history[-1], s.error, atol=1e-6)


def censored_loss(f, reading):
    """A reading at the upper limit 0.7 is only a lower bound on the true value."""
    return jnp.where(reading < 0.7, f - reading, jnp.minimum(f - reading, 0)) ** 2


class CensoredLoss(rk.losses.Loss):
    def __call__(self, prediction, target):
        return censored_loss(prediction, target)


@pytest.mark.parametrize("loss", [censored_loss, CensoredLoss()], ids=["function", "class"])
def test_loss_comparison_with_literal_is_preserved_in_float64(loss):
    readings = np.minimum(Y.astype(float), 0.7)
    values = np.zeros(len(X))
    K = reference.gaussian(X, X, 1.25)
    for _ in range(20):  # Ridge regression on the rows whose loss has nonzero curvature.
        active = (readings < 0.7) | (values < 0.7)
        ridge = K[np.ix_(active, active)] + 0.1 * np.eye(active.sum())
        values = K[:, active] @ np.linalg.solve(ridge, readings[active])
    for y in (readings, readings.astype(np.float32)):
        assert_allclose(fit_float64(KERNEL, X, y, lam=0.1, loss=loss).predict(X), values, atol=2e-3)


def test_kernel_comparison_with_literal_is_preserved_in_float64():
    def kernel(x, z):
        return (x == 0.1) * (z == 0.1) * 1.0

    s = fit_float64(kernel, [0.1, 0.1, 0.3], [1.0, 2.0, 5.0], lam=1.0)
    assert_allclose(s.predict([0.1, 0.3]), [1, 0], atol=1e-6)
