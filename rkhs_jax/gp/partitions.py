"""Partitioning of a large problem into independent subproblems of neighboring points."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import (
    get_array_namespace,
    get_concrete_value,
    get_padded_size,
    index_leaves,
)
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.types import HostOrDeviceArray
from rkhs_jax.data.samples import Samples
from rkhs_jax.gp.types import CheckedResult
from rkhs_jax.kernels.base import Constant
from rkhs_jax.solvers.problem import Problem


def partition_samples(samples: Samples, max_partition_size: int) -> Samples:
    """Add a leading axis of partitions, each of at most about `max_partition_size` nearby rows.

    Partitions are bisected at the median of their standardized feature of largest variance. Unlike
    random subsets, they preserve the density of the data. They do not depend on the kernel.
    """
    n = len(samples.X)
    depth = max(-(-get_padded_size(n) // max_partition_size) - 1, 0).bit_length()
    partition_size = -(-get_padded_size(n) // 2**depth)
    samples = samples.pad_rows(partition_size * 2**depth)
    X, weight = jax.lax.stop_gradient(round_to_float32((samples.X, samples.weight)))
    return index_samples(samples, bisect_rows(X, weight > 0, depth))


def index_samples(samples: Samples, indices: HostOrDeviceArray) -> Samples:
    """Index the leading axis of the points, targets and weights, but not the loss's parameters."""
    return index_leaves(samples.replace(loss=None), indices).replace(loss=samples.loss)


def bisect_rows[ArrayT: HostOrDeviceArray](X: ArrayT, active: ArrayT, depth: int) -> ArrayT:
    """Return the row indices of 2^depth partitions, among which the `active` rows divide evenly."""
    xp = get_array_namespace(X, active)
    table = xp.asarray(X, jnp.float32).reshape(len(X), -1)
    mask = xp.asarray(active)
    table = table - table.mean(0, where=mask[:, None])
    std = table.std(0, where=mask[:, None])
    table = table / xp.where(std > 0, std, xp.inf)
    indices = xp.arange(len(table))[None]
    for _ in range(depth):
        points = table[indices]
        is_active = mask[indices]
        # Clip, so that a few outliers do not determine the split feature.
        split_features = (xp.clip(points, -3, 3) * is_active[..., None]).var(1).argmax(1)
        sort_keys = xp.take_along_axis(points, split_features[:, None, None], 2)[..., 0]
        order = xp.argsort(xp.where(is_active, sort_keys, xp.inf), axis=1, stable=True)
        # Inactive rows sort last. Rotate half of them to the front.
        rotation = (~is_active).sum(1, keepdims=True) // 2
        size = order.shape[1]
        order = xp.take_along_axis(order, (xp.arange(size) - rotation) % size, 1)
        indices = xp.take_along_axis(indices, order, 1).reshape(2 * len(indices), -1)
    return indices


def sum_over_partitions[T](
    fn: Callable[[Problem], CheckedResult[T]], problem: Problem
) -> CheckedResult[T]:
    """Sum the values of `fn` over the partitions of `problem`, with the largest status code.

    A problem that is not partitioned is passed to `fn` as it is.
    """
    samples = problem.samples
    if samples.weight.ndim == 1:
        return fn(problem)

    @jax.checkpoint
    def evaluate_partition(partition: Samples) -> CheckedResult[T]:
        return fn(problem.replace(samples=partition.replace(loss=samples.loss)))

    values, status_codes = jax.lax.map(evaluate_partition, samples.replace(loss=None))
    return CheckedResult(jax.tree.map(lambda leaf: leaf.sum(0), values), status_codes.max())


def has_discrete_targets(samples: Samples) -> bool:
    """Return whether the targets are classes or counts, for which f is a logarithm or a margin."""
    if samples.loss.is_quadratic or isinstance(samples.y, tuple | dict):
        return False
    y = get_concrete_value(samples.y)
    return samples.loss.target_domain is not None or (
        y is not None and len(np.unique(y)) <= max(2, samples.output_count)
    )


def regularize_intercept(problem: Problem) -> Problem:
    """Replace the flat prior of the intercept by a normal prior of standard deviation 10.

    An unpenalized intercept has no finite optimum in a partition that lacks a class.
    """
    kernel = problem.kernel + Constant(2 * problem.lam * 10**2)
    return problem.replace(kernel=kernel, null_space=problem.null_space.replace(intercept=False))
