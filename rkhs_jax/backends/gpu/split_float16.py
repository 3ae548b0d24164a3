"""Float32 matrix products on float16 tensor cores.

Each operand is the sum of a high and a low float16 part. The significant partial products are
concatenated along the contraction axis, so that one float16 product with a float32 accumulator
gives the result. Tensor cores truncate their sums, so the order of the parts matters.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float16

from rkhs_jax.backends.elementwise import floor_to_power_of_two
from rkhs_jax.backends.formula import MAX_COMPENSATED_FEATURES, SquaredDistance, Term


class SplitOperands(NamedTuple):
    """A term as scale · rows @ columnsᵀ."""

    rows: Float16[Array, "n width"]
    columns: Float16[Array, "m width"]
    scale: Float[Array, ""]


class SplitArray(NamedTuple):
    """An array as scale · (high + low), where scale is a power of two."""

    high: jax.Array
    low: jax.Array
    scale: jax.Array


def choose_scale(magnitude: jax.Array, exponent: int = 15) -> jax.Array:
    """A power of two with magnitude/scale < 2^exponent, which fills the range of float16."""
    return floor_to_power_of_two(jnp.maximum(magnitude, 2.0**-110)) * 2.0 ** (1 - exponent)


def pad_to_multiple(array: jax.Array, *multiples: int) -> jax.Array:
    """Pad each axis with zeros to a multiple of its entry in `multiples`."""
    sizes = zip(array.shape, multiples, strict=True)
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in sizes])


def _round_to_float16(x: jax.Array) -> jax.Array:
    # XLA would remove a cast to float16 and back.
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)


def _split(x: jax.Array) -> list[jax.Array]:
    high = _round_to_float16(x)
    return [high, x - high]


def _get_finite_magnitudes(array: jax.Array) -> jax.Array:
    """So that a NaN or an infinity affects no scale, and stays in its own row."""
    return jnp.where(jnp.isfinite(array), jnp.abs(array), 0)


def split_array(array: jax.Array, axis: int | None = None) -> SplitArray:
    """Split with one scale for all entries along `axis`, or by default for the whole array."""
    scale = choose_scale(_get_finite_magnitudes(array).max(axis, keepdims=axis is not None))
    high, low = _split(array / scale)
    return SplitArray(high.astype(jnp.float16), low.astype(jnp.float16), scale)


def get_split_width(term: Term) -> int:
    """The length of the contraction axis of `split_term(term)`."""
    return jax.eval_shape(split_term, term).rows.shape[1]


def split_term(term: Term) -> SplitOperands:
    """The float16 operands of a `SquaredDistance` or an `InnerProduct`."""
    if isinstance(term, SquaredDistance):
        return _split_squared_distance(term.rows, term.columns)
    # Balance each feature between the sides, so that the largest entries make the largest products.
    row_size, column_size = (
        jnp.sqrt(_get_finite_magnitudes(P).max(0)) for P in (term.rows, term.columns)
    )
    is_used = (row_size > 0) & (column_size > 0)
    balance = floor_to_power_of_two(jnp.where(is_used, row_size / column_size, 1))
    a = split_array(term.rows * is_used / balance)
    b = split_array(term.columns * is_used * balance)
    rows, columns = _concatenate([a.low, a.high, a.high]), _concatenate([b.high, b.low, b.high])
    return SplitOperands(rows, columns, a.scale * b.scale)


def _concatenate(parts: list[jax.Array]) -> jax.Array:
    """In float16, padded to whole tensor-core instructions of 16 products."""
    return pad_to_multiple(jnp.hstack([part.astype(jnp.float16) for part in parts]), 1, 16)


class _GridPoints(NamedTuple):
    """Points of norm below 2⁷, as multiples of 2⁻⁴ and remainders."""

    high: jax.Array
    low: jax.Array
    high_norm: list[jax.Array]  # ‖high‖², exactly, in two parts.
    norm_correction: list[jax.Array]  # ‖high + low‖² − ‖high‖², in two parts.
    ones: list[jax.Array]  # The factors of the other side's two parts.


def _round_to_grid(points: jax.Array) -> _GridPoints:
    high = jnp.round(16 * points) / 16
    low = _round_to_float16(points - high)
    high_norm = jnp.sum(high * high, 1, keepdims=True)
    correction = jnp.sum(low * (2 * high + low), 1, keepdims=True)
    ones = jnp.ones((len(points), 2), points.dtype)
    return _GridPoints(high, low, _split(high_norm), _split(correction), [ones])


def _split_squared_distance(A: jax.Array, B: jax.Array) -> SplitOperands:
    """‖a − b‖² as ‖a.high − b.high‖² plus corrections.

    The high parts lie on one grid, on which every partial sum of the first term fits in 24 bits.
    So it is exact, however much ‖a‖² + ‖b‖² − 2a·b cancels. With R the largest norm, the
    corrections are of the size 2⁻¹¹R².
    """
    squared_radius = jnp.maximum(jnp.sum(A * A, 1).max(), jnp.sum(B * B, 1).max())
    scale = choose_scale(jnp.maximum(jnp.sqrt(squared_radius), 2.0**-40), exponent=7)
    a, b = _round_to_grid(A / scale), _round_to_grid(B / scale)
    exact_rows = [-2 * a.high, *a.high_norm, *a.ones]
    exact_columns = [b.high, *b.ones, *b.high_norm]
    small_rows = [*a.norm_correction, *a.ones, -2 * a.high, -2 * a.low]
    small_columns = [*b.ones, *b.norm_correction, b.low]
    if A.shape[1] <= MAX_COMPENSATED_FEATURES:
        # The exact term cancels first, in instructions of its own. The error is about 2⁻²⁴R‖a − b‖.
        rows = [_concatenate(exact_rows), *small_rows, -2 * a.low]
        columns = [_concatenate(exact_columns), *small_columns, b.high, b.low]
    else:
        # The exact term comes last, so that no truncation accumulates. The error is about 2⁻²³R².
        rows = [*small_rows, *exact_rows]
        columns = [*small_columns, b.high + b.low, *exact_columns]
    return SplitOperands(_concatenate(rows), _concatenate(columns), scale * scale)
