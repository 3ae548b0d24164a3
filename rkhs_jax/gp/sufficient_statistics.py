"""The sufficient statistics of each criterion, which add over independent partitions of rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import divide_or_zero
from rkhs_jax._runtime.derivatives import detach
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax.gp.leave_one_out import compute_leave_one_out_step
from rkhs_jax.gp.partitions import regularize_intercept
from rkhs_jax.gp.smoothers import Smoother, build_smoother
from rkhs_jax.gp.types import CheckedResult
from rkhs_jax.solvers import validation
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.implicit_differentiation import compute_fitted_values
from rkhs_jax.solvers.options import SolverOptions
from rkhs_jax.solvers.problem import Problem


class RidgeSystem(NamedTuple):
    smoother: Smoother
    precisions: Float[Array, " n"]  # weight/λ.
    targets: Float[Array, "n c"]
    status_code: jax.Array


class LikelihoodNormalizer(NamedTuple):
    log_normalizer: jax.Array  # The terms of −2 log p(y) that do not depend on y, for one output.
    degrees_of_freedom: jax.Array  # n minus the rank of the null space.


def build_ridge_system(problem: Problem, config: SolverConfig, key: jax.Array) -> RidgeSystem:
    """Build the smoother of a problem with the squared loss, and validate its inputs."""
    samples = problem.samples
    smoother = build_smoother(problem, config, key)
    p = jnp.where(samples.weight > 0, samples.weight, 0) / problem.lam
    y = jnp.broadcast_to(samples.y.reshape(len(p), -1), (len(p), samples.output_count))
    input_status = validation.check_inputs(detach(problem), smoother.estimate_condition(p))
    status_code = select_first_error(
        (input_status > 0, input_status),
        (smoother.is_ill_conditioned(p), StatusCode.ROUNDING_ERROR),
    )
    return RidgeSystem(smoother, p, y, status_code)


def compute_likelihood_statistics(
    problem: Problem, config: SolverConfig, options: SolverOptions
) -> CheckedResult[jax.Array]:
    """Compute yᵀ(K + λI)⁻¹y and the two fields of `LikelihoodNormalizer`, summed over outputs."""
    smoother, p, y, status_code = build_ridge_system(problem, config, options.key)
    quadratic_form, logdet = smoother.compute_evidence(p, y)
    log_normalizer, degrees_of_freedom = compute_likelihood_normalizer(
        smoother, logdet, problem.samples.weight.sum(), problem.lam
    )
    c = y.shape[1]
    statistics = jnp.stack([quadratic_form, c * log_normalizer, c * degrees_of_freedom])
    return CheckedResult(statistics, status_code)


def compute_likelihood_normalizer(
    smoother: Smoother, logdet: jax.Array, total_weight: jax.Array, lam: jax.Array
) -> LikelihoodNormalizer:
    """Complete the `logdet` of `Smoother.compute_evidence` to the likelihood's normalizer."""
    if smoother.null_basis.column_count:  # The flat prior is defined in the user's basis.
        logdet -= 2 * jnp.nan_to_num(jnp.linalg.slogdet(smoother.basis_transform)[1], neginf=0)
    degrees_of_freedom = total_weight - smoother.null_basis.rank
    log_normalizer = logdet + total_weight * jnp.log(lam) + degrees_of_freedom * jnp.log(2 * jnp.pi)
    return LikelihoodNormalizer(log_normalizer, degrees_of_freedom)


def compute_residual_dof(weight: jax.Array, leverage_complements: jax.Array) -> jax.Array:
    """Compute the residual degrees of freedom n − tr S from each row's 1 − Sᵢᵢ."""
    return jnp.sum(jnp.where(weight > 0, weight - 1 + leverage_complements, 0), 0)


def compute_gcv_statistics(
    problem: Problem, config: SolverConfig, options: SolverOptions
) -> CheckedResult[jax.Array]:
    """Compute the residual sum of squares, n − tr S and n."""
    smoother, p, y, status_code = build_ridge_system(problem, config, options.key)
    influence = smoother.compute_influence(p, y)
    weight = problem.samples.weight
    residual_dof = compute_residual_dof(weight, influence.leverage_complements)
    rss = jnp.sum(weight[:, None] * influence.residuals**2)
    return CheckedResult(jnp.stack([rss, residual_dof, weight.sum()]), status_code)


def compute_leave_one_out_statistics(
    problem: Problem, config: SolverConfig, options: SolverOptions
) -> CheckedResult[jax.Array]:
    """Compute the weighted sum of the leave-one-out losses, and the total weight."""
    samples = problem.samples
    if config.regularize_intercept:
        problem = regularize_intercept(problem)
    if samples.loss.is_quadratic:
        smoother, p, y, status_code = build_ridge_system(problem, config, options.key)
        influence = smoother.compute_influence(p, y)
        held_out = y - divide_or_zero(influence.residuals, influence.leverage_complements[:, None])
    else:
        values, status_code = compute_fitted_values(problem, config, options)
        smoother = build_smoother(problem, config, options.key)
        step, is_ill_conditioned = compute_leave_one_out_step(
            smoother, samples, values, 2 * problem.lam
        )
        held_out = values + step
        status_code = select_first_error(
            (status_code > 0, status_code), (is_ill_conditioned, StatusCode.ROUNDING_ERROR)
        )
    statistics = jnp.stack([samples.compute_losses(held_out).sum(), samples.weight.sum()])
    return CheckedResult(statistics, status_code)
