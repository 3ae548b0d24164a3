"""Saved models, pickles and exports."""

import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from backend import FLOAT64_PRECISION
from hypothesis import given
from hypothesis import strategies as st
from kernel_table import CASES, assert_close
from numpy.testing import assert_allclose, assert_array_equal
from saved.models import PREDICTIONS, QUERIES, TEMPLATES, Ramp, X, Y, cauchy, shifted, slope

import rkhs_jax as rk
from rkhs_jax._runtime.pytree import Pytree, iterate_nodes
from rkhs_jax.io.names import CLASSES_BY_NAME
from rkhs_jax.kernels import Categorical, Custom, Gaussian, Linear, Matern, Precomputed, Warped

SAVED_DIRECTORY = Path(__file__).with_name("saved")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.fixture(scope="module")
def models():
    return rk.load(SAVED_DIRECTORY / "version_1.npz", TEMPLATES)


@pytest.fixture(scope="module")
def solution():
    return rk.fit(Gaussian(3.0), X, Y, lam=1e-9, intercept=True, precision=FLOAT64_PRECISION)


def round_trip(path, obj, like=None):
    rk.save(path, obj)
    return rk.load(path, like)


def assert_trees_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        assert_array_equal(a, b, strict=True)


def edit_archive(path, change):
    """Rewrite a saved file after `change(manifest, arrays)`."""
    arrays = dict(np.load(path))
    manifest = json.loads(arrays.pop("manifest").tobytes())
    change(manifest, arrays)
    with open(path, "wb") as file:
        np.savez(file, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8), **arrays)


def test_version_1_predictions_are_unchanged(models):
    expected = np.load(SAVED_DIRECTORY / "version_1_predictions.npz")
    assert set(models) == set(expected) == set(PREDICTIONS)
    for name, model in models.items():
        assert_close(PREDICTIONS[name](model), expected[name], 2e-6)


def test_committed_file_covers_every_public_class(models):
    public = [
        getattr(module, name) for module in (rk, rk.kernels, rk.losses) for name in module.__all__
    ]
    abstract = {rk.kernels.Kernel, rk.losses.Loss, rk.losses.Kinked}
    classes = {c for c in public if isinstance(c, type) and issubclass(c, Pytree)}
    assert classes - abstract <= set(CLASSES_BY_NAME.values())
    assert set(map(type, iterate_nodes(models, Pytree))) >= set(CLASSES_BY_NAME.values())


def test_every_type_round_trips_exactly(models, path):
    assert_trees_equal(round_trip(path, models, models), models)
    assert os.listdir(path.parent) == ["model"]


@pytest.mark.parametrize("name", CASES)
def test_kernels_are_saved_and_pickled(name, path):
    kernel = CASES[name].kernel
    if name in ("function", "custom", "blocks", "warped", "columns", "composite"):
        loaded = round_trip(path, kernel, kernel)
        assert_trees_equal(loaded, rk.kernels.base.as_kernel(kernel))
    else:
        assert_trees_equal(round_trip(path, kernel), kernel)
        assert_trees_equal(pickle.loads(pickle.dumps(kernel)), kernel)


