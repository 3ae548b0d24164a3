"""Encodes an object as a tree of JSON entries and a table of arrays."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from rkhs_jax._runtime.arrays import as_array, get_concrete_value, has_tracer, index_leaves
from rkhs_jax._runtime.precision import get_concrete_float64
from rkhs_jax._runtime.pytree import Pytree, get_fields, is_array, iterate_nodes
from rkhs_jax._runtime.types import ArrayInput, ArrayLeaf, PyTree
from rkhs_jax._runtime.user_functions import TracedFunction, UserFunction
from rkhs_jax.data.points import read_points
from rkhs_jax.io.names import NAMES_BY_CLASS
from rkhs_jax.io.probes import (
    ProbeInputs,
    generate_probe_inputs,
    record_function_check,
    record_probe,
)
from rkhs_jax.kernels import Custom, Kernel, OnColumns, Warped
from rkhs_jax.kernels.base import FunctionKernel
from rkhs_jax.kernels.vectors import flatten_points
from rkhs_jax.space.function import Function
from rkhs_jax.space.null_space import NullSpace, is_built_in_null_space


class Serializer:
    """Its methods return JSON entries, and collect the arrays that those refer to in `arrays`."""

    def __init__(self, points: ArrayInput | None) -> None:
        self.points = points
        self.arrays: dict[str, np.ndarray] = {}

    def encode_value(self, value: object, probe_inputs: ProbeInputs | None = None) -> object:
        """Encode the argument of `save`, or a value inside a model."""
        if isinstance(value, Pytree):
            return self._encode_node(value, probe_inputs or self._select_probe_inputs(value))
        if is_array(value):
            return self._encode_array(value)
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(value)}
        if value is None or isinstance(value, bool | int | str):
            return value
        if type(value) is list or type(value) is tuple:
            return {type(value).__name__: [self.encode_value(item, probe_inputs) for item in value]}
        if type(value) is dict and all(type(key) in (str, int) for key in value):
            pairs = [[key, self.encode_value(item, probe_inputs)] for key, item in value.items()]
            return {"dict": pairs}
        raise ValueError(
            f"save cannot store a {type(value).__name__}. It takes kernels, losses, functions, "
            "solutions and other results, and dicts, lists and tuples of these and of arrays."
        )

    def _encode_node(self, node: Pytree, probe_inputs: ProbeInputs | None) -> dict[str, object]:
        if isinstance(node, UserFunction | TracedFunction):
            return {"function": repr(node)}
        cls = type(node)
        entry: dict[str, object] = (
            {"type": NAMES_BY_CLASS[cls]} if cls in NAMES_BY_CLASS else {"class": cls.__name__}
        )
        child_inputs = None if _calls_user_code(node) else probe_inputs
        if isinstance(node, OnColumns) and probe_inputs:
            columns = node.select_features(flatten_points(probe_inputs.points))
            child_inputs = probe_inputs._replace(points=columns)
        entry["fields"] = self._encode_fields(node, child_inputs)
        if probe_inputs and isinstance(node, Kernel | NullSpace) and _calls_user_code(node):
            entry["probe"] = self.encode_value(record_probe(node, probe_inputs))
        if (
            isinstance(node, Function)
            and any(map(_calls_user_code, iterate_nodes(node, Kernel)))
            and (check := record_function_check(node))
        ):
            entry["check"] = self.encode_value(check)
        return entry

    def _encode_fields(self, node: Pytree, probe_inputs: ProbeInputs | None) -> dict[str, object]:
        is_user_class = type(node) not in NAMES_BY_CLASS
        entries: dict[str, object] = {}
        for field in get_fields(type(node)):
            value = getattr(node, field.name)
            if is_user_class or (isinstance(node, Custom | Warped) and field.name == "params"):
                entries[field.name] = self._encode_user_pytree(value)
            elif isinstance(value, Pytree):
                entries[field.name] = self._encode_node(value, probe_inputs)
            # A field at its default of None is omitted, because older releases may not have it.
            elif value is not None or field.default is not None:
                entries[field.name] = self.encode_value(value, probe_inputs)
        return entries

    def _encode_user_pytree(self, tree: PyTree) -> dict[str, object]:
        """Encode the data leaves. The template provides the structure and all other leaves."""
        leaves = flatten_by_path(tree).leaves
        return {"leaves": {path: self._encode_user_leaf(leaf) for path, leaf in leaves.items()}}

    def _encode_user_leaf(self, leaf: object) -> object:
        if isinstance(leaf, Pytree):
            return self._encode_node(leaf, None)
        return self.encode_value(leaf) if _is_data(leaf) else {"object": type(leaf).__name__}

    def _encode_array(self, value: ArrayLeaf) -> dict[str, str]:
        if not _is_data(value):
            raise ValueError(f"save cannot store an array of dtype {value.dtype}.")
        array = _transfer_to_host(value)
        name = f"array_{len(self.arrays)}"
        kind = "jax" if isinstance(value, jax.Array) else "numpy"
        entry = {"array": name, "kind": "scalar" if isinstance(value, np.generic) else kind}
        if array.dtype == jnp.bfloat16:  # The `.npy` format has no such dtype.
            array = array.astype(np.float32)
            entry["dtype"] = "bfloat16"
        self.arrays[name] = array
        return entry

    def _select_probe_inputs(self, model: Pytree) -> ProbeInputs | None:
        """The points at which to probe the user-defined code in `model`, if it has any."""
        if not any(map(_calls_user_code, iterate_nodes(model, Pytree))):
            return None
        _require_untraced(model)
        if (f := next(iterate_nodes(model, Function), None)) is not None:
            centers, _ = f.expansion
            batch_ndim = len(f.batch_shape)
            first_centers = jax.tree.map(
                _transfer_to_host, index_leaves(centers, (0,) * batch_ndim)
            )
            return ProbeInputs(get_concrete_float64(first_centers), batch_ndim)  # type: ignore[arg-type]
        if not isinstance(model, Kernel):
            return None
        if self.points is not None:
            points = _transfer_to_host(
                read_points(model, as_array(self.points, "points"), "points")
            )
            if not points.shape or not points.size:
                raise ValueError(
                    f"points must have one point per row, but has shape {points.shape}."
                )
            return ProbeInputs(points, batch_ndim=0)
        if (generated_inputs := generate_probe_inputs(model)) is None:
            raise ValueError(
                f"save evaluates {model} so that load can verify a template, but found no input "
                "shape that it accepts. Pass a few valid inputs as points=."
            )
        return generated_inputs


class FlattenedTree(NamedTuple):
    leaves: dict[str, object]  # By key path.
    treedef: PyTreeDef


def flatten_by_path(tree: PyTree) -> FlattenedTree:
    """Flatten a user's pytree, treating each `Pytree` instance as a leaf."""
    pairs, treedef = jax.tree.flatten_with_path(tree, lambda node: isinstance(node, Pytree))
    leaves: dict[str, object] = {}
    for key_path, leaf in pairs:
        path = jax.tree_util.keystr(key_path, simple=True, separator="/")
        while path in leaves:  # The key "a/b" collides with the nested keys "a" and "b".
            path += "'"
        leaves[path] = leaf
    return FlattenedTree(leaves, treedef)


def _calls_user_code(node: Pytree) -> bool:
    """Whether `node` is a kernel or null space that directly calls user-defined code."""
    if isinstance(node, NullSpace):
        return not is_built_in_null_space(node.fn)
    is_user_defined = type(node) not in NAMES_BY_CLASS or isinstance(
        node, FunctionKernel | Custom | Warped
    )
    return isinstance(node, Kernel) and is_user_defined


def _is_data(value: object) -> bool:
    if not is_array(value):
        return type(value) in (bool, int, float, str)
    return value.dtype == jnp.bfloat16 or getattr(value.dtype, "kind", "O") in "biufcSUMm"


def _require_untraced(tree: PyTree) -> None:
    if has_tracer(tree):
        raise ValueError("save cannot store traced values. Call it outside jit, grad and vmap.")


def _transfer_to_host(value: object) -> np.ndarray:
    _require_untraced(value)
    if (array := get_concrete_value(value)) is None:
        raise ValueError("save cannot store an array with shards on other hosts. Gather it first.")
    return array
