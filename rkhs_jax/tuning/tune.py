"""`tune`: gradient-based selection of a kernel's parameters and λ."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack, cast, override

import numpy as np
import optax
from jax.typing import ArrayLike

from rkhs_jax._runtime import progress
from rkhs_jax._runtime.arrays import is_eager
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.pytree import Pytree, format_count, format_fields, is_concrete_array
from rkhs_jax._runtime.types import ArrayInput, PyTree, Scalar
from rkhs_jax.api.fit import fit
from rkhs_jax.gp import criteria
from rkhs_jax.gp.types import CriterionOptions
from rkhs_jax.kernels.base import Kernel, as_kernel
from rkhs_jax.losses.base import Loss
from rkhs_jax.solvers.problem import Problem, read_problem
from rkhs_jax.solvers.smooth_surrogate import search_with_surrogate
from rkhs_jax.solvers.solution import Solution
from rkhs_jax.space.objective import SQUARED
from rkhs_jax.tuning.grid_search import search_grid
from rkhs_jax.tuning.objective import BuiltInObjective, CustomObjective, TuningObjective
from rkhs_jax.tuning.parameters import ParameterLayout, scale_amplitudes

_BUILT_IN_CRITERIA: dict[Callable[..., ArrayLike], criteria.Criterion] = {
    criteria.marginal_likelihood: criteria.LIKELIHOOD,
    criteria.leave_one_out: criteria.LEAVE_ONE_OUT,
    criteria.gcv: criteria.GCV,
}


class Tuned(Pytree):
    """The result of `tune`.

    Attributes:
        kernel: The kernel that was passed, with tuned parameters.
        lam: The tuned λ.
        solution: The fit with `kernel` and `lam`, on all rows.
        history: The criterion after the grid search and after each optimizer step.
        scale: The Gaussian process of maximum marginal likelihood has the kernel `scale * kernel`
            and the noise variance `scale * lam`. It is 1 if the kernel's amplitudes absorbed it.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> tuned = rk.tune(rk.kernels.Gaussian(), X, np.sin(6 * X[:, 0]))
        >>> bool(tuned.kernel.lengthscale < 1)
        True
    """

    kernel: Kernel
    lam: Scalar
    solution: Solution
    history: np.ndarray
    scale: Scalar

    @override
    def __repr__(self) -> str:
        text = f"{self.kernel}, {format_fields(self, 'lam', 'scale')}"
        if is_concrete_array(history := self.history) and history.ndim == 1 and len(history):
            steps = format_count(len(history) - 1, "step")
            text += f", criterion from {history[0]:.4g} to {history[-1]:.4g} in {steps}"
        return f"Tuned({text})"


@follow_device
def tune(
    kernel: Kernel | Callable[..., ArrayLike],
    X: ArrayInput,
    y: PyTree,
    *,
    lam: Scalar | None = None,
    loss: Loss | Callable[..., ArrayLike] = SQUARED,
    criterion: Callable[..., ArrayLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    fixed: str | Sequence[str] = (),
    max_steps: int = 200,
    **options: Unpack[CriterionOptions],
) -> Tuned:
    """Minimize a criterion over the kernel's parameters and λ, and fit with the result.

    A coarse grid search over lengthscales and λ initializes L-BFGS. On many rows, a built-in
    criterion is summed over a subset of partitions of neighboring rows. `tune` runs eagerly.

    Args:
        kernel: The kernel, with initial values of its parameters.
        X: The points, of shape (n, d) or (n,).
        y: The targets, of shape (n,) or (n, c), or a tuple or dict of arrays.
        lam: The initial λ. If None, the grid search selects it.
        loss: As in `fit`.
        criterion: The function `criterion(kernel, X, y, lam=...)` to minimize. It also receives
            `loss` and each of `options` that its signature accepts. The default is the marginal
            likelihood for the squared loss, and otherwise leave-one-out, with a smooth surrogate
            for a non-smooth loss.
        optimizer: An optax optimizer to replace L-BFGS. It updates the logarithms of the positive
            parameters, and the other parameters directly.
        fixed: The parameters not to tune: "lam", or any part of a parameter's path, such as
            "period", "params" or "left.kernel.lengthscale".
        max_steps: The maximum number of optimizer steps.
        options: `fit`'s `centers`, `sample_weight`, `outputs`, `intercept`, `null_space`,
            `precision` and `key`.

    Returns:
        A `Tuned`, with the tuned kernel, λ and fit.

    Raises:
        ValueError: If it is called under `jit` or `vmap`, `criterion` requires another loss, or
            `fixed` names an unknown parameter or every parameter.
        ConvergenceError: If the criterion cannot be evaluated anywhere on the grid, or the final
            fit fails.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> y = np.sin(6 * X[:, 0]) + 0.1 * np.cos(50 * X[:, 0])
        >>> tuned = rk.tune(rk.kernels.Gaussian(1.0), X, y)
        >>> round(float(tuned.kernel.lengthscale), 1)
        0.3
    """
    initial_kernel = as_kernel(kernel)
    problem_options: dict[str, Any] = {
        name: value for name, value in options.items() if name not in ("precision", "key")
    }
    initial_lam = 1.0 if lam is None else lam
    problem = read_problem(initial_kernel, X, y, lam=initial_lam, loss=loss, **problem_options)
    if not is_eager(problem):
        raise ValueError(
            "tune requires concrete arguments. Under jit or vmap, minimize one of rk.criteria."
        )
    samples = problem.samples
    is_quadratic = samples.loss.is_quadratic
    if criterion is None:
        criterion = criteria.marginal_likelihood if is_quadratic else criteria.leave_one_out
    if criterion in (criteria.marginal_likelihood, criteria.gcv) and not is_quadratic:
        raise ValueError(
            f"criterion={criterion.__name__} requires the squared loss, but loss is "
            f"{samples.loss}. Use leave_one_out."
        )
    fixed = (fixed,) if isinstance(fixed, str) else tuple(fixed)
    if "lam" in fixed and lam is None:
        raise ValueError('fixed contains "lam", but lam is None. Pass its value as lam=.')

    precision = options.get("precision", "auto")
    key = options.get("key")
    layout = ParameterLayout.from_kernel(initial_kernel, fixed)
    built_in_criterion = _BUILT_IN_CRITERIA.get(criterion)
    profile_scale = built_in_criterion is criteria.LIKELIHOOD and layout.has_free_scale(
        initial_kernel
    )

    def build_objective(problem: Problem) -> TuningObjective:
        objective: TuningObjective
        if built_in_criterion is None:
            objective = CustomObjective(
                criterion, initial_kernel, X, y, problem, layout, {"loss": loss, **options}
            )
        else:
            objective = BuiltInObjective(
                built_in_criterion, problem, layout, profile_scale, precision, key
            )
        objective.progress_bar = progress_bar
        return objective

    def fit_model(kernel: Kernel, lam: Scalar, **overrides: object) -> Solution:
        fit_options: dict[str, Any] = {**options, **overrides}
        return fit(kernel, X, y, lam=lam, loss=loss, **fit_options)

    def search_parameters(smooth_loss: Loss, previous: Tuned | None) -> Tuned:
        """Tune for `smooth_loss`, starting from `previous`. The result has no `solution` yet."""
        smooth_problem = problem.replace(samples=samples.replace(loss=smooth_loss))
        start_kernel = initial_kernel if previous is None else previous.kernel
        start_lam = lam if previous is None else previous.lam
        objective = build_objective(smooth_problem)
        best = search_grid(objective, start_kernel, smooth_problem, start_lam)
        if built_in_criterion and problem.center_count is not None and problem.centers is None:
            # Select the centers once: reselecting them would make the criterion discontinuous.
            grid_kernel = layout.unpack(best.parameter_vector, initial_kernel).kernel
            centers = fit_model(grid_kernel, 1.0, max_steps=0, throw=False).function.expansion[0]
            objective = build_objective(
                smooth_problem.replace(centers=centers, center_count=len(centers))
            )
            best = objective(best.parameter_vector)
        best, history = objective.minimize(best, max_steps, optimizer)
        tuned_kernel = layout.unpack(best.parameter_vector, initial_kernel).kernel
        scale = float(best.evaluation.scale)
        tuned_lam = float(best.evaluation.lam) if layout.tunes_lam else initial_lam
        if profile_scale and (scaled_kernel := scale_amplitudes(tuned_kernel, scale)) is not None:
            tuned_kernel = scaled_kernel
            tuned_lam = tuned_lam * scale
            scale = 1.0
        return Tuned(tuned_kernel, tuned_lam, cast(Solution, None), history, scale)

    def fit_pilot(tuned: Tuned, sample_weight: np.ndarray) -> Solution:
        return fit_model(tuned.kernel, tuned.lam, sample_weight=sample_weight, throw=False)

    with progress.create_bar("tune", None, "trials") as progress_bar:
        if built_in_criterion:
            tuned = search_with_surrogate(samples, search_parameters, fit_pilot)
        else:
            tuned = search_parameters(samples.loss, None)
    return tuned.replace(solution=fit_model(tuned.kernel, tuned.lam))
