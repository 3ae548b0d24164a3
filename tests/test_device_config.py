"""Choices follow the device that holds the arrays, and the memory limit of a container."""

import dataclasses

import jax
import numpy as np
import pytest
from problems import KERNEL, make_points

import rkhs_jax as rk
from rkhs_jax._runtime import device as device_module
from rkhs_jax._runtime.device import get_current_device
from rkhs_jax.backends.config import (
    GIB,
    get_device_config,
    override_device_config,
    read_host_memory_limit,
)

X = make_points()


@pytest.mark.parametrize(
    "files, expected",
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "1000\n"}, 1000),
        (
            {
                "proc/self/cgroup": "0::/pod/job\n",
                "sys/fs/cgroup/pod/memory.max": "2000\n",
                "sys/fs/cgroup/pod/job/memory.max": "max\n",
            },
            2000,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000\n",
            },
            3000,
        ),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": f"{2**62}\n"}, None),
    ],
)
def test_memory_limit_of_a_container(files, expected, tmp_path):
    physical_bytes = read_host_memory_limit(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_host_memory_limit(tmp_path) == (expected or physical_bytes)


def test_allocation_past_the_memory_limit_is_refused():
    config = dataclasses.replace(get_device_config(), memory_bytes=GIB // 2)
    with override_device_config(config), pytest.raises(ValueError, match="needs 0.5 GiB.*0.4 GiB"):
        rk.gram(KERNEL, make_points(12_000))


@pytest.fixture
def recording_kernel(monkeypatch):
    """A kernel, and the devices for which its products were traced."""
    monkeypatch.setattr(device_module, "_has_accelerator", lambda: True)
    devices = set()

    class Recording(rk.kernels.Gaussian):
        def prepare(self, X, Z):
            devices.add(get_current_device())
            return super().prepare(X, Z)

    return Recording(), devices


@pytest.mark.parametrize(
    "call",
    [
        lambda kernel, X: rk.gram(kernel, X),
        lambda kernel, X: rk.matvec(kernel, X, X, X[:, 0]),
        lambda kernel, X: rk.fit(kernel, X, X[:, 0], lam=1.0).predict(X),
        lambda kernel, X: rk.mmd(kernel, X, X + 1),
    ],
    ids=["gram", "matvec", "fit", "mmd"],
)
def test_eager_call_follows_its_arrays(call, recording_kernel):
    kernel, devices = recording_kernel
    device = jax.devices("cpu")[-1]
    result = call(kernel, jax.device_put(X, device))
    assert devices == result.devices() == {device}


def test_traced_call_follows_the_default_device(recording_kernel):
    kernel, devices = recording_kernel
    with jax.default_device(device := jax.devices("cpu")[-1]):
        jax.jit(rk.gram).trace(kernel, X)
        assert get_device_config().is_cpu
    assert devices == {device}


def test_traced_call_follows_the_mesh(recording_kernel):
    kernel, devices = recording_kernel
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[2:]), ("rows",))
    jax.jit(lambda X: rk.matvec(kernel, X, X, X[:, 0], mesh=mesh)).trace(X)
    assert {device.platform for device in devices} == {"cpu"}
