"""The cubic smoothing spline with a knot at every point, in linear time.

The penalty ∫ f″² couples the two sides of a point only through f and f′ at that point. So the
minimum cost of either side is a quadratic in those two values, and one sweep from each end computes
all these quadratics. The sum of a point's two quadratics gives the fit at that point, and also its
leave-one-out fit.

The rounding error of an expansion in `CubicSpline` grows as the fourth power of the degrees of
freedom. Here the matrices of the quadratics are sums of positive terms, so there is no cancellation
for ties, large gaps or any λ.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import divide_or_zero
from rkhs_jax._runtime.derivatives import Pushforward, call_with_jvp_rule
from rkhs_jax._runtime.pytree import Pytree


class QuadraticCost(NamedTuple):
    """The cost sᵀAs − 2bᵀs of one side of a point, where s holds f and its slope toward that side.

    det A and g = adj(A) b are part of the state, because computing them from A and b would cause
    cancellation.
    """

    a11: jax.Array
    a12: jax.Array
    a22: jax.Array
    det: jax.Array
    b1: jax.Array
    b2: jax.Array
    g1: jax.Array
    g2: jax.Array

    def add_observation(self, weight: jax.Array, weighted_target: jax.Array) -> "QuadraticCost":
        """Add weight · (f − y)², where `weighted_target` is weight · y."""
        return self._replace(
            a11=self.a11 + weight,
            det=self.det + weight * self.a22,
            b1=self.b1 + weighted_target,
            g1=self.g1 + weighted_target * self.a22,
            g2=self.g2 + weight * self.b2 - weighted_target * self.a12,
        )

    def propagate_over_gap(self, h: jax.Array, lam: jax.Array) -> "QuadraticCost":
        """Return the cost as a function of s at distance `h`, minimizing λ ∫ f″² over the gap."""
        a11, a12, a22, det, b1, b2, g1, g2 = self
        q1 = h / lam
        q2 = q1 * h / 2
        q3 = q1 * h * h / 3
        normalizer = 1 / (1 + a11 * q3 + 2 * a12 * q2 + a22 * q1 + det * q1 * q3 / 4)
        g1 = g1 - h * g2
        unnormalized = QuadraticCost(
            a11=a11 + det * q1,
            a12=a12 + h * a11 + det * q2,
            a22=a22 + h * (2 * a12 + h * a11) + det * q3,
            det=det,
            b1=b1 + q1 * g1 + q2 * g2,
            b2=b2 + h * b1 + q2 * g1 + q3 * g2,
            g1=g1,
            g2=g2,
        )
        return QuadraticCost(*(normalizer * field for field in unnormalized))


def sweep_costs(
    gaps: jax.Array, weight: jax.Array, weighted_targets: jax.Array, lam: jax.Array
) -> QuadraticCost:
    """Compute each point's cost of all earlier points. `gaps[i]` leads from point i to i + 1."""
    return QuadraticCost(*_scan_states(jnp.stack([gaps, weight, weighted_targets], 1), lam).T)


def _advance_state(state: jax.Array, row: jax.Array, lam: jax.Array) -> jax.Array:
    """Advance a stacked `QuadraticCost` by one `row` of gap, weight and weighted target."""
    cost = QuadraticCost(*state).add_observation(weight=row[1], weighted_target=row[2])
    return jnp.stack(cost.propagate_over_gap(h=row[0], lam=lam))


class _LinearizedStep(NamedTuple):
    jacobian: jax.Array  # With respect to the state.
    input_tangent: jax.Array  # The tangent of the next state due to the row and λ.


