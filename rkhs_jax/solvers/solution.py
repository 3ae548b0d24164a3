"""The result of a fit."""

from typing import Any, override

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.jax_internals import Tracer
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.pytree import Pytree, format_count, format_fields, is_concrete_array, static
from rkhs_jax._runtime.status import Status, StatusCode
from rkhs_jax._runtime.types import DeviceMesh
from rkhs_jax.data.points import InputOrSplit
from rkhs_jax.space.evaluation import evaluate_function
from rkhs_jax.space.function import Function, format_summary
from rkhs_jax.space.null_space import NullPart


class Choice(Pytree):
    """The result of `centers="auto"`.

    Attributes:
        centers: The selected number of centers, or None for the exact fit on all points.
        tried: The center counts that were fitted, in order.
    """

    centers: int | None = static()
    tried: tuple[int, ...] = static()

    @override
    def __repr__(self) -> str:
        chosen = "all points" if self.centers is None else f"{self.centers:,} centers"
        return chosen + (f" (tried {', '.join(map(str, self.tried))})" if self.tried else "")


class Solution(Pytree):
    """The minimizer that `fit` returns, with the solver's diagnostics.

    The fitted model is the sum of `function` and `null`, which `predict` evaluates.

    Attributes:
        function: The component in the RKHS.
        null: The unpenalized component, or None. See `intercept` and `null_coefficients`.
        objective: The value of the objective.
        status: The reason why the solver terminated.
        steps: The number of optimizer steps.
        error: An estimate of the error in the fitted values, relative to their standard deviation.
        choice: The result of `centers="auto"`, or None.
        lam: The regularization weight λ.
        history: `error` at the solver's first 63 checks and at its last, padded with NaN.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> y = np.sin(6 * X[:, 0])
        >>> solution = rk.fit(rk.kernels.Gaussian(0.3), X, y, lam=0.1)
        >>> solution.function.weights.shape, float(solution.intercept)
        ((20,), 0.0)
    """

    function: Function
    null: NullPart | None
    objective: jax.Array
    status: Status
    steps: jax.Array
    error: jax.Array
    choice: Choice | None = None
    lam: Any = None
    history: jax.Array | None = None

    @follow_device
    def predict(self, X: InputOrSplit, *, mesh: DeviceMesh | None = None) -> jax.Array:
        """Evaluate the fitted model, including its unpenalized component.

        Args:
            X: One point, or a batch with shape (n, d).
            mesh: The device mesh over which to shard the rows. By default, the mesh of X.

        Returns:
            The predictions, with shape (n,) or (n, c) for a batch.
        """
        return evaluate_function(self.function, self.null, X, mesh)

    @property
    def converged(self) -> jax.Array:
        """Whether the solver reached its tolerance."""
        return self.status.code == int(StatusCode.CONVERGED)

    @property
    def null_coefficients(self) -> jax.Array | None:
        """The intercept, if any, followed by the coefficients of the `null_space` basis."""
        return None if self.null is None else round_to_float32(self.null.coefficients)

    @property
    def intercept(self) -> jax.Array:
        """The unpenalized constant, or 0 if there is none."""
        batch_ndim = self.objective.ndim  # Leading axes from `vmap` or `scan`.
        if self.null is None or not self.null.space.intercept:
            return jnp.zeros_like(self.function.weights.sum(batch_ndim))
        return jnp.take(round_to_float32(self.null.coefficients), 0, batch_ndim)

    @override
    def __repr__(self) -> str:
        parts = [format_summary(self.function)]
        if self.choice is not None:
            parts.append(f"chose {self.choice}")
        if self.null is not None:
            parts += ["intercept"] * self.null.space.intercept
            parts += ["null space"] * (self.null.space.fn is not None)
        parts += [format_fields(self, "lam", "objective", "error"), self._format_status()]
        return f"Solution({', '.join(parts)})"

    def _format_status(self) -> str:
        """A short form of `status`, without the remedy."""
        if not is_concrete_array(code := self.status.code) or code.dtype.kind not in "iu":
            return "traced" if isinstance(code, Tracer) else "no status"
        if code.ndim:
            converged_count = np.sum(np.asarray(code) == StatusCode.CONVERGED)
            return f"{converged_count:,} of {code.size:,} converged"
        if int(code) != StatusCode.CONVERGED:
            return str(self.status).split(":")[0]
        if not is_concrete_array(self.steps):
            return "converged"
        return f"converged in {format_count(int(self.steps), 'step')}"
