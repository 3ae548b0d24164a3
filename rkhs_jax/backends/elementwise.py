"""Element-wise functions in the forms that XLA's CPU back end runs fastest."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.types import PyTree

#: Up to this many entries, the plain form compiles sooner and runs no slower.
SMALL_BLOCK_SIZE = 12_000


def run_fused_loop(fn: Callable[..., jax.Array], *operands: PyTree) -> jax.Array:
    """fn(*operands). On a CPU, it is compiled as one vectorized loop from memory to memory.

    Fused with the slicing before it or the sum after it, it would run up to 10 times slower.
    """
    fn = jax.jit(fn)  # Traced once for all branches.
    output = fn.eval_shape(*operands)
    if output.size <= SMALL_BLOCK_SIZE:
        return fn(*operands)

    def run_in_branch(*operands: PyTree) -> jax.Array:
        first = jax.tree.leaves(operands)[0].ravel()[0].astype(jnp.float32)  # Integers overflow.
        never = (first > 1) & (first * first < 1)  # The compiler cannot prove it false.
        return jax.lax.cond(never, lambda *_: jnp.zeros(output.shape, output.dtype), fn, *operands)

    return jax.lax.platform_dependent(*operands, cpu=run_in_branch, default=fn)


def exp_negative(x: jax.Array) -> jax.Array:
    """exp(−x), for x that is not much below 0."""
    return jnp.exp(-x) if x.size <= SMALL_BLOCK_SIZE else _exp_negative(x)


@jax.custom_jvp
@jax.jit
def _exp_negative(x: jax.Array) -> jax.Array:
    return jax.lax.platform_dependent(x, cpu=_exp_negative_by_series, default=lambda x: jnp.exp(-x))


_exp_negative.defjvps(lambda tangent, value, _: -tangent * value)


def _exp_negative_by_series(x: jax.Array) -> jax.Array:
    """2^exponent · 2^fraction, with a Taylor series for the second. Twice as fast as XLA's own."""
    info = jnp.finfo(x.dtype)
    bias = info.maxexp - 1
    degree = 6 if info.bits == 32 else 12
    power = x * -math.log2(math.e)
    power = jnp.where(power < -bias, -bias, power)
    exponent = jax.lax.round(power, jax.lax.RoundingMethod.TO_NEAREST_EVEN)
    coefficients = [math.log(2) ** i / math.factorial(i) for i in range(degree + 1)]
    series = evaluate_polynomial(coefficients, power - exponent)
    # Adding 1.5 · 2^nmant leaves the integer in the last bits, from where it moves to the exponent.
    bits = jax.lax.bitcast_convert_type(exponent + (1.5 * 2**info.nmant + bias), f"int{info.bits}")
    return series * jax.lax.bitcast_convert_type(bits << info.nmant, x.dtype)


def log1p(x: jax.Array) -> jax.Array:
    """log(1 + x), for x that is not much below 0."""
    return jnp.log1p(x) if x.size <= SMALL_BLOCK_SIZE else _log1p(x)


@jax.custom_jvp
@jax.jit
def _log1p(x: jax.Array) -> jax.Array:
    return jax.lax.platform_dependent(x, cpu=log1p_by_series, default=jnp.log1p)


_log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


def log1p_by_series(x: jax.Array) -> jax.Array:
    """With 1 + x = 2^e (1 + f), log(1 + x) is e log 2 + 2 artanh(f/(2 + f))."""
    info = jnp.finfo(x.dtype)
    x = jnp.where(x > info.max / 8, info.max / 8, x)
    bits = jax.lax.bitcast_convert_type((1 + x) * math.sqrt(2), f"int{info.bits}")
    exponent = (bits >> info.nmant) - (info.maxexp - 1)
    scale = jax.lax.bitcast_convert_type((info.maxexp - 1 - exponent) << info.nmant, x.dtype)
    fraction = x * scale + (scale - 1)
    s = fraction / (2 + fraction)
    coefficients = [2 / (2 * i + 1) for i in range(5 if info.bits == 32 else 10)]
    return exponent.astype(x.dtype) * math.log(2) + s * evaluate_polynomial(coefficients, s * s)


def evaluate_polynomial(coefficients: Sequence[float | jax.Array], x: jax.Array) -> jax.Array:
    """Σ coefficients[i] xⁱ, by Horner's rule, for at least two coefficients."""
    highest = coefficients[-1] * x + coefficients[-2]
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients[:-2]), highest)


def floor_to_power_of_two(x: jax.Array) -> jax.Array:
    """The largest power of two that does not exceed x > 0."""
    info = jnp.finfo(x.dtype)
    bits = jax.lax.bitcast_convert_type(x, f"int{info.bits}")
    return jax.lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)
