"""A kernel's tunable parameters, and the unconstrained vector in which they are optimized."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import get_array_namespace, is_float
from rkhs_jax._runtime.parameters import Parameterized
from rkhs_jax._runtime.pytree import Pytree, static
from rkhs_jax._runtime.types import HostOrDeviceArray, Scalar
from rkhs_jax._runtime.user_functions import TracedFunction
from rkhs_jax.kernels.base import Constant, Kernel, Product, Scaled, Sum
from rkhs_jax.kernels.combinators import OnColumns
from rkhs_jax.kernels.user import Warped

# Labels that replace leaves while `iterate_tunable_parameters` classifies them.
_BOUNDED = "bounded"
_UNTUNED = "untuned"


def _map_bounded[T](fn: Callable[[jax.Array], object], tree: T) -> T:
    """Apply `fn` to every positive or non-negative parameter in `tree`."""

    def map_node(node: object) -> object:
        if not isinstance(node, Parameterized):
            return node
        bounded = {name: fn(value) for name, _, value in node.iterate_bounded_fields()}
        unbounded = {
            name: _map_bounded(fn, value)
            for name, value in vars(node).items()
            if name not in bounded
        }
        return node.replace(**bounded, **unbounded)

    return jax.tree.map(map_node, tree, is_leaf=lambda node: isinstance(node, Parameterized))


def unconstrain[T](kernel: T) -> T:
    """Replace each positive parameter θ by log θ, for unconstrained optimization.

    The parameters of `Custom` and `Warped` are unchanged. A parameter that is 0 maps to −1000,
    whose exponential underflows, so that it stays 0.

    Args:
        kernel: A kernel, a loss, or any pytree that contains them.

    Returns:
        A pytree of the same structure. Apply `constrain` before evaluating it.

    Example:
        >>> float(rk.unconstrain(rk.kernels.Gaussian(1.0)).lengthscale)
        0.0
    """
    return _map_bounded(_safe_log, kernel)


@jax.jit
def _safe_log(value: jax.Array) -> jax.Array:
    return jnp.where(value == 0, -1e3, jnp.log(value + (value == 0)))


def constrain[T](free: T) -> T:
    """Replace each logarithm log θ by the positive parameter θ: the inverse of `unconstrain`.

    Args:
        free: A result of `unconstrain`, or a pytree of the same structure.

    Returns:
        A pytree of the same structure, with valid parameters.

    Example:
        >>> free = rk.unconstrain(rk.kernels.Gaussian(2.0))
        >>> round(float(rk.constrain(free).lengthscale), 3)
        2.0
    """
    return _map_bounded(jnp.exp, free)


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A tunable leaf of a kernel."""

    # Unlike a leaf index, the key path is unchanged when tracing a closure adds leaves.
    key_path: jax.tree_util.KeyPath
    positive: bool
    shape: tuple[int, ...]

    @property
    def path(self) -> str:
        """The dotted key path, such as "left.kernel.lengthscale"."""
        return jax.tree_util.keystr(self.key_path, simple=True, separator=".")

    def matches_name(self, *names: str) -> bool:
        """Return whether any of `names` matches consecutive whole components of `path`."""
        return any(f".{name}." in f".{self.path}." for name in names)


def iterate_tunable_parameters(kernel: Kernel) -> Iterator[Parameter]:
    """Yield the floating-point leaves, except bounded zeros, closures and `untuned` fields."""
    labels = jax.tree.leaves(_map_bounded(lambda _: _BOUNDED, _label_untuned(kernel)))
    leaves = jax.tree.leaves_with_path(kernel)
    for (key_path, leaf), label in zip(leaves, labels, strict=True):
        label = label if isinstance(label, str) else ""
        if is_float(leaf) and label != _UNTUNED and (label != _BOUNDED or np.any(leaf)):
            yield Parameter(key_path, label == _BOUNDED, leaf.shape)


def _label_untuned(tree: object) -> object:
    """Replace the leaves of closures and of `untuned` fields by `_UNTUNED`."""

    def label_leaves(tree: object) -> object:
        return jax.tree.map(lambda _: _UNTUNED, tree)

    def label_node(node: object) -> object:
        if not isinstance(node, Parameterized):
            return label_leaves(node) if isinstance(node, TracedFunction) else node
        labeled_fields = {}
        for field in dataclasses.fields(node):  # type: ignore[arg-type]
            label_field = label_leaves if field.metadata.get("untuned") else _label_untuned
            labeled_fields[field.name] = label_field(getattr(node, field.name))
        return node.replace(**labeled_fields)

    return jax.tree.map(
        label_node, tree, is_leaf=lambda node: isinstance(node, Parameterized | TracedFunction)
    )


