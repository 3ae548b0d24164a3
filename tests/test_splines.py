"""Smoothing splines against SciPy and dense float64 algebra."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from problems import LOSSES, N, make_points, make_targets
from reference import compute_relative_error
from scipy.interpolate import CubicSpline, RBFInterpolator, make_smoothing_spline

import rkhs_jax as rk

X_2D = make_points(N, 2).astype(float)
X_1D = X_2D[:, 0]
Y = make_targets("squared", X_2D).astype(float)
WEIGHT = np.random.default_rng(2).uniform(0.5, 2, N)


def fit_scipy_spline(x, y, lam, weight=None):
    """SciPy's smoothing spline, with duplicate x merged into weights."""
    weight = np.ones(len(x)) if weight is None else weight
    knots, group = np.unique(x, return_inverse=True)
    total = np.bincount(group, weight)
    return make_smoothing_spline(knots, np.bincount(group, weight * y) / total, total, lam)


def compute_radial_gram(X):
    """The conditionally positive definite Gram matrix of the roughness penalty."""
    r = reference.compute_distances(X, X, 1.0)
    return r**3 / 12 if X.ndim == 1 else r**2 * np.log(r + (r == 0))


def build_linear_basis(X):
    return np.c_[np.ones(len(X)), X]


def compute_smoother(X, lam, weight=1.0):
    K = compute_radial_gram(X)
    B = build_linear_basis(X)
    system = np.block([[K + lam * np.eye(len(X)) / weight, B], [B.T, 0 * B.T @ B]])
    return np.hstack([K, B]) @ np.linalg.inv(system)[:, : len(X)]


def compute_gcv(X, y, lam, weight=1.0):
    S = compute_smoother(X, lam, weight)
    return np.sum(weight * (y - S @ y) ** 2) / (len(y) - np.trace(S)) ** 2


class ProjectedGram(NamedTuple):
    gram: np.ndarray
    projector: np.ndarray  # Onto the orthogonal complement of the null space.


def project_gram(X):
    projector = np.eye(len(X)) - build_linear_basis(X) @ np.linalg.pinv(build_linear_basis(X))
    return ProjectedGram(projector @ compute_radial_gram(X) @ projector, projector)


@pytest.mark.parametrize("X", [X_1D, X_2D, make_points(N, 3).astype(float)], ids=["1", "2", "3"])
def test_kernels_are_psd_and_match_radial_form_modulo_null_space(X, x64):
    kernel = (rk.kernels.CubicSpline if X.ndim == 1 else rk.kernels.ThinPlate).around(X)
    K = np.asarray(rk.gram(kernel, X))
    expected, projector = project_gram(X)
    assert np.linalg.eigvalsh(K)[0] > -1e-12 * np.trace(K)
    np.testing.assert_allclose(projector @ K @ projector, expected, atol=1e-11)
    np.testing.assert_allclose(rk.diag(kernel, X), np.diag(K), atol=1e-12)


@given(st.floats(-8, 3), st.integers(0, 2**16), st.sampled_from([1, 2]))
def test_cubic_matches_scipy_on_unsorted_tied_weighted_rows(exponent, seed, decimals):
    x = np.random.default_rng(seed).normal(size=N).round(decimals)
    spline = rk.smoothing_spline(x, Y, 10**exponent, sample_weight=WEIGHT)
    grid = np.linspace(x.min(), x.max(), N)
    expected = fit_scipy_spline(x, Y, 10**exponent, WEIGHT)
    assert compute_relative_error(spline.predict(grid), expected(grid)) < 1e-5


