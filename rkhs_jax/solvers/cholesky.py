"""Small eager ridge fits by one Cholesky factorization, which is fast to compile and to call.

If the error bound exceeds `tol`, the status is `STALLED`. The iterative solver then runs, and
reports the cause of any failure.
"""

import jax.numpy as jnp

from rkhs_jax._runtime import progress
from rkhs_jax._runtime.arrays import dot
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax.backends.blocked_product import multiply_by_blocks
from rkhs_jax.backends.large_product import multiply_large
from rkhs_jax.data.points import is_standard
from rkhs_jax.linalg import products
from rkhs_jax.linalg.factorizations import WeightedFactorization
from rkhs_jax.linalg.saddle_point import factorize_schur_complement, solve_saddle_point
from rkhs_jax.losses.regression import Squared
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.options import SolverOptions
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.result import SolverResult
from rkhs_jax.solvers.termination import append_to_history, create_history
from rkhs_jax.space.null_space import is_built_in_null_space


def supports_problem(problem: Problem, config: SolverConfig) -> bool:
    return (
        config.dense
        and config.optimizer is None
        and problem.mesh is None
        and type(problem.samples.loss) is Squared
        and is_built_in_null_space(problem.null_space.fn)
        and is_standard(problem.kernel)
    )


def solve_problem(problem: Problem, _config: SolverConfig, options: SolverOptions) -> SolverResult:
    """Solve (K + diag(λ/weight)) w + Bβ = y and Bᵀw = 0, where B is the null basis."""
    samples = problem.samples
    kernel = problem.kernel
    lam = problem.lam
    X = samples.X
    n = len(X)
    y = jnp.broadcast_to(samples.y.reshape(n, -1), (n, samples.output_count))
    sqrt_weight = jnp.sqrt(samples.weight)[:, None]
    pairs = kernel.prepare(X, X)
    factorization = WeightedFactorization.build_by_panels(pairs, sqrt_weight, lam)
    B = problem.null_space.compute_basis(X, y.dtype)
    solution = solve_saddle_point(factorization, B, y, factorize_schur_complement)
    w = solution.weights
    beta = solution.null_coefficients
    null_values = dot(B, beta)

    rkhs_values = (multiply_large if n > 512 else multiply_by_blocks)(kernel, X, X, w)
    # The residual bounds the error in the fitted values.
    residual = y - rkhs_values - null_values - lam * w / sqrt_weight**2
    # Each entry of K is rounded, and float64 weights are returned with 48 significant bits.
    eps = jnp.maximum(jnp.finfo(y.dtype).eps * pairs.rounding_error, 2.0**-48)
    rounding_error = eps * (
        products.compute_kernel_diagonal(kernel, X).max() * jnp.sqrt(jnp.sum(w * w, 0).mean())
        + dot(jnp.abs(B), jnp.abs(beta)).max()
    )
    error = (samples.compute_rms(residual) + rounding_error) / samples.compute_error_scale(
        rkhs_values + null_values
    )
    objective = samples.compute_losses(rkhs_values + null_values).sum() + lam * jnp.sum(
        w * rkhs_values
    )
    status_code = select_first_error(
        (~(error <= options.tol) | (options.max_steps == 0), StatusCode.STALLED)
    )
    progress.report_progress(options.progress_handle, error, options.tol)
    history = append_to_history(create_history(y.dtype), error)
    return SolverResult(w, beta, objective, status_code, jnp.int32(1), error, history)