def test_new_process_predicts_identically(solution, tmp_path):
    rk.save(tmp_path / "saved", solution)
    (tmp_path / "pickled").write_bytes(pickle.dumps((QUERIES, solution, solution.function)))
    script = (
        "import pickle, numpy, rkhs_jax as rk; X, s, f = pickle.load(open('pickled', 'rb'));"
        "numpy.save('values', [rk.load('saved').predict(X), s.predict(X), f(X)])"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(rk.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    expected = [solution.predict(QUERIES)] * 2 + [solution.function(QUERIES)]
    assert_array_equal(np.load(tmp_path / "values.npy"), expected)


def test_results_pickle(models):
    for name, model in models.items():
        copy = pickle.loads(pickle.dumps(model))
        assert repr(copy) == repr(model)
        if name != "losses":
            assert_array_equal(PREDICTIONS[name](copy), PREDICTIONS[name](model))


def test_builtin_values_and_arrays_round_trip_with_model(path):
    extras = [None, 1.5, -np.inf, "é", (True, 3), np.float32(2), np.array(["a"]), {7: np.ones(0)}]
    extras += [
        jax.device_put(large_array := np.arange(1e5, dtype="f4")),
        large_array.reshape(2, -1).T,
    ]
    bundle = {"kernel": Matern(nu=np.inf), "array": extras, "half": jnp.ones(2, jnp.bfloat16)}
    assert_trees_equal(round_trip(path, bundle), bundle)


def test_x64_model_keeps_precision_without_x64(path):
    """Weights of 1e7 cancel, and float32 would round the period enough to shift the phase."""
    centers = 1.7e9 + np.arange(3) * 0.01
    period = 100.3
    weights = np.array([1, -2, 1]) * (1e7 + 1 / 3)
    times = 1.6e9 + 7.0 * np.arange(5)
    with jax.enable_x64(True):
        f = rk.Function(rk.kernels.Periodic(1.1, period=period), centers, weights)
        assert_trees_equal(round_trip(path, f), f)
        pickled = pickle.dumps(f)
    phase = np.pi * (np.fmod(times, period)[:, None] - np.fmod(centers, period)) / period
    expected = np.exp(-2 * np.sin(phase) ** 2 / 1.1**2) @ weights
    f = rk.load(path)
    assert_close(f(times), expected, 1e-5)
    assert_close(jax.jit(lambda f: 3 * f - f)(f)(times), 2 * expected, 1e-5)
    assert_array_equal(round_trip(path, f)(times), f(times))
    assert_array_equal(jax.jit(lambda f: f(times))(pickle.loads(pickled)), f(times))
    g = rk.Function(f.kernel, times, np.ones(5))
    assert_allclose([rk.inner(f, g), rk.inner(g, f)], expected.sum(), rtol=1e-5)
    assert_close(rk.project(f, times)(times), expected, 1e-5)


@pytest.mark.parametrize("saved_under_x64", [True, False])
def test_closed_over_arrays_keep_saved_precision(saved_under_x64, path):
    scales = np.array([1 / 3, 1 / 3 + 1e-6])
    kernel = Warped(Linear(), lambda _, x: scales * x, None)

    centers = np.array([[1.0, 1.0], [1.0, -1.0]], np.float32)
    with jax.enable_x64(saved_under_x64):
        f = rk.fit(kernel, centers, [0.0, 1.0], lam=1.0, precision="float64").function
        f = f.replace(weights=jnp.array([0.0, 1e6]))  # At the first center, its terms cancel.
        rk.save(path, f)
        expected = f(centers[0])
    with jax.enable_x64(not saved_under_x64):
        assert_close(rk.load(path, kernel)(centers[0]), expected, 1e-6)


def test_previously_jitted_template_loads(path):
    scales = np.array([0.5, 2.0])

    def kernel(x, z):
        return jnp.sum(scales * x * z)

    f = rk.Function(kernel, X, Y)
    rk.save(path, f)
    compiled = jax.jit(kernel)
    assert compiled(np.ones(2), np.ones(2)) == 2.5
    assert_close(rk.load(path, kernel)(QUERIES), scales * QUERIES @ X.T @ Y, 1e-6)


def test_template_with_small_but_significant_difference_raises(path):
    def kernel(bias):
        return lambda x, z: x @ z + bias * (x[0] == z[0])

    with jax.enable_x64(True):
        rk.save(path, rk.Function(kernel(0.0), [[1.0], [1 + 1e-6]], [1e6, -1e6]))
    assert_close(rk.load(path, kernel(0.0))(2.0), -2, 1e-6)
    with pytest.raises(ValueError, match="last digits"):
        rk.load(path, kernel(1e-6))


def test_x64_matrices_and_codes_keep_precision(path):
    matrix = np.eye(3) + 1 / 3
    codes = 2**40 + np.arange(3)
    with jax.enable_x64(True):
        rk.save(path, [Precomputed(matrix), rk.Function(Categorical(), codes, [1.0, 2.0, 3.0])])
    kernel, f = rk.load(path)
    assert_close(np.float64(kernel.K) + np.float64(kernel.remainder), matrix, 1e-14)
    assert_array_equal(f(codes[::-1]), [3, 2, 1])


@pytest.mark.parametrize("codes, weight", [([1], 1e60), ([1], 1e-60), ([2**50], 1.0)])
def test_x64_value_not_representable_as_split_float64_raises(codes, weight, path):
    with jax.enable_x64(True):
        rk.save(path, rk.Function(Categorical(), codes, [weight]))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        rk.load(path)


def test_float64_fit_keeps_precision_under_x64(solution, path):
    rk.save(path, solution)
    before = solution.predict(QUERIES)
    f = solution.function
    weights = np.float64(f.weights) + np.float64(f.remainder.weights)
    with jax.enable_x64(True):
        loaded = rk.load(path)
        assert_array_equal(loaded.predict(QUERIES), before, strict=True)
        values = loaded.function(np.float64(QUERIES))
    assert_close(values, reference.gaussian(QUERIES, X, 3.0) @ weights, 1e-9)


def test_batch_loads_with_unbatched_template(path):
    def fit(shift):
        return rk.fit(Custom(shifted, {"shift": shift}), X, Y, lam=0.1, intercept=True)

    batch = jax.vmap(fit)(jnp.array([0.5, 2.0]))
    loaded = round_trip(path, batch, Custom(shifted, {"shift": 9.0}))
    predict = jax.vmap(lambda s: s.predict(QUERIES))
    assert_array_equal(predict(loaded), predict(batch))
    assert_array_equal(loaded.intercept, batch.intercept)
    with pytest.raises(ValueError, match="differs"):
        rk.load(path, Custom(lambda p, x, z: p["shift"] + x @ z, {"shift": 9.0}))


def test_saved_parameters_override_template_and_later_mutation(path):
    state = {"scale": 2.0}

    def warp(p, x):
        return state["scale"] * p["W"] @ x

    def kernel(value):
        return value * Warped(Gaussian(value), warp, {"W": np.full((1, 2), value), "act": jnp.tanh})

    f = rk.Function(kernel(0.5), X, Y)
    f = f.replace(kernel=f.kernel.capture(jax.ShapeDtypeStruct((2,), np.float32)))  # As in a fit.
    loaded = round_trip(path, f, kernel(3.0))
    state["scale"] = 2.001
    assert_array_equal(loaded(QUERIES), f(QUERIES))
    with pytest.raises(ValueError, match="warp differs from the saved one"):
        rk.load(path, kernel(0.5))


def test_lengthscale_mismatch_is_detected_with_distant_centers(path):
    def make_narrow_kernel(width):
        return lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / width)

    rk.save(path, rk.Function(make_narrow_kernel(1e-6), X, Y))
    with pytest.raises(ValueError, match="differs"):
        rk.load(path, make_narrow_kernel(2e-6))


def test_closure_mismatch_is_detected_in_unused_entry(path):
    def make_lookup_kernel(last):
        table = jnp.array([1.0, 2.0, last])
        return lambda i, j: table[i] * table[j]

    f = rk.Function(make_lookup_kernel(3.0), [0, 1], [1.0, 1.0])
    assert round_trip(path, f, make_lookup_kernel(3.0))(2) == 9
    with pytest.raises(ValueError, match="closes over other values"):
        rk.load(path, make_lookup_kernel(4.0))


def test_null_space_function_is_accepted_as_template(models, path):
    s = models["own"]
    s = s.replace(function=s.function.replace(kernel=Gaussian()))
    for like in (slope, (Gaussian(), slope), s):
        assert_trees_equal(round_trip(path, s, like), s)
    for like, message in [
        (None, "user-defined function slope"),
        (lambda x: x[1:], "null space .* dif"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.load(path, like)


def test_standalone_kernel_is_probed_with_its_feature_count(path):
    def make_projection_kernel(value):
        return lambda x, z: (x @ np.full(200, value)) * (z @ np.full(200, value))

    rk.save(path, make_projection_kernel(1.0))
    with pytest.raises(ValueError, match="differs"):
        rk.load(path, make_projection_kernel(2.0))


def test_kernel_on_images_is_probed_on_given_points(path):
    def make_image_kernel(power):
        return lambda x, z: (x[1, 1, 0] * z[1, 1, 0]) ** power

    rk.save(path, make_image_kernel(2), points=np.arange(16.0).reshape(2, 2, 2, 2))
    assert rk.load(path, make_image_kernel(2))(np.ones((2, 2, 2)), np.full((2, 2, 2), 3)) == 9
    with pytest.raises(ValueError, match="differs"):
        rk.load(path, make_image_kernel(3))
    with pytest.raises(ValueError, match="points="):
        rk.save(path, make_image_kernel(2))


@pytest.mark.parametrize(
    "like, message",
    [
        (None, "user-defined function shifted"),
        ("kernel", "like must be"),
        (cauchy, "has a Sum where the template has cauchy"),
        (Custom(shifted, {"shift": np.ones(1)}) + Linear(), "has a Ramp where"),
        (Custom(shifted, {"offset": 1.0}) + Ramp(1.0), "only the template has 'offset'"),
        (Custom(shifted, {"shift": np.ones(2)}) + Ramp(1.0), r"shape \(1,\) in the file"),
        (Custom(lambda p, x, z: p["other"], {"shift": 1.0}) + Ramp(1.0), "fails on the saved"),
    ],
)
def test_mismatched_template_raises(like, message, path):
    rk.save(path, Custom(shifted, {"shift": np.ones(1)}) + Ramp(2.0))
    with pytest.raises(ValueError, match=message):
        rk.load(path, like)


def test_failed_save_preserves_existing_file(solution, path, monkeypatch):
    rk.save(path, Linear())
    old = path.read_bytes()
    for transform in (jax.jit, jax.grad):
        with pytest.raises(ValueError, match="traced"):
            transform(lambda scale: rk.save(path, Gaussian(scale)))(1.0)
    for obj in ([solution, object()], X, "model"):
        with pytest.raises(ValueError, match="takes"):
            rk.save(path, obj)
    with pytest.raises(ValueError, match="must be a path"):
        rk.save(solution, path)
    with pytest.raises(ValueError, match="directory"):
        rk.save(path.parent, solution)

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        rk.save(path, solution)
    assert path.read_bytes() == old and os.listdir(path.parent) == ["model"]


def test_overwrite_preserves_symlink_and_permissions(path):
    rk.save(path, Linear())
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    rk.save(link, Gaussian())
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert isinstance(jax.eval_shape(lambda: rk.load(path)), Gaussian)


def test_truncation_and_bit_flips_are_detected(solution, path):
    rk.save(path, solution)
    content = path.read_bytes()

    @given(st.integers(0, len(content) - 1), st.integers(0, 7))
    def check_corruption(index, bit):
        path.write_bytes(content[:index])
        with pytest.raises(ValueError, match="truncated"):
            rk.load(path)
        path.write_bytes(
            content[:index] + bytes([content[index] ^ 1 << bit]) + content[index + 1 :]
        )
        try:
            assert_trees_equal(
                rk.load(path), solution
            )  # The bit was in metadata, such as a timestamp.
        except ValueError as error:
            assert "damaged" in str(error) or "not a model" in str(error)

    check_corruption()


def test_other_file_formats_raise(path):
    np.savez(other := io.BytesIO(), manifest=np.array([{}]), X=X)
    for content in (other.getvalue(), pickle.dumps(Linear()), b"x,y\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a model that rk.save wrote"):
            rk.load(path)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda m, _: m.update(version=2), "newer release.*version 2"),
        (lambda m, _: m["object"].update(type="collections.Counter"), "newer.*unknown type"),
        (lambda m, _: m["object"]["fields"].update(novel=1), "newer.*unknown field"),
        (lambda m, _: m["object"]["fields"].pop("function"), "damaged.*no function"),
        (lambda m, _: m["object"]["fields"].update(function=1), "damaged.*not a Function"),
        (lambda _, arrays: arrays.pop("array_1"), "damaged"),
        (lambda _, arrays: arrays.update(array_1=X[1:]), "damaged"),
        (lambda _, arrays: arrays.update(array_1=np.array([{}])), "damaged.*allow_pickle"),
    ],
)
def test_newer_and_modified_files_raise(change, message, solution, path):
    rk.save(path, solution)
    edit_archive(path, change)
    with pytest.raises(ValueError, match=message):
        rk.load(path)


