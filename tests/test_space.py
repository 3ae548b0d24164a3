"""The statements of docs/mathematics.md, as properties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from backend import FLOAT64_PRECISION
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from problems import KERNEL, make_points, make_targets

import rkhs_jax as rk
from rkhs_jax.data.out_of_core import OutOfCoreData

seeds = st.integers(0, 10**6)
kernels = st.sampled_from([KERNEL, rk.kernels.Matern(nu=0.5) + rk.kernels.Linear()])


def make_random_function(kernel, seed, m=7):
    return rk.Function(kernel, make_points(m, seed=seed), make_points(m, 1, seed + 1)[:, 0])


@given(seeds)
def test_inner_product_is_the_double_sum(seed):
    f = make_random_function(KERNEL, seed)
    g = make_random_function(KERNEL, seed + 2, 11)
    K = reference.gaussian(f.centers, g.centers, 1.25)
    assert_allclose(rk.inner(f, g), np.asarray(f.weights) @ K @ np.asarray(g.weights), atol=1e-5)


@given(kernels, seeds)
def test_reproducing_property(kernel, seed):
    f = make_random_function(kernel, seed)
    x, z = make_points(2, seed=seed + 2)
    assert_allclose(rk.inner(f, rk.section(kernel, x)), f(x), atol=1e-5)
    assert_allclose(rk.inner(rk.section(kernel, x), rk.section(kernel, z)), kernel(x, z), atol=1e-5)


@given(seeds)
def test_linear_example(seed):
    beta, theta = make_points(2, 2, seed)
    f, g = (rk.Function(rk.kernels.Linear(), np.eye(2), w) for w in (beta, theta))
    assert_allclose(rk.inner(f, g), beta @ theta, atol=1e-6)
    assert_allclose(f([2, 3]), rk.inner(f, rk.Function(f.kernel, np.eye(2), [2, 3])), atol=1e-5)
    assert_allclose(f([2, 3]), beta @ [2, 3], atol=1e-5)


@given(seeds)
def test_inner_product_does_not_depend_on_the_expansion(seed):
    f, g = (make_random_function(rk.kernels.Linear(), seed + i) for i in (0, 2))
    equivalent = rk.section(f.kernel, np.asarray(f.weights) @ np.asarray(f.centers))
    assert_allclose(rk.inner(f, g), rk.inner(equivalent, g), atol=1e-4)
    assert_allclose(rk.inner(f, g), rk.inner(3 * f - equivalent - f + (g - g), g), atol=3e-4)


@pytest.mark.usefixtures("cpu_device")  # Only a CPU projects in float64.
@given(kernels, seeds)
def test_projection_interpolates_and_does_not_increase_norm(kernel, seed):
    f = make_random_function(kernel, seed)
    X = np.tile(make_points(12, seed=seed + 2), (2, 1))
    projection = rk.project(f, X)
    assert_allclose(projection(X), f(X), atol=1e-5)
    assert rk.norm(projection) <= rk.norm(f) * (1 + 1e-6)
    assert_allclose(rk.inner(f - projection, projection), 0, atol=1e-4)


@pytest.mark.usefixtures("cpu_device")  # Only a CPU projects in float64.
def test_projection_on_a_singular_span_and_its_gradient():
    f = make_random_function(rk.kernels.Linear(), 0)
    X = make_points(20)
    assert_allclose(rk.project(f, X)(make_points(seed=5)), f(make_points(seed=5)), atol=1e-5)

    def compute_expected(scale):
        K, k = (reference.gaussian(X[:5], Z, scale) for Z in (X[:5], X[10:]))
        return k.sum(1) @ np.linalg.solve(K, k.sum(1))

    def compute_actual(scale):
        return (
            rk.norm(rk.project(rk.Function(rk.kernels.Gaussian(scale), X[10:], np.ones(10)), X[:5]))
            ** 2
        )

    expected = (compute_expected(1 + 1e-5) - compute_expected(1 - 1e-5)) / 2e-5
    assert_allclose(jax.jit(jax.grad(compute_actual))(1.0), expected, rtol=1e-4)


@given(seeds, st.floats(1e-3, 10))
def test_extra_centers_do_not_lower_minimum(seed, lam):
    X = make_points(20, seed=seed)
    loss = rk.losses.Logistic()
    y = make_targets("logistic", X)
    exact = rk.fit(KERNEL, X, y, lam=lam, loss=loss, precision=FLOAT64_PRECISION)
    with_extra_centers = rk.fit(
        KERNEL,
        X,
        y,
        lam=lam,
        loss=loss,
        centers=np.vstack([X, make_points(9, seed=seed + 1)]),
        precision=FLOAT64_PRECISION,
    )
    assert_allclose(
        rk.objective(with_extra_centers.function, X, y, lam=lam, loss=loss),
        exact.objective,
        rtol=1e-5,
    )
    perturbed = exact.function + 0.01 * make_random_function(KERNEL, seed)
    assert rk.objective(perturbed, X, y, lam=lam, loss=loss) >= exact.objective * (1 - 1e-6)


def test_objective_and_its_gradient():
    f = make_random_function(KERNEL, 0)
    X = make_points(20)
    y = make_targets("squared", X)
    w = np.asarray(f.weights)
    K = reference.gaussian(X, f.centers, 1.25)
    G = reference.gaussian(f.centers, f.centers, 1.25)
    value, gradient = jax.value_and_grad(rk.objective)(f, X, y, lam=0.5)
    assert_allclose(value, np.sum((K @ w - y) ** 2) + 0.5 * w @ G @ w, rtol=1e-5)
    assert_allclose(gradient.weights, 2 * K.T @ (K @ w - y) + G @ w, atol=1e-4)
    assert_allclose(rk.objective(f, X, y[:, None], lam=0.5), value, rtol=1e-5)


def test_output_shapes_for_single_point_and_batch():
    vector_valued = rk.Function(KERNEL, make_points(4), np.ones((4, 2)))
    assert (vector_valued(np.ones(3)).shape, vector_valued(np.ones((5, 3))).shape) == ((2,), (5, 2))
    assert vector_valued(np.ones((0, 3))).shape == (0, 2)
    for centers in (np.arange(4.0), np.arange(4.0)[:, None]):
        f = rk.Function(KERNEL, centers, np.ones(4))
        assert [f(x).shape for x in (0.5, [0.5], np.ones(5), np.ones((5, 1)))] == [
            (),
            (1,),
            (5,),
            (5,),
        ]
    with pytest.raises(ValueError, match="features"):
        vector_valued(np.ones(5))


@pytest.mark.parametrize("d", [3, 20])
def test_value_is_independent_of_other_rows(d):
    f = rk.Function(rk.kernels.Matern(4.0), make_points(9, d), np.ones(9))
    x = make_points(1, d, 1)
    for other in (1e6, np.nan):
        assert_allclose(f(np.vstack([x, np.full_like(x, other)]))[0], f(x[0]), rtol=1e-6)


def test_combining_different_kernels_raises():
    def compute_inner_product(scale):
        return rk.inner(
            make_random_function(KERNEL, 0), make_random_function(rk.kernels.Gaussian(scale), 0)
        )

    with pytest.raises(ValueError, match="different kernels"):
        compute_inner_product(2.0)
    with pytest.raises(ValueError, match="different kernels"):
        make_random_function(KERNEL, 0) + make_random_function(rk.kernels.Matern(1.25), 0)
    assert jnp.isnan(jax.jit(compute_inner_product)(2.0))
    assert_allclose(jax.jit(compute_inner_product)(1.25), compute_inner_product(1.25), rtol=1e-6)


@pytest.mark.usefixtures("cpu_device")  # Only a CPU computes norms in float64.
def test_distance_between_close_functions_is_accurate():
    f = make_random_function(KERNEL, 0)
    g = rk.Function(KERNEL, f.centers + 1e-4, f.weights)
    Z = np.vstack([f.centers, g.centers])
    w = np.hstack([f.weights, -g.weights]).astype(float)
    assert_allclose(rk.norm(f - g), np.sqrt(w @ reference.gaussian(Z, Z, 1.25) @ w), rtol=1e-4)


@pytest.mark.parametrize(
    "kernel", [rk.kernels.Gaussian(600.0), lambda s, t: jnp.exp(-(((s - t) / 600) ** 2) / 2)]
)
def test_unix_timestamp_query_keeps_precision_or_raises(kernel):
    times = 1.7e9 + 333.3 * np.arange(7)
    weights = np.arange(7.0)
    query = 1.7e9 + 1234.5
    f = rk.Function(kernel, times, weights)
    expected = reference.gaussian([1234.5], times - 1.7e9, 600) @ weights
    assert_allclose([f(query), rk.inner(f, rk.section(kernel, query))], expected[0], rtol=1e-6)
    with pytest.raises(ValueError, match="lost digits"):
        jax.grad(f)(query)
    assert jnp.isnan(jax.jit(lambda f, query: f(query))(f, query))


def test_precision_loss_is_detected_with_traced_frequency():
    kernel = rk.kernels.SpectralMixture(amplitude=1.0, lengthscale=1e9, frequency=1 / 600)
    f = rk.Function(kernel, 1.7e9 + 333.3 * np.arange(7), np.arange(7.0))
    assert jnp.isnan(jax.jit(lambda f, query: f.read_query(query)[0])(f, 1.7e9)).all()


def test_undefined_operations_raise_or_return_nan():
    f = make_random_function(KERNEL, 0)
    X = make_points(20)
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 2), f)
    for operation in (rk.norm, lambda f: f + f, lambda f: 2 * f, lambda f: f(X)):
        with pytest.raises(ValueError, match="batch of functions"):
            operation(batch)
    indefinite = f.replace(kernel=jax.tree.map(jnp.negative, 2.0 * KERNEL))

    def apply_operations(g, lam):
        return g(X[0]), rk.norm(g), rk.gram(g.kernel, X)[0, 1], rk.objective(f, X, X[:, 0], lam=lam)

    assert np.isnan(jax.jit(apply_operations)(indefinite, -1.0)).all()
    indefinite = make_random_function(lambda x, z: -x @ z, 0)
    assert np.isnan(rk.norm(indefinite))
    with pytest.raises(ValueError, match="not positive semidefinite"):
        rk.project(indefinite, X)


def test_out_of_core_domain_error_names_row_and_column():
    X = np.ones((300_000, 2), "f4")
    weight = np.ones(300_000)
    X[[5, 280_001], 1] = -1
    weight[5] = 0
    data = OutOfCoreData(X, X[:, 0], weight, rk.kernels.ChiSquared())
    with pytest.raises(ValueError, match="ChiSquared takes .* row 280001, column 1"):
        data.sample_rows(4096, rk.losses.Squared())
