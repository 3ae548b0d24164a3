"""Streamed fits, duplicate rows, automatic centers, and errors and warnings about size."""

import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from backend import FLOAT64_PRECISION, IS_CPU, TRACED_PRECISION
from numpy.testing import assert_allclose
from problems import KERNEL, LOSSES, make_points, make_targets, solve_reference
from reference import compute_relative_error

import rkhs_jax as rk
from rkhs_jax._runtime.precision import SplitFloat64
from rkhs_jax.data import streaming
from rkhs_jax.data.out_of_core import OutOfCoreData
from rkhs_jax.data.sampling import sample_strata

X_LARGE = make_points(140_001, 2)  # Just above the size at which fits on centers are streamed.
X_LARGE = X_LARGE[np.argsort(X_LARGE[:, 0])]


@pytest.fixture(autouse=True)
def force_host_streaming(monkeypatch):
    """Stream from host memory, even if the data fit in device memory."""
    monkeypatch.setattr(streaming, "should_stay_on_host", lambda *_: True)


def assert_fit_is_accurate(name, X, y, lam, **options):
    s = rk.fit(KERNEL, X, y, lam=lam, loss=LOSSES[name].loss, centers=24, intercept=True, **options)
    weight = options.get("sample_weight", np.ones(len(X)))
    X, y, weight = (a[weight > 0] for a in (X, y, weight))
    Z = np.asarray(s.function.centers)
    values, objective = solve_reference(
        name, X, y, lam, centers=Z, basis=np.ones(len(X)), weight=weight
    )
    assert compute_relative_error(s.predict(X), values) < 2e-3
    assert_allclose(s.objective, objective, rtol=1e-4)
    return s


@pytest.mark.parametrize("name", ["squared", "huber", "softmax"])
@pytest.mark.slow
def test_streamed_fits_of_sorted_rows(name):
    y = make_targets(name, X_LARGE)
    s = assert_fit_is_accurate(name, X_LARGE, y, 1e-3)
    assert s.steps < 12


