"""Operators, factorizations and saddle-point solves agree with dense float64 NumPy."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import reference
from gpu_backends import make_config
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import rkhs_jax as rk
from rkhs_jax.backends.config import get_device_config, override_device_config
from rkhs_jax.backends.gpu import selection
from rkhs_jax.linalg.cholesky import Cholesky, PanelCholesky, factorize_by_panels
from rkhs_jax.linalg.constrained_inverse import (
    compute_constrained_eigenpairs,
    compute_constrained_form,
    compute_constrained_inverse,
    compute_constrained_resolvent,
)
from rkhs_jax.linalg.factorizations import (
    CholeskyFactorization,
    WeightedFactorization,
    WoodburyFactorization,
)
from rkhs_jax.linalg.nystrom import NystromMatrix
from rkhs_jax.linalg.operators import KernelMatrix
from rkhs_jax.linalg.saddle_point import (
    SaddlePointPreconditioner,
    factorize_schur_complement,
    solve_saddle_point,
    solve_saddle_point_iteratively,
)

pytestmark = pytest.mark.usefixtures("x64")

LENGTHSCALE = 1.25
KERNEL = rk.kernels.Gaussian(LENGTHSCALE)
N = 70  # Neither the tile sizes nor the mesh size divide it.
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 3))
Z = X[:9]
V = RNG.normal(size=(N, 2))
NOISE = RNG.uniform(0.1, 1, size=(N, 2))
BASIS = np.hstack([np.ones((N, 1)), X[:, :1]])
K = reference.gaussian(X, X, LENGTHSCALE)
WHITENER = np.linalg.inv(np.linalg.cholesky(K[:9, :9]))
FEATURES = K[:, :9] @ WHITENER.T
DENSE = {"kernel": K, "nystrom": FEATURES @ FEATURES.T}
LAYOUTS = ["tiled", "stored", "tiled on a mesh", "stored on a mesh"]


@pytest.fixture
def build_operator(request, layout):
    """A function that builds an operator with this `layout`, and with several tiles per product."""
    mesh = None
    if "mesh" in layout:
        devices = request.getfixturevalue("mesh_devices")
        mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=devices)

    def build(kind, X):
        if kind == "kernel":
            operator = KernelMatrix(KERNEL, X, mesh=mesh)
            return operator.store_entries() if "stored" in layout else operator
        operator = NystromMatrix(KERNEL, X, Z, WHITENER, mesh=mesh)
        return operator.store_features() if "stored" in layout else operator

    with override_device_config(dataclasses.replace(get_device_config(), tile_area=512)):
        yield build


def assert_all_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == np.shape(value), name
        assert_allclose(actual[name], value, rtol=1e-9, atol=1e-9, err_msg=name)


def get_noisy_matrices(matrix, noise):
    """One matrix for each column of V."""
    return [matrix + np.diag(column) for column in np.broadcast_to(noise, V.shape).T]


def solve_dense_saddle_point(matrix, noise, basis, b):
    p = basis.shape[1]
    columns = [
        np.linalg.solve(np.block([[A, basis], [basis.T, np.zeros((p, p))]]), rhs)
        for A, rhs in zip(get_noisy_matrices(matrix, noise), np.vstack([V, b]).T, strict=True)
    ]
    weights, null_coefficients = np.split(np.transpose(columns), [N])
    return {"weights": weights, "null_coefficients": null_coefficients}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", DENSE)
def test_operator_matches_dense_matrix(kind, build_operator):
    indices = np.array([N - 1, 3, 3])

    @jax.jit
    def apply_methods(X, V):
        operator = build_operator(kind, X)
        return {
            "one column": operator.multiply(V[:, :1]),
            "two columns": operator.multiply(V),
            "diagonal": operator.compute_diagonal(),
            "indexed rows": operator.compute_rows(indices),
            "sliced rows": operator.compute_rows(slice(None, None, 7)),
            "dense": operator.to_dense(),
        }

    A = DENSE[kind]
    expected = {
        "one column": A @ V[:, :1],
        "two columns": A @ V,
        "diagonal": np.diag(A),
        "indexed rows": A[indices],
        "sliced rows": A[::7],
        "dense": A,
    }
    assert_all_close(apply_methods(X, V), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_features_match_dense_matrix_over_several_tiles(build_operator, rng):
    points = rng.normal(size=(1101, 3))  # A tile of features has up to 1,024 rows.
    weight = rng.uniform(size=len(points))
    extra_columns = rng.normal(size=(len(points), 2))
    theta = V[: len(Z)]

    @jax.jit
    def apply_methods(points):
        operator = build_operator("nystrom", points)
        return {
            "product": operator.multiply_features(theta),
            "transposed product": operator.multiply_features_transposed(extra_columns),
            "diagonal": operator.compute_diagonal(),
            "gram": operator.compute_feature_gram(weight, extra_columns),
            "gram, whitened last": operator.compute_feature_gram(weight, extra_columns, 1.0),
            "mapped rows": operator.map_kernel_rows(lambda rows: rows.sum(1), extra_columns),
            "center gram": operator.compute_center_gram(),
            "other points": operator.replace_points(X).multiply_features(theta),
        }

    kernel_rows = reference.gaussian(points, Z, LENGTHSCALE)
    features = kernel_rows @ WHITENER.T
    augmented = np.hstack([features, extra_columns])
    gram = augmented.T @ (weight[:, None] * augmented)
    expected = {
        "product": features @ theta,
        "transposed product": features.T @ extra_columns,
        "diagonal": np.sum(features**2, 1),
        "gram": gram,
        "gram, whitened last": gram,
        "mapped rows": kernel_rows.sum(1) + extra_columns.sum(1),
        "center gram": np.eye(len(Z)),
        "other points": FEATURES @ theta,
    }
    assert_all_close(apply_methods(points), expected)


def build_by_panels(operator, noise):
    pairs = operator.kernel.prepare(operator.X, operator.X)
    return WeightedFactorization.build_by_panels(pairs, np.sqrt(0.3 / noise), 0.3)


def build_by_inversion(operator, noise):
    return WeightedFactorization.build_by_inversion(operator, np.sqrt(0.3 / noise), 0.3)


FACTORIZERS = {
    "cholesky": CholeskyFactorization.build,
    "woodbury": WoodburyFactorization.build,
    "panels": build_by_panels,
    "inversion": build_by_inversion,
}


@pytest.mark.parametrize(
    "method, kind, layout, factor_count",
    [
        ("cholesky", "kernel", "stored", 1),
        ("cholesky", "kernel", "tiled", 2),
        ("cholesky", "kernel", "stored on a mesh", 2),
        ("cholesky", "nystrom", "stored", 1),
        ("woodbury", "nystrom", "stored", 2),
        ("woodbury", "nystrom", "tiled", 1),
        ("woodbury", "nystrom", "stored on a mesh", 1),
        ("woodbury", "nystrom", "tiled on a mesh", 2),
        ("panels", "kernel", "tiled", 1),
        ("inversion", "kernel", "stored", 1),
        ("inversion", "nystrom", "tiled", 1),
    ],
)
def test_factorization_matches_dense_solve(method, kind, factor_count, build_operator):
    noise = NOISE[:, :factor_count]

    @jax.jit
    def apply_methods(X):
        factorization = FACTORIZERS[method](build_operator(kind, X), noise)
        assert factorization.factor_count == factor_count
        return {"solution": factorization.solve(V), "logdet": factorization.estimate_logdet()}

    matrices = get_noisy_matrices(DENSE[kind], noise)
    expected = {
        "solution": np.transpose(list(map(np.linalg.solve, matrices, V.T))),
        "logdet": np.linalg.slogdet(matrices).logabsdet[:factor_count],
    }
    assert_all_close(apply_methods(X), expected)


def test_panel_cholesky_matches_dense_solve(cpu_device, rng):
    n = 530  # The last panel is narrower than the others.
    U = rng.normal(size=(n, 5))
    A = U @ U.T + np.eye(n)
    B = rng.normal(size=(n, 2))

    @jax.jit
    def apply_methods(A):
        factor = factorize_by_panels(lambda rows, columns: A[rows, columns], n, A.dtype)
        assert isinstance(factor, PanelCholesky)
        return {"solution": factor.solve(B), "logdet": factor.compute_logdet()}

    expected = {"solution": np.linalg.solve(A, B), "logdet": np.linalg.slogdet(A).logabsdet}
    assert_all_close(apply_methods(A), expected)


@pytest.mark.parametrize(
    "method, basis_size", [("panels", 0), ("panels", 1), ("inversion", 2), ("cholesky", 2)]
)
def test_direct_saddle_point_matches_dense_solve(method, basis_size):
    basis = BASIS[:, :basis_size]
    noise = NOISE[:, :1]

    @jax.jit
    def solve(X):
        factorization = FACTORIZERS[method](KernelMatrix(KERNEL, X), noise)
        solution = solve_saddle_point(factorization, basis, V, factorize_schur_complement)
        return {"weights": solution.weights, "null_coefficients": solution.null_coefficients}

    expected = solve_dense_saddle_point(K, noise, basis, np.zeros((basis_size, 2)))
    assert_all_close(solve(X), expected)


@pytest.mark.parametrize(
    "method, layout, basis_size, factor_count",
    [
        ("cholesky", "stored", 2, 2),
        ("woodbury", "tiled", 0, 1),
        ("woodbury", "stored on a mesh", 2, 1),
    ],
)
def test_iterative_saddle_point_matches_dense_solve(
    method, basis_size, factor_count, build_operator
):
    basis = BASIS[:, :basis_size]
    noise = NOISE[:, :factor_count]
    b = V[:basis_size]

    def should_stop(state):
        return (abs(state.residual).max() < 1e-11) | (state.steps >= N)

    @jax.jit
    def solve(X):
        operator = build_operator("kernel", X)
        factorized = operator if method == "cholesky" else build_operator("nystrom", X)
        factorization = FACTORIZERS[method](factorized, noise)
        carry = SaddlePointPreconditioner.build(factorization, basis).remove_operands()
        carried_ids = set(map(id, jax.tree.leaves(carry)))
        assert not carried_ids & set(map(id, jax.tree.leaves((factorized, basis))))
        preconditioner = carry.restore_operands(factorized, basis)
        return solve_saddle_point_iteratively(operator, noise, preconditioner, V, b, should_stop)

    actual = solve(X)._asdict()
    assert actual.pop("steps") <= (2 if method == "cholesky" else N - 1)
    expected = solve_dense_saddle_point(K, noise, basis, b)
    expected |= {"kernel_product": K @ expected["weights"], "residual": np.zeros_like(V)}
    assert_all_close(actual, expected)


def test_constrained_inverse_matches_dense_formula():
    A = np.eye(N) + K
    solved_basis = np.linalg.solve(A, BASIS)
    S = BASIS.T @ solved_basis
    C = np.linalg.inv(A) - solved_basis @ np.linalg.solve(S, solved_basis.T)

    @jax.jit
    def apply_functions(K):
        factorize = Cholesky.factorize_symmetrized
        values, vectors, _ = compute_constrained_eigenpairs(K, np.linalg.qr(BASIS).Q)
        return {
            **compute_constrained_form(np.eye(N) + K, V, BASIS, factorize)._asdict(),
            **compute_constrained_resolvent(K, V, BASIS, factorize)._asdict(),
            **compute_constrained_inverse(K, BASIS, factorize)._asdict(),
            "from eigenpairs": vectors / (values + 1) @ vectors.T,
        }

    expected = {
        "quadratic_form": np.trace(V.T @ C @ V),
        "logdet": np.linalg.slogdet(A).logabsdet + np.linalg.slogdet(S).logabsdet,
        "solution": C @ V,
        "diagonal": np.diag(C),
        "leverage": 1 - np.diag(C),
        "matrix": C,
        "leverages": 1 - np.diag(C),
        "from eigenpairs": C,
    }
    assert_all_close(apply_functions(K), expected)


@pytest.mark.parametrize(
    "card, dtype, row_count, will_factorize, is_stored",
    [
        ("H100", np.float32, 10_000, False, False),
        ("H100", np.float32, 10_000, True, True),
        ("H100", np.float64, 10_000, False, True),
        ("T4", np.float32, 10_000, False, True),
        ("T4", np.float32, 100_000, False, False),
        (None, np.float32, 3000, False, True),
    ],
)
def test_kernel_matrix_is_stored_unless_recomputing_is_faster(
    card, dtype, row_count, will_factorize, is_stored, cpu_device, monkeypatch
):
    monkeypatch.setattr(selection, "check_pallas", lambda *_: True)
    build = functools.partial(KernelMatrix.build, dtype=dtype, will_factorize=will_factorize)
    points = jax.ShapeDtypeStruct((row_count, 3), dtype)
    config = make_config(card) if card else get_device_config()
    with override_device_config(config), jax.enable_x64(dtype == np.float64):
        operator = jax.eval_shape(lambda X: build(rk.kernels.Gaussian(1.0), X), points)
    assert (operator.stored is not None) == is_stored
