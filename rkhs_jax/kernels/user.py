"""Tunable kernels built from user functions."""

from typing import override

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import is_float
from rkhs_jax._runtime.pytree import format_value, static
from rkhs_jax._runtime.types import ArrayInput, PyTree
from rkhs_jax._runtime.user_functions import UserFunction, as_user_function
from rkhs_jax.backends.pairs import Pairs
from rkhs_jax.kernels.base import FunctionField, Kernel, TiledProduct, as_kernel, as_scalar


class Custom(Kernel):
    """k(x, z) = fn(params, x, z).

    Args:
        fn: A JAX function that returns a scalar for two points. It must be symmetric and positive
            semidefinite in them.
        params: Any pytree of tunable values.
        blocks: If true, `fn` takes blocks of n and m points and returns their (n, m) matrix. It is
            traced on blocks of one point and then batched by `vmap`, so a matrix product in `fn`
            remains a single matrix product.

    Example:
        >>> k = rk.kernels.Custom(lambda p, x, z: p["scale"] * jnp.minimum(x, z), {"scale": 3.0})
        >>> float(k(1.0, 2.0))
        3.0
    """

    fn: FunctionField
    params: PyTree
    blocks: bool = static(default=False, kw_only=True)

    @override
    def __post_init__(self) -> None:
        self.__dict__.update(fn=as_user_function(self.fn, "fn"), blocks=bool(self.blocks))
        super().__post_init__()

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        x, z = (jnp.asarray(point)[None] if self.blocks else jnp.asarray(point) for point in (x, z))
        return as_scalar(self.fn(self.params, x, z), "fn(params, x, z)")

    @override
    def capture(self, point: jax.ShapeDtypeStruct) -> Kernel:
        if self.blocks and isinstance(self.fn, UserFunction):
            rows = _build_block_struct(point, 2)
            columns = _build_block_struct(point, 3)
            shape = self.fn.capture(self.params, rows, columns).get_result_struct().shape
            if shape != (2, 3):
                raise ValueError(
                    "With blocks=True, fn must return a matrix of shape (2, 3) for blocks of 2 and "
                    f"3 points, but returns shape {shape}."
                )
        argument = _build_block_struct(point, 1) if self.blocks else point
        return self.replace(fn=self.fn.capture(self.params, argument, argument))

    @override
    def __repr__(self) -> str:
        blocks = ", blocks=True" if self.blocks else ""
        return f"Custom(fn={self.fn}, params={format_value(self.params)}{blocks})"


def _build_block_struct(point: jax.ShapeDtypeStruct, row_count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((row_count, *point.shape), point.dtype)


class Warped(Kernel):
    """k(x, z) = kernel(fn(params, x), fn(params, z)).

    `fn` is evaluated once per point, not once per pair.

    Args:
        kernel: A kernel, or a function of two points.
        fn: A JAX function that maps one point to a point that `kernel` accepts, such as a network.
        params: Any pytree of tunable values.

    Example:
        >>> k = rk.kernels.Warped(rk.kernels.Linear(), lambda shift, x: x + shift, 1.0)
        >>> float(k(1.0, 2.0))
        6.0
    """

    kernel: Kernel
    fn: FunctionField
    params: PyTree

    @override
    def __post_init__(self) -> None:
        self.__dict__.update(kernel=as_kernel(self.kernel), fn=as_user_function(self.fn, "fn"))
        super().__post_init__()

    def warp(self, x: ArrayInput) -> jax.Array:
        """Return `fn(params, x)` for a single point `x`."""
        return self.fn(self.params, jnp.asarray(x))

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        return self.kernel(self.warp(x), self.warp(z))

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        return self.kernel.prepare(*self._warp_point_sets(X, Z))

    @override
    def times(self, X: jax.Array, Z: jax.Array, V: jax.Array, tiled: TiledProduct) -> jax.Array:
        return self.kernel.times(*self._warp_point_sets(X, Z), V, tiled)

    def _warp_point_sets(self, X: jax.Array, Z: jax.Array) -> tuple[jax.Array, jax.Array]:
        warped_Z = jax.vmap(self.warp)(Z)
        warped_X = warped_Z if X is Z else jax.vmap(self.warp)(X)
        return warped_X, warped_Z

    @override
    def capture(self, point: jax.ShapeDtypeStruct) -> Kernel:
        fn = self.fn.capture(self.params, point)
        warped_point = fn.get_result_struct()
        dtype = np.float32 if is_float(warped_point) else warped_point.dtype
        kernel = self.kernel.capture(jax.ShapeDtypeStruct(warped_point.shape, dtype))
        return self.replace(kernel=kernel, fn=fn)