class Hyperparameters(NamedTuple):
    kernel: Kernel
    lam: Any  # An array if λ is tuned, and otherwise the value passed to `unpack`.


class ParameterLayout(Pytree):
    """The layout of the unconstrained vector.

    The vector holds each of `parameters`, as a logarithm if it is positive, and then log λ if
    `tunes_lam`.
    """

    parameters: tuple[Parameter, ...] = static()
    tunes_lam: bool = static()

    @classmethod
    def from_kernel(cls, kernel: Kernel, fixed: tuple[str, ...]) -> Self:
        """Build the layout of λ and the tunable parameters, except those named in `fixed`."""
        tunable = list(iterate_tunable_parameters(kernel))
        for name in fixed:
            if name != "lam" and not any(p.matches_name(name) for p in tunable):
                paths = ", ".join(["lam", *(p.path for p in tunable)])
                raise ValueError(
                    f"fixed contains {name!r}, but the tunable parameters are: {paths}."
                )
        tuned = tuple(p for p in tunable if not p.matches_name(*fixed))
        if not tuned and "lam" in fixed:
            raise ValueError(f"fixed={fixed!r} leaves no parameter to tune. Use fit instead.")
        return cls(tuned, "lam" not in fixed)

    def has_free_scale(self, kernel: Kernel) -> bool:
        """Return whether no fixed parameter determines the units of y."""
        tunable = iterate_tunable_parameters(kernel)
        amplitudes = {p for p in tunable if p.positive and p.matches_name("amplitude", "value")}
        return not amplitudes or (self.tunes_lam and amplitudes <= set(self.parameters))

    def pack(self, kernel: Kernel, lam: float) -> np.ndarray:
        """Convert the parameters of `kernel` and `lam` to an unconstrained vector."""
        leaves = dict(jax.tree.leaves_with_path(kernel))
        segments = []
        for parameter in self.parameters:
            leaf = leaves[parameter.key_path]
            segments.append(
                np.ravel(np.log(np.maximum(leaf, 1e-34)) if parameter.positive else leaf)
            )
        return np.concatenate([*segments, np.log([lam] if self.tunes_lam else [])])

    def unpack(
        self, vector: HostOrDeviceArray, kernel: Kernel, lam: Scalar | None = None
    ) -> Hyperparameters:
        """Invert `pack`. `kernel` and `lam` supply the values that are not tuned."""
        leaves = dict(jax.tree.leaves_with_path(kernel))
        xp = get_array_namespace(vector)

        def clipped_exp(logarithm: HostOrDeviceArray) -> HostOrDeviceArray:
            return xp.exp(xp.clip(logarithm, -80, 80))  # Positive and finite, even in float32.

        start = 0
        for parameter in self.parameters:
            stop = start + math.prod(parameter.shape)
            segment = vector[start:stop].reshape(parameter.shape)
            value = clipped_exp(segment) if parameter.positive else segment
            leaves[parameter.key_path] = jnp.asarray(value, leaves[parameter.key_path].dtype)
            start = stop
        kernel = jax.tree.unflatten(jax.tree.structure(kernel), leaves.values())
        return Hyperparameters(kernel, clipped_exp(vector[-1]) if self.tunes_lam else lam)


def scale_amplitudes(kernel: Kernel, scale: float) -> Kernel | None:
    """Return scale · kernel with the same structure, or None if it lacks the amplitudes."""
    if isinstance(kernel, Scaled):
        return kernel.replace(amplitude=scale * kernel.amplitude)
    if isinstance(kernel, Constant):
        return kernel.replace(value=scale * kernel.value)
    if isinstance(kernel, Warped | OnColumns):
        inner = scale_amplitudes(kernel.kernel, scale)
        return inner and kernel.replace(kernel=inner)
    if not isinstance(kernel, Sum | Product):
        return None
    left = scale_amplitudes(kernel.left, scale)
    right = scale_amplitudes(kernel.right, scale)
    if isinstance(kernel, Sum):
        return left and right and kernel.replace(left=left, right=right)
    return kernel.replace(left=left) if left else right and kernel.replace(right=right)