def test_cubic_matches_scipy_derivatives_and_extrapolates_linearly():
    spline = rk.smoothing_spline(X_1D, Y, 0.01)
    expected = fit_scipy_spline(X_1D, Y, 0.01)
    general = rk.Solution(*list(vars(spline).values())[:6])  # Evaluates the kernel expansion.
    ends = np.array([X_1D.min(), X_1D.max()])
    distant = np.array([-1e6, 1e6])
    for s in (spline, general):
        derivative = jax.grad(s.predict)
        first, second = jax.jit(jax.vmap(jax.value_and_grad(derivative)))(np.append(X_1D, distant))
        assert compute_relative_error(first[:N], expected(X_1D, 1)) < 1e-5
        assert compute_relative_error(second[:N], expected(X_1D, 2)) < 1e-5
        assert not second[N:].any()
        tangents = expected(ends) + (distant - ends) * expected(ends, 1)
        np.testing.assert_allclose(s.predict(distant), tangents, rtol=1e-5)

    grid = np.linspace(*ends, 20_001)
    roughness = np.trapezoid(expected(grid, 2) ** 2, grid)
    assert rk.norm(spline.function) ** 2 == pytest.approx(roughness, rel=1e-4)
    loss = np.sum((expected(X_1D) - Y) ** 2)
    assert spline.objective == pytest.approx(loss + 0.01 * roughness, rel=1e-4)


def test_extreme_lam_gives_interpolant_or_linear_fit():
    order = np.argsort(X_1D)
    grid = np.linspace(X_1D.min(), X_1D.max(), N)
    interpolant = CubicSpline(X_1D[order], Y[order], bc_type="natural")(grid)
    assert (
        compute_relative_error(rk.smoothing_spline(X_1D, Y, 1e-40).predict(grid), interpolant)
        < 1e-5
    )
    line = np.polyval(np.polyfit(X_1D, Y, 1), grid)
    assert compute_relative_error(rk.smoothing_spline(X_1D, Y, 1e40).predict(grid), line) < 1e-5


@pytest.mark.parametrize("lam", [1e-9, 0.1, 1e4])
def test_thin_plate_matches_scipy(lam):
    spline = rk.smoothing_spline(X_2D, Y, lam, sample_weight=WEIGHT)
    expected = RBFInterpolator(X_2D, Y, smoothing=lam / WEIGHT)
    assert compute_relative_error(spline.predict(2 * X_2D), expected(2 * X_2D)) < 1e-5


@pytest.mark.parametrize("X", [X_1D, make_points(N, 3).astype(float)], ids=["cubic", "3d"])
def test_multiple_outputs_in_float64(X, x64):
    y = np.c_[Y, WEIGHT]
    assert (
        compute_relative_error(
            rk.smoothing_spline(X, y, 0.1).predict(X), compute_smoother(X, 0.1) @ y
        )
        < 1e-9
    )


@pytest.mark.parametrize("X", [X_1D, X_2D], ids=["cubic", "thin_plate"])
def test_gcv_finds_the_global_minimum_in_any_units(X):
    y = Y + np.sin(12 * X_1D) * (X.ndim == 1)  # GCV has a local minimum for each frequency.
    spline = rk.smoothing_spline(X, y, sample_weight=WEIGHT)
    scores = [compute_gcv(X, y, lam, WEIGHT) for lam in np.logspace(-8, 4, 120)]
    assert compute_gcv(X, y, spline.lam, WEIGHT) <= min(scores) * (1 + 1e-6)
    values = spline.predict(X)
    assert compute_relative_error(values, compute_smoother(X, spline.lam, WEIGHT) @ y) < 1e-5
    for unit, offset in [(1e-9, 0), (1e9, 0), (10, 1.3e9)]:
        transformed = rk.smoothing_spline(unit * X + offset, y, sample_weight=WEIGHT / 1000)
        assert compute_relative_error(transformed.predict(unit * X + offset), values) < 1e-4
        power = 3 if X.ndim == 1 else 2
        assert transformed.lam / unit**power * 1000 == pytest.approx(spline.lam, rel=1e-3)


@pytest.mark.parametrize("name", ["mcycle", "bike_hourly"])
def test_real_time_series(name, load_dataset):
    """GCV nearly interpolates `bike_hourly`, whose x is in Unix seconds."""
    X, y = load_dataset(name)
    x = X[:, 0]
    spacing = np.median(np.diff(np.unique(X[:, 0])))
    spline = rk.smoothing_spline(x, y)
    steps = (x - x[0]) / spacing
    expected = fit_scipy_spline(steps, y, spline.lam / spacing**3)
    assert (
        compute_relative_error(spline.predict(x + spacing / 7)[:-1], expected(steps + 1 / 7)[:-1])
        < 1e-5
    )


