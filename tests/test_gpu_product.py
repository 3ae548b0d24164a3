"""The fused GPU product and its derivatives, against the definition in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from gpu_backends import CARDS, make_config, use_card
from numpy.testing import assert_allclose
from problems import make_points, solve_reference
from reference import compute_relative_error

import rkhs_jax as rk
from rkhs_jax import kernels as K
from rkhs_jax.backends.config import get_device_config, override_device_config
from rkhs_jax.backends.gpu import scalar_program, selection
from rkhs_jax.solvers import config as solver_config

N, M = 150, 210  # No tile divides them.


def warp(matrix, x):
    return jnp.tanh(x @ matrix)


# Each is a kernel, the number of features and the number of columns.
CASES = {
    "gaussian": (lambda: K.Gaussian(2.5), 8, 1),
    "few_features": (lambda: K.Gaussian(np.array([0.7, 1.1, 2.0])), 3, 1),
    "many_columns": (lambda: K.Matern(np.linspace(3, 5, 16), nu=2.5), 16, 64),
    "many_features": (lambda: K.RationalQuadratic(6.0, 1.5), 70, 5),
    "uncompensated": (lambda: K.Matern(4.0), 17, 4),
    "nonsmooth": (lambda: K.Matern(2.0, nu=0.5), 5, 2),
    "laplacian": (lambda: K.Laplacian(4.0), 4, 9),
    "polynomial": (lambda: K.Polynomial(3, 2.0), 20, 1),
    "combination": (
        lambda: 0.7 * K.Gaussian(np.linspace(2, 3, 6)) * K.Linear() + K.Matern(3.0) + 0.2,
        6,
        1,
    ),
    "normalized": (lambda: K.Normalized(K.Polynomial(2, 1.0)), 5, 1),
    "warped": (lambda: K.Warped(K.Gaussian(1.5), warp, make_points(7, 5, 9) / 2), 7, 1),
}


def make_operands(d, column_count):
    return make_points(N, d), make_points(M, d, 1), make_points(M, column_count, 2)


def multiply_by_definition(kernel, X, Z, V):
    return jax.vmap(lambda x: jax.vmap(lambda z: kernel(x, z))(Z))(X) @ V


def evaluate_in_float64(fn, *args):
    with jax.enable_x64(True):
        args = jax.tree.map(lambda a: np.asarray(a, np.float64), args)
        return jax.device_get(jax.jit(fn)(*args))


def assert_trees_close(actual, expected, tolerance):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    "name", [n if n == "gaussian" else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_product_and_gradient_match_definition(card, name):
    make_kernel, d, column_count = CASES[name]
    args = make_kernel(), *make_operands(d, column_count)
    W = make_points(N, column_count, 3)

    def differentiate(multiply):
        def compute_value_and_cotangents(W, *args):
            value, pull = jax.vjp(multiply, *args)
            return value, pull(W)

        return compute_value_and_cotangents

    with use_card(card) as launch_configs:
        value, cotangents = jax.jit(differentiate(rk.matvec))(W, *args)
    expected = evaluate_in_float64(differentiate(multiply_by_definition), W, *args)
    assert_trees_close(value, expected[0], 2e-6)
    assert_trees_close(cotangents, expected[1], 3e-5)
    assert bool(launch_configs) == (card != "T4")
    if name == "gaussian" and card != "T4":  # Two branches, each with a product and two passes.
        assert len(launch_configs) == 6


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", ["few_features", "many_features", "combination"])
@pytest.mark.slow
def test_tangent_matches_definition(card, name):
    make_kernel, d, column_count = CASES[name]
    args = make_kernel(), *make_operands(d, column_count)
    tangents = jax.tree.map(lambda a: 1e-6 * np.cos(7 * np.asarray(a)), args)
    with use_card(card):
        actual = jax.jit(lambda *both: jax.jvp(rk.matvec, *both))(args, tangents)
    expected = evaluate_in_float64(
        lambda *both: jax.jvp(multiply_by_definition, *both), args, tangents
    )
    assert_trees_close(actual, expected, 1e-5)


@pytest.mark.parametrize("argument", range(4))
def test_gradient_in_one_argument(argument):
    args = K.Gaussian(2.5), *make_operands(8, 1)

    def differentiate(multiply):
        return jax.grad(lambda *args: jnp.sum(multiply(*args) ** 2), argument)

    with use_card("T4"):
        actual = jax.jit(differentiate(rk.matvec))(*args)
    assert_trees_close(
        actual, evaluate_in_float64(differentiate(multiply_by_definition), *args), 1e-5
    )


@pytest.mark.parametrize("card", ["T4", "H100"])
@pytest.mark.slow
def test_vmap_second_derivatives_and_transposition(card):
    X, Z, V = make_operands(40, 3)

    def transform(multiply):
        def compute_all(scales, X, Z, V):
            def multiply_scaled(scale, v):
                return multiply(K.Gaussian(scale), X, Z, v)

            def compute_total(scale):
                return jnp.sum(multiply(K.Gaussian(scale), X * scale / 6, Z, V[:, 0]) ** 2)

            transpose = jax.linear_transpose(lambda v: multiply_scaled(scales[0], v), V[:, 0])
            return (
                jax.vmap(multiply_scaled, (None, 1))(scales[0], V),
                jax.vmap(jax.grad(compute_total))(scales),
                jax.grad(jax.grad(compute_total))(scales[0]),
                transpose(X[:, 0]),
            )

        return compute_all

    args = np.array([6.0, 7.0], np.float32), X, Z, V
    with use_card(card):
        actual = jax.jit(transform(rk.matvec))(*args)
    assert_trees_close(actual, evaluate_in_float64(transform(multiply_by_definition), *args), 1e-4)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("d", [8, 40])
def test_distant_points_stay_accurate(card, d):
    """Two clusters, on both sides of each limit on the norm, and beyond the range of float16."""
    with use_card(card):
        multiply = jax.jit(rk.matvec)
        for distance in (10, 11.5, 30, 33, 1e3, 1e5):
            X, Z, V = make_operands(d, 1)
            X, Z = X / d**0.5, Z / d**0.5
            for points in (X, Z):
                points[:, 0] += distance * (-1) ** np.arange(len(points))
            error = compute_relative_error(
                multiply(K.Gaussian(1.0), X, Z, V), reference.gaussian(X, Z) @ V
            )
            # A float32 matrix product, which serves up to a norm of 11.3, gives about 1e-5.
            assert error < (2e-5 if d == 40 and distance == 10 else 2e-6), distance


@pytest.mark.parametrize("card", CARDS)
def test_extreme_scales_and_non_finite_rows(card):
    X, Z, V = make_operands(8, 6)
    V *= np.float32([1e-25, 1e-8, 1, 1e8, 1e30, 0])
    X[1, 0] = 14  # Its entries are below 1e-7.
    expected = reference.gaussian(X, Z, 2.0) @ V
    with use_card(card):
        multiply = jax.jit(rk.matvec)
        actual = np.asarray(multiply(K.Gaussian(2.0), X, Z, V))
        X[2, 0], X[3, 0] = np.nan, 1e30
        with_outliers = np.asarray(multiply(K.Gaussian(2.0), X, Z, V))
    bound = 5e-6 * reference.gaussian(X[:2], Z, 2.0) @ np.abs(V)
    for result in (actual, with_outliers):
        assert np.all(np.abs(result[:2] - expected[:2]) <= bound)
    assert np.isnan(with_outliers[2]).all() and not with_outliers[3].any()


def test_inner_products_of_unlike_points():
    X, Z, V = make_operands(40, 1)
    X[0] *= 1e12
    with use_card("T4"):
        actual = rk.matvec(K.Polynomial(2, 1.0), X, Z, V)
    assert compute_relative_error(actual[1:], (X[1:].astype(float) @ Z.T + 1) ** 2 @ V) < 2e-6


@pytest.mark.parametrize(
    "kernel", [K.Matern(3.0, nu=2.2), K.Matern(6.0, nu=0.5), K.Periodic(4.0, 3.0)]
)
@pytest.mark.parametrize("d", [32, 33])
@pytest.mark.slow
def test_kernels_at_the_limit_of_coordinates(kernel, d):
    args = kernel, *make_operands(d, 1)
    with use_card("H100"):
        actual = jax.jit(rk.matvec)(*args)
    assert_trees_close(actual, evaluate_in_float64(multiply_by_definition, *args), 3e-6)


@pytest.mark.parametrize("card", CARDS)
def test_padding_does_not_dominate_a_distant_row(card):
    X, Z, V = make_operands(8, 6)
    X[:3, 0] = 16, 18, 20
    with use_card(card):
        actual = jax.jit(rk.matvec)(K.Gaussian(2.0), X, Z[:200], V[:200] ** 2)
    assert_allclose(actual, reference.gaussian(X, Z[:200], 2.0) @ V[:200] ** 2, rtol=3e-5)


@pytest.mark.parametrize("card", CARDS)
def test_product_of_inner_products_stays_in_range(card):
    X, Z, V = make_operands(8, 1)
    args = K.Linear() * K.Linear() * K.Polynomial(1, 0.0), X / 1000, Z / 1000, 1e30 * V
    with use_card(card):
        actual = jax.jit(rk.matvec)(*args)
    assert_trees_close(actual, evaluate_in_float64(multiply_by_definition, *args), 2e-6)


class GaussianMixture(K.Gaussian):
    rates: jax.Array = None

    def evaluate_profile(self, r2):
        return jnp.exp(-r2[..., None] * self.rates).sum(-1)


def test_gradients_of_profiles_with_tables_and_array_parameters():
    X, Z, V = make_operands(3, 1)
    kernels = [
        K.Matern(2.0, nu=2.2),
        K.Matern(2.0, nu=3.7),
        GaussianMixture(2.0, np.array([1.0, 3.0])),
    ]

    def differentiate(multiply):
        gradient = jax.grad(lambda kernel, X: multiply(kernel, X, Z, V).sum(), (0, 1))
        return lambda kernels, X: [gradient(kernel, X) for kernel in kernels]

    with use_card("T4"):
        actual = jax.jit(differentiate(rk.matvec))(kernels, X)
    assert_trees_close(
        actual, evaluate_in_float64(differentiate(multiply_by_definition), kernels, X), 3e-5
    )


def test_derivative_transposes_in_the_weights():
    X, Z, V = make_operands(3, 1)

    def differentiate(v):
        return jax.jvp(lambda scale: rk.matvec(K.Gaussian(scale), X, Z, v), (1.0,), (1.0,))[1]

    with use_card("T4"):
        (actual,) = jax.jit(jax.linear_transpose(differentiate, V))(X[:, :1])
    derivative = reference.gaussian(X, Z) * reference.compute_distances(X, Z, 1) ** 2
    assert compute_relative_error(actual, derivative.T @ X[:, :1]) < 1e-5


def test_empty_weights_export_and_varying_axes(mesh_devices):
    X, Z, V = make_operands(40, 1)
    multiply = jax.jit(lambda X, V: rk.matvec(K.Gaussian(np.float32(6)), X, Z, V))
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,), devices=mesh_devices[:2])
    with use_card("T4"):
        assert multiply(X, V[:, :0]).shape == (N, 0)
        assert jax.vmap(multiply, (None, 1))(X, V[:, :0]).shape == (0, N)
        with pytest.raises(ValueError, match="Pass check_vma=False"):
            specs = {"in_specs": jax.P("rows"), "out_specs": jax.P("rows")}
            jax.jit(jax.shard_map(lambda X: multiply(X, V), mesh=mesh, **specs))(X)
        with jax.enable_x64(True):
            actual = jax.export.export(multiply, platforms=("cpu", "cuda"))(X, V).call(X, V)
    assert compute_relative_error(actual, reference.gaussian(X, Z, 6.0) @ V) < 2e-6


def test_float64_product(x64):
    X, Z, V = (a.astype(np.float64) for a in make_operands(8, 5))
    with use_card("H100") as launch_configs:
        actual = rk.matvec(K.Gaussian(2.0), X, Z, V)
    assert compute_relative_error(actual, reference.gaussian(X, Z, 2.0) @ V) < 1e-13
    assert not launch_configs


def test_product_and_gradient_on_a_mesh(mesh_devices):
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,), devices=mesh_devices)
    args = K.Gaussian(6.0), *make_operands(40, 1)

    def differentiate(multiply):
        return jax.value_and_grad(lambda *args: jnp.sum(multiply(*args) ** 2), range(4))

    with use_card("T4"):
        actual = jax.jit(differentiate(lambda *args: rk.matvec(*args, mesh=mesh)))(*args)
    assert_trees_close(
        actual, evaluate_in_float64(differentiate(multiply_by_definition), *args), 1e-5
    )


@pytest.mark.parametrize("card", ["T4", pytest.param("H100", marks=pytest.mark.slow)])
def test_fit_of_real_data_matches_the_dense_optimum(card, load_dataset, monkeypatch):
    monkeypatch.setattr(solver_config, "MAX_DENSE_ROWS", 128)  # So that CG multiplies by K.
    X, y = load_dataset("kin40k", 300)
    with use_card(card, max_stored_bytes=0) as launch_configs:
        solution = rk.fit(K.Gaussian(2.0), X, y, lam=0.1, precision="float32", tol=1e-4)
    actual = solution.predict(X)
    expected = solve_reference("squared", X, y, 0.1, lambda A, B: reference.gaussian(A, B, 2.0))[0]
    assert compute_relative_error(actual, expected) < 1e-4
    assert bool(launch_configs) == (card == "H100")


def lower_for_cuda(card, fn, *args):
    with override_device_config(make_config(card)):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def make_structs(n, d, column_count):
    return [jax.ShapeDtypeStruct((n, width), np.float32) for width in (d, d, column_count)]


@pytest.mark.parametrize(
    "card, name", [("T4", "many_features"), ("A100", "gaussian"), ("H100", "many_columns")]
)
@pytest.mark.slow
def test_lowering_for_cuda(card, name, monkeypatch):
    monkeypatch.setattr(selection, "check_pallas", lambda *_: True)
    make_kernel, d, column_count = CASES[name]
    gradient = jax.grad(lambda *args: jnp.sum(rk.matvec(*args) ** 2), range(4))
    text = lower_for_cuda(card, gradient, make_kernel(), *make_structs(2**17, d, column_count))
    assert ("mosaic_gpu" in text) == (card != "T4")
    assert "xf16>" in text and "f64" not in text
    assert all(
        "[HIGHEST, HIGHEST]" in line for line in re.findall(r"stablehlo.dot_general.*", text)
    )


@pytest.mark.parametrize("n, expected", [(2**13 - 1, False), (2**13, True)])
def test_pallas_serves_only_large_products(n, expected, monkeypatch):
    monkeypatch.setattr(selection, "check_pallas", lambda *_: True)
    text = lower_for_cuda("H100", rk.matvec, K.Gaussian(), *make_structs(n, 2, 1))
    assert ("mosaic_gpu" in text) == expected


@pytest.mark.parametrize("on_mesh", [True, False])
def test_pallas_serves_shards_but_no_partitioned_program(on_mesh, mesh_devices, monkeypatch):
    monkeypatch.setattr(selection, "check_pallas", lambda *_: True)
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,), devices=mesh_devices)
    X, Z, V = make_structs(2**15, 2, 1)
    V = V.update(sharding=jax.NamedSharding(mesh, jax.P("rows")))

    def compute_total(X, Z, V):
        return jnp.sum(rk.matvec(K.Gaussian(), X, Z, V, mesh=mesh if on_mesh else None) ** 2)

    text = lower_for_cuda("H100", jax.grad(compute_total), X, Z, V)
    assert text.count("@mosaic_gpu") == 2 * on_mesh  # The product and the row pass.


@pytest.mark.parametrize("fault", ["exception", "mismatch", None])
def test_check_on_the_card(fault, monkeypatch, caplog):
    def reduce(reduction, launch_config):
        if fault == "exception":
            raise RuntimeError("ptxas failed")
        outputs = selection.reduce_with_xla(reduction, tile_area=2**20)
        return jax.tree.map(lambda a: a * (1.001 if fault else 1), outputs)

    monkeypatch.setattr(selection, "_reduce_with_pallas", reduce)
    monkeypatch.setattr(selection, "check_pallas", selection.check_pallas.__wrapped__)
    results = []
    jax.eval_shape(lambda: results.append(selection.check_pallas(jax.devices()[0], CARDS["H100"])))
    assert results == [fault is None]
    assert ("use XLA" in caplog.text) == (fault is not None)


def test_small_exponents_lower_in_pallas(monkeypatch):
    monkeypatch.setattr(selection, "check_pallas", lambda *_: True)
    kernel = K.Gaussian() ** 1 * K.Polynomial(1) + K.Gaussian() ** 0
    assert "mosaic_gpu" in lower_for_cuda(
        "H100", lambda *a: rk.matvec(kernel * K.Gaussian(), *a), *make_structs(2**14, 2, 1)
    )


def test_xla_runs_if_the_check_fails(monkeypatch):
    monkeypatch.setattr(selection, "check_pallas", lambda *_: False)
    assert "mosaic_gpu" not in lower_for_cuda(
        "H100", rk.matvec, K.Gaussian(), *make_structs(2**14, 8, 1)
    )


def test_xla_runs_if_a_kernel_fails_to_lower(monkeypatch, caplog):
    monkeypatch.setattr(selection, "check_pallas", lambda *_: True)
    monkeypatch.setitem(scalar_program._ELEMENTWISE, "square", jnp.tan)  # Mosaic GPU has no `tan`.
    text = lower_for_cuda("H100", rk.matvec, K.Gaussian(), *make_structs(2**14 + 1, 2, 1))
    assert "mosaic_gpu" not in text and "stablehlo.exponential" in text
    assert "failed to lower" in caplog.text


def test_pallas_passes_the_check_on_this_card():
    cores = get_device_config().tensor_cores
    if cores is None or cores.instruction is None:
        pytest.skip("needs an NVIDIA GPU from Ampere on")
    assert selection.check_pallas(jax.devices()[0], cores)
