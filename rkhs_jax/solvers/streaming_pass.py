"""One pass over a stream of rows: the loss, its gradient, and a sample of rows for the Hessian."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rkhs_jax._runtime.arrays import divide_or_zero, dot, dot_transposed, index_leaves, mask_rows
from rkhs_jax._runtime.precision import SplitFloat64, is_split_float64
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax._runtime.types import PyTree
from rkhs_jax.backends import tiles
from rkhs_jax.backends.blocked_product import multiply_block
from rkhs_jax.data.out_of_core import convert_chunk_to_samples
from rkhs_jax.data.samples import Samples
from rkhs_jax.data.sampling import sample_indices, sample_uniform
from rkhs_jax.data.streaming import add_compensated
from rkhs_jax.solvers.curvature import compute_hessian_diagonal
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.validation import check_data


class KernelExpansion(NamedTuple):
    """The function K(·, centers) weights + B null_coefficients, in the user's basis B."""

    centers: jax.Array
    weights: jax.Array
    null_coefficients: jax.Array


class WeightedRows(NamedTuple):
    X: jax.Array
    y: PyTree
    weight: jax.Array


class LossSums(Pytree):
    """Sums over all rows, where g is the gradient of the loss in the fitted values."""

    loss: jax.Array
    weight_gradient: jax.Array  # K(Z, X) g.
    null_gradient: jax.Array  # Bᵀg, in the user's basis B.
    magnitude: jax.Array  # The sum of the absolute values, which scales the rounding error.


class LeverageSketch(Pytree):
    """An estimator of each row's leverage score D φᵀH⁻¹φ, where D is the row's curvature.

    The columns of `weights` and `null_coefficients` are random functions of covariance H⁻¹, which
    cycle through the outputs. The mean of their squared values estimates φᵀH⁻¹φ.
    """

    weights: jax.Array
    null_coefficients: jax.Array
    floor: jax.Array  # Added per unit of row weight, so that every row has a positive probability.

    def estimate_scores(
        self, samples: Samples, values: jax.Array, K: jax.Array, null_basis: jax.Array
    ) -> jax.Array:
        curvature = jnp.abs(compute_hessian_diagonal(samples, values))
        curvature = curvature[:, :1] if samples.loss.is_quadratic else curvature
        squares = jnp.square(dot(K, self.weights) + dot(null_basis, self.null_coefficients))
        leverage = curvature * squares.reshape(len(K), -1, curvature.shape[1]).mean(1)
        return jnp.fmin(leverage, 1).mean(1) + self.floor * samples.weight


class Reservoir(Pytree):
    """Rows sampled with replacement, with probabilities proportional to their scores."""

    rows: WeightedRows  # Each weight is divided by the row's score.
    total_score: jax.Array

    def merge(self, other: "Reservoir", seed: ArrayLike) -> "Reservoir":
        total_score = self.total_score + other.total_score
        uniform = sample_uniform(jnp.asarray(seed).astype(jnp.uint32), tiles.count_rows(self.rows))
        select_rows = functools.partial(mask_rows, uniform * total_score < other.total_score)
        return Reservoir(jax.tree.map(select_rows, other.rows, self.rows), total_score)

    def to_weighted_rows(self) -> WeightedRows:
        """The rows with importance weights, so that their sums estimate those over all rows."""
        weight = self.rows.weight
        return self.rows._replace(weight=weight * self.total_score / len(weight))


class PassResult(NamedTuple):
    sums: LossSums
    data_status: jax.Array
    sample: WeightedRows | None  # None without a `LeverageSketch`.


class _Accumulator(NamedTuple):
    sums: LossSums  # Each field is a `SplitFloat64`: a sum and its compensation.
    data_status: jax.Array
    reservoir: Reservoir | None


class _Tile(NamedTuple):
    prepared_points: PyTree
    null_basis: jax.Array
    y: PyTree


