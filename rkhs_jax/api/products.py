"""The public kernel products: `gram`, `diag` and `matvec`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import (
    as_array,
    get_array_namespace,
    get_float_dtype,
    get_padded_size,
    index_leaves,
    is_eager,
    pad_rows,
    put_on_device,
)
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.parameters import mask_invalid_parameters
from rkhs_jax._runtime.precision import SplitFloat64, run_compiled
from rkhs_jax._runtime.types import DeviceMesh
from rkhs_jax.backends import tiles
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.backends.sharding import run_on_mesh
from rkhs_jax.data.batching import concatenate_on_host, map_chunks, trim_padding
from rkhs_jax.data.points import (
    ArrayOrSplit,
    InputOrSplit,
    capture_kernel,
    is_standard,
    match_point_shape,
    read_rows,
    read_weights,
)
from rkhs_jax.kernels.base import Kernel, KernelLike, as_kernel
from rkhs_jax.linalg import products
from rkhs_jax.linalg.products import evaluate_expansion

_MAX_PADDED_ENTRIES = 2**22  # Trimming the padding of a larger matrix would need a compilation.


class _Operands(NamedTuple):
    """The converted and validated arguments of K(rows, columns)."""

    kernel: Kernel
    rows: ArrayOrSplit
    columns: ArrayOrSplit


@follow_device
def gram(kernel: KernelLike, X: InputOrSplit, Z: InputOrSplit | None = None) -> Float[Array, "n m"]:
    """Compute the Gram matrix K(X, Z), with entries kernel(X[i], Z[j]).

    Args:
        kernel: A kernel, or a function of two points.
        X: Points of shape (n, d), or (n,) for scalar points.
        Z: Points of shape (m, d) or (m,). The default is X.

    Returns:
        An array of shape (n, m).

    Raises:
        ValueError: If X and Z differ in their number of features, or the matrix does not fit in
            memory. `matvec` multiplies by the matrix without storing it.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> K = rk.gram(rk.kernels.Gaussian(), X)
        >>> K.shape, round(float(K[0, -1]), 3)
        ((20, 20), 0.607)
    """
    kernel, rows, columns = _read_operands(kernel, X, X if Z is None else Z)
    n = len(rows)
    m = len(columns)
    dtype = get_float_dtype(rows, columns)
    remedy = "Use matvec, which multiplies by the matrix without storing it."
    tiles.require_memory(n * m * dtype.itemsize, f"A {n:,} x {m:,} Gram matrix", remedy)
    if n * m == 0:
        return jnp.zeros((n, m), dtype)
    rows = mask_invalid_parameters(rows, kernel)
    if (
        n * m > _MAX_PADDED_ENTRIES
        and get_device_config().is_cpu
        and is_eager((kernel, rows, columns))
        and get_array_namespace(rows, columns) is np
    ):
        return _assemble_gram_on_host(kernel, rows, columns, dtype)
    if n * m <= _MAX_PADDED_ENTRIES and is_eager((kernel, rows, columns)):
        rows = pad_rows(rows, get_padded_size(n))
        if Z is not None:
            columns = pad_rows(columns, get_padded_size(m))
    if Z is None:
        K = run_compiled(_compute_square_gram, kernel, rows, dtype=dtype)
    else:
        K = run_compiled(products.compute_kernel_matrix, kernel, rows, columns, dtype=dtype)
    return trim_padding(K, n, m)


def _assemble_gram_on_host(
    kernel: Kernel, X: ArrayOrSplit, Z: ArrayOrSplit, dtype: np.dtype
) -> jax.Array:
    """Compute K(X, Z) in row blocks, and write them to a NumPy array.

    NumPy allocates huge pages, which are five times faster to fill than XLA's memory.
    """
    n = len(X)
    height = get_padded_size(min(max(2**20 // len(Z), 8 * math.prod(X.shape[1:])), n))
    X = pad_rows(X, -(-n // height) * height)
    Z = put_on_device(Z)
    row_blocks = (index_leaves(X, slice(start, start + height)) for start in range(0, n, height))
    K_blocks = (
        run_compiled(products.compute_kernel_matrix, kernel, rows, Z, dtype=dtype)
        for rows in row_blocks
    )
    return concatenate_on_host(K_blocks, n)


def _compute_square_gram(kernel: Kernel, X: jax.Array) -> jax.Array:
    return products.compute_kernel_matrix(kernel, X, X)


@follow_device
def diag(kernel: KernelLike, X: InputOrSplit) -> Float[Array, " n"]:
    """Compute the diagonal of K(X, X), with entries kernel(X[i], X[i]), in O(n) time.

    Args:
        kernel: A kernel, or a function of two points.
        X: Points of shape (n, d), or (n,) for scalar points.

    Returns:
        An array of shape (n,).

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> rk.diag(rk.kernels.Gaussian(), X).shape
        (20,)
    """
    kernel, rows, _ = _read_operands(kernel, X, X)
    n = len(rows)
    dtype = get_float_dtype(rows)
    if is_eager((kernel, rows)):
        rows = pad_rows(rows, get_padded_size(n))
    else:
        rows = mask_invalid_parameters(rows, kernel)
    diagonal = run_compiled(products.compute_kernel_diagonal, kernel, rows, dtype=dtype)
    return trim_padding(diagonal, n)


@follow_device
def matvec(
    kernel: KernelLike,
    X: InputOrSplit,
    Z: InputOrSplit,
    v: InputOrSplit,
    *,
    mesh: DeviceMesh | None = None,
) -> jax.Array:
    """Compute K(X, Z) @ v without storing K.

    The product and its derivatives take O(nm) time and O(n + m) memory.

    Args:
        kernel: A kernel, or a function of two points.
        X: Points of shape (n, d), or (n,) for scalar points.
        Z: Points of shape (m, d) or (m,).
        v: An array of shape (m,) or (m, c).
        mesh: The devices over which the rows of X are sharded. The default is the mesh of X.

    Returns:
        An array of shape (n,) or (n, c).

    Raises:
        ValueError: If X and Z differ in their number of features, or v does not have m rows.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> rk.matvec(rk.kernels.Gaussian(), X, X, np.ones(20)).shape
        (20,)
    """
    X = X if isinstance(X, SplitFloat64) else as_array(X, "X")
    return run_on_mesh(_multiply_in_chunks, mesh, X, kernel, None if Z is X else Z, v, by_row=True)


def _multiply_in_chunks(
    mesh: DeviceMesh | None,
    X: ArrayOrSplit,
    kernel: KernelLike,
    Z: InputOrSplit | None,
    v: InputOrSplit,
) -> jax.Array:
    """Compute K(X, Z) @ v, one chunk of X at a time. Z is None if it is the same object as X."""

    def multiply_chunk(chunk: ArrayOrSplit) -> jax.Array:
        captured, rows, columns = _read_operands(kernel, chunk, X if Z is None else Z)
        n = len(rows)
        m = len(columns)
        weights = mask_invalid_parameters(read_weights(v, m, "v"), captured)
        dtype = get_float_dtype(rows, columns, weights)
        if n * m == 0:
            return jnp.zeros((n, *weights.shape[1:]), dtype)
        if is_eager((captured, rows, columns, weights)):
            rows = pad_rows(rows, get_padded_size(n))
            columns = pad_rows(columns, get_padded_size(m))
            weights = pad_rows(weights, len(columns), zeros=True)
        if Z is None and mesh is None and len(rows) == len(columns) and n == len(X):
            product = run_compiled(_multiply_square_gram, captured, rows, weights, dtype=dtype)
        else:
            product = run_compiled(
                evaluate_expansion, captured, rows, columns, weights, mesh, dtype=dtype
            )
        return trim_padding(product, n)

    return map_chunks(multiply_chunk, X)


def _multiply_square_gram(kernel: Kernel, X: jax.Array, v: jax.Array) -> jax.Array:
    if not is_standard(kernel):  # A user function may not be symmetric.
        return evaluate_expansion(kernel, X, X, v)
    return products.multiply_gram(kernel, X, v.reshape(len(X), -1)).reshape(v.shape)


def _read_operands(kernel: KernelLike, X: InputOrSplit, Z: InputOrSplit) -> _Operands:
    kernel = as_kernel(kernel)
    rows = columns = read_rows(kernel, Z, "X" if Z is X else "Z")
    if Z is not X:
        rows = read_rows(kernel, X, "X", columns)
        if isinstance(rows, SplitFloat64):
            columns = read_rows(kernel, Z, "Z", rows)
    rows = match_point_shape(rows, columns, "X")
    return _Operands(capture_kernel(kernel, rows, columns), rows, columns)
