"""The kernel expansion Σ wᵢ K(·, zᵢ) as a pytree."""

import textwrap
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import (
    as_array,
    copy_host_arrays,
    get_array_namespace,
    get_concrete_value,
    get_float_dtype,
    get_padded_size,
    has_tracer,
    is_eager,
    is_untransformed,
    pad_rows,
    put_on_device,
    reshape_leaves,
)
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.parameters import mask_invalid_parameters
from rkhs_jax._runtime.precision import (
    SplitFloat64,
    get_concrete_float64,
    get_float64_platforms,
    round_to_float32,
    run_compiled,
    split_float64,
)
from rkhs_jax._runtime.pytree import Pytree, format_count, get_instance_cache, is_array, static
from rkhs_jax._runtime.types import DeviceMesh, Scalar
from rkhs_jax.data.points import (
    ArrayOrSplit,
    InputOrSplit,
    capture_kernel,
    check_query_resolution,
    match_point_shape,
    read_rows,
    read_weights,
)
from rkhs_jax.kernels.base import Kernel, KernelLike, as_kernel
from rkhs_jax.space.evaluation import evaluate_function
from rkhs_jax.space.split_storage import (
    Remainder,
    is_unsupported_64_bit,
    narrow_to_float32,
    split_into_parts,
)


class KernelExpansion(NamedTuple):
    """The centers and weights of a `Function` at full precision."""

    centers: ArrayOrSplit
    weights: ArrayOrSplit


class Query(NamedTuple):
    """Converted query points, and the shape of the function's values at them."""

    points: ArrayOrSplit  # Always a batch. One point is a batch of one row.
    result_shape: tuple[int, ...]


