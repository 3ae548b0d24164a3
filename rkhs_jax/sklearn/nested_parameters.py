"""Kernel and loss parameters under scikit-learn's nested names, such as `kernel__lengthscale`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self, override

import numpy as np
from sklearn.base import BaseEstimator

from rkhs_jax._runtime.parameters import Parameterized
from rkhs_jax.kernels.base import Kernel

_NESTED_PARAMETERS = "kernel", "loss"


class NestedParametersEstimator(BaseEstimator):
    """An estimator whose kernel and loss are immutable, so `set_params` replaces them by copies."""

    @override
    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the estimator's parameters by name.

        Args:
            deep: Whether to include those of the kernel and the loss, such as
                `kernel__lengthscale`.
        """
        params = super().get_params(deep)
        for root_name in _NESTED_PARAMETERS if deep else ():
            params.update(_iterate_paths(params[root_name], root_name))
        return params

    @override
    def set_params(self, **params: object) -> Self:
        """Set parameters, including nested ones such as `kernel__lengthscale`, and return `self`.

        Raises:
            ValueError: If a name is unknown, or a kernel or a loss rejects a value.
        """
        nested_paths = [
            path for path in params if "__" in path and path.split("__")[0] in _NESTED_PARAMETERS
        ]
        super().set_params(**{name: params[name] for name in params if name not in nested_paths})
        for path in sorted(nested_paths, key=len):  # Sets a parent before its own parameters.
            root_name, *field_names = path.split("__")
            root = getattr(self, root_name)
            if path not in (valid_paths := dict(_iterate_paths(root, root_name))):
                hint = (
                    f"It has: {', '.join(valid_paths)}."
                    if valid_paths
                    else f"Set {root_name} to an object that has this parameter."
                )
                raise ValueError(f"Invalid parameter {path!r} for {root_name}={root!r}. {hint}")
            setattr(self, root_name, _replace_at_path(root, field_names, params[path]))
        return self


def get_lengthscale(kernel: Kernel) -> np.ndarray:
    """Return the lengthscale, in float64, of a kernel that has one."""
    return np.asarray(kernel.lengthscale, float)  # type: ignore[attr-defined]


def replace_lengthscale(kernel: Kernel, lengthscale: np.ndarray) -> Kernel:
    return _replace_at_path(kernel, ["lengthscale"], lengthscale)


def _get_children(node: object) -> dict[str, object]:
    if isinstance(node, Parameterized):
        fields = dataclasses.fields(node)  # type: ignore[arg-type]
        return {field.name: getattr(node, field.name) for field in fields if field.init}
    return node if isinstance(node, dict) else {}


def _iterate_paths(node: object, prefix: str) -> Iterator[tuple[str, object]]:
    """Yield the nested name and the value of every descendant of `node`."""
    for name, child in _get_children(node).items():
        yield f"{prefix}__{name}", child
        yield from _iterate_paths(child, f"{prefix}__{name}")


def _replace_at_path(node: Any, path: list[str], value: object) -> Any:
    """Copy a tree of dataclasses and dicts, with `value` at `path`."""
    if not path:
        return value
    name, *remaining_path = path
    change = {name: _replace_at_path(_get_children(node)[name], remaining_path, value)}
    return node | change if isinstance(node, dict) else dataclasses.replace(node, **change)
