"""The forms that only large inputs reach, against their plain definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from problems import KERNEL, make_points, make_targets, solve_reference
from reference import compute_relative_error

import rkhs_jax as rk
from rkhs_jax.backends import elementwise

G, M = rk.kernels.Gaussian, rk.kernels.Matern


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exponential_and_logarithm(dtype, x64):
    x = np.concatenate([[0, -1e-6, 1e30, np.nan], np.logspace(-12, 3, 20_000)]).astype(dtype)
    exact, eps = x.astype(np.longdouble), np.finfo(dtype).eps
    error = np.abs(np.asarray(elementwise.exp_negative(jnp.asarray(x))) - np.exp(-exact))
    # The argument's own rounding is worth x · eps.
    tolerance = (3 + np.abs(exact)) * eps * np.exp(-exact) + 2 * np.finfo(dtype).tiny
    assert np.array_equal(~(error <= tolerance), np.isnan(x))
    assert_allclose(elementwise.log1p(jnp.asarray(x)), np.log1p(x.astype(float)), rtol=4 * eps)
    assert elementwise.exp_negative(jnp.full(x.shape, np.inf, dtype)).max() == 0


def compute_mixture(X, Z, scale, amplitude):
    rational = (1 + reference.compute_distances(X, Z, 3 * scale) ** 2 / 4) ** -2
    return amplitude * reference.gaussian(X, Z, scale) + reference.matern(X, Z, 2.0) * rational


@pytest.mark.parametrize("d, columns, separation", [(3, 1, 0), (20, 3, 0), (20, 1, 1000)])
def test_a_large_product_and_its_derivatives(d, columns, separation):
    X, Z, V = make_points(2901, d), make_points(3003, d, 1), make_points(3003, columns, 2)
    X[::2, 0] += separation
    Z[::2, 0] += separation
    g, scale = make_points(len(X), columns, 3), d**0.5

    def product(scale, amplitude, X, Z, V):
        rational = rk.kernels.RationalQuadratic(3 * scale, 2.0)
        return rk.matvec(amplitude * G(scale) + M(2.0) * rational, X, Z, V)

    values, pullback = jax.vjp(product, scale, 0.7, X, Z, V)
    K = compute_mixture(X, Z, scale, 0.7)
    assert compute_relative_error(values, K @ V) < 2e-5
    d_scale, d_amplitude, d_X, d_Z, d_V = pullback(g)
    W, h = g.astype(float) @ V.T, 1e-4

    def differentiate(change):
        return np.sum(W * (compute_mixture(*change(h)) - compute_mixture(*change(-h)))) / (2 * h)

    assert_allclose(d_scale, differentiate(lambda h: (X, Z, scale + h, 0.7)), rtol=5e-3)
    assert_allclose(d_amplitude, np.sum(W * reference.gaussian(X, Z, scale)), rtol=1e-3)
    A, B = np.asarray(d_X, float), np.asarray(d_Z, float)
    along = differentiate(lambda h: (X + 0.01 * h * A, Z + 0.01 * h * B, scale, 0.7)) / 0.01
    assert_allclose(np.sum(A**2) + np.sum(B**2), along, rtol=1e-3)
    assert compute_relative_error(d_V, K.T @ g) < 1e-3


def test_second_derivatives_of_a_large_product():
    X, v = make_points(2901), make_points(2901, 1, 1)[:, 0]

    def exact(scale, stretch):
        return v @ reference.gaussian(stretch * X.astype(float), X, scale) @ v

    def total(scale, stretch):
        return v @ rk.matvec(G(scale), stretch * X, X, v)

    corners = [a * b * exact(1 + a / 500, 1 + b / 500) for a in (1, -1) for b in (1, -1)]
    mixed = jax.jit(jax.jacfwd(jax.grad(total), 1))(1.0, 1.0)
    assert_allclose(mixed, sum(corners) * 500**2 / 4, rtol=5e-3)


def test_derivatives_in_a_few_parameters_and_the_weights():
    X, v = make_points(2901), make_points(2901, 1, 1)[:, 0]
    total = jax.grad(lambda scale, w: v @ rk.matvec(G(scale), X, X, w), (0, 1))
    d_scale, d_weights = jax.jit(total)(0.05, v)
    K, r = reference.gaussian(X, X, 0.05), reference.compute_distances(X, X, 0.05)
    assert_allclose(d_scale, v @ (K * r**2) @ v / 0.05, rtol=1e-4)
    assert compute_relative_error(d_weights, K @ v) < 1e-5


@pytest.mark.parametrize("n, m", [(3, 9001), (9001, 3)])
def test_a_thin_product(n, m):
    X, Z, v = make_points(n, 128), make_points(m, 128, 1), make_points(m, 1, 2)[:, 0]
    values = jax.jit(rk.matvec)(G(11.0), X, Z, v)
    assert compute_relative_error(values, reference.gaussian(X, Z, 11) @ v) < 1e-4


def test_a_matrix_from_overlapping_tiles():
    X, Z = make_points(2301), make_points(1901, 3, 1)
    K, derivative = jax.jit(lambda s: jax.jvp(lambda s: rk.gram(G(s), X, Z), (s,), (1.0,)))(1.0)
    assert_allclose(K, reference.gaussian(X, Z), atol=1e-6)
    assert_allclose(derivative, K * reference.compute_distances(X, Z, 1) ** 2, atol=1e-5)


def test_linear_kernels_multiply_in_linear_time():
    X, v, kernels = make_points(2901), make_points(2901, 1, 1)[:, 0], rk.kernels
    k = 2 * kernels.OnColumns(kernels.Linear(), [0, 1]) + kernels.Cosine() + 1.0
    compiled = jax.jit(rk.matvec).lower(k, X, X, v).compile()
    assert compiled.cost_analysis()["flops"] < 200 * len(X) and "while" not in compiled.as_text()
    F = np.c_[2**0.5 * X[:, :2], X / np.linalg.norm(X, axis=1)[:, None], np.ones(len(X))]
    assert compute_relative_error(compiled(k, X, X, v), F @ (F.T @ v)) < 1e-5


def test_a_large_product_keeps_static_parameters_static():
    X, v = make_points(2901), make_points(2901, 1, 1)[:, 0]
    kernel = rk.kernels.Warped(KERNEL, lambda p, x: p[0](x[: p[1]]), (jnp.tanh, 2))
    expected = reference.gaussian(*[np.tanh(X[:, :2])] * 2, 1.25) @ v
    assert compute_relative_error(rk.matvec(kernel, X, X, v), expected) < 1e-4


@pytest.mark.parametrize("n", [96, 600])
def test_the_direct_solve_agrees_with_the_loop(n, rng):
    X, weight = make_points(n), rng.integers(0, 3, n)
    y = np.stack([make_targets("squared", X), 1000 + X[:, 0]], 1)
    options = {"lam": 1e-4, "intercept": True, "sample_weight": weight}
    values, minimum = solve_reference("squared", X, y, 1e-4, basis=np.ones(n), weight=weight)
    direct = rk.fit(KERNEL, X, y, **options)
    assert_allclose(direct.predict(X), values, rtol=1e-6, atol=2e-3)
    assert_allclose(direct.objective, minimum, rtol=1e-3)
    if n < 100:
        iterative = rk.fit(KERNEL, X, y, max_steps=10, **options)
        assert_allclose(iterative.predict(X), direct.predict(X), atol=2e-3)


@pytest.mark.slow
def test_many_classes_on_centers():
    X = make_points(700, 6)
    y = np.argmax(X + 0.3 * make_points(700, 6, 1), 1)
    s = rk.fit(KERNEL, X, y, lam=1e-3, loss=rk.losses.Softmax(), centers=256, intercept=True)
    Z = np.asarray(s.function.centers)
    K, K_centers = reference.gaussian(X, Z, 1.25), reference.gaussian(Z, Z, 1.25)
    values, _ = reference.solve_newton(
        K, y, 1e-3, reference.cross_entropy, K_centers=K_centers, basis=np.ones(700), outputs=6
    )
    assert compute_relative_error(s.predict(X), values) < 2e-3
