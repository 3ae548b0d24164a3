"""Rows sharded over the devices of a mesh. Each device runs the one-device code on its shard."""

from collections.abc import Callable
from typing import Concatenate

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from rkhs_jax._runtime.arrays import pad_rows, unwrap_tracer
from rkhs_jax._runtime.pytree import unwrap_static_leaves, wrap_static_leaves
from rkhs_jax._runtime.types import DeviceMesh, PyTree
from rkhs_jax.backends.tiles import count_rows


def run_on_mesh[R](
    fn: Callable[Concatenate[DeviceMesh | None, ...], R],
    mesh: DeviceMesh | None,
    rows: object,
    *args: object,
    by_row: bool,
) -> R:
    """fn(mesh, rows, *args), on the given mesh, or else the one that holds `rows`, or None.

    `fn` sees automatic axes. The result is sharded `by_row` if the mesh's size divides the number
    of rows, and is otherwise replicated.
    """
    if mesh is not None and not isinstance(mesh, Mesh | AbstractMesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    if (mesh := _find_mesh(rows) if mesh is None else mesh) is None:
        return fn(None, rows, *args)
    automatic = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    leaves, treedef = jax.tree.flatten((rows, *args))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    meshes = [jax.sharding.get_abstract_mesh(), *map(_get_type_mesh, arrays.values())]
    if not any(other.explicit_axes for other in meshes):
        return fn(automatic, rows, *args)

    def call_with_arrays(arrays: dict[int, jax.Array]) -> R:
        merged = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        return wrap_static_leaves(fn(automatic, *jax.tree.unflatten(treedef, merged)))

    is_divisible = by_row and count_rows(rows) % mesh.size == 0
    sharding = NamedSharding(mesh, _get_row_spec(mesh) if is_divisible else PartitionSpec())
    if isinstance(mesh, Mesh):
        replicated = NamedSharding(mesh, PartitionSpec())
        arrays |= {
            i: jax.device_put(array, replicated)
            for i, array in arrays.items()
            if _get_type_mesh(array).empty
        }
    result = jax.sharding.auto_axes(call_with_arrays, out_sharding=sharding)(arrays)
    return unwrap_static_leaves(result)


def _get_type_mesh(array: jax.Array) -> AbstractMesh:
    return jax.typeof(array).sharding.mesh


def _find_mesh(rows: object) -> DeviceMesh | None:
    for leaf in jax.tree.leaves(rows, is_leaf=lambda node: isinstance(node, list)):
        mesh = _get_type_mesh(leaf) if isinstance(leaf, jax.Array) else None
        # Inside the user's own `shard_map`, each device has a problem of its own.
        if mesh is not None and mesh.size > 1 and not mesh.manual_axes:
            return getattr(getattr(unwrap_tracer(leaf), "sharding", None), "mesh", mesh)
    return None


def _get_row_spec(mesh: DeviceMesh) -> PartitionSpec:
    return PartitionSpec(mesh.axis_names)


def replicate_arrays[T](tree: T, mesh: DeviceMesh | None) -> T:
    """With all of each array on every device, so that every host can read it."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def pad_for_mesh[T](tree: T, mesh: DeviceMesh, *, zeros: bool = False) -> T:
    """Padded so that each device gets the same number of rows."""
    return pad_rows(tree, -(-count_rows(tree) // mesh.size) * mesh.size, zeros=zeros)


def map_shards[R](fn: Callable[..., R], mesh: DeviceMesh, *args: PyTree) -> R:
    """fn of each device's shard of the leading axes, concatenated along the leading axis."""
    spec = _get_row_spec(mesh)
    return jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(*args)


def stack_shards[R](fn: Callable[..., R], mesh: DeviceMesh, *args: PyTree) -> R:
    """fn of each device's shard, stacked along a new leading axis."""
    return map_shards(lambda *shards: jax.tree.map(lambda a: a[None], fn(*shards)), mesh, *args)


def sum_shards[R](fn: Callable[..., R], mesh: DeviceMesh, *args: PyTree) -> R:
    """fn of each device's shard, summed over the devices."""
    return jax.tree.map(lambda a: a.sum(0), stack_shards(fn, mesh, *args))
