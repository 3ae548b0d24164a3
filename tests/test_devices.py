"""Sharding rows across devices and hosts gives the single-device result."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from backend import FLOAT64_PRECISION
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from problems import KERNEL, make_points, make_targets, solve_reference
from reference import compute_relative_error

import rkhs_jax as rk

X = make_points()
Y = make_targets("squared", X)
LABELS = make_targets("logistic", X)


def make_mesh(devices, axis_type=AxisType.Explicit, shape=(4,)):
    names = ("rows", "replicas")[: len(shape)]
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=devices)


def shard_rows(mesh, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("rows")))


@pytest.mark.parametrize("axis_type, shape", [(AxisType.Explicit, (4,)), (AxisType.Auto, (2, 2))])
def test_sharded_matvec_and_gradient(axis_type, shape, mesh_devices):
    mesh = make_mesh(mesh_devices, axis_type, shape)
    A, v = shard_rows(mesh, X, Y)
    expected = reference.gaussian(X, X, 1.25) @ Y
    for product in (rk.matvec, jax.jit(rk.matvec)):
        result = product(KERNEL, A, A, v)
        assert_allclose(result, expected, atol=1e-4)
        assert result.addressable_shards[0].data.shape == (24,)
    assert_allclose(rk.matvec(KERNEL, X[:33], X, Y, mesh=mesh), expected[:33], atol=1e-4)

    def sum_squares(kernel, A, v):
        return (rk.matvec(kernel, A, A, v) ** 2).sum()

    gradient = jax.grad(sum_squares, (0, 1, 2))
    expected_leaves = jax.tree.leaves(gradient(KERNEL, X, Y))
    for call in (gradient, jax.jit(gradient)):
        with jax.set_mesh(mesh):
            actual_leaves = jax.tree.leaves(call(KERNEL, A, v))
        for actual_leaf, expected_leaf in zip(actual_leaves, expected_leaves, strict=True):
            assert_allclose(actual_leaf, expected_leaf, rtol=1e-3, atol=1e-2)


@pytest.mark.slow
def test_sharded_fit_and_gradient(mesh_devices):
    mesh = make_mesh(mesh_devices)
    options = {
        "lam": 0.1,
        "loss": rk.losses.Logistic(),
        "centers": 30,
        "precision": FLOAT64_PRECISION,
    }
    A, labels = shard_rows(mesh, X, LABELS)
    s = rk.fit(KERNEL, A, labels, **options)
    unsharded = rk.fit(KERNEL, X, LABELS, **options)
    assert_allclose(s.function.centers, unsharded.function.centers)
    assert compute_relative_error(s.predict(A), unsharded.predict(X)) < 1e-4
    assert_allclose(s.predict(X[0]), unsharded.predict(X[0]), rtol=1e-4)
    assert_allclose(rk.norm(s.function), rk.norm(unsharded.function), rtol=1e-4)

    def compute_variance(scale, A, y):
        return rk.fit(rk.kernels.Gaussian(scale), A, y, lam=0.1, centers=X[:30]).predict(A).var()

    def compute_expected(scale):
        def gram(A, B):
            return reference.gaussian(A, B, scale)

        return solve_reference("squared", X, Y, 0.1, gram, X[:30]).values.var()

    with jax.set_mesh(mesh):
        derivative = jax.jit(jax.grad(compute_variance))(1.25, *shard_rows(mesh, X, Y))
    assert_allclose(
        derivative, (compute_expected(1.251) - compute_expected(1.249)) / 0.002, rtol=1e-2
    )


@pytest.mark.slow
def test_exact_fit_shards_gram_matrix(mesh_devices):
    mesh = make_mesh(mesh_devices)
    A = make_points(2101)
    y = make_targets("squared", A)

    def fit_and_predict(A, y):
        return rk.fit(KERNEL, A, y, lam=0.1, intercept=True, mesh=mesh).predict(A, mesh=mesh)

    compiled = jax.jit(fit_and_predict).lower(A, y).compile()
    expected = solve_reference("squared", A, y, 0.1, basis=np.ones(len(A))).values
    assert compute_relative_error(compiled(A, y), expected) < 2e-3
    assert "[526,2101]" in compiled.as_text() and "[2101,2101]" not in compiled.as_text()


def test_matvec_inside_user_shard_map(mesh_devices):
    def product(rows):
        return rk.matvec(lambda x, z: (x * z).sum(), rows, X, Y)

    rows = PartitionSpec("rows")
    mesh = make_mesh(mesh_devices, AxisType.Auto)
    mapped = jax.shard_map(mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)(product)
    assert compute_relative_error(jax.jit(mapped)(X[:8]), X[:8] @ (X.T @ Y)) < 1e-5
    with pytest.raises(ValueError, match="Pass check_vma=False"):
        jax.jit(jax.shard_map(product, mesh=mesh, in_specs=rows, out_specs=rows))(X[:8])


def test_invalid_mesh_raises():
    with pytest.raises(ValueError, match="mesh must be"):
        rk.matvec(KERNEL, X, X, Y, mesh=4)


@pytest.mark.slow
def test_multi_process_fit(tmp_path, cpu_device):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    script = Path(__file__).with_name("distributed_worker.py")
    root = Path(__file__).parents[1]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(root)}
    processes = [
        subprocess.Popen([sys.executable, script, str(i), str(port), tmp_path], env=environment)
        for i in range(2)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    A = make_points(140_000, 2)
    y = make_targets("squared", A)
    first, second = (np.load(tmp_path / f"{i}.npz") for i in range(2))
    assert_allclose(first["values"], second["values"])
    assert_allclose(first["centers"], rk.fit(KERNEL, A, y, lam=1.0, centers=30).function.centers)
    K = reference.gaussian(A, first["centers"], 1.25)
    K_centers = reference.gaussian(first["centers"], first["centers"], 1.25)
    expected = K @ np.linalg.solve(K.T @ K + K_centers, K.T @ y)
    assert compute_relative_error(first["values"], expected) < 2e-3
