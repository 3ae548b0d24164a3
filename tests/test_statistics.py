import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from problems import KERNEL, make_points
from sklearn.decomposition import KernelPCA

import rkhs_jax as rk
from rkhs_jax._runtime.precision import split_float64

Gaussian = rk.kernels.Gaussian
Linear = rk.kernels.Linear
LARGE_ROW_COUNT = 1530  # Several tiles on a CPU, and above the size up to which PCA stores K.
seeds = st.integers(0, 2**16)


def center_gram(K):
    K = K - K.mean(0)
    return K - K.mean(1, keepdims=True)


def gaussian_minus_one(X, Z, scale):
    """The Gaussian kernel minus 1, without cancellation. The statistics ignore the shift."""
    return np.expm1(-0.5 * reference.compute_distances(X, Z, scale) ** 2)


def compute_dense_mmd(X, Y, scale):
    within = (gaussian_minus_one(Z, Z, scale).sum() / (len(Z) * (len(Z) - 1)) for Z in (X, Y))
    return sum(within) - 2 * gaussian_minus_one(X, Y, scale).mean()


def compute_dense_hsic(X, Y, scale):
    return np.mean(
        center_gram(gaussian_minus_one(X, X, scale)) * center_gram(gaussian_minus_one(Y, Y, scale))
    )


class DensePCA(NamedTuple):
    eigenvalues: np.ndarray
    scores: np.ndarray


def compute_dense_pca(X, scale, count):
    values, vectors = np.linalg.eigh(center_gram(gaussian_minus_one(X, X, scale)))
    values = values[::-1][:count]
    vectors = vectors[:, ::-1][:, :count]
    return DensePCA(values, vectors * np.sqrt(values))


def assert_columns_close_up_to_sign(scores, expected, tolerance):
    scores = np.asarray(scores) * np.sign(np.sum(scores * expected, 0))
    errors = np.linalg.norm(scores - expected, axis=0) / np.linalg.norm(expected, axis=0)
    assert errors.max() <= tolerance


def assert_gradient_matches(compute_actual, compute_expected, X, scale):
    """Against central differences in float64, in the lengthscale and along one direction in X."""
    direction = make_points(*X.shape, seed=9).astype(float)
    X64 = X.astype(float)
    h = 1e-5
    points_gradient, scale_gradient = jax.jit(jax.grad(compute_actual, (0, 1)))(X, scale)
    difference = compute_expected(X64 + h * direction, scale) - compute_expected(
        X64 - h * direction, scale
    )
    assert_allclose(np.sum(points_gradient * direction), difference / (2 * h), rtol=1e-3)
    difference = compute_expected(X64, scale * (1 + h)) - compute_expected(X64, scale * (1 - h))
    assert_allclose(scale_gradient, difference / (2 * h * scale), rtol=1e-3)


@given(seeds, st.sampled_from([0.05, 1.0, 30.0, 1000.0]), st.integers(65, 96))
def test_statistics_match_definitions_at_any_lengthscale(seed, scale, n):
    X = make_points(n, seed=seed)
    Y = make_points(n, seed=seed + 1)
    k = Gaussian(scale)
    assert_allclose(
        rk.mmd(k, X, Y[:50]), compute_dense_mmd(X, Y[:50], scale), rtol=1e-4, atol=1e-15
    )
    assert_allclose(rk.hsic(k, k, X, Y), compute_dense_hsic(X, Y, scale), rtol=1e-5)


def test_mean_embeddings_and_their_distance_are_accurate():
    X = make_points()
    Y = make_points(seed=1)
    k = Gaussian(300.0)
    assert_allclose(rk.mean_embedding(KERNEL, X)(Y), reference.gaussian(Y, X, 1.25).mean(1), 1e-6)
    expected = (
        gaussian_minus_one(X, X, 300)
        + gaussian_minus_one(Y, Y, 300)
        - 2 * gaussian_minus_one(X, Y, 300)
    ).mean()
    distance = rk.norm(rk.mean_embedding(k, X) - rk.mean_embedding(k, Y))
    assert_allclose(distance**2, expected, rtol=1e-4)