def _scan_states(rows: Float[Array, "n 3"], lam: jax.Array) -> Float[Array, "n 8"]:
    """Return the state before each row."""
    dtype = rows.dtype

    def run_recurrence[T](advance: Callable[[jax.Array, T], jax.Array], inputs: T) -> jax.Array:
        initial = jnp.zeros(8, dtype)
        return jax.lax.scan(lambda state, x: (advance(state, x), state), initial, inputs)[1]

    def compute_states(rows: jax.Array, lam: jax.Array) -> jax.Array:
        return run_recurrence(lambda state, row: _advance_state(state, row, lam), rows)

    def advance_tangent(tangent: jax.Array, step: _LinearizedStep) -> jax.Array:
        return (step.jacobian * tangent).sum(1) + step.input_tangent

    def jvp_rule(
        pushforward: Pushforward, rows: jax.Array, lam: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Use a linear recurrence, whose steps are small enough for XLA to compile as one loop."""
        states = _scan_states(rows, lam)
        jacobians = jax.vmap(jax.jacfwd(_advance_state), (0, 0, None))(states, rows, lam)
        _, input_tangents = pushforward(lambda rows, lam: _advance_state(states.T, rows.T, lam).T)
        return states, run_recurrence(advance_tangent, _LinearizedStep(jacobians, input_tangents))

    return call_with_jvp_rule(compute_states, jvp_rule, rows, lam)


class SmoothingResult(NamedTuple):
    derivatives: Float[Array, "n 3 c"]  # f, f′ and f″ at each point.
    weighted_residuals: Float[Array, "n c"]  # weight · (y − f).
    leverage_complements: Float[Array, "n c"]  # 1 − Sᵢᵢ.
    held_out_values: Float[Array, "n c"]  # f at each point, fitted without that point.


def solve_smoothing(
    x: Float[Array, " n"],
    weight: Float[Array, "n c"],
    weighted_targets: Float[Array, "n c"],
    lam: jax.Array,
) -> SmoothingResult:
    """Minimize Σ weight (f − y)² + λ ∫ f″², for sorted `x` and `weighted_targets` = weight · y."""
    gaps = jnp.diff(x)

    def solve_column(column: tuple[jax.Array, jax.Array]) -> SmoothingResult:
        weight, weighted_targets = column
        left = sweep_costs(jnp.append(gaps, 0), weight, weighted_targets, lam)
        right = sweep_costs(jnp.append(gaps[::-1], 0), weight[::-1], weighted_targets[::-1], lam)
        right = QuadraticCost(*(field[::-1] for field in right))
        # Add the two costs, whose slopes have opposite signs.
        a12 = right.a12 - left.a12
        a22 = right.a22 + left.a22
        b2 = right.b2 - left.b2
        det = left.det + right.det
        det += left.a11 * right.a22 + left.a22 * right.a11 + 2 * left.a12 * right.a12
        g1 = left.g1 + right.g1
        g1 += left.a22 * right.b1 + left.a12 * right.b2 + right.a22 * left.b1 + right.a12 * left.b2
        full_det = det + weight * a22  # With the point's own observation.
        f = (g1 + weighted_targets * a22) / full_det
        slope = (b2 - a12 * f) / a22
        curvature = (right.b2 - right.a12 * f - right.a22 * slope) / lam
        weighted_residuals = (det * weighted_targets - weight * g1) / full_det
        return SmoothingResult(
            derivatives=jnp.stack([f, slope, curvature], 1),
            weighted_residuals=weighted_residuals,
            leverage_complements=det / full_det,
            held_out_values=divide_or_zero(g1, det),
        )

    columns = jax.lax.map(solve_column, (weight.T, weighted_targets.T))
    return SmoothingResult(*(jnp.moveaxis(field, 0, -1) for field in columns))


def compute_roughness(x: Float[Array, " n"], derivatives: Float[Array, "n 3 c"]) -> jax.Array:
    """Compute ∫ f″², where f″ is linear between the knots `x`."""
    a = derivatives[:-1, 2]
    b = derivatives[1:, 2]
    return jnp.sum(jnp.diff(x)[:, None] * (a * a + a * b + b * b)) / 3


class PiecewiseCubic(Pytree):
    """A natural cubic spline in piecewise polynomial form.

    Attributes:
        knots: The sorted knots.
        derivatives: f, f′ and f″ at each knot, with respect to x/`span`.
        span: The unit of length.
    """

    knots: Float[Array, " m"]
    derivatives: Float[Array, "m 3 c"]
    span: jax.Array

    def __call__(self, x: jax.Array) -> Float[Array, "n c"]:
        """Evaluate the spline at the n points `x`."""
        x = x.reshape(-1)
        knots = self.knots
        insertion_index = jnp.searchsorted(knots, x, side="right")
        # Outside the knots, i = j, and the spline is the tangent at that knot.
        i = jnp.maximum(insertion_index - 1, 0)
        j = jnp.minimum(insertion_index, len(knots) - 1)
        t = ((x - knots[i]) / self.span)[:, None]
        h = ((knots[j] - knots[i]) / self.span)[:, None]
        f, slope, curvature = jnp.moveaxis(self.derivatives[i], 1, 0)
        higher_order = (
            curvature / 2 + divide_or_zero(t, h) * (self.derivatives[j, 2] - curvature) / 6
        )
        return f + t * (slope + jnp.where(h > 0, t, 0) * higher_order)
