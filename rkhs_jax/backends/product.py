"""The choice of an implementation of K(X, Z) @ V, by device, kernel and size."""

import functools

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import get_float_dtype
from rkhs_jax.backends import tiles
from rkhs_jax.backends.blocked_product import multiply_by_blocks
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.backends.formula import Coordinates, Formula
from rkhs_jax.backends.gpu.derivatives import MAX_SUMMED_COLUMNS
from rkhs_jax.backends.gpu.primitive import multiply_formula
from rkhs_jax.backends.gpu.selection import can_use_pallas
from rkhs_jax.backends.large_product import multiply_large
from rkhs_jax.backends.pairs import Pairs, PairwiseKernel

#: Against this many points, preparing the other points costs more than evaluating their pairs.
_MAX_THIN_POINTS = 256


def multiply_tiled(kernel: PairwiseKernel, X: jax.Array, Z: jax.Array, V: jax.Array) -> jax.Array:
    """K(X, Z) @ V for V of shape (m, c), in memory linear in n and m, derivatives included."""
    # Where one set of points is long and the other is not, the long one is prepared in chunks.
    chunk_size = max(tiles.get_tile_area() // 2 // Z[0].size, 256)
    if len(Z) > 4 * chunk_size and len(X) <= _MAX_THIN_POINTS:
        tile_size = tiles.choose_tile_size(len(Z), chunk_size)
        return tiles.sum_rows(functools.partial(multiply_tiled, kernel, X), Z, V, tile_size)
    if len(X) > 4 * chunk_size and len(Z) <= _MAX_THIN_POINTS:
        tile_size = tiles.choose_tile_size(len(X), chunk_size)
        return tiles.map_rows(lambda rows: multiply_tiled(kernel, rows, Z, V), X, tile_size)
    config = get_device_config()
    if len(X) * len(Z) < config.min_large_pairs or not V.size:
        return multiply_by_blocks(kernel, X, Z, V)
    multiply = multiply_large if config.is_cpu else _multiply_on_accelerator
    return multiply(kernel, X, Z, V)


def has_fused_product(pairs: Pairs, V: jax.Array) -> bool:
    """Whether `multiply_tiled` is quicker than any use of stored blocks, such as their symmetry."""
    config = get_device_config()
    if config.is_cpu:
        return False
    column_count = V.shape[1]
    direct = pairs.build_formula(False)
    if direct and (
        column_count <= MAX_SUMMED_COLUMNS or can_use_pallas(direct, column_count, config)
    ):
        return True
    return _choose_matmul_formula(pairs, V) is not None or (pairs.is_fused and column_count == 1)


def outruns_stored_matrix(pairs: Pairs, dtype: jax.typing.DTypeLike) -> bool:
    """Whether `multiply_tiled` computes an entry of K sooner than the device reads a stored one.

    The branch for distant points must be fused too, since the data decide which one runs.
    """
    config = get_device_config()
    if config.tensor_cores is None or dtype != jnp.float32:
        return False
    direct = pairs.build_formula(False)
    return direct is not None and can_use_pallas(direct, 1, config)


def _choose_matmul_formula(pairs: Pairs, V: jax.Array) -> Formula | None:
    """The formula for tensor cores, if they would be quicker."""
    config = get_device_config()
    if config.tensor_cores is None or get_float_dtype(pairs.rows, V) != jnp.float32:
        return None
    formula = pairs.build_formula(True)
    if formula is None or all(isinstance(term, Coordinates) for term in formula.terms):
        return None
    # XLA stores the tiles of a matrix product, but not those of a sum over coordinates.
    is_quicker = pairs.build_formula(False) is None or can_use_pallas(formula, V.shape[1], config)
    return formula if is_quicker else None


def _multiply_on_accelerator(
    kernel: PairwiseKernel, X: jax.Array, Z: jax.Array, V: jax.Array
) -> jax.Array:
    """On tensor cores where they pay and keep enough digits, and else from the coordinates."""
    config = get_device_config()
    pairs = kernel.prepare(X, Z)

    def multiply_directly() -> jax.Array:
        if (direct := pairs.build_formula(False)) is None:
            return multiply_large(kernel, X, Z, V)
        return multiply_formula(direct, V, config)

    if (formula := _choose_matmul_formula(pairs, V)) is None:
        return multiply_directly()
    is_accurate = _reduce_over_batch(jnp.all(jnp.stack(formula.conditions)))
    return jax.lax.cond(
        is_accurate, lambda: multiply_formula(formula, V, config), multiply_directly
    )


@jax.custom_batching.custom_vmap
def _reduce_over_batch(condition: jax.Array) -> jax.Array:
    """The condition, which under `vmap` must hold for the whole batch, so that one branch runs."""
    return condition


@_reduce_over_batch.def_vmap
def _(size: int, is_batched: list[bool], condition: jax.Array) -> tuple[jax.Array, bool]:
    return _reduce_over_batch(condition.all()), False
