"""`jit`, `vmap`, `scan`, compilation caches, and lowering for other platforms."""

import gc
import re
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from backend import FLOAT64_PRECISION, TRACED_PRECISION
from numpy.testing import assert_allclose
from problems import KERNEL, LOSSES, make_points, make_targets, solve_reference
from reference import compute_relative_error

import rkhs_jax as rk
from rkhs_jax._runtime.fingerprint import compute_fingerprint

X = make_points()
Y = make_targets("squared", X)
LABELS = make_targets("logistic", X)
LOGISTIC = rk.losses.Logistic()


@pytest.mark.parametrize("centers", [None, 30])
def test_vmap_of_jit(centers):
    lams = np.array([1e-6, 1e-2, 10], "f4")

    def run_fit(lam):
        return rk.fit(
            KERNEL, X, LABELS, lam=lam, loss=LOGISTIC, centers=centers, precision=TRACED_PRECISION
        )

    batch = jax.vmap(jax.jit(run_fit))(lams)
    assert batch.converged.all()
    for lam, values in zip(lams, jax.vmap(lambda s: s.predict(X))(batch), strict=True):
        assert compute_relative_error(values, run_fit(lam).predict(X)) < 1e-3


def test_scan_carries_a_solution():
    def step(previous, lam):
        s = rk.fit(KERNEL, X, LABELS, lam=lam, loss=LOGISTIC, init=previous)
        return s, s.predict(X)

    first = rk.fit(KERNEL, X, LABELS, lam=1.0, loss=LOGISTIC)
    _, values = jax.lax.scan(step, first, jnp.array([0.1, 0.01]))
    assert (
        compute_relative_error(values[1], solve_reference("logistic", X, LABELS, 0.01).values)
        < 1e-3
    )


def test_invalid_values_under_jit_set_status():
    @jax.jit
    def run_fit(scale=1.0, X=X, y=LABELS, lam=1.0):
        return rk.fit(rk.kernels.Gaussian(scale), X, y, lam=lam, loss=LOGISTIC)

    valid = {"scale": 1.0, "X": X, "y": LABELS, "lam": 1.0}
    assert run_fit(**valid).converged
    for change, message in [
        ({"scale": -1.0}, "lengthscale"),
        ({"lam": 0.0}, "lam"),
        ({"X": X * np.nan}, "NaN"),
        ({"y": LABELS + 1}, "labels"),
    ]:
        s = run_fit(**valid | change)
        assert message in str(s.status)
        assert np.isnan(s.function.weights).all()