@pytest.mark.slow
def test_memmap_with_weights_and_rare_class(tmp_path, compilations, cpu_device):
    """The bound on host memory assumes the CPU's chunk size."""
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float64, (3_000_000, 2))
    X[: len(X_LARGE)] = X_LARGE
    X[7] = np.nan
    weight = np.random.default_rng(0).integers(0, 3, len(X_LARGE)).astype(np.float32)
    weight[7] = 0
    weight[50_000:50_006] = 1
    y = np.zeros(len(X), np.int8)
    y[50_000:50_006] = 1
    assert_fit_is_accurate(
        "logistic", X[: len(X_LARGE)], y[: len(X_LARGE)], 1.0, sample_weight=weight
    )

    X[:] = make_points(len(X), 2)
    options = {"centers": 24, "intercept": True}
    y[:] = X[:, 0] > make_points(len(X), 1, 1)[:, 0]
    weight = np.ones(len(X), np.float32)
    compilations.clear()
    tracemalloc.start()
    s = rk.fit(KERNEL, X, y, lam=1.0, loss=LOSSES["logistic"].loss, sample_weight=weight, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not compilations  # The loop does not depend on n.
    assert peak < X.nbytes / 2
    rows = slice(None, None, 9973)
    assert_allclose(np.asarray(s.predict(X))[rows], s.predict(X[rows]), atol=1e-4)


def test_streamed_boolean_and_int64_targets():
    y = make_targets("squared", X_LARGE)
    size = np.ones(len(y), np.int64)
    flipped = X_LARGE[:, 1] > 0
    size[77_777] = 2**32 + 1

    def loss(f, row):
        return (f - jnp.where(row[1], -row[0], row[0])) ** 2 * (1 + (row[2] > 1) * 1e4)

    s = rk.fit(
        KERNEL, X_LARGE, (np.where(flipped, -y, y), flipped, size), lam=1.0, loss=loss, centers=24
    )
    Z = np.asarray(s.function.centers)
    weight = 1 + (size > 1) * 1e4
    values = solve_reference("squared", X_LARGE, y, 1.0, centers=Z, weight=weight).values
    assert compute_relative_error(s.predict(X_LARGE), values) < 2e-3


def test_subsample_includes_rare_labels_of_each_column():
    y = np.zeros((len(X_LARGE), 2), bool)
    y[5, 0] = y[99_999, 1] = True
    assert OutOfCoreData(X_LARGE, y, None).sample_rows(4096, rk.losses.Logistic())[1].any(0).all()


def test_invalid_values_late_in_stream_raise():
    X = X_LARGE.copy()
    y = make_targets("squared", X_LARGE)
    X[139_999, 1] = np.inf
    with pytest.raises(ValueError, match="row 139999, column 1"):
        rk.fit(KERNEL, X, y, lam=1.0, centers=24)
    labels = make_targets("logistic", X_LARGE)
    labels[77_777] = 2
    with pytest.raises(ValueError, match="labels"):
        rk.fit(KERNEL, X_LARGE, labels, lam=1.0, loss=rk.losses.Logistic(), centers=24)


@pytest.mark.slow
def test_traced_stream_has_accurate_derivatives_and_constant_memory():
    y = make_targets("squared", X_LARGE)
    Z = make_points(24, 2)

    def compute_actual(scale, X, y):
        s = rk.fit(rk.kernels.Gaussian(scale), X, y, lam=1.0, centers=Z, precision=TRACED_PRECISION)
        return s.predict(Z).var() + s.objective / len(X)

    def compute_expected(scale):
        K = reference.gaussian(X_LARGE, Z, scale)
        K_centers = reference.gaussian(Z, Z, scale)
        w = np.linalg.solve(K.T @ K + K_centers, K.T @ y)
        return np.var(K_centers @ w) + (np.sum((K @ w - y) ** 2) + w @ K_centers @ w) / len(y)

    gradient = jax.jit(jax.grad(compute_actual))
    assert_allclose(
        gradient(0.8, X_LARGE, y),
        (compute_expected(0.801) - compute_expected(0.799)) / 0.002,
        rtol=1e-2,
    )
    huge_shapes = jax.ShapeDtypeStruct((10**9, 2), "f4"), jax.ShapeDtypeStruct((10**9,), "f4")
    memory = jax.jit(compute_actual).lower(0.8, *huge_shapes).compile().memory_analysis()
    # One float32 for each row would take 4 GB. An accelerator uses larger chunks.
    assert memory.temp_size_in_bytes < (2**29 if IS_CPU else 2**31)


def test_compensated_float32_sum_is_accurate():
    def add(total, _):
        return streaming.add_compensated(
            total, SplitFloat64(jnp.float32(0.1), jnp.float32(0))
        ), None

    total = jax.lax.scan(add, SplitFloat64(jnp.float32(0), jnp.float32(0)), length=30_000)[0]
    assert_allclose(total.high + total.low, 30_000 * float(np.float32(0.1)), rtol=2e-7)


@pytest.mark.parametrize("fraction", [1.0, 0.3, 0.01])
def test_stratified_sample_represents_active_rows(fraction, rng):
    active = rng.random(1000) < fraction
    index, multiplicity = sample_strata(active, 64)
    assert active[index].all() and multiplicity.sum() == active.sum()
    assert len(np.unique(index)) == min(64, active.sum())
    assert_allclose(jax.jit(sample_strata, static_argnums=1)(active, 64)[0], index)


@pytest.mark.parametrize("name", ["squared", "logistic"])
def test_duplicate_rows_are_merged(name, rng):
    distinct = make_points(96 if name == "squared" else 48)
    X = distinct[rng.integers(len(distinct), size=2200)]
    y = make_targets(name, X)
    weight = rng.integers(0, 3, len(X))
    s = rk.fit(
        KERNEL,
        X,
        y,
        lam=0.1,
        loss=LOSSES[name].loss,
        sample_weight=weight,
        precision=FLOAT64_PRECISION,
    )
    values, objective = solve_reference(name, X, y, 0.1, centers=distinct, weight=weight)
    assert len(s.function.centers) <= 96
    assert compute_relative_error(s.predict(X), values) < 1e-4
    assert_allclose(s.objective, objective, rtol=1e-5)


@pytest.mark.slow
def test_automatic_centers():
    small = rk.fit(
        KERNEL, make_points(), make_targets("squared", make_points()), lam=1.0, centers="auto"
    )
    assert small.choice.centers is None and "all points" in repr(small)

    X = make_points(21_000, 2)
    y = make_targets("squared", X)
    train, test = (slice(20_000), slice(20_000, None))
    s = rk.fit(KERNEL, X[train], y[train], lam=0.01, centers="auto")
    assert s.choice.centers == len(s.function.centers) <= 512
    # Gaussians on this grid span the space, so they give the exact fit.
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 5, 21)] * 2), -1).reshape(-1, 2)
    eigenvalues, vectors = np.linalg.eigh(reference.gaussian(grid, grid, 1.25))
    keep = eigenvalues > 1e-13
    A = reference.gaussian(X, grid, 1.25) @ (vectors[:, keep] / np.sqrt(eigenvalues[keep]))
    theta = np.linalg.solve(
        A[train].T @ A[train] + 0.01 * np.eye(keep.sum()), A[train].T @ y[train]
    )
    losses = [np.mean((f - y[test]) ** 2) for f in (s.predict(X[test]), A[test] @ theta)]
    assert losses[0] < 1.01 * losses[1]

    # A kernel this narrow needs every point.
    narrow = rk.fit(rk.kernels.Gaussian(0.02), X[train], y[train], lam=1.0, centers="auto")
    assert narrow.choice.centers is None and narrow.choice.tried[0] == 512
    with pytest.raises(ValueError, match="concrete"):
        jax.jit(lambda y: rk.fit(KERNEL, X, y, lam=1.0, centers="auto"))(y)


def test_slow_exact_fit_warns_and_oversized_gram_raises():
    X = jax.ShapeDtypeStruct((10**7, 2), "f4")
    with pytest.raises(UserWarning, match='minutes.*centers="auto"'), warnings.catch_warnings():
        warnings.simplefilter("error")
        jax.eval_shape(lambda X: rk.fit(KERNEL, X, X[:, 0], lam=1.0), X)
    with pytest.raises(ValueError, match="GiB.*matvec"):
        rk.gram(KERNEL, np.zeros(10**6, np.float32))