@pytest.mark.slow
def test_tiled_statistics_and_gradients():
    X = make_points(1100)
    Y = make_points(1100, seed=1)

    def mmd(X, scale):
        return compute_dense_mmd(X, Y[:50], scale)

    def hsic(X, scale):
        return compute_dense_hsic(X, Y, scale)

    assert_gradient_matches(lambda X, s: rk.mmd(Gaussian(s), X, Y[:50]), mmd, X, 30.0)
    assert_gradient_matches(lambda X, s: rk.hsic(Gaussian(s), Gaussian(s), X, Y), hsic, X, 30.0)
    test = rk.mmd_test(KERNEL, X, Y[:50] + 1, permutations=99)
    assert_allclose(test.statistic, compute_dense_mmd(X, Y[:50] + 1, 1.25), rtol=1e-5)
    assert_allclose(test.p_value, 0.01)


def test_gradient_memory_is_linear():
    def compute_loss(X):
        scores = rk.kernel_pca(KERNEL, X, components=2).transform(X)
        return rk.hsic(KERNEL, KERNEL, X, scores) + rk.mmd(KERNEL, X, X + 1)

    def get_max_array_size(jaxpr):
        sizes = [np.prod(v.aval.shape) for e in jaxpr.eqns for v in e.outvars]
        return max([0, *sizes, *map(get_max_array_size, jax.extend.core.subjaxprs(jaxpr))])

    with jax.enable_x64(True):  # The float64 primitive would hide its intermediate shapes.
        n = 200_000
        program = jax.make_jaxpr(jax.grad(compute_loss))(jax.ShapeDtypeStruct((n, 3), np.float64))
    assert (
        n < get_max_array_size(program.jaxpr) <= n * n / 100
    )  # A fused tile for a GPU is the largest.


@pytest.mark.parametrize("tied", [False, True])
def test_p_values_match_exhaustive_permutations(tied):
    Z = make_points(7, 1, seed=3)
    W = make_points(7, 1, seed=4)
    Z, W = (np.sign(Z), np.sign(W)) if tied else (Z, W)
    Z[:2] += 0 if tied else 1
    splits = [np.isin(range(7), rows) for rows in itertools.combinations(range(7), 2)]
    mmds = np.array([compute_dense_mmd(Z[a], Z[~a], 1.25) for a in splits])
    K = center_gram(gaussian_minus_one(Z, Z, 1.25))
    L = center_gram(gaussian_minus_one(W, W, 1.25))
    orders = np.array(list(itertools.permutations(range(7))))
    hsics = np.mean(K * L[orders[:, :, None], orders[:, None]], (1, 2))
    tests = (
        rk.mmd_test(KERNEL, Z[:2], Z[2:], permutations=9999),
        rk.hsic_test(KERNEL, KERNEL, Z, W, permutations=9999),
    )
    for test, values in zip(tests, (mmds, hsics), strict=True):
        assert_allclose(test.statistic, values[0], rtol=1e-5)
        exact = np.mean(values >= values[0] - 1e-12)
        assert abs(test.p_value - exact) <= 4 * np.sqrt(exact * (1 - exact) / 9999) + 1e-6


@pytest.mark.parametrize("kind", ["continuous", "binary", "constant", "small scale"])
def test_permutation_tests_control_type_one_error(kind):
    def compute_p_values(seed):
        Z = make_points(60, 1, seed)
        Z = {"continuous": Z, "binary": Z > 0.8, "constant": 0 * Z + 0.3, "small scale": Z / 1000}[
            kind
        ]
        options = {"permutations": 39, "key": seed}
        first = rk.mmd_test(KERNEL, Z[:6], Z[6:30], **options)
        return first.p_value, rk.hsic_test(KERNEL, KERNEL, Z[:30], Z[30:], **options).p_value

    p = np.array([compute_p_values(seed) for seed in range(300)])
    rejected = np.mean(p <= 0.2, 0)
    margin = 3 * np.sqrt(0.2 * 0.8 / len(p))
    assert (rejected <= 0.2 + margin).all()
    assert kind != "constant" or (p == 1).all()
    assert kind in ("binary", "constant") or (rejected >= 0.2 - margin).all()


def test_same_key_gives_same_result_under_jit():
    X = make_points(30, 1)
    Y = make_points(30, 1, seed=1)
    key = jax.random.key(3)

    def run_tests(X, key):
        options = {"permutations": 39, "key": key}
        first = rk.mmd_test(KERNEL, X[:6], X[6:], **options)
        return first, rk.hsic_test(KERNEL, KERNEL, X, Y, **options)

    compiled = jax.jit(run_tests)
    assert_allclose(
        jax.tree.leaves(compiled(X, key)), jax.tree.leaves(run_tests(X, key)), rtol=1e-6
    )
    assert np.isnan(jax.tree.leaves(compiled(X * np.nan, key))).all()


