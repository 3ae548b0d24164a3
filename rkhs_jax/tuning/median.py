"""The median heuristic for a lengthscale."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import (
    as_array,
    canonicalize_array,
    get_concrete_value,
    index_leaves,
    put_on_device,
    require_finite,
    to_float,
)
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.jax_internals import Tracer
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.kernels.distances import prepare_squared_distances
from rkhs_jax.kernels.vectors import flatten_points

MAX_ROWS = 2000


@follow_device
def median_lengthscale(X: ArrayInput) -> jax.Array:
    """Compute the median of the nonzero Euclidean distances ‖xᵢ − xⱼ‖ between the rows of `X`.

    Args:
        X: The points, of shape (n, d) or (n,). If n > 2,000, only 2,000 evenly spaced rows are
            used.

    Returns:
        A scalar.

    Raises:
        ValueError: If `X` has fewer than two rows, is not finite, or all its rows are equal.

    Example:
        >>> float(rk.median_lengthscale([0.0, 1.0, 3.0]))
        2.0
    """
    points = to_float(as_array(X, "X"))
    if not points.shape or len(points) < 2:
        raise ValueError(f"X must have at least two rows, but has shape {points.shape}.")
    require_finite(points, "X")
    indices = np.linspace(0, len(points) - 1, min(len(points), MAX_ROWS)).astype(int)
    table = flatten_points(index_leaves(points, indices))
    if isinstance(table, Tracer):
        return _compute_median_traced(table)
    median = _compute_median_on_host(np.asarray(get_concrete_value(table), float))
    return put_on_device(canonicalize_array(np.asarray(median, table.dtype)))


def _compute_median_on_host(X: np.ndarray) -> float:
    from scipy.spatial.distance import pdist  # Imported lazily, because the import is slow.

    squares = _compute_squared_distances_by_matmul(X - X.mean(0)) if X.shape[1] > 32 else None
    squares = pdist(X, "sqeuclidean") if squares is None else squares
    if (zero_count := len(squares) - np.count_nonzero(squares)) == len(squares):
        raise ValueError("All rows of X are equal, so X has no nonzero distance.")
    upper_index, is_odd = divmod(len(squares) + zero_count, 2)
    squares.partition(upper_index)
    upper = squares[upper_index]
    lower = upper if is_odd else squares[:upper_index].max()
    return np.sqrt([upper, lower]).mean()


def _compute_squared_distances_by_matmul(X: np.ndarray) -> np.ndarray | None:
    """Return the squared distances, or None if cancellation makes the smallest inaccurate."""
    gram = X @ X.T
    squared_norms = np.diagonal(gram)
    squares = (squared_norms[:, None] + squared_norms - 2 * gram)[np.tri(len(X), k=-1, dtype=bool)]
    return squares if squares.min() > 1e-8 * squared_norms.max() else None


@jax.jit
def _compute_median_traced(X: Float[Array, "n d"]) -> jax.Array:
    """Bisect on the bit patterns of the squared distances: many times faster than XLA's sort."""
    detached = jax.lax.stop_gradient(X)
    n = len(X)
    scale = jnp.abs(detached - detached[0]).max()  # Prevents overflow and underflow of the squares.
    scaled = detached * jnp.exp2(-jnp.round(jnp.log2(scale)))
    pairs = prepare_squared_distances(scaled, scaled, jnp.ones((), X.dtype), False)
    bit_width = jnp.finfo(X.dtype).bits
    bits = jax.lax.bitcast_convert_type(
        pairs.compute_block(pairs.rows, pairs.columns), f"int{bit_width}"
    )
    # Each distance occurs twice, so the middle two have the ranks `median_rank` and the next.
    median_rank = (n * n + jnp.sum(bits == 0)) // 2
    max_bits = jnp.iinfo(bits.dtype).max
    # Adding the chunks elementwise before the reduction makes a count five times faster on a CPU.
    chunks = jnp.split(jnp.pad(bits, ((0, -n % 8), (0, 0)), constant_values=max_bits), 8)

    def select_next_bit(i: jax.Array, prefix: jax.Array) -> jax.Array:
        candidate = prefix | (jnp.ones_like(prefix) << (bit_width - 2 - i).astype(prefix.dtype))
        smaller_count = jnp.sum(sum((chunk < candidate).astype(jnp.int32) for chunk in chunks))
        return jnp.where(smaller_count < median_rank, candidate, prefix)

    lower = jax.lax.fori_loop(0, bit_width - 1, select_next_bit, jnp.zeros((), bits.dtype))
    successor = jnp.min(bits, where=bits > lower, initial=max_bits)
    upper = jnp.where(jnp.sum(bits <= lower) > median_rank, lower, successor)
    i, j = jnp.divmod(jnp.stack([jnp.argmax(bits == middle) for middle in (lower, upper)]), n)
    return scale * jnp.linalg.norm((X[i] - X[j]) / scale, axis=1).mean()