def sum_over_rows(
    problem: Problem,
    function: KernelExpansion,
    sketch: LeverageSketch | None = None,
    sample_size: int = 0,
) -> PassResult:
    """Evaluate `function` on `problem.stream`, and with a `sketch`, draw `sample_size` rows."""
    assert problem.stream is not None
    template = problem.samples
    dtype = problem.lam.dtype
    Z, weights, null_coefficients = function

    def process_chunk(arrays: list[jax.Array], is_valid: jax.Array) -> _Accumulator:
        chunk = convert_chunk_to_samples(template, arrays, is_valid)
        pairs = problem.kernel.prepare(chunk.X, Z)

        def process_tile(arguments: tuple[_Tile, jax.Array]) -> tuple[LossSums, jax.Array | None]:
            tile, weight = arguments
            B = tile.null_basis
            samples = chunk.replace(y=tile.y, weight=weight)
            K = pairs.compute_block(tile.prepared_points, pairs.columns)
            values = multiply_block(K, weights) + dot(B, null_coefficients)
            terms = samples.compute_losses(values)
            gradient = samples.compute_loss_gradient(values)
            magnitude = jnp.abs(terms).sum() + jnp.abs(gradient * values).sum()
            sums = LossSums(terms.sum(), dot_transposed(K, gradient), dot(B.T, gradient), magnitude)
            return sums, None if sketch is None else sketch.estimate_scores(samples, values, K, B)

        tile_size = tiles.choose_band_height(len(is_valid), len(Z), pairs.values_per_pair)
        all_rows = _Tile(pairs.rows, problem.null_space.compute_basis(chunk.X, dtype), chunk.y)
        tiled_rows = tiles.split_rows(all_rows, tile_size)
        tiled_weights = tiles.split_rows(chunk.weight, tile_size, zeros=True)
        sums, scores = jax.lax.map(
            jax.checkpoint(process_tile, prevent_cse=False), (tiled_rows, tiled_weights)
        )
        sums = jax.tree.map(lambda leaf: SplitFloat64(leaf.sum(0), jnp.zeros_like(leaf[0])), sums)
        if sketch is None:
            return _Accumulator(sums, check_data(chunk), None)
        scores = scores.ravel()[: len(is_valid)]
        rows = WeightedRows(chunk.X, chunk.y, divide_or_zero(chunk.weight, scores))
        rows = index_leaves(rows, sample_indices(scores, sample_size))
        return _Accumulator(sums, check_data(chunk), Reservoir(rows, scores.sum()))

    def merge_chunk(total: _Accumulator, chunk: _Accumulator, seed: ArrayLike) -> _Accumulator:
        sums = jax.tree.map(add_compensated, total.sums, chunk.sums, is_leaf=is_split_float64)
        reservoir = None
        if total.reservoir is not None and chunk.reservoir is not None:
            reservoir = total.reservoir.merge(chunk.reservoir, seed)
        return _Accumulator(sums, jnp.maximum(total.data_status, chunk.data_status), reservoir)

    zero = jnp.zeros((), dtype)
    zero_sums = LossSums(zero, jnp.zeros_like(weights), jnp.zeros_like(null_coefficients), zero)
    empty_reservoir = Reservoir(create_placeholder_rows(template, sample_size), zero)
    initial = _Accumulator(
        jax.tree.map(lambda leaf: SplitFloat64(leaf, leaf), zero_sums),
        jnp.int32(0),
        empty_reservoir if sample_size else None,
    )
    total = problem.stream.fold(process_chunk, merge_chunk, initial)
    sums = jax.tree.map(lambda leaf: leaf.high + leaf.low, total.sums, is_leaf=is_split_float64)
    sample = None if total.reservoir is None else total.reservoir.to_weighted_rows()
    return PassResult(sums, total.data_status, sample)


def create_placeholder_rows(samples: Samples, row_count: int) -> WeightedRows:
    """`row_count` copies of the first row of `samples`."""
    rows = WeightedRows(samples.X, samples.y, samples.weight)
    return index_leaves(rows, jnp.zeros(row_count, jnp.int32))
