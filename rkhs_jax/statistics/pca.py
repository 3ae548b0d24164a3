"""Kernel principal component analysis."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from rkhs_jax._runtime.arrays import (
    cast_float,
    dot,
    get_concrete_value,
    get_float_dtype,
    has_tracer,
    index_leaves,
    is_eager,
    put_on_device,
)
from rkhs_jax._runtime.derivatives import call_with_jvp_rule, detach
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.pytree import Pytree, format_fields
from rkhs_jax._runtime.status import ConvergenceError, select_first_error
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.backends import tiles
from rkhs_jax.data.points import capture_kernel, is_standard
from rkhs_jax.kernels.base import Kernel, KernelLike, as_kernel
from rkhs_jax.linalg import eigen, products
from rkhs_jax.linalg.operators import KernelMatrix
from rkhs_jax.linalg.pivoting import get_rank_tolerance
from rkhs_jax.solvers.validation import check_kernel
from rkhs_jax.space.evaluation import evaluate_function
from rkhs_jax.space.function import Function, format_summary
from rkhs_jax.statistics.samples import (
    mask_if_invalid,
    pad_sample,
    read_count,
    read_sample,
    round_and_check_finite,
    run_in_float64,
)

# The bound on the error of a unit eigenvector, by the item size of the input dtype.
_TOLERANCE_BY_ITEMSIZE = {4: 1e-4, 8: 1e-9}
# The row count up to which reading a stored K is faster than recomputing it.
_MAX_STORED_ROWS = 1500
# The feature count from which computing an entry of K costs far more than multiplying by it.
_MIN_EXPENSIVE_FEATURES = 64
# The number of rows from which means and residuals are estimated if K is not stored.
_RESIDUAL_SAMPLE_SIZE = 384
# Eigenvalues computed beyond the requested ones, to measure the gap to the rest of the spectrum.
_EXTRA_EIGENVALUES = 8


class KernelPCA(Pytree):
    """The result of `kernel_pca`: the directions of a sample's largest variance in the RKHS.

    Attributes:
        function: The principal axes, one per output, orthonormal in the RKHS.
        eigenvalues: The eigenvalues of the centered Gram matrix, in descending order, of shape
            (components,). Each is n times the variance along its axis.
        converged: Whether the eigensolver converged. Under `jit`, where a failure cannot raise,
            it is false and the other fields are NaN.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> rk.kernel_pca(rk.kernels.Gaussian(), X, components=2).transform(X[:5]).shape
        (5, 2)
    """

    function: Function
    eigenvalues: Array
    converged: Array
    centring: "Centering"  # Saved files fix this spelling.

    @follow_device
    def transform(self, X: ArrayInput) -> Array:
        """Compute the scores: the values of the axes, minus their means over the training sample.

        Args:
            X: One point, or a batch of shape (n, ...).

        Returns:
            The scores, of shape (components,) or (n, components).
        """
        return evaluate_function(self.function, self.centring, X)

    @override
    def __repr__(self) -> str:
        summary = format_summary(self.function, output="component")
        return f"KernelPCA({summary}, {format_fields(self, 'eigenvalues')})"


class Centering(Pytree):
    """The constant function that subtracts each axis's mean over the training sample."""

    means: Array

    def __call__(self, X: Array) -> Array:
        return -self.means


class _Sample(NamedTuple):
    """The inputs that define HKH. `mask` is 0 in the padding rows of X."""

    kernel: Kernel
    X: Array
    mask: Array


class _Components(NamedTuple):
    """The eigenvalues of HKH, and the weights and sample mean of each principal axis."""

    eigenvalues: Float[Array, " c"]
    weights: Float[Array, "n c"]
    means: Float[Array, " c"]


class _Decomposition(NamedTuple):
    """The components, whether they converged, and an estimate of ‖K‖."""

    components: _Components
    converged: Array
    gram_norm: Array


class _EigenvectorStatistics(NamedTuple):
    """For each approximate eigenvector v of HKH, the mean of Kv and ‖HKHv − λv‖."""

    means: Array
    residual_norms: Array


class _MixedPrecisionState(NamedTuple):
    eigenpairs: eigen.Eigenpairs
    should_continue: Array
    use_float32: Array


