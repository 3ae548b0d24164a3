"""The Matérn function of any smoothness ν, as a function of the squared distance r².

With a² = 2ν r² = 4s, it is 2^(1−ν) a^ν K_ν(a)/Γ(ν) = I(ν, s)/Γ(ν), where

    I(μ, s) = ∫ t^(μ−1) exp(−t − s/t) dt.

Since ∂I(μ, s)/∂s = −I(μ − 1, s), each derivative is a function of the same family, and no JVP rule
divides by the distance. A derivative that is infinite at r = 0 is defined as 0 there.
"""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.pytree import is_concrete_array
from rkhs_jax._runtime.types import Scalar
from rkhs_jax.backends.elementwise import evaluate_polynomial, exp_negative

_MAX_CLOSED_FORM_NU = 11  # Above this ν, the polynomial of a half-integer would overflow float32.
_MIN_GAUSSIAN_NU = 1e12  # From this ν on, the function is within 1e-12 of the Gaussian.
_MIN_EXPONENT = -126  # The lookup table starts at r² = 2^_MIN_EXPONENT.
_SEGMENT_BITS = 4  # Each octave of r² is split into 2^_SEGMENT_BITS segments.
_COEFFICIENT_COUNTS = {32: 4, 64: 8}  # Of each segment's polynomial, by the dtype's bit width.


def validate_nu(nu: Scalar) -> float:
    """Return `nu` as a float, or raise if it is not a concrete positive scalar."""
    if is_concrete_array(nu) and np.size(nu) == 1:
        nu = np.asarray(nu).item()
    if not isinstance(nu, numbers.Real) or not float(nu) > 0:
        raise ValueError(f"nu must be a positive scalar that is not traced, but is {nu!r}.")
    return float(nu)


def evaluate_matern(nu: float, r2: jax.Array) -> jax.Array:
    """Evaluate the Matérn function of smoothness `nu` at the squared distances `r2`."""
    if nu >= _MIN_GAUSSIAN_NU:
        return exp_negative(0.5 * r2)
    if nu % 1 == 0.5 and nu < _MAX_CLOSED_FORM_NU:
        return _evaluate_half_integer(int(nu), 2 * nu * r2)
    return _evaluate_from_table(nu, 0, r2)


def _evaluate_half_integer(p: int, a2: jax.Array) -> jax.Array:
    """Evaluate the closed form for ν = p + ½: exp(−a) times a polynomial of degree p in a."""
    if p:
        return _evaluate_exp_polynomial(p, a2)
    is_zero = a2 <= 0
    return jnp.where(is_zero, 1, exp_negative(jnp.sqrt(jnp.where(is_zero, 1, a2))))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evaluate_exp_polynomial(p: int, a2: jax.Array) -> jax.Array:
    """Evaluate the case p ≥ 1 of `_evaluate_half_integer`."""
    a = jnp.sqrt(jnp.where(a2 > 1e6, 1e6, jnp.abs(a2)))
    coefficients = [2**i * math.comb(p, i) / math.perm(2 * p, i) for i in range(p + 1)]
    return evaluate_polynomial(coefficients, a) * exp_negative(a)


