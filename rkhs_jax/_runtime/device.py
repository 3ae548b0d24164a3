"""The device on which the current call runs."""

import contextlib
import functools
from collections.abc import Callable

import jax
from jax.sharding import AbstractMesh, Mesh

from rkhs_jax._runtime.jax_internals import Tracer


def get_current_device() -> jax.Device:
    """A device of the current mesh, or else the default device, which `follow_device` sets."""
    device = _get_mesh_device(jax.sharding.get_abstract_mesh()) or jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else _get_first_device(device)


def get_platform() -> str:
    """The platform of the current device: "cpu", "gpu" or "tpu"."""
    return get_current_device().platform if _has_accelerator() else "cpu"


def follow_device[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """Run `fn` with the device that holds its arguments as the default device."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _has_accelerator():  # All devices are alike, and the search would take 20 µs.
            return fn(*args, **kwargs)
        device = find_device((args, kwargs))
        is_default = device is None or device == get_current_device()
        with contextlib.nullcontext() if is_default else jax.default_device(device):
            return fn(*args, **kwargs)

    return call


def find_device(tree: object) -> jax.Device | None:
    """A device of the first mesh, committed array or tracer on a mesh among the leaves.

    An uncommitted array does not count, because JAX moves it to the default device.
    """
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, list)):
        if isinstance(leaf, Tracer):
            leaf = jax.typeof(leaf).sharding.mesh
        elif isinstance(leaf, jax.Array) and leaf.committed:
            return leaf.addressable_shards[0].device
        if isinstance(leaf, Mesh | AbstractMesh) and (device := _get_mesh_device(leaf)):
            return device
    return None


def _get_mesh_device(mesh: Mesh | AbstractMesh) -> jax.Device | None:
    if isinstance(mesh, Mesh):
        return mesh.local_devices[0]
    if mesh.abstract_device is None or not _has_accelerator():
        return None
    return _get_first_device("cpu" if mesh.abstract_device.platform == "cpu" else None)


@functools.cache
def _get_first_device(platform: str | None) -> jax.Device:
    return jax.local_devices(backend=platform)[0]


@functools.cache
def _has_accelerator() -> bool:
    return jax.default_backend() != "cpu"
