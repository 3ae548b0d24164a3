"""Tests of individual kernels. `test_kernel_suite.py` has the tests common to all kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from kernel_table import assert_close, geographic_gram, spectral_gram
from numpy.testing import assert_allclose, assert_array_equal
from problems import make_points, make_targets
from scipy import special
from sklearn.gaussian_process import kernels as sk

import rkhs_jax as rk
from rkhs_jax.kernels import (
    Categorical,
    ChiSquared,
    Constant,
    Cosine,
    Custom,
    Gaussian,
    Geographic,
    Linear,
    Matern,
    Normalized,
    OnColumns,
    Polynomial,
    Precomputed,
    SpectralMixture,
)
from rkhs_jax.tuning.parameters import iterate_tunable_parameters


def test_per_feature_lengthscales():
    for d in (3, 12, 40):
        X = make_points(40, d)
        scales = np.linspace(2, 5, d)
        assert_close(rk.gram(Matern(scales, nu=0.5), X), sk.Matern(scales, nu=0.5)(X), 2e-6)
        assert_close(rk.gram(Gaussian(list(scales)), X), sk.RBF(scales)(X), 2e-6)
    assert_close(rk.gram(np.array([2.0]) * Gaussian([7.0]), X), 2 * sk.RBF(7.0)(X), 2e-6)
    with pytest.raises(ValueError, match="3 lengthscales.*4 features"):
        rk.gram(Gaussian([1, 2, 3]), make_points(5, 4))


@pytest.mark.parametrize("nu, d", [(1.5, 2), (1.5, 10), (2.5, 4), (1.1, 10), (60, 10)])
def test_matern_derivatives_at_distance_zero(nu, d):
    k = Matern(2.0, nu=nu)
    X = make_points(5, d)
    f = rk.Function(k, X, np.eye(5)[0])
    for fn in (lambda x: k(x, X[0]), f):
        gradient, hessian = jax.jit(lambda x, fn=fn: (jax.grad(fn)(x), jax.hessian(fn)(x)))(X[0])
        assert_allclose(gradient, 0, atol=1e-6)
        assert_allclose(hessian, -nu / (nu - 1) / 4 * np.eye(d), atol=2e-3)


@pytest.mark.parametrize("nu", [0.05, 1, 10.5, 11.5])
def test_matern_and_two_derivatives_over_many_scales(nu, x64):
    r2 = np.logspace(-12, 5, 300)
    a = np.sqrt(2 * nu * r2)
    expected = [
        (-nu) ** i * 2 ** (1 - nu) / special.gamma(nu) * a ** (nu - i) * special.kv(nu - i, a)
        for i in range(3)
    ]
    profile = Matern(nu=nu).evaluate_profile
    compute_derivatives = jax.vmap(
        lambda x: (profile(x), jax.grad(profile)(x), jax.hessian(profile)(x))
    )
    in_float64, in_float32 = jax.jit(
        lambda r2: (compute_derivatives(r2), compute_derivatives(r2.astype("f4")))
    )(r2)
    assert_allclose(in_float64, expected, rtol=1e-12, atol=1e-13)
    assert_allclose(in_float32, expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("nu", [1e6, 1e11, np.inf])
def test_matern_approaches_gaussian_for_large_nu(nu, x64):
    r2 = np.append(np.linspace(0, 50, 298), [1e30, np.inf])
    clipped = np.minimum(r2, 1e4)
    first_order = np.exp(-clipped / 2) * (1 + (clipped**2 / 8 - clipped / 2) / nu)
    assert_allclose(jax.jit(Matern(nu=nu).evaluate_profile)(r2), first_order, rtol=0, atol=1e-11)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_lengthscale_gradient_with_repeated_rows(nu):
    X = np.repeat(make_points(6, 10), 2, 0)
    gradient = jax.jit(jax.grad(lambda scale: rk.gram(Matern(scale, nu=nu), X).sum()))(2.0)
    upper, lower = (reference.matern(X, X, 2 + h, nu).sum() for h in (1e-5, -1e-5))
    assert_allclose(gradient, (upper - lower) / 2e-5, rtol=1e-4)


@pytest.mark.parametrize("d", [1, 3, 50])
@pytest.mark.parametrize("nu", [0.5, 1.5])
def test_distances_avoid_catastrophic_cancellation(d, nu, rng):
    base = rng.normal(size=(64, d))
    close_pairs = 100 + np.vstack([base, base + 1e-4])
    clusters = np.vstack([base / d, base / d + 1000])
    for X in (close_pairs, clusters, 500 + rng.uniform(size=(128, d))):
        X = X.astype(np.float32)
        assert_close(rk.gram(Matern(nu=nu), X), reference.matern(X, X, 1, nu), 1e-4)


def test_unix_timestamps_keep_precision(rng):
    t = 1.3e9 + rng.uniform(0, 4e5, 100)
    assert_close(rk.gram(Gaussian(3600), t), reference.gaussian(t - 1.3e9, t - 1.3e9, 3600), 1e-6)
    integer_times = t.astype(np.int64)
    assert_close(
        rk.gram(Gaussian(3600), integer_times),
        reference.gaussian(integer_times, integer_times, 3600),
        1e-6,
    )


def test_precision_loss_is_detected_per_column_lengthscale(rng):
    # The rounding error is small relative to the range of t, but not to the lengthscale.
    t = np.append(0, 1.3e9 + rng.uniform(0, 4e4, 99))
    X = np.column_stack([rng.normal(size=100), t])
    k = OnColumns(Gaussian([3600, 2]), [1, 0]) * OnColumns(Gaussian(), 0)
    expected = reference.gaussian(X, X, [2, 3600]) * reference.gaussian(X[:, 0], X[:, 0])
    assert_close(rk.gram(k, X), expected, 1e-6)
    with pytest.raises(ValueError, match="Column 1 of X loses digits"):
        rk.fit(k, X, X[:, 0], lam=1, precision="float32")
    k = OnColumns(Gaussian(), 0) + OnColumns(Gaussian(1e9), 1)
    assert rk.Function(k, X, t).remainder is None


def test_geographic_resolves_meters_across_date_line_and_pole(rng):
    cluster_centers = np.repeat([[48.9, 2.3], [-17, 180], [89.999, 0]], 32, 0)
    X = cluster_centers + rng.uniform(-1e-3, 1e-3, (96, 2))
    X[64:, 1] = rng.uniform(-180, 360, 32)
    X[32:64, 1] = (X[32:64, 1] + 180) % 360 - 180
    for given in (X, X.astype(np.float32)):
        exact = given.astype(float)
        assert_close(
            rk.gram(Geographic(0.1), given), geographic_gram(exact, exact, sk.RBF(0.1)), 1e-5
        )


def test_spectral_mixture_phase_is_accurate_over_many_cycles(rng):
    t = (np.repeat([0, 3e4], 48) + rng.uniform(0, 5, 96)).astype(np.float32)[:, None]
    expected = spectral_gram(t.astype(float), t.astype(float), [1, 2], [2, 3], [0, 1.375])
    assert_close(rk.gram(SpectralMixture([1, 2], [2, 3], [0, 1.375]), t), expected, 1e-5)


def test_cosine_of_zero_huge_and_tiny_vectors():
    X = make_points(8).astype(float) * np.array([0, 1e30, 1e-30, 1, 1, 1, 1, 1])[:, None]
    unit = X / np.maximum(np.linalg.norm(X, axis=1, keepdims=True), 1e-99)
    assert_close(rk.gram(Cosine(), X.astype(np.float32)), unit @ unit.T, 1e-6)


def test_large_category_codes_remain_distinct(rng):
    offsets = rng.integers(0, 5, 128)
    k = Categorical()
    same = np.equal.outer(offsets, offsets)
    for codes in (2**30 + offsets, 2**40 + offsets, 2.0**25 + offsets):
        assert_array_equal(rk.gram(k, codes), same)
        assert_array_equal(rk.gram(k + 1.0, codes), same + 1)
        assert (k(codes[0], codes[0]), k(codes[0], codes[0] + 1)) == (1, 0)
    jitted_gram = jax.jit(rk.gram)
    assert_array_equal(jitted_gram(k + 1.0, 2**30 + offsets), same + 1)
    assert np.isnan(jitted_gram(k + 1.0, 2.0**30 + offsets)).all()  # `jit` rounded them.
    with jax.enable_x64(True):
        assert_array_equal(rk.gram(k, 2**62 + offsets), same)


@pytest.mark.parametrize(
    "kernel, valid, invalid",
    [
        (Precomputed(np.eye(4)), 3, [4, -1]),
        (Precomputed(np.eye(4)), 3.0, [0.5, 2.0**32]),
        (Categorical(), 3.0, [0.5, np.inf]),
        (ChiSquared(), [0.0, 1], [[-1e-9, 1], [2, -2]]),
        (2 * OnColumns(Geographic(), [1, 0]), [360, -90], [[0, 91], [-181, 0]]),
    ],
)
def test_points_outside_domain_raise_or_return_nan(kernel, valid, invalid):
    for point in invalid:
        with pytest.raises(ValueError, match="takes .* at row 1"):
            rk.gram(kernel, [valid, point])
        with pytest.raises(ValueError, match="takes"):
            kernel(valid, point)
    K = jax.jit(rk.gram)(kernel, np.array([valid, *invalid]))
    assert_array_equal(np.isfinite(K), np.diag([True, False, False]))


def test_precomputed_fit_keeps_float64_precision_and_skips_zero_weight_rows():
    X = make_points(d=1)
    K = reference.gaussian(X, X)
    y = make_targets("squared", X)
    index = np.arange(len(X))
    s = rk.fit(Precomputed(K), np.where(index, index, -1), y, lam=1e-7, sample_weight=index > 0)
    expected = K[1:, 1:] @ np.linalg.solve(K[1:, 1:] + 1e-7 * np.eye(len(X) - 1), y[1:])
    assert reference.compute_relative_error(s.predict(index)[1:], expected) < 2e-3
    for cause, invalid_matrix in {
        "not symmetric": np.triu(K),
        "indefinite": K - np.eye(len(K)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            rk.fit(Precomputed(invalid_matrix), index, y, lam=1e-7)


def test_precomputed_matvec_ignores_unindexed_entries():
    K = make_points(4, 4)
    rows = [2, 0, 2]
    columns = [1, 1, 3]
    v = np.float32([5, 7, 9])
    for K[3, 3] in (1, np.nan):
        assert_close(rk.matvec(Precomputed(K), rows, columns, v), K[rows][:, columns] @ v, 1e-6)


def test_derivative_in_precomputed_matrix(rng):
    rows = np.array([2, 0, 2])
    columns = np.array([1, 3])
    v = np.array([5.0, 7.0])
    gradient = jax.grad(lambda K: rk.matvec(Precomputed(K), rows, columns, v).sum())
    expected = np.outer(np.bincount(rows, minlength=4), np.bincount(columns, v))
    assert_close(jax.jit(gradient)(np.eye(4)), expected, 1e-7)


def test_tune_updates_composite_parameters_but_not_precomputed_matrix(rng):
    X = np.column_stack([np.arange(96), rng.uniform(0, 1, 96)]).astype(np.float32)
    K = reference.gaussian(X[:, 0], X[:, 0], 10).astype(np.float32)
    y = (np.sin(X[:, 0] / 10) + np.sin(9 * X[:, 1]) + 0.1 * rng.normal(size=96)).astype("f4")
    start = OnColumns(Precomputed(K), 0) + OnColumns(Matern(5.0, nu=3), 1) + 1.0
    tuned = rk.tune(start, X, y)
    assert_array_equal(tuned.kernel.left.left.kernel.K, K)
    assert 0.1 < tuned.kernel.left.right.kernel.lengthscale < 1
    assert np.std(tuned.solution.predict(X) - y) < 0.12


def test_block_function_rereads_closure():
    X = make_points(8)
    state = {}
    k = Custom(lambda p, A, B: p * (A * state["scale"]) @ B.T, 2.0, blocks=True)
    for state["scale"] in (np.ones(3), np.arange(3.0)):
        assert_close(rk.gram(k, X), 2 * (X * state["scale"]) @ X.T, 1e-6)


def test_token_sequences_and_images(rng):
    tokens = rng.integers(0, 7, (9, 4))
    table = jnp.asarray(make_points(7, 3))
    embedded = np.asarray(table)[tokens].sum(1)
    assert_close(
        rk.gram(lambda x, z: table[x].sum(0) @ table[z].sum(0), tokens), embedded @ embedded.T, 1e-6
    )
    images = rng.integers(0, 256, (9, 2, 2), dtype=np.uint8)
    for k in (Gaussian(100), lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / 2e4)):
        assert_close(rk.gram(k, images), reference.gaussian(images, images, 100), 1e-6)


def test_reductions_in_user_kernel():
    scales = np.linspace(1, 2, 19, dtype=np.float32)

    def kernel(x, z):
        difference = (x - z) / scales
        same = jnp.sign(x) == jnp.sign(z)
        norms = (
            jnp.linalg.norm(x - z),
            jnp.sum(jnp.where(same, x * z[0], 1.0)),
            difference @ difference,
            x @ z,
        )
        norms += (jnp.sum(jnp.where(x[0] > z[0], 1.0, 0.5) * x),)
        return (
            sum(norms)
            + same.sum()
            + jnp.mean(difference * difference.sum())
            + jnp.abs(difference).max()
            + x.sum()
        )

    X = make_points(8, 19)
    Z = make_points(5, 19, 1)
    evaluate_pointwise = jax.jit(jax.vmap(jax.vmap(kernel, (None, 0)), (0, None)))
    with jax.default_matmul_precision("highest"):  # For the reference only.
        expected = evaluate_pointwise(X, Z)
    assert_close(rk.gram(kernel, X, Z), expected, 1e-6)


def test_user_kernel_with_mutable_ref():
    def kernel(x, z):
        terms = jax.new_ref(x * z)
        terms[0] += 1.0
        return terms[...].sum()

    X = make_points(8, 19)
    assert_close(rk.gram(kernel, X), X @ X.T + 1, 1e-6)


def test_units_whose_square_overflows_or_underflows():
    X = make_points(8)
    for unit in np.float32([1e-30, 1e30]):
        assert_close(rk.gram(Gaussian(unit), unit * X), reference.gaussian(X, X), 1e-6)


def test_closures_are_reread_and_differentiated():
    X = make_points(8)
    state = {"scale": 1.0}

    def kernel(x, z):
        return state["scale"] * jax.jit(lambda a: a * state["scale"])(x @ z)

    for state["scale"] in (1.0, 2.0, np.array([3.0]), np.array([4.0])):
        assert_close(rk.gram(kernel, X), state["scale"] ** 2 * (X @ X.T), 1e-6)
    gradient = jax.grad(lambda a: rk.matvec(lambda x, z: a * x @ z, X, X, np.ones(8)).sum())(2.0)
    assert_allclose(gradient, (X @ X.T).sum(), rtol=1e-5)

    def sum_values(a):  # More rows than the largest batch of an eager call on a CPU.
        return rk.Function(lambda x, z: a * x @ z, X, np.ones(8))(np.tile(X, (4100, 1))).sum()

    assert_allclose(jax.grad(sum_values)(2.0), 4100 * gradient, rtol=1e-3)


def test_kernel_types_with_equal_fields_do_not_share_compilations():
    X, jitted_gram = make_points(8), jax.jit(lambda k, X: rk.gram(k, X))
    A = reference.gaussian(X, X)
    B = X @ X.T
    assert_close(jitted_gram(Gaussian() + Linear(), X), A + B, 1e-6)
    assert_close(jitted_gram(Gaussian() * Linear(), X), A * B, 1e-6)
    assert_close(jitted_gram(np.array([3.0]) * Gaussian(), X), 3 * A, 1e-6)


def test_kernel_subclass_needs_only_call():
    class Brownian(rk.kernels.Kernel):
        rate: float

        def __call__(self, x, z):
            return self.rate * jnp.minimum(x, z)

    t = np.arange(1.0, 6.0)
    assert_close(rk.gram(Brownian(2.0), t), 2 * np.minimum.outer(t, t), 1e-7)
    assert [parameter.path for parameter in iterate_tunable_parameters(Brownian(2.0))] == ["rate"]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: Gaussian(0), "lengthscale must be positive"),
        (lambda: Matern([1, -1]), "lengthscale must be positive"),
        (lambda: Gaussian(np.nan), "lengthscale must be positive"),
        (lambda: -1 * Gaussian(), "amplitude must be non-negative"),
        (lambda: np.ones(3) * Gaussian(), "amplitude must be a scalar"),
        (lambda: Polynomial(degree=1.5), "degree"),
        (lambda: Matern(nu=0), "nu must be a positive scalar"),
        (lambda: Matern(nu=np.nan), "nu must be a positive scalar"),
        (lambda: Gaussian() + -1.0, "value must be non-negative"),
        (lambda: Constant([1, 2]), "value must be a scalar"),
        (lambda: Gaussian() ** 0.5, "exponent"),
        (lambda: Gaussian() ** -1, "exponent"),
        (lambda: Normalized(Linear), "instance"),
        (lambda: OnColumns(Linear(), [0.5]), "integer indices"),
        (lambda: OnColumns(Linear(), [True, False]), "integer indices"),
        (lambda: OnColumns(Linear(), []), "integer indices"),
        (lambda: rk.gram(OnColumns(Linear(), [0, 3]), make_points()), "column 3.*3 features"),
        (lambda: SpectralMixture([1, 2], [1, 2, 3]), "a row for each component"),
        (lambda: rk.gram(SpectralMixture(1, np.ones((1, 2))), make_points()), "2 features.*3"),
        (lambda: rk.gram(Geographic(), make_points()), "latitude.*3 features"),
        (lambda: rk.gram(Categorical(), [2**60, 2**60 + 1]), "numpy.unique"),
        (lambda: Precomputed(np.ones((2, 3))), "square"),
        (lambda: rk.gram(Precomputed(np.eye(2)), np.eye(2)), "one row index per point"),
        (lambda: rk.gram(Precomputed(np.eye(2)), [True, False]), "bool"),
        (lambda: rk.gram(Precomputed(np.eye(2)), [2**32]), "from 0 to 1"),
        (
            lambda: rk.gram(Custom(lambda _, A, B: B @ A.T, (), blocks=True), make_points()),
            "2 and 3",
        ),
        (lambda: rk.gram(Gaussian, make_points()), "instance"),
        (lambda: rk.gram(jax.tree.map(jnp.negative, Gaussian()), make_points()), "lengthscale"),
        (lambda: rk.gram(Linear(), make_points(4, 2), make_points(4, 3)), "features"),
        (lambda: rk.gram(lambda x, z: x * z, make_points()), "must be a scalar"),
        (lambda: rk.matvec(Linear(), make_points(), make_points(5), np.ones(4)), r"\(5,\)"),
        (lambda: rk.gram(Linear(), np.zeros((10**6, 1), "f4")), "GiB.*matvec"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