@follow_device
def kernel_pca(
    kernel: KernelLike, X: ArrayInput, *, components: int | None = None, max_steps: int = 2000
) -> KernelPCA:
    """Compute the leading principal components of the K(·, xᵢ), as scikit-learn's `KernelPCA` does.

    Each step takes O(n²) time. Memory is O(n · components), also for derivatives.

    Args:
        kernel: A kernel, or a function of two points.
        X: The sample, of shape (n, ...).
        components: The number of components. Those beyond the numerical rank are 0. None keeps
            exactly those within it, which requires O(n²) memory and concrete arrays.
        max_steps: The maximum number of products with K in each precision, and again for a
            derivative.

    Returns:
        The principal axes and their eigenvalues.

    Raises:
        ConvergenceError: If the eigensolver does not converge within `max_steps`, or the kernel is
            not symmetric positive semidefinite.
        ValueError: If `components` exceeds n, or is None under `jit` or `vmap`.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> pca = rk.kernel_pca(rk.kernels.Gaussian(), X, components=2)
        >>> pca.transform(X).shape
        (20, 2)
    """
    user_kernel = as_kernel(kernel)
    points = read_sample(user_kernel, X, "X", 1)
    kernel = capture_kernel(user_kernel, points)
    n = len(points)
    dtype = get_float_dtype(points)
    if components is not None and (components := read_count(components, "components")) > n:
        raise ValueError(f"components is {components}, but X has only {n} rows.")
    padded = pad_sample(points, kernel)
    padded_size = len(padded.points)
    component_count = components or padded_size
    tiles.require_memory(
        40 * padded_size * min(padded_size, 3 * component_count),
        f"Computing {components or n:,} components of {n:,} rows",
        "Pass fewer components.",
    )
    tolerance = _TOLERANCE_BY_ITEMSIZE[dtype.itemsize]
    step_limit = np.int32(read_count(max_steps, "max_steps"))

    inputs = kernel, *padded
    detached = detach(inputs)
    # A small block is faster, but only one of `component_count` vectors is guaranteed to find every
    # copy of a repeated eigenvalue.
    if padded_size <= _MAX_STORED_ROWS or component_count <= 4:
        min_block_size = 8
    else:
        min_block_size = 16 if math.prod(points.shape[1:]) < _MIN_EXPENSIVE_FEATURES else 32
    small_block_size = max(min_block_size, 8 * math.ceil(component_count // 4 / 8))
    full_block_size = max(min_block_size, 8 * math.ceil(component_count / 8))
    block_sizes = (small_block_size, full_block_size) if is_eager(detached) else (full_block_size,)
    for block_size in block_sizes:
        options = component_count, block_size, tolerance, step_limit
        decomposition = run_in_float64(_decompose, *detached, *options, dtype=dtype)
        result = decomposition.components
        if block_size == full_block_size or not _may_miss_repeated_eigenvalues(
            np.asarray(round_to_float32(result.eigenvalues)), block_size
        ):
            break
    if (converged := get_concrete_value(decomposition.converged)) is not None and not converged:
        round_and_check_finite(decomposition.gram_norm)
        raise ConvergenceError(
            f"kernel_pca did not converge within max_steps={max_steps}. Increase max_steps, or "
            "increase components if the eigenvalues are nearly equal. The kernel must be symmetric "
            "and positive semidefinite."
        )
    if components is None:
        if (spectrum := get_concrete_value(round_to_float32(result.eigenvalues))) is None:
            raise ValueError("Under jit or vmap, components must be an integer, but is None.")
        rank = int(np.count_nonzero(spectrum)) or 1
        result = index_leaves(result, np.s_[..., :rank])
    if has_tracer(inputs):
        arguments = *inputs, result.eigenvalues, result.weights, tolerance, step_limit
        result = run_in_float64(_attach_derivatives, *arguments, dtype=dtype)
    weights = index_leaves(result.weights, slice(n)) if is_eager(result.weights) else result.weights
    function = Function.from_validated(user_kernel, points, weights)
    eigenvalues = round_and_check_finite(result.eigenvalues)
    return put_on_device(
        KernelPCA(function, eigenvalues, decomposition.converged, Centering(result.means))
    )


def _may_miss_repeated_eigenvalues(eigenvalues: np.ndarray, block_size: int) -> bool:
    """Check for `block_size` consecutive, nearly equal eigenvalues that precede smaller ones."""
    first = eigenvalues[: 1 - block_size]
    last = eigenvalues[block_size - 1 :]
    return bool(np.any((first - last <= 1e-3 * first) & (first - eigenvalues[-1] > 1e-6 * first)))


def _center_columns(mask: Array, V: Array) -> Array:
    """Compute HV on the rows in `mask`, and 0 in the padding."""
    V = mask[:, None] * V
    return V - mask[:, None] * (V.sum(0) / mask.sum())


def _multiply_centered_gram(sample: _Sample, V: Array) -> Array:
    """Compute HKHV."""
    product = products.multiply_gram(sample.kernel, sample.X, _center_columns(sample.mask, V))
    return _center_columns(sample.mask, product)


def _decompose(
    kernel: Kernel,
    X: Array,
    mask: Array,
    component_count: int,
    block_size: int,
    tolerance: float,
    max_steps: Array,
) -> _Decomposition:
    """Compute the leading components of HKH, without derivatives."""
    n = len(X)
    subspace_size = eigen.get_subspace_size(component_count + _EXTRA_EIGENVALUES, block_size)
    use_dense_solver = 2 * n <= 3 * subspace_size
    gram = KernelMatrix(kernel, X)
    if use_dense_solver or (n <= _MAX_STORED_ROWS and not gram.is_faster_to_recompute(mask.dtype)):
        gram = gram.store_entries()
    # An estimate of the part of ‖K‖ that centering removes. Its rounding errors remain in HKH.
    constant_norm = jnp.abs(dot(gram.compute_rows(jnp.arange(min(n, 16))), mask).mean())
    if use_dense_solver:
        centered_gram = _center_columns(mask, _center_columns(mask, gram.to_dense()).T)
        eigenpairs = eigen.compute_dense_eigenpairs(centered_gram, component_count)
    else:
        eigenpairs = _compute_eigenpairs_iteratively(
            gram, mask, constant_norm, component_count, block_size, tolerance, max_steps
        )

    eigenvalues = eigenpairs.values[:component_count]
    V = _center_columns(mask, eigenpairs.vectors[:, :component_count])
    gram_norm = mask_if_invalid(constant_norm + eigenvalues[0], kernel)
    converged = eigenpairs.converged & jnp.isfinite(gram_norm)
    converged &= select_first_error(*check_kernel(kernel, X, mask)) == 0
    is_null = eigenvalues <= get_rank_tolerance(mask.dtype) * gram_norm
    signs = jnp.sign(V[jnp.abs(V).argmax(0), jnp.arange(component_count)])
    nan_if_failed = jnp.where(converged, 1, jnp.nan)
    scales = nan_if_failed * jnp.where(is_null, 0, signs * jax.lax.rsqrt(eigenvalues))
    means = _estimate_means_and_residuals(gram, mask, eigenvalues, V).means
    eigenvalues = nan_if_failed * jnp.where(is_null, 0, eigenvalues)
    components = _Components(eigenvalues, scales * V, scales * means)
    return _Decomposition(components, converged, gram_norm)


def _estimate_means_and_residuals(
    gram: KernelMatrix, mask: Array, eigenvalues: Array, V: Array
) -> _EigenvectorStatistics:
    """Estimate the mean of Kv and the residual norm of each column v, from a sample of rows.

    For an eigenvector of HKH, Kv − λv is constant and equals the mean of Kv. Its mean over the
    sampled rows therefore gives that mean, and its standard deviation gives the residual norm.
    """
    if gram.stored is None:
        rows = slice(None, None, max(len(V) // _RESIDUAL_SAMPLE_SIZE, 1))
        KV = products.multiply_kernel(gram.kernel, gram.X[rows], gram.X, V)
    else:
        rows = slice(None)
        KV = gram.multiply(V)
    row_weights = mask[rows] / mask[rows].sum()
    differences = KV - eigenvalues * V[rows]
    means = dot(row_weights, differences)
    residual_norms = jnp.sqrt(mask.sum() * dot(row_weights, jnp.square(differences - means)))
    return _EigenvectorStatistics(means, residual_norms)


def _compute_eigenpairs_iteratively(
    gram: KernelMatrix,
    mask: Array,
    constant_norm: Array,
    component_count: int,
    block_size: int,
    tolerance: float,
    max_steps: Array,
) -> eigen.Eigenpairs:
    """Compute the leading eigenpairs of HKH by the block Lanczos method.

    Large products first run in float32, at under half the cost. The iteration is repeated in full
    precision only if the residuals, measured in full precision, exceed their tolerances.
    """
    eigenpair_count = component_count + _EXTRA_EIGENVALUES
    rounding_error = (
        16 * jnp.finfo(mask.dtype).eps * gram.kernel.prepare(gram.X, gram.X).rounding_error
    )

    def compute_residual_tolerances(eigenvalues: Array, rounding_error: Array) -> Array:
        # An eigenvector's error is its residual divided by its gap to the rest of the spectrum.
        gaps = jnp.maximum(eigenvalues - eigenvalues[-1], 1e-3 * eigenvalues)
        noise_floor = rounding_error * (constant_norm + jnp.abs(eigenvalues[0]))
        return jnp.maximum(tolerance * gaps, noise_floor).at[component_count:].set(jnp.inf)

    def run_lanczos(multiply: eigen.Operator, rounding_error: Array) -> eigen.Eigenpairs:
        def multiply_centered(V: Array) -> Array:
            return _center_columns(mask, multiply(_center_columns(mask, V)))

        get_tolerances = functools.partial(
            compute_residual_tolerances, rounding_error=rounding_error
        )
        return eigen.compute_leading_eigenpairs(
            multiply_centered, mask, eigenpair_count, block_size, get_tolerances, max_steps
        )

    allows_float32 = mask.dtype == np.float64 and tolerance == _TOLERANCE_BY_ITEMSIZE[4]
    if gram.stored is not None or not allows_float32 or not is_standard(gram.kernel):
        return run_lanczos(gram.multiply, rounding_error)
    float32_gram = jax.tree.map(lambda leaf: cast_float(leaf, np.float32), gram)
    float32_eps = np.finfo(np.float32).eps
    if gram.X[0].size >= _MIN_EXPENSIVE_FEATURES:
        float32_gram = KernelMatrix.build(float32_gram.kernel, float32_gram.X, np.float32)

    def run_attempt(state: _MixedPrecisionState) -> _MixedPrecisionState:
        def multiply_in_float32(V: Array) -> Array:
            return float32_gram.multiply(V.astype(np.float32)).astype(V.dtype)

        multiply = functools.partial(
            jax.lax.cond, state.use_float32, multiply_in_float32, gram.multiply
        )
        product_error = jnp.where(state.use_float32, float32_eps / 8, rounding_error)
        eigenpairs = run_lanczos(multiply, product_error)
        residual_norms = _estimate_means_and_residuals(
            gram, mask, eigenpairs.values, _center_columns(mask, eigenpairs.vectors)
        ).residual_norms
        # The sample may miss a few rows with large entries. λ₁ bounds their rounding error.
        errors = jnp.maximum(residual_norms / 2, float32_eps * eigenpairs.values[0])
        is_accurate = errors <= compute_residual_tolerances(eigenpairs.values, rounding_error)
        should_retry = state.use_float32 & ~(eigenpairs.converged & is_accurate.all())
        return _MixedPrecisionState(eigenpairs, should_retry, use_float32=jnp.array(False))

    zeros = jnp.zeros((len(mask), eigenpair_count), mask.dtype)
    initial_state = _MixedPrecisionState(
        eigen.Eigenpairs(zeros[0], zeros, jnp.array(False)),
        should_continue=jnp.array(True),
        use_float32=jnp.array(True),
    )
    final_state = jax.lax.while_loop(
        lambda state: state.should_continue, run_attempt, initial_state
    )
    return final_state.eigenpairs


def _attach_derivatives(
    kernel: Kernel,
    X: Array,
    mask: Array,
    eigenvalues: Array,
    weights: Array,
    tolerance: float,
    max_steps: Array,
) -> _Components:
    """Make the components from `_decompose` differentiable functions of the kernel and X."""
    type Primals = tuple[Array, Array]  # The eigenvalues and the weights, or their tangents.

    def attach_jvp(sample: _Sample, primals: Primals, max_steps: Array) -> Primals:
        return call_with_jvp_rule(
            lambda sample, primals, max_steps: primals, compute_jvp, sample, primals, max_steps
        )

    def compute_jvp(
        pushforward: Callable[..., tuple[Array, Array]],
        sample: _Sample,
        primals: Primals,
        max_steps: Array,
    ) -> tuple[Primals, Primals]:
        # The recursion provides the higher derivatives.
        eigenvalues, weights = attach_jvp(sample, primals, max_steps)
        _, product_tangent = pushforward(
            lambda sample, primals, max_steps: _multiply_centered_gram(sample, weights)
        )
        multiply = functools.partial(_multiply_centered_gram, sample)
        eigenvalue_tangents, weight_tangents = eigen.compute_eigen_tangents(
            multiply, eigenvalues, weights, product_tangent, tolerance, max_steps
        )
        return (eigenvalues, weights), (eigenvalue_tangents, weight_tangents)

    eigenvalues, weights = attach_jvp(_Sample(kernel, X, mask), (eigenvalues, weights), max_steps)
    row_means = products.multiply_gram(kernel, X, mask[:, None] / mask.sum())[:, 0]
    return _Components(eigenvalues, weights, dot(row_means * mask, weights))