@_evaluate_exp_polynomial.defjvp
def _evaluate_exp_polynomial_jvp(
    p: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (a2,) = primals
    (a2_tangent,) = tangents
    value = _evaluate_exp_polynomial(p, a2)
    derivative = _evaluate_half_integer(p - 1, a2) / (2 - 4 * p)
    return value, a2_tangent * derivative


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _evaluate_from_table(nu: float, order: int, r2: jax.Array) -> jax.Array:
    """Evaluate the magnitude of the derivative of this `order` with respect to r².

    The exponent and the leading mantissa bits of `r2` index a segment of the lookup table. The
    remaining bits, mapped to [−1, 1), are the argument of that segment's polynomial.
    """
    info = jnp.finfo(r2.dtype)
    table = _build_table(nu, order, info.bits)
    offset_bits = info.nmant - _SEGMENT_BITS
    first_segment = (info.maxexp - 1 + _MIN_EXPONENT) << _SEGMENT_BITS
    bits = jax.lax.bitcast_convert_type(r2, f"int{info.bits}")
    segment = (bits >> offset_bits).astype(jnp.int32) - first_segment
    segment = jnp.clip(segment, 0, table.shape[1] - 1)
    offset = (bits & (2**offset_bits - 1)).astype(r2.dtype) * 2.0 ** (1 - offset_bits) - 1
    coefficients = [jnp.asarray(row).at[segment].get(mode="promise_in_bounds") for row in table]
    value_at_zero = math.exp(_compute_log_derivative_at_zero(nu, order)) if nu > order else 0.0
    return jnp.where(
        r2 > 0,
        exp_negative(evaluate_polynomial(coefficients, offset)),
        jnp.where(r2 <= 0, value_at_zero, r2),  # Propagates NaN.
    )


@_evaluate_from_table.defjvp
def _evaluate_from_table_jvp(
    nu: float, order: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (r2,) = primals
    (r2_tangent,) = tangents
    value = _evaluate_from_table(nu, order, r2)
    derivative = -_evaluate_from_table(nu, order + 1, r2)
    return value, r2_tangent * derivative


@functools.lru_cache(maxsize=64)
def _build_table(nu: float, order: int, bit_width: int) -> np.ndarray:
    """Build the polynomial coefficients of −log |derivative| on [−1, 1], one column per segment."""
    segment_count = 2**_SEGMENT_BITS
    coefficient_count = _COEFFICIENT_COUNTS[bit_width]
    max_exponent = min(math.log2(4e3 + 1e6 / nu), 126)  # The function underflows before this r².
    nodes = np.polynomial.chebyshev.chebpts1(coefficient_count)
    mantissas = 1 + (np.arange(segment_count) + (nodes[:, None] + 1) / 2) / segment_count
    log_values = np.hstack(
        [
            _compute_log_derivative(nu, order, mantissas * 2.0**exponent)
            for exponent in range(_MIN_EXPONENT, math.ceil(max_exponent))
        ]
    )
    table = np.linalg.solve(np.vander(nodes, increasing=True), -log_values)
    # A segment that comes close to overflow is replaced by a constant.
    max_log_value = 0.9 * math.log(np.finfo(f"float{bit_width}").max)
    table[:, log_values.max(0) > max_log_value] = -max_log_value * np.eye(coefficient_count, 1)
    return table.astype(f"float{bit_width}")


def _compute_log_derivative_at_zero(nu: float, order: int) -> float:
    return sum(math.log(nu / (2 * (nu - j))) for j in range(1, order + 1))


def _compute_log_derivative(nu: float, order: int, r2: np.ndarray) -> np.ndarray:
    """Compute log((ν/2)^order I(ν − order, s)/Γ(ν)). The integrand peaks at t = p, with s = pq."""
    mu = nu - order
    s = nu * r2 / 2
    larger_root = (abs(mu) + np.sqrt(mu * mu + 4 * s)) / 2
    smaller_root = s / larger_root
    p = larger_root if mu > 0 else smaller_root
    q = smaller_root if mu > 0 else larger_root
    width = _compute_peak_width(p, q)
    if mu < 10:
        log_peak = mu * np.log(p) - p - q
        return order * math.log(nu / 2) - math.lgamma(nu) + log_peak + np.log(width)
    # Computed relative to s = 0, which avoids cancellation between terms as large as log Γ(ν).
    width_ratio = width / _compute_peak_width(np.array(mu), np.array(0.0))
    log_at_zero = _compute_log_derivative_at_zero(nu, order)
    return log_at_zero + mu * np.log1p(q / mu) - 2 * q + np.log(width_ratio)


def _compute_peak_width(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Compute I divided by the peak of its integrand, by the trapezoid rule in u = log(t/p)."""

    def compute_log_decay(u: np.ndarray) -> np.ndarray:
        """Compute log(integrand at the peak / integrand at u)."""
        return p[..., None] * (np.expm1(u) - u) + q[..., None] * (np.expm1(-u) + u)

    # All values of r² lie within one octave, so they share one quadrature grid.
    step = min(0.2, 0.4 / math.sqrt(np.max(p + q)))
    candidate_limits = np.minimum(step * 1.3 ** np.arange(32), 300)

    def find_limit(sign: int) -> float:
        """Find the first candidate at which every integrand has decayed by a factor of exp(38)."""
        log_decay = compute_log_decay(sign * candidate_limits).reshape(-1, len(candidate_limits))
        return candidate_limits[(log_decay.min(0) < 38)[:-1].sum()]

    grid = step * np.arange(-find_limit(-1) // step, find_limit(1) // step + 1)
    return step * np.exp(-compute_log_decay(grid)).sum(-1)
