"""The `Kernel` base class and the kernels that its arithmetic operators build."""

import dataclasses
import functools
import numbers
import operator
from collections.abc import Callable
from typing import ClassVar, Protocol, override

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Shaped

from rkhs_jax._runtime.arrays import concretize_if_possible, get_float_dtype
from rkhs_jax._runtime.parameters import Parameterized
from rkhs_jax._runtime.pytree import Pytree, format_value, iterate_nodes, nonnegative, static
from rkhs_jax._runtime.types import ArrayInput, HostOrDeviceArray, Scalar
from rkhs_jax._runtime.user_functions import TracedFunction, UserFunction, as_user_function
from rkhs_jax.backends.pairs import Pairs, build_elementwise_pairs, combine_pairs
from rkhs_jax.kernels.distances import prepare_squared_distances
from rkhs_jax.kernels.traced import prepare_traced_pairs

#: A kernel, or a function of two points that returns a scalar.
type KernelLike = Kernel | Callable[..., ArrayLike]
#: `tiled(kernel, X, Z, V)` computes K(X, Z) @ V one tile of K at a time.
type TiledProduct = Callable[[Kernel, jax.Array, jax.Array, jax.Array], jax.Array]
#: An element-wise map from squared distances to kernel values.
type Profile = Callable[[jax.Array], jax.Array]


class ArrayField(Protocol):
    """The annotation of a field that `__post_init__` converts to an array.

    Type checkers read it as a descriptor: the constructor accepts any `ArrayInput`, and the
    attribute is a `jax.Array`. It has no effect at run time.
    """

    def __get__(self, instance: object, owner: type | None = None) -> jax.Array: ...

    def __set__(self, instance: object, value: ArrayInput) -> None: ...


class FunctionField(Protocol):
    """Like `ArrayField`, for a callable that `__post_init__` wraps with `as_user_function`."""

    def __get__(
        self, instance: object, owner: type | None = None
    ) -> UserFunction | TracedFunction: ...

    def __set__(self, instance: object, value: UserFunction | Callable[..., ArrayLike]) -> None: ...


@dataclasses.dataclass(frozen=True)
class IsotropicForm:
    """A kernel as `profile(‖x − z‖²/lengthscale²)`. Such kernels can share a distance matrix."""

    lengthscale: jax.Array
    is_smooth: bool  # Whether `profile` has a finite derivative at 0.
    profile: Profile

    def rescale_profile(self, lengthscale: jax.Array) -> Profile:
        """Return the profile for squared distances that are measured in units of `lengthscale`."""
        factor = (lengthscale / self.lengthscale) ** 2
        return lambda r2: self.profile(factor.astype(r2.dtype) * r2)


class Kernel(Parameterized):
    """A symmetric positive semidefinite function k(x, z) of two points.

    A subclass declares its parameters as dataclass fields and defines `__call__`. Gram matrices,
    tiled products, fits and derivatives are derived from that. It may override `prepare` with a
    faster implementation.

    Example:
        >>> class Cauchy(rk.kernels.Kernel):
        ...     lengthscale: float = rk.kernels.positive(default=1.0)
        ...
        ...     def __call__(self, x, z):
        ...         return 1 / (1 + jnp.sum(((x - z) / self.lengthscale) ** 2))
        >>> round(float(Cauchy(2.0)(0.0, 1.0)), 3)
        0.8
    """

    #: Whether points are real vectors, and symmetry and positive semidefiniteness are guaranteed.
    is_standard: ClassVar[bool] = False
    #: Whether points are integers, which must not be rounded.
    is_discrete: ClassVar[bool] = False
    #: Whether `times` can compute the product without evaluating the entries of K.
    has_factored_product: ClassVar[bool] = False
    __array_ufunc__ = None  # Makes `numpy.float64(2) * k` dispatch to `__rmul__`.

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if not field.metadata and not isinstance(getattr(self, field.name), Pytree):
                self.__dict__[field.name] = jax.tree.map(_as_parameter, getattr(self, field.name))

    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        """Evaluate k(x, z) on two single points, and return a scalar."""
        raise NotImplementedError

    def prepare(self, X: Shaped[Array, "n ..."], Z: Shaped[Array, "m ..."]) -> Pairs:
        """Precompute the per-point terms from which any block of K(X, Z) can be evaluated.

        The terms of one row of X must not depend on the other rows of X.
        """
        dtype = get_float_dtype(X, Z, self)
        return prepare_traced_pairs(self, X, Z).map_entries(lambda K: K.astype(dtype))

    def times(
        self,
        X: Shaped[Array, "n ..."],
        Z: Shaped[Array, "m ..."],
        V: Float[Array, "m c"],
        tiled: TiledProduct,
    ) -> Float[Array, "n c"]:
        """Compute K(X, Z) @ V. A kernel without a fast path calls `tiled(self, X, Z, V)`."""
        return tiled(self, X, Z, V)

    def get_isotropic_form(self) -> IsotropicForm | None:
        """Return the kernel as a function of the squared distance, or None if it is not one."""
        return None

    def get_lengthscales(self) -> list[HostOrDeviceArray]:
        """Return the lengths over which the kernel varies, each a scalar or one per feature.

        Concrete values are returned as NumPy arrays, and the others as tracers.
        """
        scales = (vars(self).get(name) for name in ("lengthscale", "period"))
        return [concretize_if_possible(scale) for scale in scales if scale is not None]

    def capture(self, point: jax.ShapeDtypeStruct) -> "Kernel":
        """Return the kernel with each user function traced for the shape and dtype of `point`."""
        children = {
            name: child.capture(point)
            for name, child in vars(self).items()
            if isinstance(child, Kernel)
        }
        return self.replace(**children) if children else self

    def __add__(self, other: KernelLike | Scalar) -> "Kernel":
        if isinstance(other, int) and other == 0:  # The initial value of `sum(kernels)`.
            return self
        return Sum(self, _as_summand(other))

    def __radd__(self, other: KernelLike | Scalar) -> "Kernel":
        return self if isinstance(other, int) and other == 0 else Sum(_as_summand(other), self)

    def __mul__(self, other: KernelLike | Scalar) -> "Kernel":
        return Product(self, as_kernel(other)) if callable(other) else Scaled(other, self)

    def __rmul__(self, other: KernelLike | Scalar) -> "Kernel":
        return Product(as_kernel(other), self) if callable(other) else Scaled(other, self)

    def __truediv__(self, other: Scalar) -> "Kernel":
        return Scaled(1 / other, self)

    def __pow__(self, exponent: int) -> "Kernel":
        return Power(self, exponent)


