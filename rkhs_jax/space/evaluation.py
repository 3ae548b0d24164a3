"""Evaluation of a `Function` at one point, on a batch of any size, or under `jax.export`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import as_array, copy_host_arrays, get_float_dtype, is_eager
from rkhs_jax._runtime.precision import SplitFloat64, round_to_float32, run_compiled
from rkhs_jax._runtime.pytree import iterate_nodes
from rkhs_jax._runtime.types import DeviceMesh
from rkhs_jax.backends.blocked_product import multiply_block
from rkhs_jax.backends.sharding import run_on_mesh
from rkhs_jax.data.batching import map_batches, map_chunks, map_single_batch
from rkhs_jax.data.points import ArrayOrSplit, InputOrSplit, is_factored, is_standard
from rkhs_jax.kernels import Periodic, SpectralMixture, Warped
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg.products import evaluate_expansion

if TYPE_CHECKING:
    from rkhs_jax.space.function import Function

#: A callable pytree whose value on a batch is added to f, such as the null-space part of a fit.
type OffsetFunction = Callable[[jax.Array], jax.Array]

_SYMBOLIC_TILE_SIZE = 128


def evaluate_function(
    f: "Function", offset: OffsetFunction | None, x: InputOrSplit, mesh: DeviceMesh | None = None
) -> jax.Array:
    """Compute f(x) + offset(x) for one point or a batch, and only then round to float32."""
    points = x if isinstance(x, SplitFloat64) else as_array(x, "X")
    if f.is_single_point(points):
        return run_on_mesh(_evaluate_unbatched, mesh, points, f, offset, by_row=False)
    if has_symbolic_rows(points) and isinstance(points, jax.Array):
        return map_fixed_tiles(functools.partial(evaluate_function, f, offset, mesh=mesh), points)
    return run_on_mesh(_evaluate_in_chunks, mesh, points, f, offset, by_row=True)


def has_symbolic_rows(X: ArrayOrSplit) -> bool:
    """Return whether the number of rows is a symbolic dimension of `jax.export`."""
    return bool(X.shape) and jax.export.is_symbolic_dim(X.shape[0])


def map_fixed_tiles(fn: Callable[[jax.Array], jax.Array], X: jax.Array) -> jax.Array:
    """Compute fn(X) for a row-wise `fn` that requires a static number of rows."""
    n = X.shape[0]
    size = _SYMBOLIC_TILE_SIZE
    tile_indices = size * jnp.arange((n + size - 1) // size)[:, None] + jnp.arange(size)
    values = jax.lax.map(lambda indices: fn(X.at[indices].get(mode="clip")), tile_indices)
    return values[jnp.divmod(jnp.arange(n), size)]


def _evaluate_unbatched(
    mesh: DeviceMesh | None, x: ArrayOrSplit, f: "Function", offset: OffsetFunction | None
) -> jax.Array:
    """Evaluate at one point, which cannot be sharded over `mesh`."""
    return _evaluate_query(f, offset, None, x)


def _evaluate_in_chunks(
    mesh: DeviceMesh | None, X: ArrayOrSplit, f: "Function", offset: OffsetFunction | None
) -> jax.Array:
    return map_chunks(functools.partial(_evaluate_query, f, offset, mesh), X)


def _evaluate_query(
    f: "Function", offset: OffsetFunction | None, mesh: DeviceMesh | None, x: ArrayOrSplit
) -> jax.Array:
    X, result_shape = f.read_query(x)
    dtype = get_float_dtype(X, f.centers, f.weights)
    if not len(X):
        return jnp.zeros(result_shape, dtype)
    kernel = f.capture_kernel(X)
    Z, weights = f.get_padded_expansion(offset, X)
    is_single_point = len(result_shape) < f.weights.ndim
    eager = is_eager((kernel, offset, X, Z, weights))
    if is_single_point:
        program = _compute_single_value if eager else _compute_first_value
    else:
        program = _compute_values

    def evaluate_batch(X: ArrayOrSplit) -> jax.Array:
        values = run_compiled(program, kernel, offset, X, Z, weights, mesh, dtype=dtype)
        return round_to_float32(values)

    if is_single_point or not eager:
        return evaluate_batch(copy_host_arrays(X))
    if mesh is not None:
        return map_single_batch(evaluate_batch, X)
    return map_batches(evaluate_batch, X, None if _has_high_setup_cost(kernel) else len(Z))


def _has_high_setup_cost(kernel: Kernel) -> bool:
    """Return whether the cost per center, paid in each batch, may exceed the pairwise cost."""
    return is_factored(kernel) or any(iterate_nodes(kernel, Warped))


def _compute_values(
    kernel: Kernel,
    offset: OffsetFunction | None,
    X: jax.Array,
    Z: jax.Array,
    w: jax.Array,
    mesh: DeviceMesh | None,
) -> jax.Array:
    values = evaluate_expansion(kernel, X, Z, w, mesh)
    return values if offset is None else values + offset(X)


def _compute_first_value(
    kernel: Kernel,
    offset: OffsetFunction | None,
    X: jax.Array,
    Z: jax.Array,
    w: jax.Array,
    mesh: DeviceMesh | None,
) -> jax.Array:
    return _compute_values(kernel, offset, X, Z, w, mesh)[0]


def _compute_single_value(
    kernel: Kernel,
    offset: OffsetFunction | None,
    X: jax.Array,
    Z: jax.Array,
    w: jax.Array,
    mesh: DeviceMesh | None,
) -> jax.Array:
    """Evaluate at X[0] by calling kernel(x, z) for each center, without `Kernel.prepare`.

    For one point, preparing high-dimensional centers is several times slower. Use this in eager
    calls only: under `vmap`, it would materialize all features of all pairs.
    """
    # Periodic kernels compute their phases more accurately in `prepare`.
    is_periodic = any(
        isinstance(node, Periodic | SpectralMixture) for node in iterate_nodes(kernel, Kernel)
    )
    if Z[0].size <= 8 or is_periodic or not is_standard(kernel):
        return _compute_first_value(kernel, offset, X, Z, w, mesh)
    K = jax.vmap(kernel, (None, 0))(X[0], Z)[None]
    values = multiply_block(K, w.reshape(len(Z), -1)).reshape(1, *w.shape[1:])
    return (values if offset is None else values + offset(X))[0]
