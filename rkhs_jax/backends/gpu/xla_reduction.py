"""A `Reduction` in XLA, for every GPU.

Row sums of `Coordinates` fuse into one loop that stores no tile. A matrix product stores one tile.
"""

import functools

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import dot
from rkhs_jax.backends import tiles
from rkhs_jax.backends.blocked_product import reduce_tiles
from rkhs_jax.backends.formula import Coordinates, CoordinateValues, InnerProduct, Term, TermValue
from rkhs_jax.backends.gpu.reduction import Outputs, Reduction
from rkhs_jax.backends.gpu.split_float16 import pad_to_multiple, split_array, split_term

# Up to this many features or columns, a float32 product takes less time than storing its tile.
_MAX_FLOAT32_FEATURES = 16
_MAX_FLOAT32_COLUMNS = 64
# Tensor cores truncate, so a sum of k terms shrinks by about k · 2⁻²⁹.
_MAX_TENSOR_CORE_SUM = 1024


def reduce_with_xla(reduction: Reduction, *, tile_area: int, split: bool = True) -> Outputs:
    """Evaluate `reduction` on tiles of about `tile_area` pairs.

    With `split=False` it uses no float16 parts, and JAX can differentiate it.
    """
    n, m = reduction.shape
    split &= reduction.terms[0].rows.dtype == jnp.float32
    tile_width = tiles.choose_tile_size(m, max(int(4 * tile_area**0.5), tile_area // n))
    reduction = reduction.pad_columns(tile_width)
    operands = [_prepare_term(term, split) for term in reduction.terms]

    def reduce_tile(
        rows: list[jax.Array], columns: list[jax.Array], weights: list[jax.Array]
    ) -> Outputs:
        tile_terms = zip(operands, rows, columns, strict=True)
        values = [_evaluate_term(term, scale, x, z) for (term, scale), x, z in tile_terms]
        compute_entries = functools.partial(reduction.compute_entries, reduction.parameters)
        entries = jax.vmap(jax.vmap(compute_entries))(values)
        return Outputs(
            [matrix.sum(1) for matrix in entries.summed],
            [_multiply(K, V, split) for K, V in zip(entries.multiplied, weights, strict=True)],
        )

    tile_height = tiles.choose_tile_size(n, max(tile_area // tile_width, 1))
    rows = [term.rows for term, _ in operands]
    columns = [term.columns for term, _ in operands]
    return reduce_tiles(reduce_tile, rows, columns, reduction.weights, (tile_height, tile_width))


def _prepare_term(term: Term, split: bool) -> tuple[Term, jax.Array | float]:
    """`Coordinates` or an `InnerProduct`, and the factor from its value to that of `term`."""
    if isinstance(term, Coordinates):
        return term, 1.0
    A, B = term.rows, term.columns
    if split and (A.shape[1] > _MAX_FLOAT32_FEATURES or not isinstance(term, InnerProduct)):
        operands = split_term(term)
        return InnerProduct(operands.rows, operands.columns), operands.scale
    if isinstance(term, InnerProduct):
        return term, 1.0
    a2, b2 = jnp.sum(A * A, 1, keepdims=True), jnp.sum(B * B, 1, keepdims=True)
    rows = jnp.hstack([-2 * A, a2, jnp.ones_like(a2)])
    return InnerProduct(rows, jnp.hstack([B, jnp.ones_like(b2), b2])), 1.0


def _evaluate_term(
    term: Term, scale: jax.Array | float, rows: jax.Array, columns: jax.Array
) -> TermValue:
    if isinstance(term, Coordinates):
        shape = len(rows), len(columns)
        return CoordinateValues(
            [jnp.broadcast_to(x[:, None], shape) for x in rows.T],
            [jnp.broadcast_to(z, shape) for z in columns.T],
        )
    if rows.dtype == jnp.float16:
        return scale * _contract_float16("ik,jk->ij", rows, columns)
    return dot(rows, columns.T)


def _contract_float16(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=jnp.float32)


def _multiply(K: jax.Array, V: jax.Array, split: bool) -> jax.Array:
    """K @ V."""
    if not split or V.shape[1] <= _MAX_FLOAT32_COLUMNS:
        return dot(K, V)
    size = min(_MAX_TENSOR_CORE_SUM, len(V))
    left = split_array(pad_to_multiple(K, 1, size), axis=1)
    right = split_array(pad_to_multiple(V, size, 1), axis=0)

    def multiply_parts(a: jax.Array, b: jax.Array) -> jax.Array:
        chunks = a.reshape(len(a), -1, size), b.reshape(-1, size, b.shape[1])
        return _contract_float16("ipk,pkc->pic", *chunks).sum(0)

    corrections = _contract_float16("ik,kc->ic", left.low, right.high)
    corrections += _contract_float16("ik,kc->ic", left.high, right.low)
    return (multiply_parts(left.high, right.high) + corrections) * left.scale * right.scale