def test_large_input_at_any_lam(rng):
    """On a uniform grid, away from the boundary, a sinusoid is scaled by a known gain."""
    x = np.arange(100_000.0)
    interior = slice(30_000, 70_000)
    for frequency in (1.0, 2e-3):
        order = rng.permutation(len(x))
        y = np.sin(frequency * x)
        stiffness = 48 * np.sin(frequency / 2) ** 4 / (2 + np.cos(frequency))
        spline = rk.smoothing_spline(x[order], y[order], 1 / stiffness)
        assert compute_relative_error(spline.predict(x)[interior], y[interior] / 2) < 1e-5


@pytest.mark.parametrize("X", [X_1D, X_2D], ids=["cubic", "thin_plate"])
def test_zero_weight_drops_row_and_constant_is_reproduced(X):
    corrupted = X.copy()
    weight = np.r_[0, 0, np.ones(N - 2)]
    corrupted[0] = np.nan
    corrupted[1] = 1e12
    dropped = rk.smoothing_spline(corrupted, np.r_[np.inf, Y[1:]], sample_weight=weight)
    assert (
        compute_relative_error(dropped.predict(X), rk.smoothing_spline(X[2:], Y[2:]).predict(X))
        < 1e-4
    )
    np.testing.assert_allclose(rk.smoothing_spline(X, np.full(N, 3)).predict(X), 3, rtol=1e-6)


def test_lam_selection_is_robust_to_extreme_weight_and_distant_point():
    heavy_weight = [
        rk.smoothing_spline(X_1D, Y, sample_weight=np.r_[w, WEIGHT[1:]]) for w in (1e6, 1e14)
    ]
    distant = [rk.smoothing_spline(np.r_[x, X_1D[1:]], Y) for x in (1e6, 1e14)]
    for first, second in (heavy_weight, distant):
        assert compute_relative_error(second.predict(X_1D[1:]), first.predict(X_1D[1:])) < 1e-2


def test_two_distinct_points_give_linear_fit():
    x = np.arange(N) % 2
    expected = np.polyval(np.polyfit(x, Y, 1), X_1D)
    assert compute_relative_error(rk.smoothing_spline(x, Y).predict(X_1D), expected) < 1e-5


@pytest.mark.parametrize(
    ("x", "y", "lam", "message"),
    [
        (np.ones(N), Y, None, "two distinct"),
        (np.c_[X_1D, 2 * X_1D + 1], Y, 1.0, "non-collinear"),
        (np.c_[X_2D, X_2D.sum(1)], Y, 1.0, "non-coplanar"),
        (make_points(N, 4), Y, 1.0, "shape"),
        ([], [], 1.0, "no rows"),
        (X_1D, Y, 0.0, "lam must be positive"),
        (X_1D, np.r_[Y[1:], np.nan], 1.0, f"NaN at row {N - 1}"),
        (X_1D, Y[1:], 1.0, "lengths must agree"),
    ],
)
def test_invalid_input_raises(x, y, lam, message):
    with pytest.raises(ValueError, match=message):
        rk.smoothing_spline(x, y, lam)


@pytest.mark.parametrize(("name", "lam"), [("squared", None), ("poisson", 0.1)])
@pytest.mark.slow
def test_derivatives_under_jit_match_finite_differences(name, lam, rng):
    X = X_1D
    y = make_targets(name, X_2D) + 1.0
    loss = LOSSES[name].loss
    dx = rng.normal(size=X.shape)
    dy = rng.normal(size=N)

    def compute_variance(t, x_scale=1.0):
        transformed = x_scale * (X + t[0] * dx), y + t[1] * dy, lam and lam + t[2]
        return rk.smoothing_spline(*transformed, loss=loss).predict(X).var()

    compiled = jax.jit(jax.jacfwd(compute_variance) if lam else jax.grad(compute_variance))
    expected = [(compute_variance(e) - compute_variance(-e)) / 1e-3 for e in 5e-4 * np.eye(3)]
    np.testing.assert_allclose(compiled(jnp.zeros(3), 1.0), expected, rtol=1e-2, atol=1e-4)
    assert np.isnan(compiled(jnp.zeros(3), 0.0)[1])  # All x are equal.