class FunctionKernel(Kernel):
    """The kernel that wraps a user function `fn(x, z)`."""

    fn: UserFunction | TracedFunction

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        return as_scalar(self.fn(jnp.asarray(x), jnp.asarray(z)), "kernel(x, z)")

    @override
    def capture(self, point: jax.ShapeDtypeStruct) -> Kernel:
        return self.replace(fn=self.fn.capture(point, point))

    @override
    def __repr__(self) -> str:
        return repr(self.fn)


def as_kernel(kernel: KernelLike) -> Kernel:
    """Return a `Kernel` unchanged, and wrap any other function of two points in one."""
    if isinstance(kernel, type):
        name = kernel.__name__
        raise ValueError(f"kernel must be an instance, but is the class {name}. Pass {name}().")
    return (
        kernel if isinstance(kernel, Kernel) else FunctionKernel(as_user_function(kernel, "kernel"))
    )


def _as_parameter[T](leaf: T) -> T | jax.Array:
    """Convert floats to arrays, which are tunable and do not recompile. Integers stay static."""
    return jnp.asarray(leaf) if isinstance(leaf, float | np.ndarray) else leaf


def _as_summand(operand: KernelLike | Scalar) -> Kernel:
    return as_kernel(operand) if callable(operand) else Constant(operand)


def as_integer(value: object, name: str, minimum: int) -> int:
    """Convert the parameter `name` to an int, or raise if it is fractional or below `minimum`."""
    if not isinstance(value, numbers.Real) or value < minimum or value % 1:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but is {value}.")
    return int(float(value))


def as_scalar(value: ArrayLike, name: str) -> jax.Array:
    """Reshape the parameter `name` to a scalar, or raise if its size is not 1."""
    if jnp.size(value) != 1:
        raise ValueError(f"{name} must be a scalar, but has shape {jnp.shape(value)}.")
    return jnp.reshape(value, ())


class Constant(Kernel):
    """k(x, z) = value. The expression `k + value` adds a `Constant` to k.

    Args:
        value: A non-negative scalar.

    Example:
        >>> rk.kernels.Linear() + 2.0
        Linear() + Constant(value=2)
    """

    value: ArrayField = nonnegative(default=1.0)
    is_standard = True

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__["value"] = as_scalar(self.value, "Constant's value")

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        return self.value

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        dtype = get_float_dtype(X, Z, self)
        rows = jnp.zeros(len(X), dtype)
        columns = jnp.zeros(len(Z), dtype)
        return build_elementwise_pairs(lambda x, z: self.value + x + z, rows, columns)

    @override
    def times(self, X: jax.Array, Z: jax.Array, V: jax.Array, tiled: TiledProduct) -> jax.Array:
        return jnp.broadcast_to(self.value * V.sum(0), (len(X), V.shape[1]))


class Combinator(Kernel):
    """A kernel composed of child kernels, which receive all or some features of its points."""

    is_standard = True

    def select_features[A: (jax.Array, np.ndarray)](self, features: A) -> A:
        """Select, along the last axis of `features`, those that the child kernels receive."""
        return features


