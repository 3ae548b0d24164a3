"""Tests that every kernel must pass. Add a new kernel to `CASES` in `kernel_table.py`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backend import IS_CPU
from hypothesis import given
from hypothesis import strategies as st
from kernel_table import CASES, assert_close
from problems import make_points

import rkhs_jax as rk
from rkhs_jax._runtime.pytree import iterate_nodes
from rkhs_jax.kernels.base import Kernel, as_kernel

parametrize_kernels = pytest.mark.parametrize("name", CASES)


def draw_points(case, n, d, dtype, seed=0, scale=1.0):
    X = case.to_domain(scale * make_points(n, d, seed).astype(float) / d**0.25)
    return X.astype(dtype) if X.dtype.kind == "f" else X


def promote_to_float64(X):
    return X.astype(float) if X.dtype.kind == "f" else X


def evaluate_pointwise(kernel, X, Z):
    return jax.vmap(lambda x: jax.vmap(lambda z: kernel(x, z))(Z))(X)


def test_cases_cover_every_public_kernel():
    public = {getattr(rk.kernels, name) for name in rk.kernels.__all__}
    classes = {c for c in public if isinstance(c, type) and issubclass(c, Kernel)} - {Kernel}
    assert classes <= {
        type(part) for case in CASES.values() for part in iterate_nodes(case.kernel, Kernel)
    }


@pytest.mark.parametrize(
    "name, d, dtype, tolerance",
    [(name, 2, "f4", 3e-6) for name in CASES]
    + [(name, 19, "f4", 1e-5) for name, case in CASES.items() if case.has_high_dimensional_path]
    + [(name, 11, "f8", 1e-12) for name in CASES],
)
def test_gram_matvec_diag_and_call_match_formula(name, d, dtype, tolerance):
    case = CASES[name]
    v = np.cos(np.arange(159), dtype=dtype)
    X = draw_points(case, 200, d, dtype)
    k = case.kernel
    Z = np.concatenate([draw_points(case, 150, d, dtype, seed=1), X[:9]])
    K = case.formula(promote_to_float64(X), promote_to_float64(Z))

    def compute_all_forms(X, Z):
        return (
            rk.gram(k, X, Z),
            rk.matvec(k, X, Z, v),
            rk.diag(k, X[:9]),
            evaluate_pointwise(k, X[:9], Z),
        )

    with jax.enable_x64(dtype == "f8"):
        gram, product, diagonal, pointwise = jax.jit(compute_all_forms)(X, Z)
    assert gram.dtype == product.dtype == diagonal.dtype == dtype
    assert_close(gram, K, tolerance)
    assert_close(product, K @ v, 30 * tolerance)
    assert_close(diagonal, np.diag(K[:9, -9:]), tolerance)
    assert_close(pointwise, K[:9], tolerance)


@parametrize_kernels
@given(seed=st.integers(0, 10**6), scale=st.floats(0.01, 10))
def test_symmetric_and_positive_semidefinite(name, seed, scale):
    case = CASES[name]
    K = np.asarray(rk.gram(case.kernel, draw_points(case, 96, 5, "f4", seed, scale)), float)
    assert_close(K, K.T, 1e-6)
    assert np.linalg.eigvalsh(K)[0] > -1e-6 * np.trace(K)


@pytest.mark.parametrize(
    "name, d", [(name, 9 if name in ("gaussian", "spectral") else 2) for name in CASES]
)
def test_gradients_with_duplicate_rows_are_finite_and_match_pointwise(name, d):
    case = CASES[name]
    X = np.repeat(draw_points(case, 4, d, "f4"), 2, 0)
    weights = make_points(8, 8)

    def compute_gradient(matrix, k, X):
        grad_fn = jax.grad(lambda k, X, w: jnp.sum(w * matrix(k, X, X)), (0, 1, 2), allow_int=True)
        return [leaf for leaf in jax.tree.leaves(grad_fn(k, X, weights)) if leaf.dtype == "f4"]

    compute_gradients = jax.jit(
        lambda k, X: (compute_gradient(rk.gram, k, X), compute_gradient(evaluate_pointwise, k, X))
    )
    for actual, expected in zip(*compute_gradients(as_kernel(case.kernel), X), strict=True):
        assert np.isfinite(actual).all()
        assert_close(actual, expected, 1e-5)


@parametrize_kernels
def test_repr_is_one_line_and_static_fields_have_builtin_types(name):
    kernel = CASES[name].kernel
    assert len(repr(kernel)) < 160 and "\n" not in repr(kernel)
    for part in iterate_nodes(kernel, Kernel):
        for field in filter(lambda f: f.metadata.get("static"), dataclasses.fields(part)):
            value = getattr(part, field.name)
            values = value if isinstance(value, tuple) else [value]
            assert set(map(type, values)) <= {bool, int, float, str}


def test_matvec_and_gradient_with_partial_tiles(x64, rng):
    case = CASES["composite"]
    n = 1301
    m = 1187
    d = 4
    arguments = (
        case.kernel,
        draw_points(case, n, d, "f8"),
        draw_points(case, m, d, "f8", 1),
        rng.normal(size=(m, 2)),
    )

    def compute_value_and_grad(product):
        return jax.jit(jax.value_and_grad(lambda a: jnp.sin(product(*a)).sum()))(arguments)

    expected = compute_value_and_grad(lambda k, X, Z, V: evaluate_pointwise(k, X, Z) @ V)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-9), compute_value_and_grad(rk.matvec), expected)


@pytest.mark.parametrize("name", ["composite", "warped", "chi_squared"])
def test_matvec_memory_is_linear_forward_and_backward(name):
    case = CASES[name]
    n = 200_000
    sample = draw_points(case, 2, 10, "f4")
    X = jax.ShapeDtypeStruct((n, *sample.shape[1:]), sample.dtype)
    v = jax.ShapeDtypeStruct((n,), "f4")
    gradient = jax.grad(
        lambda k, X, v: jnp.sum(rk.matvec(k, X, X, v) ** 2), (0, 1, 2), allow_int=True
    )
    compiled = jax.jit(gradient).lower(case.kernel, X, v).compile()
    # K would take 160 GB. An accelerator uses tiles with 128 times as many entries.
    assert compiled.memory_analysis().temp_size_in_bytes < (400e6 if IS_CPU else 20e9)