@pytest.mark.parametrize("n", [60, 250])
def test_pca_matches_sklearn(n):
    X = make_points(n)
    X_test = make_points(seed=1)
    pca = rk.kernel_pca(KERNEL, X, components=4)
    sklearn_pca = KernelPCA(4, kernel="rbf", gamma=0.5 / 1.25**2, eigen_solver="dense")
    expected = sklearn_pca.fit(X.astype(float)).transform(X_test.astype(float))
    assert_allclose(pca.eigenvalues, sklearn_pca.eigenvalues_, rtol=1e-6)
    assert_allclose(pca.transform(X_test), expected, atol=1e-5)
    assert_allclose(pca.transform(X_test[0]), expected[0], atol=1e-5)
    weights = np.asarray(pca.function.weights)
    assert_allclose(weights.T @ reference.gaussian(X, X, 1.25) @ weights, np.eye(4), atol=1e-5)


@pytest.mark.parametrize("scale", [0.1, 1.0, 3000.0])
def test_pca_on_slowly_and_quickly_decaying_spectra(scale):
    X = make_points(LARGE_ROW_COUNT)
    pca = rk.kernel_pca(Gaussian(scale), X, components=3)
    values, scores = compute_dense_pca(X, scale, 3)
    assert_allclose(pca.eigenvalues, values, rtol=1e-6)
    assert_columns_close_up_to_sign(pca.transform(X), scores, 1e-4)


