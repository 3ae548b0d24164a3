"""Derivatives through `fit`, against automatic differentiation of unrolled Newton steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backend import FLOAT64_PRECISION, IS_CPU, TRACED_PRECISION
from numpy.testing import assert_allclose
from problems import KERNEL, make_points, make_targets

import rkhs_jax as rk

X = np.vstack([make_points(36, 2), make_points(4, 2)])  # With repeated rows.
X_TEST = make_points(12, 2, seed=2)
LINEAR = rk.kernels.Linear()


def gram(scale, A, B):
    return jnp.exp(-0.5 * jnp.sum(((A[:, None] - B) / scale) ** 2, -1))


def make_smooth_absolute_loss(p):
    return lambda f, y: jnp.sqrt(p["width"] ** 2 + (f - y) ** 2)


class Case(NamedTuple):
    target_name: str
    build_loss: Callable  # From the parameters.


CASES = {
    "squared": Case("squared", lambda p: rk.losses.Squared()),
    "huber": Case("squared", lambda p: rk.losses.Huber(p["width"])),
    "closure": Case("squared", make_smooth_absolute_loss),
    "softmax": Case("softmax", lambda p: rk.losses.Softmax()),
}


def make_parameters(name, lam, centers):
    p = {
        "scale": np.array([0.9, 1.3]),
        "lam": lam,
        "X": X,
        "weight": 1 + np.arange(40) % 3,
        "width": 0.7,
    }
    p |= {"Z": make_points(9, 2, seed=3)} if centers else {}
    p |= {"y": make_targets("squared", X)} if name != "softmax" else {}
    return jax.tree.map(lambda a: np.asarray(a, np.float32), p)


def fit_case(name, p, **options):
    return rk.fit(
        rk.kernels.Gaussian(p["scale"]),
        p["X"],
        p.get("y", make_targets(CASES[name].target_name, X)),
        lam=p["lam"],
        loss=CASES[name].build_loss(p),
        sample_weight=p["weight"],
        centers=p.get("Z"),
        outputs=3 if name == "softmax" else None,
        intercept=True,
        **options,
    )


def compute_actual(name, p, **options):
    s = fit_case(name, p, **options)
    return jnp.sum(jnp.sin(s.predict(X_TEST))) + 0.1 * s.objective


def compute_unrolled(name, p, start):
    """Three full Newton steps from near the optimum: enough for its first two derivatives."""
    Z = p.get("Z", p["X"])
    y = p.get("y", make_targets(CASES[name].target_name, X))
    K = gram(p["scale"], p["X"], Z)
    K_centers = gram(p["scale"], Z, Z)
    loss = CASES[name].build_loss(p)

    def sum_losses(f):
        return p["weight"] @ jax.vmap(loss)(f, y)

    def compute_residual(u):
        loss_gradient = jax.grad(sum_losses)(K @ u[:-1] + u[-1])
        stationarity = (
            K.T @ loss_gradient + 2 * p["lam"] * K_centers @ u[:-1]
            if "Z" in p
            else loss_gradient + 2 * p["lam"] * u[:-1]
        )
        return jnp.append(stationarity, loss_gradient.sum(0) + (name == "softmax") * u[-1].sum())

    def take_newton_step(u, _):
        J = jax.jacfwd(compute_residual)(u).reshape(u.size, u.size)
        return u - jnp.linalg.solve(J, compute_residual(u)).reshape(u.shape), None

    u = jax.lax.scan(take_newton_step, start, length=3)[0]
    objective = sum_losses(K @ u[:-1] + u[-1]) + p["lam"] * jnp.sum(u[:-1] * (K_centers @ u[:-1]))
    return jnp.sum(jnp.sin(gram(p["scale"], X_TEST, Z) @ u[:-1] + u[-1])) + 0.1 * objective


def get_coefficients(s):
    return np.concatenate([s.function.weights, s.intercept[None]], dtype=float)


def as_float64(p):
    return jax.tree.map(lambda a: np.asarray(a, float), p)


def assert_trees_close(actual, expected, tolerance):
    for name, value in expected.items():
        assert_allclose(
            actual[name], value, rtol=0, atol=tolerance * np.abs(value).max(), err_msg=name
        )


@pytest.mark.parametrize(
    "name, centers, dtype, precision, transform, lams",
    [
        ("squared", False, "f4", TRACED_PRECISION, jax.grad, (1, 1e-6)),
        ("squared", False, "f4", "float32", jax.jacfwd, (1, 1e-2)),
        ("squared", True, "f8", "auto", jax.grad, (1, 1e-4)),
        ("huber", False, "f8", "auto", jax.jacfwd, (1, 1e-4)),
        ("closure", False, "f4", "float32", jax.grad, (1, 1e-2)),
        ("closure", True, "f4", TRACED_PRECISION, jax.jacfwd, (1, 1e-6)),
        ("softmax", False, "f8", "auto", jax.grad, (1, 1e-3)),
    ],
)
@pytest.mark.slow
def test_derivatives_in_all_inputs(name, centers, dtype, precision, transform, lams):
    derivative = jax.jit(
        transform(
            lambda p: (
                compute_actual(name, p, precision=precision),
                fit_case(name, p, precision=precision),
            ),
            has_aux=True,
        )
    )
    reference_gradient = jax.jit(jax.grad(lambda p, start: compute_unrolled(name, p, start)))
    for lam in lams:
        p = make_parameters(name, lam, centers)
        with jax.enable_x64(dtype == "f8"):
            actual, s = derivative(as_float64(p) if dtype == "f8" else p)
            start = get_coefficients(s)
        with jax.enable_x64(True):
            expected = jax.device_get(reference_gradient(as_float64(p), start))
        assert_trees_close(jax.device_get(actual), expected, 1e-5 if dtype == "f8" else 1e-2)


@pytest.mark.slow
def test_second_derivatives_under_vmap():
    p = make_parameters("huber", 1e-2, False)

    def to_parameters(v):
        return p | {"scale": v[:2], "lam": v[2] ** 2}

    batch = np.array([[0.9, 1.3, 0.1], [1.5, 1.0, 0.5]], "f4")
    actual = jax.jit(
        jax.vmap(
            jax.hessian(
                lambda v: compute_actual("squared", to_parameters(v), precision=FLOAT64_PRECISION)
            )
        )
    )(batch)
    starts = np.array([get_coefficients(fit_case("squared", to_parameters(v))) for v in batch])
    with jax.enable_x64(True):
        expected = jax.jit(
            jax.vmap(jax.hessian(lambda v, u: compute_unrolled("squared", to_parameters(v), u)))
        )(batch.astype(float), starts)
    assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("n", [2048, 2049])
@pytest.mark.slow
def test_eager_gradient_below_and_above_dense_limit(n):
    X_large = make_points(n, 2)
    y = make_targets("squared", X_large)

    def compute_output(v):
        s = rk.fit(rk.kernels.Matern(v[0]), X_large, y, lam=v[1], intercept=True)
        return jnp.sum(jnp.sin(s.predict(X_TEST)))

    def compute_expected(v):
        a = (
            np.sqrt(3)
            * np.linalg.norm(np.vstack([X_large, X_TEST])[:, None] - X_large.astype(float), axis=-1)
            / v[0]
        )
        K = (1 + a) * np.exp(-a)
        ones, w = np.linalg.solve(K[:n] + v[1] * np.eye(n), np.c_[np.ones(n), y]).T
        return np.sin(K[n:] @ (w - ones * w.sum() / ones.sum()) + w.sum() / ones.sum()).sum()

    v = np.array([0.7, 0.5])
    differences = [
        (compute_expected(v + h) - compute_expected(v - h)) / 2e-5 for h in 1e-5 * np.eye(2)
    ]
    actual, gradient = jax.value_and_grad(compute_output)(v.astype("f4"))
    assert_trees_close(
        {"v": gradient, "f": actual}, {"v": differences, "f": compute_expected(v)}, 1e-2
    )


@pytest.mark.filterwarnings("ignore:An exact fit")
@pytest.mark.slow
def test_gradient_memory_is_linear_in_n_and_independent_of_max_steps():
    def compute_output(kernel, X, y):
        return rk.fit(kernel, X, y, lam=1.0, max_steps=10**6).predict(X).sum()

    shapes = jax.ShapeDtypeStruct((200_000, 2), "f4"), jax.ShapeDtypeStruct((200_000,), "f4")
    compiled = jax.jit(jax.grad(compute_output)).lower(KERNEL, *shapes).compile()
    # K would take 160 GB. An accelerator uses larger tiles, and stores the preconditioner.
    assert compiled.memory_analysis().temp_size_in_bytes < (1e9 if IS_CPU else 20e9)


def test_inaccurate_derivative_is_nan():
    y = make_targets("squared", X)

    @jax.jit
    @jax.grad
    def gradient(scale, lam, steps):
        s = rk.fit(rk.kernels.Gaussian(scale), X, y, lam=lam, precision="float32", max_steps=steps)
        return s.predict(X_TEST).sum()

    assert np.isfinite(gradient(2.0, 1.0, 9))
    assert np.isnan(gradient(2.0, 1.0, 0))
    assert np.isnan(gradient(2.0, 1e-6, 9))


@pytest.mark.slow
def test_derivative_with_user_optimizer_and_limited_steps():
    p = make_parameters("squared", 0.1, False) | {"scale": np.float32([3, 3])}
    options = {"optimizer": optax.adam(0.05), "throw": False, "precision": FLOAT64_PRECISION}
    gradient = jax.jit(
        jax.grad(lambda p, steps: compute_actual("squared", p, max_steps=steps, **options))
    )
    start = get_coefficients(fit_case("squared", p))
    with jax.enable_x64(True):
        expected = jax.jit(jax.grad(lambda p: compute_unrolled("squared", p, start)))(as_float64(p))
    # After 50 steps the error of the values is 2%, so only the derivative's magnitude is checked.
    for steps, tolerance in (20_000, 1e-2), (130, 1e-2), (50, 1):
        assert_trees_close(gradient(p, steps), jax.device_get(expected), tolerance)


def predict_linear_ridge(lam, X, y):
    return X_TEST @ jnp.linalg.solve(X.T @ X + lam * jnp.eye(2), X.T @ y)


@pytest.mark.parametrize("n", [200, 2049])
@pytest.mark.slow
def test_lam_derivative_with_low_rank_gram(n):
    X_large = make_points(n, 2)
    y = make_targets("squared", X_large)
    derivative = jax.jit(
        jax.jacrev(
            lambda lam: rk.fit(LINEAR, X_large, y, lam=lam, precision=TRACED_PRECISION).predict(
                X_TEST
            )
        )
    )
    for lam in 1.0, 1e-3, 1e-6:
        with jax.enable_x64(True):
            expected = np.array(jax.jacfwd(predict_linear_ridge)(lam, *as_float64((X_large, y))))
        assert_allclose(derivative(lam), expected, rtol=1e-2)


@pytest.mark.slow
def test_mixed_derivative_with_low_rank_gram():
    y = make_targets("squared", X)

    def compute_mixed_derivative(predict, X):
        return jax.grad(lambda X: jax.grad(lambda lam: predict(lam, X).sum())(0.1))(X)

    actual = compute_mixed_derivative(
        lambda lam, X: rk.fit(LINEAR, X, y, lam=lam).predict(X_TEST), X
    )
    with jax.enable_x64(True):
        expected = np.array(
            compute_mixed_derivative(
                lambda lam, X: predict_linear_ridge(lam, X, y), X.astype(float)
            )
        )
    assert_trees_close({"X": actual}, {"X": expected}, 1e-2)


def test_eager_gradient_in_python_float():
    X = make_points()

    def compute_mean(lam, precision="auto"):
        return rk.fit(KERNEL, X, X[:, 0] ** 2, lam=lam, precision=precision).predict(X).mean()

    upper, lower = (compute_mean(lam, FLOAT64_PRECISION) for lam in (0.105, 0.095))
    assert_allclose(jax.grad(compute_mean)(0.1), (upper - lower) / 0.01, rtol=0.01)