def test_new_values_objects_and_similar_sizes_do_not_recompile(compilations):
    def call_api(i):
        kernel = (1 + i) * rk.kernels.Gaussian(1 + i / 10)
        n = 96 - i % 20
        s = rk.fit(kernel, X[:n], Y[:n], lam=0.1 + i, loss=rk.losses.Huber(1 + i))
        scale = np.full(3, 1.0 + i, "f4")
        rk.matvec(lambda x, z: x @ (scale * z), X[:n], X[: n - 1], Y[: n - 1])
        return s.predict(X[: 1 + n // 4]), rk.gram(kernel, X[:n])

    call_api(0)
    compilations.clear()
    gc.collect()
    live_array_count = len(jax.live_arrays())
    for i in range(1, 300):
        call_api(i)
    gc.collect()
    assert not compilations
    assert len(jax.live_arrays()) <= live_array_count + 20


@pytest.mark.parametrize("options", [{}, {"intercept": True, "centers": 30}])
def test_compilation_count_is_bounded_over_batch_sizes(options, compilations, rng):
    s = rk.fit(KERNEL, X, Y, lam=1.0, precision=FLOAT64_PRECISION, **options)
    queries = make_points(20_000, seed=1)
    f = s.function
    weights = np.float64(f.weights) + np.asarray(f.remainder.weights)
    expected = reference.gaussian(queries, f.centers, 1.25) @ weights + float(s.intercept)
    sizes = [*rng.integers(1, 20_000, 100), *np.geomspace(1, 20_000, 100).astype(int)]
    compilations.clear()
    for i, n in enumerate(sizes):
        batch = (np.float32, np.float64, jax.device_put)[i % 3](queries[:n])
        assert_allclose(s.predict(batch), expected[:n], atol=1e-5)
    assert len(compilations) <= 6


FACTOR = 1.0


def _get_factor():
    return FACTOR


def test_function_is_retraced_when_captured_state_changes(monkeypatch):
    array = np.ones(3, "f4")
    table = {"a": [1.0]}
    namespace = SimpleNamespace(a=1.0)
    number = 1.0

    def user_kernel(x, z, default=1.0):
        return (array * x) @ z * table["a"][0] * number * default * _get_factor()

    def assert_gram_is_scaled(expected):
        for kernel, extra_factor in (
            (user_kernel, 1),
            (lambda x, z: namespace.a * user_kernel(x, z), namespace.a),
        ):
            assert_allclose(rk.gram(kernel, X), extra_factor * expected * X @ X.T, atol=1e-3)

    assert_gram_is_scaled(1)
    array *= 2
    assert_gram_is_scaled(2)
    table["a"][0] = 2.0
    namespace.a = 3.0
    number = -0.5
    assert_gram_is_scaled(-2)
    assert compute_fingerprint(user_kernel) == compute_fingerprint(user_kernel) is not None
    for change in (
        lambda: monkeypatch.setitem(globals(), "FACTOR", 2.0),
        lambda: setattr(user_kernel, "__defaults__", (2.0,)),
        lambda: table["a"].insert(0, 3.0),
    ):
        before = compute_fingerprint(user_kernel)
        change()
        assert compute_fingerprint(user_kernel) != before
    for impure in (
        lambda: np.random.rand(),
        lambda: namespace.a,
        lambda: time.time(),
        lambda: globals(),
    ):
        assert compute_fingerprint(impure) is None


def test_closed_over_array_can_be_deleted_and_recreated():
    for _ in range(2):
        scale = jax.device_put(np.full(3, 2, "f4"))
        assert_allclose(rk.gram(lambda x, z, s=scale: (s * x) @ z, X), 2 * X @ X.T, atol=1e-3)
        scale.delete()


def test_model_does_not_alias_input_arrays(cpu_device):
    """On a CPU, JAX uses aligned host memory without copying it."""
    buffer = np.ones(X.size + 32, "f4")
    aligned = buffer[-buffer.ctypes.data % 64 // 4 :][: X.size].reshape(X.shape)
    aligned[:] = X
    for f in (rk.Function(KERNEL, aligned, Y), rk.fit(KERNEL, aligned, Y, lam=1.0).function):
        assert not np.shares_memory(f.centers, buffer)
    assert not np.shares_memory(
        rk.kernels.Precomputed(aligned.ravel()[:64].reshape(8, 8)).K, buffer
    )


def test_solution_keeps_closure_values_from_fit_time():
    scale = np.ones(3, "f4")
    s = rk.fit(lambda x, z: x @ (scale * z), X, Y, lam=1.0)
    before = s.predict(X)
    scale *= 2
    assert_allclose(s.predict(X), before)


@pytest.mark.parametrize(
    "platform, name, n, options",
    [
        ("cuda", "squared", 96, {}),
        ("tpu", "softmax", 96, {"outputs": 3, "centers": 20}),
        ("cuda", "logistic", 50_000, {"intercept": True}),
        ("tpu", "huber", 500_000, {"centers": 1000}),
    ],
)
def test_accelerator_lowering_has_highest_precision_and_no_float64(platform, name, n, options):
    def compute_output(kernel, X, y):
        s = rk.fit(kernel + (lambda x, z: x @ z), X, y, lam=0.1, loss=LOSSES[name].loss, **options)
        return s.predict(X[:9]).sum()

    shapes = jax.ShapeDtypeStruct((n, 12), "f4"), jax.ShapeDtypeStruct((n,), "f4")
    traced = jax.jit(jax.grad(compute_output)).trace(KERNEL, *shapes)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert "f64" not in text and "callback" not in text


def test_traced_learning_rate():
    def compute_objective(learning_rate):
        return rk.fit(KERNEL, X, Y, lam=1.0, optimizer=optax.adam(learning_rate)).objective

    assert_allclose(
        jax.vmap(compute_objective)(jnp.array([0.02, 0.05])),
        solve_reference("squared", X, Y, 1.0).objective,
        rtol=1e-4,
    )


def test_non_array_parameters_stay_static():
    def compute_output(scale, params):
        kernel = rk.kernels.Warped(rk.kernels.Gaussian(scale), lambda p, x: p[0](x[: p[1]]), params)
        return rk.fit(kernel, X, Y, lam=0.1).objective

    upper, lower = (
        reference.solve_newton(
            reference.gaussian(*[np.tanh(X[:, :2])] * 2, 1 + h), Y, 0.1
        ).objective
        for h in (1e-4, -1e-4)
    )
    assert_allclose(jax.grad(compute_output)(1.0, (jnp.tanh, 2)), (upper - lower) / 2e-4, rtol=1e-3)