@pytest.mark.parametrize(("name", "X"), [("logistic", X_1D), ("poisson", X_1D), ("poisson", X_2D)])
@pytest.mark.slow
def test_other_losses_minimize_leave_one_out(name, X):
    loss, reference_loss = LOSSES[name]
    y = make_targets(name, X_2D).astype(float)
    K = project_gram(X).gram
    spline = rk.smoothing_spline(X, y, loss=loss)

    def fit_reference(lam):
        return reference.solve_newton(K, y, lam, reference_loss, basis=build_linear_basis(X)).values

    def compute_leave_one_out(lam):
        f = fit_reference(lam)
        at_fit = reference_loss(f, y)
        leverage = np.diag(compute_smoother(X, lam, at_fit.curvature / 2))
        step = at_fit.gradient / at_fit.curvature * leverage / (1 - leverage)
        return reference_loss(f + step, y).value.mean()

    assert compute_relative_error(spline.predict(X), fit_reference(spline.lam)) < 2e-3
    assert (
        compute_leave_one_out(spline.lam)
        <= min(map(compute_leave_one_out, np.logspace(-3, 2, 16))) + 1e-4
    )


def test_linearly_separable_classes_raise():
    with pytest.raises(rk.ConvergenceError, match="separates"):
        rk.smoothing_spline(X_1D, (X_1D > 0).astype(float), loss=rk.losses.Logistic())


@pytest.mark.parametrize(("lam", "has_fewer_knots"), [(10.0, True), (1e-6, False)])
@pytest.mark.slow
def test_knots_are_subsampled_only_if_accurate(lam, has_fewer_knots, rng):
    """Within its delta, Huber's loss is half the squared one."""
    x = np.linspace(0, 10, 4096)
    y = np.sin(x) + 0.008 * rng.normal(size=len(x))
    spline = rk.smoothing_spline(x, y, lam / 2, loss=rk.losses.Huber(10.0))
    assert (len(spline.function.weights) < len(x)) == has_fewer_knots
    assert compute_relative_error(spline.predict(x), fit_scipy_spline(x, y, lam)(x)) < 2e-3


def test_fit_with_spline_kernel_is_independent_of_origin():
    for kernel in (rk.kernels.CubicSpline(), rk.kernels.CubicSpline(origin=-7.0, span=3.0)):
        solution = rk.fit(kernel, X_1D, Y, lam=0.1, null_space=kernel.null_space)
        assert (
            compute_relative_error(solution.predict(X_1D), compute_smoother(X_1D, 0.1) @ Y) < 2e-3
        )
        assert solution.lam == pytest.approx(0.1)


@pytest.mark.slow
def test_median_spline_is_robust_to_trend_and_outliers(rng):
    x = rng.uniform(0, 10, 96)
    y = np.sin(x) + 0.1 * rng.standard_t(1, 96)
    s = rk.smoothing_spline(x, y + 100 * x, loss=rk.losses.Absolute())
    assert np.abs(s.predict(x) - 100 * x - np.sin(x)).mean() < 0.08


def test_traced_query_with_precision_loss_raises(rng):
    x = rng.uniform(0, 10, 96)
    near, distant = (rk.smoothing_spline(x + offset, np.sin(x), 0.1) for offset in (1990, 1.7e9))
    assert abs(jax.grad(near.predict)(1995.0) - np.cos(5)) < 0.02
    with pytest.raises(ValueError, match="Column 0 of X lost digits"):
        jax.grad(distant.predict)(1.7e9 + 5)