def test_missing_field_gets_default(path):
    rk.save(path, Matern(2.0, nu=0.5))
    edit_archive(path, lambda manifest, _: manifest["object"]["fields"].pop("nu"))
    assert_trees_equal(rk.load(path), Matern(2.0))


@pytest.mark.parametrize("name", ["float32", "float64", "predict", "spline"])
def test_export(name, solution, models):
    pytest.importorskip("flatbuffers")
    fn, point_shape = {
        "float32": (rk.Function(Gaussian(), X, Y), (2,)),
        "float64": (solution.function, (2,)),
        "predict": (solution.predict, (2,)),
        "spline": (models["cubic"].predict, ()),
    }[name]
    points = np.random.default_rng(0).uniform(0, 2, (150, *point_shape)).astype(np.float32)
    (symbolic_size,) = jax.export.symbolic_shape("n")
    for rows in (150, symbolic_size):
        like = jax.ShapeDtypeStruct((rows, *point_shape), np.float32)
        content = jax.export.export(jax.jit(fn), platforms=["cpu", "cuda", "tpu"])(like).serialize()
        assert_close(jax.export.deserialize(content).call(points), fn(points), 2e-6)


def test_x64_fit_predicts_after_x64_is_disabled(rng):
    x = rng.uniform(size=(60, 3))
    with jax.enable_x64(True):
        s = rk.fit(rk.kernels.Gaussian(1.1), x, rng.normal(size=60), lam=1e-6, intercept=True)
        expected = np.asarray(s.predict(x))
        pickled = pickle.dumps(s)
    for copy in (s, pickle.loads(pickled)):
        np.testing.assert_allclose(copy.predict(x), expected, atol=1e-4)


FEATURE_SCALES = np.array([1.0, 2.0, 3.0])


def scaled_cauchy(x, z):
    return 1 / (1 + jnp.sum(FEATURE_SCALES * (x - z) ** 2))


def test_pickle_preserves_closed_over_values(rng, monkeypatch):
    x = rng.uniform(size=(60, 3))
    s = rk.fit(scaled_cauchy, x, x[:, 0], lam=0.1)
    pickled = pickle.dumps(s)
    monkeypatch.setitem(globals(), "FEATURE_SCALES", 2 * FEATURE_SCALES)
    np.testing.assert_array_equal(pickle.loads(pickled).predict(x), s.predict(x))