def test_pca_on_clustered_and_repeated_eigenvalues():
    line = np.zeros((250, 3), np.float32)
    line[:, 0] = np.arange(250)
    pca = rk.kernel_pca(Gaussian(0.7), line, components=4)
    scores = compute_dense_pca(line, 0.7, 4).scores
    assert_columns_close_up_to_sign(pca.transform(line), scores, 1e-3)
    groups = 100 * (line // 10)  # 25 equal groups, far apart: the eigenvalue 10, 24 times.
    pca = rk.kernel_pca(KERNEL, groups, components=4)
    scores = np.asarray(pca.transform(groups), float)
    assert_allclose(scores.T @ scores, 10 * np.eye(4), atol=1e-5)


def test_pca_with_multiplicity_above_block_size():
    X = np.tile(make_points(25), (12, 1)) + np.float32(64) * (np.arange(300) // 25)[:, None].astype(
        "f4"
    )
    X = np.round(X * 64) / 64  # Twelve distant, identical clusters.
    pca = rk.kernel_pca(Gaussian(2.0), X, components=12)
    assert_allclose(pca.eigenvalues, compute_dense_pca(X, 2.0, 12).eigenvalues, rtol=1e-6)


def test_components_beyond_rank_are_zero_or_omitted():
    X = make_points(250) * np.float32([1, 0.1, 0.001]) + 5
    values = np.linalg.svd(X - X.mean(0, dtype=float), compute_uv=False) ** 2
    pca = rk.kernel_pca(Linear(), X, components=4)
    assert_allclose(pca.eigenvalues, [*values, 0], rtol=1e-5)
    assert not np.asarray(pca.function.weights)[:, 3].any()
    assert_allclose(rk.kernel_pca(Linear(), X).eigenvalues, values, rtol=1e-5)


def test_pca_gradient():
    X = make_points(250)
    weights = make_points(250, 4, seed=2)

    def compute_actual(X, scale):
        pca = rk.kernel_pca(Gaussian(scale), X, components=4)
        return jnp.sum(weights * pca.transform(X) ** 2) + pca.eigenvalues[1]

    def compute_expected(X, scale):
        values, scores = compute_dense_pca(X, scale, 4)
        return np.sum(weights * scores**2) + values[1]

    assert_gradient_matches(compute_actual, compute_expected, X, 1.25)


def test_pca_convergence_failure_raises_or_returns_nan():
    with pytest.raises(rk.ConvergenceError, match="max_steps"):
        rk.kernel_pca(KERNEL, make_points(250), components=4, max_steps=2)
    pca = jax.jit(lambda: rk.kernel_pca(KERNEL, make_points(250), components=4, max_steps=2))()
    assert not pca.converged and np.isnan(pca.eigenvalues).all()
    assert np.isnan(pca.function.weights).all()


def compute_reference_distance(f, g, scale):
    """‖f − g‖ including the low-order parts, in extended precision if available."""

    def get_weights(h):
        low = 0 if h.remainder is None else np.asarray(h.remainder.weights)
        return np.asarray(h.weights, np.longdouble) + low

    Z = np.vstack([f.centers, g.centers]).astype(np.longdouble)
    difference = np.concatenate([get_weights(f), -get_weights(g)])
    K = np.exp(-np.square(Z[:, None] - Z).sum(2) / (2 * np.longdouble(scale) ** 2))
    return float(np.sqrt(np.sum(difference * (K @ difference))))


@pytest.mark.parametrize("scale", [1.0, 4.0, 16.0])
def test_compression_reports_error_and_outperforms_random_centers(scale):
    f = rk.Function(
        Gaussian(scale),
        make_points(500),
        split_float64(make_points(500, 2, seed=1) / np.float64(3)),
    )
    assert f.remainder is not None
    selected = rk.compress(f, centers=40)
    given = rk.compress(f, centers=make_points(40, seed=2))
    for compressed in (selected, given):
        assert compressed.function.weights.shape == (40, 2)
        assert_allclose(
            compressed.error, compute_reference_distance(f, compressed.function, scale), rtol=1e-2
        )
    assert selected.error < given.error
    assert_allclose(given.function(given.function.centers), f(given.function.centers), atol=1e-4)


@pytest.mark.slow
def test_compression_recovers_sparse_function_and_is_differentiable():
    weights = np.zeros((500, 2), np.float32)
    weights[::50] = make_points(10, 2)
    f = rk.Function(KERNEL, make_points(500), weights)
    assert rk.compress(f, centers=40).error < 1e-6 * rk.norm(f)
    assert rk.compress(f, centers=500).error == 0
    Z = make_points(20)
    w = make_points(20, 1, seed=1)[:, 0]

    def compute_actual(Z, scale):
        return rk.compress(rk.Function(Gaussian(scale), Z, w), centers=5).error

    kept = rk.compress(rk.Function(KERNEL, Z, w), centers=5).function.centers
    index = reference.compute_distances(kept, Z, 1).argmin(1)

    def compute_expected(Z, scale):
        K = reference.gaussian(Z, Z, scale)
        values = K[index] @ w
        return np.sqrt(w @ K @ w - values @ np.linalg.solve(K[np.ix_(index, index)], values))

    assert_gradient_matches(compute_actual, compute_expected, Z, 1.25)


X = make_points()
F = rk.Function(KERNEL, make_points(), np.ones(96))
INVALID_CALLS = {
    "Y has too few rows": lambda: rk.mmd(KERNEL, X, X[:1]),
    "X has too few rows": lambda: rk.mean_embedding(KERNEL, X[:0]),
    "number of features": lambda: rk.mmd(KERNEL, X, X[:, :2]),
    "paired rows": lambda: rk.hsic(KERNEL, KERNEL, X, X[1:]),
    "Y must be finite": lambda: rk.hsic_test(KERNEL, KERNEL, X, X * np.nan),
    "kernel returned NaN": lambda: rk.mmd(lambda x, z: jnp.log(x[0] * z[0]), X, X),
    "permutations must be": lambda: rk.mmd_test(KERNEL, X, X, permutations=0),
    "fewer permutations": lambda: rk.mmd_test(KERNEL, X, X, permutations=10**11),
    "only 96 rows": lambda: rk.kernel_pca(KERNEL, X, components=97),
    "components must be": lambda: rk.kernel_pca(KERNEL, X, components=0.9),
    "fewer components": lambda: rk.kernel_pca(KERNEL, np.zeros(10**6)),
    "centers must be": lambda: rk.compress(F, centers="auto"),
    "takes a Function": lambda: rk.compress(KERNEL, centers=3),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()


def test_pca_rejects_indefinite_kernel_and_norm_rejects_solution(rng):
    x = rng.normal(size=(20, 2))
    with pytest.raises(rk.ConvergenceError, match="positive semidefinite"):
        rk.kernel_pca(lambda a, b: ((a - b) ** 2).sum(), x, components=2)
    with pytest.raises(ValueError, match="solution's .function"):
        rk.norm(rk.fit(rk.kernels.Gaussian(), x, x[:, 0], lam=1.0))