class Function(Pytree):
    """The function f = Σᵢ weights[i] · kernel(·, centers[i]).

    Call it on one point or on a batch of points. Functions of the same kernel support addition,
    subtraction, and multiplication and division by a scalar.

    Attributes:
        kernel: A kernel. The constructor also accepts a function of two points.
        centers: Points of shape (m, d), or (m,) for scalar points.
        weights: An array of shape (m,), or (m, c) for c outputs.
        remainder: The low-order parts of a function that was fitted in float64, or None. A function
            that has them is evaluated in float64.

    Raises:
        ValueError: If `centers` is empty, or `weights` does not have m rows.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> f = rk.Function(rk.kernels.Gaussian(), X, np.ones(20))
        >>> f(X).shape, (f - 2 * f).centers.shape
        ((20,), (40, 1))
    """

    kernel: Kernel
    centers: Any  # Array-like in the constructor, and a `jax.Array` afterward.
    weights: Any  # Likewise.
    remainder: Remainder | None = None
    #: The number of axes of one point. It identifies the leading axes of a batch of functions.
    point_axes: int = static(default=1, kw_only=True)
    __array_ufunc__ = None

    def __post_init__(self) -> None:
        kernel = as_kernel(self.kernel)
        centers = read_rows(kernel, self.centers, "centers")
        if not len(centers):
            raise ValueError("A function needs at least one center, but centers has no rows.")
        weights = read_weights(self.weights, len(centers), "weights")
        self._set_fields(kernel, copy_host_arrays(centers), copy_host_arrays(weights))

    @classmethod
    def from_validated(
        cls, kernel: Kernel, centers: ArrayOrSplit, weights: ArrayOrSplit
    ) -> "Function":
        """Build a function from arguments that are already converted and validated."""
        return object.__new__(cls)._set_fields(kernel, copy_host_arrays(centers), weights)

    def _set_fields(
        self, kernel: Kernel, centers: ArrayOrSplit, weights: ArrayOrSplit
    ) -> "Function":
        centers = put_on_device(centers)
        weights = put_on_device(weights)
        remainder = None
        if platforms := get_float64_platforms((centers, weights)):
            remainder = Remainder(
                centers.low if isinstance(centers, SplitFloat64) else None,
                weights.low if isinstance(weights, SplitFloat64) else None,
                platforms,
            )
        self.__dict__.update(
            kernel=kernel,
            centers=round_to_float32(centers),
            weights=round_to_float32(weights),
            remainder=remainder,
            point_axes=len(centers.shape) - 1,
        )
        return self

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        if is_unsupported_64_bit(self.centers) or is_unsupported_64_bit(self.weights):
            self.__dict__.update(vars(narrow_to_float32(self)))

    @property
    def expansion(self) -> KernelExpansion:
        """The centers and weights at full precision."""
        centers = self.centers
        weights = self.weights
        if (remainder := self.remainder) is not None:
            centers = remainder.join_parts(centers, remainder.centers)
            weights = remainder.join_parts(weights, remainder.weights)
        if is_unsupported_64_bit(centers) or is_unsupported_64_bit(weights):
            return split_into_parts(KernelExpansion(centers, weights))
        return KernelExpansion(centers, weights)

    def get_padded_expansion(self, *other_arguments: object) -> KernelExpansion:
        """Return `expansion` for a `run_compiled` call that also takes `other_arguments`.

        For an eager call, it is padded so that functions share compilations, and then cached.
        """
        Z, weights = self.expansion
        if not is_eager((self, other_arguments)):
            return KernelExpansion(Z, mask_invalid_parameters(weights, self.kernel))
        if (cached := get_instance_cache(self).get(get_float_dtype())) is not None:
            return cached
        size = get_padded_size(len(Z))
        padded = KernelExpansion(pad_rows(Z, size), pad_rows(weights, size, zeros=True))
        is_immutable = all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((Z, weights)))
        if is_immutable and is_untransformed() and jax.sharding.get_abstract_mesh().empty:
            padded = get_instance_cache(self)[get_float_dtype()] = put_on_device(padded)
        return padded

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that `vmap` or `scan` has added, or () for a single function."""
        return self.centers.shape[: -1 - self.point_axes]

    def capture_kernel(self, *point_sets: ArrayOrSplit) -> Kernel:
        """Capture the kernel for pairs of the centers and `point_sets`.

        Its parameters have full precision, as `SplitFloat64`, so only `run_compiled` can use it.
        """
        kernel = capture_kernel(self.kernel, self.expansion.centers, *point_sets)
        return kernel if self.remainder is None else self.remainder.join_parameters(kernel)

    def replace_expansion(self, centers: ArrayOrSplit, weights: ArrayOrSplit) -> "Function":
        """Build a function of the same kernel. The arrays must be validated, and never mutated."""
        f = object.__new__(Function)._set_fields(self.kernel, centers, weights)
        if f.remainder is None or self.remainder is None:
            return f
        return f.replace(remainder=f.remainder.replace(parameters=self.remainder.parameters))

    def is_single_point(self, x: ArrayOrSplit) -> bool:
        """Return whether x is one point, as opposed to a batch of points."""
        point_shape = self.centers.shape[1:]
        return not x.shape if point_shape in ((), (1,)) else len(x.shape) == len(point_shape)

    def read_query(self, x: InputOrSplit) -> Query:
        """Convert and validate one point or a batch of points."""
        require_function(self)
        X = x if isinstance(x, SplitFloat64) else as_array(x, "X")
        is_single_point = self.is_single_point(X)
        Z = self.expansion.centers
        if is_single_point:
            X = reshape_leaves(X, (1, *X.shape))
        X = read_rows(self.kernel, X, "X", Z)
        X = check_query_resolution(self.kernel, match_point_shape(X, Z, "X"), Z)
        output_shape = self.weights.shape[1:]
        return Query(X, output_shape if is_single_point else (len(X), *output_shape))

    @follow_device
    def __call__(self, x: InputOrSplit, *, mesh: DeviceMesh | None = None) -> jax.Array:
        """Evaluate f at one point or on a batch of points.

        Args:
            x: One point of shape (d,), or a batch of shape (n, d). If the points have one feature,
                a scalar is one point and an array of shape (n,) is a batch.
            mesh: The devices over which a batch is sharded. The default is the mesh of x.

        Returns:
            An array of shape () or (c,) for one point, and (n,) or (n, c) for a batch.
        """
        return evaluate_function(self, None, x, mesh)

    def __add__(self, other: "Function | int") -> "Function":
        if isinstance(other, int) and other == 0:  # The initial value of `sum(functions)`.
            return self
        if not isinstance(other, Function):
            return NotImplemented
        validity_factor = check_same_space(self, other)
        if validity_factor is not None:
            other = validity_factor * other
        Z, a = self.expansion
        X, b = other.expansion
        centers = read_rows(
            self.kernel, concatenate_rows(Z, match_point_shape(X, Z, "centers")), "centers"
        )
        return select_more_precise(self, other).replace_expansion(centers, concatenate_rows(a, b))

    __radd__ = __add__

    def __mul__(self, scale: Scalar) -> "Function":
        if isinstance(scale, Function):
            return NotImplemented
        require_function(self)
        centers, weights = self.expansion
        factor = as_array(scale, "A function's multiplier")
        if factor.size != 1:
            raise ValueError(
                f"A function's multiplier must be one number, but has shape {factor.shape}."
            )
        factor = reshape_leaves(factor, ())
        if get_array_namespace(factor, weights) is jnp:
            scaled = run_compiled(jnp.multiply, factor, weights, dtype=get_float_dtype(weights))
        elif isinstance(weights, SplitFloat64):
            product = get_concrete_float64(weights) * np.asarray(factor, float)
            scaled = split_float64(product, weights.platforms)
        else:
            scaled = np.asarray(weights) * np.asarray(factor, weights.dtype)
        return self.replace_expansion(centers, scaled)

    __rmul__ = __mul__

    def __neg__(self) -> "Function":
        return self * -1.0

    def __sub__(self, other: "Function") -> "Function":
        return self + -other

    def __truediv__(self, scale: Scalar) -> "Function":
        return self * (1 / scale)

    @override
    def __repr__(self) -> str:
        return f"Function({format_summary(self)})"


def select_more_precise(f: Function, g: Function) -> Function:
    """Of two functions of one kernel, return one that stores its parameters most precisely."""
    return g if g.remainder is not None and g.remainder.parameters else f


def require_function(*functions: object) -> None:
    """Raise `ValueError` unless each argument is a single `Function`."""
    for f in functions:
        if not isinstance(f, Function):
            raise ValueError(
                "This operation takes a Function, such as a solution's .function, but received a "
                f"{type(f).__name__}."
            )
        if f.batch_shape:
            raise ValueError(
                f"Expected one function, but received a batch of functions of shape "
                f"{f.batch_shape}. Use jax.vmap, or select one with "
                "jax.tree.map(lambda leaf: leaf[0], batch)."
            )


def format_summary(
    f: object, *, kernel: str = "", center: str = "center", output: str = "output"
) -> str:
    """Format the kernel and the sizes of a function, for its `repr` or that of a result.

    Args:
        f: A `Function`. Any other object is formatted with `repr`.
        kernel: The text to show instead of the kernel's `repr`.
        center: The noun for one center.
        output: The noun for one output.
    """
    if not isinstance(f, Function):
        return repr(f)
    items = [kernel or textwrap.shorten(repr(f.kernel), 160, placeholder=" ...")]
    # `jax.tree.map` may have replaced the arrays with arbitrary objects.
    if getattr(f.centers, "ndim", 0) > f.point_axes and hasattr(f.weights, "shape"):
        batch_shape = f.batch_shape
        items.append(format_count(f.centers.shape[len(batch_shape)], center))
        items += [format_count(count, output) for count in f.weights.shape[len(batch_shape) + 1 :]]
        if batch_shape:
            items.insert(0, f"batch of {' x '.join(map(str, batch_shape))}")
    return ", ".join(items)


def concatenate_rows(first: ArrayOrSplit, second: ArrayOrSplit) -> Any:
    """Concatenate along the first axis. The result is a `SplitFloat64` if either argument is."""
    if platforms := get_float64_platforms((first, second)):
        high = concatenate_rows(round_to_float32(first), round_to_float32(second))
        low = concatenate_rows(_get_low_part(first), _get_low_part(second))
        return SplitFloat64(high, low, platforms)
    return get_array_namespace(first, second).concatenate((first, second))


def _get_low_part(array: ArrayOrSplit) -> ArrayOrSplit:
    return array.low if isinstance(array, SplitFloat64) else np.zeros(array.shape, np.float32)


def check_same_space(f: Function, g: Function) -> jax.Array | None:
    """Raise `ValueError` unless f and g have the same kernel and the same number of outputs.

    Returns:
        None, or if kernel parameters are traced, a factor that is 1 if they are equal and else NaN.
    """
    require_function(f, g)
    if f.weights.shape[1:] != g.weights.shape[1:]:
        raise ValueError(
            f"The functions' outputs differ: their weights have the shapes {f.weights.shape} and "
            f"{g.weights.shape}."
        )
    if f.kernel is g.kernel:
        return None
    f_leaves, f_structure = jax.tree.flatten(capture_kernel(f.kernel, f.centers, g.centers))
    g_leaves, g_structure = jax.tree.flatten(capture_kernel(g.kernel, f.centers, g.centers))
    if f_structure != g_structure:  # type: ignore[operator]
        raise _build_kernel_mismatch_error(f, g)
    traced_comparisons = []
    for a, b in zip(f_leaves, g_leaves, strict=True):
        if a is b:
            continue
        if np.shape(a) != np.shape(b):
            raise _build_kernel_mismatch_error(f, g)
        if has_tracer((a, b)) and (get_concrete_value(a) is None or get_concrete_value(b) is None):
            traced_comparisons.append(jnp.all(a == b))
        elif not _are_leaves_equal(a, b):
            raise _build_kernel_mismatch_error(f, g)
    if not traced_comparisons:
        return None
    return jnp.where(jnp.all(jnp.array(traced_comparisons)), 1.0, jnp.nan)


def _are_leaves_equal(a: object, b: object) -> bool:
    if not is_array(a):
        return a == b
    return np.array_equal(np.asarray(get_concrete_value(a)), np.asarray(get_concrete_value(b)))


def _build_kernel_mismatch_error(f: Function, g: Function) -> ValueError:
    return ValueError(f"The functions have different kernels: {f.kernel} and {g.kernel}.")


def section(kernel: KernelLike, x: InputOrSplit) -> Function:
    """Build K(·, x), the representer of evaluation at x: ⟨f, K(·, x)⟩ = f(x) for every f.

    Args:
        kernel: A kernel, or a function of two points.
        x: One point of shape (d,), or a scalar.

    Returns:
        A `Function` with the single center x and the weight 1.

    Example:
        >>> f = rk.section(rk.kernels.Gaussian(), 0.0)
        >>> round(float(f(1.0)), 3)
        0.607
    """
    point = x if isinstance(x, SplitFloat64) else as_array(x, "x")
    centers = reshape_leaves(point, (1, *point.shape))
    return Function(as_kernel(kernel), centers, np.ones(1, get_float_dtype(point)))