class Scaled(Combinator):
    """k(x, z) = amplitude · kernel(x, z), written `amplitude * kernel`.

    Args:
        amplitude: A non-negative scalar.
        kernel: The kernel to scale.

    Example:
        >>> k = 3.0 * rk.kernels.Linear()
        >>> float(k(1.0, 2.0))
        6.0
    """

    amplitude: ArrayField = nonnegative()
    kernel: Kernel

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__["amplitude"] = as_scalar(self.amplitude, "Scaled's amplitude")

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        return self.amplitude * self.kernel(x, z)

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        return self.kernel.prepare(X, Z).map_entries(lambda K: self.amplitude * K)

    @override
    def times(self, X: jax.Array, Z: jax.Array, V: jax.Array, tiled: TiledProduct) -> jax.Array:
        return self.amplitude * self.kernel.times(X, Z, V, tiled)

    @override
    def get_isotropic_form(self) -> IsotropicForm | None:
        if (form := self.kernel.get_isotropic_form()) is None:
            return None
        return dataclasses.replace(form, profile=lambda r2: self.amplitude * form.profile(r2))

    @override
    def __repr__(self) -> str:
        return f"{format_value(self.amplitude)} * {_format_factor(self.kernel)}"


class Power(Combinator):
    """k(x, z) = kernel(x, z)^exponent, written `kernel ** exponent`.

    Args:
        kernel: A kernel, or a function of two points.
        exponent: A non-negative integer. It is static.

    Example:
        >>> k = rk.kernels.Linear() ** 3
        >>> float(k(1.0, 2.0))
        8.0
    """

    kernel: Kernel
    exponent: int = static()

    @override
    def __post_init__(self) -> None:
        exponent = as_integer(self.exponent, "Power's exponent", minimum=0)
        self.__dict__.update(kernel=as_kernel(self.kernel), exponent=exponent)

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        return self.kernel(x, z) ** self.exponent

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        return self.kernel.prepare(X, Z).map_entries(lambda K: K**self.exponent)

    @override
    def get_isotropic_form(self) -> IsotropicForm | None:
        if (form := self.kernel.get_isotropic_form()) is None:
            return None
        return dataclasses.replace(form, profile=lambda r2: form.profile(r2) ** self.exponent)

    @override
    def __repr__(self) -> str:
        needs_parentheses = isinstance(self.kernel, Scaled | Power | _BinaryCombinator)
        base = f"({self.kernel})" if needs_parentheses else self.kernel
        return f"{base} ** {self.exponent}"


class _BinaryCombinator(Combinator):
    """k(x, z) = combine(left(x, z), right(x, z)), for a commutative operator `combine`."""

    left: Kernel
    right: Kernel
    combine: ClassVar[Callable[..., jax.Array]]

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        return self.combine(self.left(x, z), self.right(x, z))

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        for operand, other in ((self.right, self.left), (self.left, self.right)):
            if isinstance(operand, Constant):  # Applied last, so `other` keeps its fast paths.
                return other.prepare(X, Z).map_entries(
                    functools.partial(self.combine, operand.value)
                )
        if (form := self.get_isotropic_form()) is not None:
            return prepare_squared_distances(X, Z, form.lengthscale, form.is_smooth).map_entries(
                form.profile
            )
        return combine_pairs(self.combine, self.left.prepare(X, Z), self.right.prepare(X, Z))

    @override
    def get_isotropic_form(self) -> IsotropicForm | None:
        if (left := self.left.get_isotropic_form()) is None or (
            right := self.right.get_isotropic_form()
        ) is None:
            return None
        lengthscale = jax.lax.stop_gradient(jnp.minimum(left.lengthscale, right.lengthscale))
        left_profile = left.rescale_profile(lengthscale)
        right_profile = right.rescale_profile(lengthscale)
        return IsotropicForm(
            lengthscale,
            is_smooth=left.is_smooth and right.is_smooth,
            profile=lambda r2: self.combine(left_profile(r2), right_profile(r2)),
        )


class Sum(_BinaryCombinator):
    """k(x, z) = left(x, z) + right(x, z), written `left + right`.

    Args:
        left: The first summand, a kernel.
        right: The second summand, a kernel.

    Example:
        >>> rk.kernels.Gaussian(2.0) + rk.kernels.Linear()
        Gaussian(lengthscale=2) + Linear()
    """

    combine = operator.add

    @override
    def times(self, X: jax.Array, Z: jax.Array, V: jax.Array, tiled: TiledProduct) -> jax.Array:
        if not any(node.has_factored_product for node in iterate_nodes(self, Kernel)):
            return tiled(self, X, Z, V)
        return self.left.times(X, Z, V, tiled) + self.right.times(X, Z, V, tiled)

    @override
    def __repr__(self) -> str:
        return f"{self.left} + {self.right}"


class Product(_BinaryCombinator):
    """k(x, z) = left(x, z) · right(x, z), written `left * right`.

    Args:
        left: The first factor, a kernel.
        right: The second factor, a kernel.

    Example:
        >>> rk.kernels.Gaussian(2.0) * rk.kernels.Linear()
        Gaussian(lengthscale=2) * Linear()
    """

    combine = operator.mul

    @override
    def __repr__(self) -> str:
        return f"{_format_factor(self.left)} * {_format_factor(self.right)}"


def _format_factor(kernel: Kernel) -> str:
    return f"({kernel})" if isinstance(kernel, Sum) else repr(kernel)
