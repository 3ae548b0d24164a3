"""Decodes an object from its JSON entries and arrays.

Classes come only from `names.py` and from the user's template.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.pytree import Pytree, get_fields, is_array, iterate_nodes
from rkhs_jax._runtime.types import PyTree
from rkhs_jax._runtime.user_functions import TracedFunction, UserFunction, as_user_function
from rkhs_jax.io.archive import build_corruption_error, build_version_error
from rkhs_jax.io.float64_arrays import adapt_to_x64_setting, restore_array
from rkhs_jax.io.names import CLASSES_BY_NAME
from rkhs_jax.io.probes import (
    Component,
    Probe,
    find_mismatch,
    matches_function_check,
    restore_constants,
)
from rkhs_jax.io.serializer import flatten_by_path
from rkhs_jax.kernels.base import Kernel, as_kernel
from rkhs_jax.losses.base import Loss
from rkhs_jax.space.function import Function
from rkhs_jax.space.null_space import NullSpace
from rkhs_jax.statistics.permutations import PermutationTest


@dataclasses.dataclass(frozen=True)
class _ResultTemplate:
    """The template for a result, which has one kernel and at most one null space."""

    kernel: Kernel | None
    null_space: object


class Deserializer:
    """An `entry` is a JSON value from the manifest, and a `template` is its part of `like`."""

    def __init__(self, path: str, arrays: dict[str, np.ndarray]) -> None:
        self.path = path
        self.arrays = arrays
        self.batch_ndim = 0  # Of the user-defined component that is being decoded.

    def decode_value(self, entry: object, template: object = None) -> Any:
        """Decode the saved object, or a value inside a model."""
        if entry is None or isinstance(entry, bool | int | float | str):
            return entry
        if isinstance(entry, dict):
            match entry:
                case {"float": "inf" | "-inf" | "nan" as text}:
                    return float(text)
                case {"array": str(name), "kind": str(kind)} if name in self.arrays:
                    array = self.arrays[name]
                    is_bfloat16 = entry.get("dtype") == "bfloat16"
                    return restore_array(array.astype(jnp.bfloat16) if is_bfloat16 else array, kind)
                case {"list": list(items)} | {"tuple": list(items)}:
                    values = self._decode_items(enumerate(items), template, (list, tuple)).values()
                    return list(values) if "list" in entry else tuple(values)
                case {"dict": list(pairs)} if all(map(_is_key_value_pair, pairs)):
                    return self._decode_items(pairs, template, (dict,))
                case {"fields": dict()}:
                    return self._decode_node(entry, self._normalize_template(entry, template))
        raise build_corruption_error(
            self.path, f"the manifest has the invalid entry {str(entry)[:60]}"
        )

    def _decode_items(
        self,
        items: Iterable[tuple[str | int, object]],
        template: PyTree,
        container_types: tuple[type[Iterable[object]], ...],
    ) -> dict[str | int, object]:
        """`template` is a container of templates, or one template for all items that need one."""
        if not isinstance(template, container_types):
            return {
                key: self.decode_value(entry, template if _needs_template(entry) else None)
                for key, entry in items
            }
        templates = template if isinstance(template, dict) else dict(enumerate(template))
        return {key: self.decode_value(entry, templates.get(key)) for key, entry in items}

    def _normalize_template(self, entry: Mapping[str, object], template: object) -> object:
        """Convert any accepted form of `like` to the form that `_decode_node` takes."""
        cls = CLASSES_BY_NAME.get(str(entry.get("type")))
        if template is None or isinstance(
            template, Loss | PermutationTest
        ):  # These have no kernel.
            return template
        kernel = None
        null_space = None
        if isinstance(template, tuple | list) and len(template) == 2:
            kernel, null_space = template
        elif (
            isinstance(template, Pytree)
            and (first_kernel := next(iterate_nodes(template, Kernel), None)) is not None
        ):
            kernel = first_kernel
            null_space = next((node.fn for node in iterate_nodes(template, NullSpace)), None)
        elif not callable(template):
            raise self._build_mismatch_error(
                f"like must be a kernel, function or model, not {template!r:.60}"
            )
        elif _needs_template(entry) and not _needs_template(entry, excluded_type="NullSpace"):
            null_space = template
        else:
            kernel = template
        kernel = None if kernel is None else as_kernel(kernel)
        if cls is None or issubclass(cls, Kernel | Loss):
            return kernel
        return _ResultTemplate(kernel, null_space)

    def _decode_node(self, entry: Mapping[str, Any], template: Any) -> Pytree:
        cls = self._get_built_in_class(entry)
        if isinstance(template, _ResultTemplate) and (cls is None or issubclass(cls, Kernel)):
            return self._decode_node(entry, template.kernel)
        if cls is None or (template is not None and issubclass(cls, Kernel | Loss)):
            cls = self._get_template_class(entry, template, cls)
        probe = self._decode_probe(entry)
        if probe:
            self.batch_ndim = probe["batch"]

        fields = {field.name: field for field in get_fields(cls)}
        for name in entry["fields"].keys() - fields.keys():
            if "class" in entry:
                raise self._build_mismatch_error(f"{cls.__name__} lacks the saved field {name!r}")
            raise build_version_error(self.path, f"{entry['type']} has the unknown field {name!r}")
        node: Any = template.replace() if "class" in entry else object.__new__(cls)
        for name, field in fields.items():
            node.__dict__[name] = self._decode_field(entry, field, template)
        if "check" in entry:
            self._verify_function(node, self.decode_value(entry["check"]))
        return self._verify_component(node, probe) if probe else node

    def _get_built_in_class(self, entry: Mapping[str, object]) -> type[Pytree] | None:
        """The class that `entry` names, or None for a user-defined class."""
        match entry:
            case {"type": str(name), "fields": dict()}:
                if name not in CLASSES_BY_NAME:
                    raise build_version_error(self.path, f"it has the unknown type {name!r:.60}")
                return CLASSES_BY_NAME[name]
            case {"class": str(), "fields": dict()}:
                return None
        raise build_corruption_error(self.path, "an object in the manifest has no type")

    def _get_template_class(
        self, entry: Mapping[str, object], template: object, built_in_class: type[Pytree] | None
    ) -> type:
        """The class of `template`, which must match the saved class."""
        name = _get_class_name(entry)
        if template is None:
            raise self._build_missing_template_error(f"class {name}")
        cls = type(template)
        if built_in_class is not None:
            matches = cls is built_in_class
        else:  # A kernel class may have been renamed, because the probe compares its values.
            is_probed = "probe" in entry and isinstance(template, Kernel)
            matches = isinstance(template, Pytree) and (is_probed or cls.__name__ == name)
        if not matches or (built_in_class is None and cls in CLASSES_BY_NAME.values()):
            name = "plain function" if name == "Plain" else name
            raise self._build_mismatch_error(
                f"the file has a {name} where the template has {template!r:.200}"
            )
        return cls

    def _decode_field(
        self, entry: Mapping[str, Any], field: dataclasses.Field[object], template: object
    ) -> object:
        class_name = _get_class_name(entry)
        if field.name not in entry["fields"]:  # The field was added after the file was saved.
            if field.default is not dataclasses.MISSING:
                return field.default
            if field.default_factory is not dataclasses.MISSING:
                return field.default_factory()
            reason = f"the saved {class_name} has no {field.name} field"
            if "class" in entry:
                raise self._build_mismatch_error(reason)
            raise build_corruption_error(self.path, reason)
        if not isinstance(template, _ResultTemplate):
            template = getattr(template, field.name, None)
        elif class_name == "NullSpace" and field.name == "fn":
            template = template.null_space
        location = f"{class_name}.{field.name}"
        value = self._decode_child(entry["fields"][field.name], template, location)
        expected = field.type if "type" in entry and isinstance(field.type, type) else object
        if issubclass(expected, Pytree) and not isinstance(value, expected) and value is not None:
            raise build_corruption_error(self.path, f"{location} is not a {expected.__name__}")
        return value

    def _decode_child(self, entry: object, template: object, location: str) -> object:
        """Decode a field or a leaf. Error messages refer to it as `location`."""
        match entry:
            case {"fields": dict()} if isinstance(entry, dict):
                return self._decode_node(entry, template)
            case {"function": str(name)}:
                return self._decode_function(name, template)
            case {"leaves": dict(leaf_entries)}:
                return self._decode_user_pytree(leaf_entries, template, location)
            case {"object": str()}:
                return template
        return self.decode_value(entry)

    def _decode_function(self, name: str, template: object) -> UserFunction | TracedFunction:
        if template is None:
            raise self._build_missing_template_error(f"function {name}")
        if isinstance(template, TracedFunction) and template.batch_ndim != self.batch_ndim:
            return UserFunction(template.programs.source_fn)
        return as_user_function(template, "The template's null space")

    def _decode_user_pytree(
        self, leaf_entries: Mapping[str, object], template: PyTree, location: str
    ) -> PyTree:
        flattened = flatten_by_path(template)
        leaves = flattened.leaves
        if leaves.keys() != leaf_entries.keys():
            path = min(leaves.keys() ^ leaf_entries.keys())
            source = "template" if path in leaves else "file"
            raise self._build_mismatch_error(
                f"in {location}, only the {source} has {path or 'a single value'!r}"
            )
        values = [
            self._decode_child(leaf_entries[path], leaf, location) for path, leaf in leaves.items()
        ]
        for (path, leaf), value in zip(leaves.items(), values, strict=True):
            if is_array(leaf) and is_array(value):
                # Either array may have leading batch axes.
                trailing_sizes = zip(leaf.shape[::-1], value.shape[::-1], strict=False)
                if any(size != saved_size for size, saved_size in trailing_sizes):
                    raise self._build_mismatch_error(
                        f"{location} {path} has shape {value.shape} in the file, and {leaf.shape} "
                        "in the template"
                    )
        return jax.tree.unflatten(flattened.treedef, values)

    def _decode_probe(self, entry: Mapping[str, object]) -> Probe | None:
        probe = self.decode_value(entry.get("probe"))
        match probe:
            case None | {
                "points": np.ndarray(),
                "values": np.ndarray(),
                "members": list(),
                "constants": list(),
                "batch": int(),
                "frozen": bool(),
            }:
                return probe
        raise build_corruption_error(self.path, "a probe in the manifest is incomplete")

    def _verify_component(self, component: Component, probe: Probe) -> Component:
        """Compare `component` with `probe`, and restore the constants of a fitted one."""
        kind = "kernel" if isinstance(component, Kernel) else "null space"
        name = f"the {kind} {getattr(component, 'fn', component)}"
        try:
            mismatch = find_mismatch(component, probe)
        except Exception as error:  # The template is user code, and may raise any exception.
            reason = f"{name} fails on the saved points: {error}"
            raise self._build_mismatch_error(reason) from error
        if mismatch:
            raise self._build_mismatch_error(
                f"{name} differs from the saved one in its code or closed-over values: {mismatch}"
            )
        should_restore = probe["frozen"] and not probe["batch"]
        return restore_constants(component, probe) if should_restore else component

    def _verify_function(self, f: Function, check: object) -> None:
        match check:
            case {"rows": np.ndarray() as rows, "values": np.ndarray() as values}:
                if not matches_function_check(adapt_to_x64_setting(f), rows, values):
                    raise self._build_mismatch_error(
                        "its kernel differs from the saved one in the last digits, which the "
                        "function's weights amplify. Create it with the same constants and the "
                        "same jax_enable_x64 setting as the saved one"
                    )
            case _:
                raise build_corruption_error(self.path, "a check in the manifest is incomplete")

    def _build_missing_template_error(self, description: str) -> ValueError:
        return ValueError(
            f"{self.path} uses the user-defined {description}, whose code is not in the file. Pass "
            "a template: like=kernel, like=null_space or like=(kernel, null_space)."
        )

    def _build_mismatch_error(self, reason: str) -> ValueError:
        return ValueError(f"The template does not match {self.path}: {reason.rstrip('.')}.")


def _get_class_name(entry: Mapping[str, object]) -> object:
    return entry.get("type") or entry["class"]


def _is_key_value_pair(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str | int)


def _needs_template(entry: object, excluded_type: str | None = None) -> bool:
    """Whether `entry` refers to user-defined code, ignoring objects of `excluded_type`."""
    if isinstance(entry, list):
        return any(_needs_template(item, excluded_type) for item in entry)
    if not isinstance(entry, dict) or (excluded_type and entry.get("type") == excluded_type):
        return False
    is_user_defined = any(isinstance(entry.get(key), str) for key in ("function", "class"))
    return is_user_defined or _needs_template(list(entry.values()), excluded_type)
