"""Checks in compiled code that a problem is well posed. Failures are reported as status codes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import is_float
from rkhs_jax._runtime.parameters import are_parameters_valid
from rkhs_jax._runtime.pytree import iterate_nodes
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax.data.points import is_standard
from rkhs_jax.data.samples import Samples
from rkhs_jax.data.sampling import sample_indices
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.kernels.discrete import Precomputed
from rkhs_jax.linalg import products
from rkhs_jax.linalg.cholesky import Cholesky
from rkhs_jax.losses.user import UserLoss
from rkhs_jax.solvers.config import MAX_DENSE_ROWS
from rkhs_jax.solvers.duality import compute_weighted_kinks
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.space.objective import are_labels_valid


class CheckResult(NamedTuple):
    failed: jax.Array
    status_code: StatusCode


def is_all_finite(tree: object) -> jax.Array:
    floats = filter(is_float, jax.tree.leaves(tree))
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in floats], bool))


def check_inputs(problem: Problem, kernel_values: jax.Array | tuple[jax.Array, ...]) -> jax.Array:
    """The status code from the checks that tracing defers, and from those of users' functions."""
    samples = problem.samples
    data_status = check_data(samples)
    is_unusable = ~(is_all_finite(problem.centers) & (samples.weight.max() > 0))
    is_lam_valid = (problem.lam > 0) & (problem.lam < jnp.inf)
    has_bad_data = is_unusable | (data_status == StatusCode.INVALID_DATA)
    has_bad_parameter = ~(
        is_lam_valid
        & _are_kinks_valid(samples)
        & are_parameters_valid((problem.kernel, samples.loss))
    )
    return select_first_error(
        (has_bad_data, StatusCode.INVALID_DATA),
        (has_bad_parameter, StatusCode.INVALID_PARAMETER),
        ((data_status > 0) | _has_label_mismatch(samples), StatusCode.INVALID_LABELS),
        (~is_all_finite(kernel_values), StatusCode.NONFINITE_KERNEL_VALUE),
        *check_kernel(problem.kernel, samples.X, samples.weight),
    )


def check_data(samples: Samples) -> jax.Array:
    """The status code for non-finite values, negative weights or invalid labels, or else 0."""
    is_valid = is_all_finite((samples.X, samples.y, samples.weight)) & (samples.weight.min() >= 0)
    return select_first_error(
        (~is_valid, StatusCode.INVALID_DATA),
        (~are_labels_valid(samples), StatusCode.INVALID_LABELS),
    )


def _are_kinks_valid(samples: Samples) -> bool | jax.Array:
    if not samples.loss.is_piecewise_linear:
        return True
    kinks = compute_weighted_kinks(samples)
    return jnp.all((kinks.left <= 0) & (kinks.right >= 0))


def check_kernel(kernel: Kernel, X: jax.Array, weight: jax.Array) -> list[CheckResult]:
    """Test a user's kernel for symmetry and positive semidefiniteness on a sample of X."""
    if is_standard(kernel):
        return []
    # A precomputed matrix can be wrong in a few entries, which a small sample would miss.
    precomputed = [node.K for node in iterate_nodes(kernel, Precomputed)]
    sample_size = min(len(X), MAX_DENSE_ROWS if precomputed else 384)
    points = X[sample_indices(weight > 0, sample_size)]
    K = products.compute_kernel_matrix(kernel, points, points)
    # Float32 tolerances apply in float64 too, since the kernel may hold float32 arrays.
    jittered = K + (2e-6 * jnp.abs(jnp.trace(K)) + 1e-30) * jnp.eye(len(K), dtype=K.dtype)
    return [
        *(
            CheckResult(jnp.abs(A - A.T).max() > 1e-4 * jnp.abs(A).max(), StatusCode.ASYMMETRIC)
            for A in (K, *(precomputed if sample_size < len(X) else ()))
        ),
        CheckResult(~is_all_finite(Cholesky.factorize(jittered)), StatusCode.INDEFINITE),
    ]


def _has_label_mismatch(samples: Samples) -> bool | jax.Array:
    """Whether a user's loss is unbounded below, or constant, for some labels but not for others."""
    if not isinstance(samples.loss, UserLoss) or isinstance(samples.y, tuple | dict):
        return False
    y = samples.y.reshape(len(samples.y), -1)
    ones = jnp.ones((len(y), samples.output_count), samples.weight.dtype)
    terms = jax.vmap(lambda f: samples.compute_losses(f * ones))(
        jnp.array([0, 1e3, 1e6, -1e3, -1e6], ones.dtype)
    )
    at_zero = terms[0]
    at_1e3 = terms[1::2]
    at_1e6 = terms[2::2]
    is_unbounded = jnp.any(
        (at_1e3 < at_zero)
        & (at_1e6 < -1e4 * samples.weight)
        & (at_1e6 - at_zero < 500 * (at_1e3 - at_zero)),
        0,
    )
    is_constant = jnp.all(terms == at_zero, 0)
    active = samples.weight > 0
    is_binary = jnp.all((y == 0) | (y == 1))
    ignores_label_zero = is_binary & jnp.all((is_constant == (y == 0).all(1)) | ~active)

    def is_proper_subset(mask: jax.Array) -> jax.Array:
        """Whether `mask` holds on some of the active rows, but not on all."""
        return jnp.any(mask & active) & jnp.any(~mask & active)

    return (jnp.all(y % 1 == 0) & is_proper_subset(is_unbounded)) | (
        ignores_label_zero & is_proper_subset(is_constant)
    )
