"""The public function `fit`."""

import jax
import optax

from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.types import ArrayInput, DeviceMesh, Scalar
from rkhs_jax.api.fit_request import FitRequest, ProblemArguments, SolverArguments, TrainingData
from rkhs_jax.backends.sharding import run_on_mesh
from rkhs_jax.data.points import InputOrSplit
from rkhs_jax.data.samples import LossLike, TargetsInput
from rkhs_jax.kernels.base import KernelLike
from rkhs_jax.losses.user import as_loss
from rkhs_jax.solvers.options import KeyOrSeed
from rkhs_jax.solvers.problem import BasisFunction, CentersInput
from rkhs_jax.solvers.solution import Solution
from rkhs_jax.space.objective import SQUARED


@follow_device
def fit(
    kernel: KernelLike,
    X: InputOrSplit,
    y: TargetsInput,
    *,
    lam: ArrayInput,
    loss: LossLike = SQUARED,
    centers: CentersInput | str = None,
    optimizer: optax.GradientTransformation | None = None,
    sample_weight: ArrayInput | None = None,
    outputs: int | None = None,
    intercept: bool = False,
    null_space: BasisFunction | None = None,
    init: Solution | None = None,
    precision: str = "auto",
    tol: Scalar | None = None,
    max_steps: int | jax.Array | None = None,
    key: KeyOrSeed = None,
    throw: bool = True,
    mesh: DeviceMesh | None = None,
) -> Solution:
    """Minimize Σ sample_weight[i] · loss(f(X[i]), y[i]) + lam ‖f‖² over the kernel's RKHS.

    Args:
        kernel: A kernel, or any function of two points.
        X: The points, with shape (n, d). Shape (n,) means n scalar points.
        y: The targets, with shape (n,) or (n, c), which is then the shape of f's values at X; or a
            tuple or dict of arrays with n rows each.
        lam: The regularization weight λ. The loss is a sum, so this is scikit-learn's `alpha`.
        loss: One of `rk.losses`, or any differentiable `loss(prediction, target)` of one sample.
        centers: None for the exact minimizer, a number of centers to select, their points with
            shape (m, d), or "auto" for the fewest that predict as well as the exact minimizer.
        optimizer: An optax optimizer, which replaces the default Newton steps.
        sample_weight: Shape (n,). Weight 2 is equivalent to repeating a row. Weight 0 excludes a
            row, even if it contains NaN.
        outputs: The number of outputs of f, where the shape of y does not determine it.
        intercept: Whether to add an unpenalized constant.
        null_space: A function from a point to a vector of unpenalized basis values.
        init: A solution to warm-start from, fitted on the same rows or on others.
        precision: "auto", "float32" or "float64".
        tol: The error allowed in the fitted values, relative to their standard deviation.
            By default 2e-3, or 1e-6 for float64 inputs under `jax_enable_x64`. For a non-smooth
            loss, the fraction by which the objective may exceed its minimum: by default 1e-3.
        max_steps: The step limit. By default 300, or 20,000 with `optimizer` or a non-smooth loss.
        key: A JAX random key or an integer seed, for the selection of centers.
        throw: Whether a failure raises an error. Under `jit` it gives NaN weights instead. If
            false, the last iterate is returned.
        mesh: The device mesh over which to shard the rows. By default, the mesh of X.

    Returns:
        A `Solution`, with the minimizer and the solver's status.

    Raises:
        ValueError: If an argument is invalid.
        ConvergenceError: If the solver did not reach `tol`. The message names a remedy.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> y = np.sin(6 * X[:, 0])
        >>> solution = rk.fit(rk.kernels.Gaussian(0.3), X, y, lam=0.1)
        >>> bool(solution.converged), solution.predict(X).shape
        (True, (20,))
    """
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise ValueError(
            "optimizer must be an optax GradientTransformation, such as optax.adam(0.05), not "
            f"{optimizer!r}."
        )

    def solve_on_mesh(
        mesh: DeviceMesh | None,
        data: TrainingData,
        kernel: KernelLike,
        centers: CentersInput,
        problem_arguments: ProblemArguments,
        solver_arguments: SolverArguments,
    ) -> Solution:
        request = FitRequest(
            kernel, data, problem_arguments, solver_arguments, optimizer, precision, throw, mesh
        )
        if isinstance(centers, str) and centers == "auto":
            return request.solve_with_auto_centers()
        return request.solve(centers).solution

    problem_arguments: ProblemArguments = {
        "lam": lam,
        "loss": as_loss(loss),
        "outputs": outputs,
        "intercept": intercept,
        "null_space": null_space,
    }
    solver_arguments: SolverArguments = {
        "init": init,
        "tol": tol,
        "max_steps": max_steps,
        "key": key,
    }
    data = TrainingData(X, y, sample_weight)
    return run_on_mesh(
        solve_on_mesh,
        mesh,
        data,
        kernel,
        centers,
        problem_arguments,
        solver_arguments,
        by_row=False,
    )
