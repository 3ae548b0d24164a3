"""Evaluation of a traced function of scalars on tiles, with operations that Mosaic GPU lowers.

Factors that are equal for all entries are multiplied together before they touch a tile, so that a
Gaussian entry takes one multiplication and one exponential.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.jax_internals import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    get_aval,
    jaxprs_in_params,
)
from rkhs_jax.backends.elementwise import log1p_by_series


class Scaled(NamedTuple):
    """factor · tile, where None stands for 1. Without a tile, it is a scalar."""

    factor: jax.Array | np.ndarray | float | None
    tile: jax.Array | None

    def evaluate(self) -> jax.Array:
        product = _multiply_optional(self.factor, self.tile)
        assert product is not None
        return jnp.asarray(product)


_ONE = Scaled(1.0, None)


def _multiply_optional[T](a: T | None, b: T | None) -> T | None:
    return b if a is None else a if b is None else operator.mul(a, b)


def _multiply(a: Scaled, b: Scaled) -> Scaled:
    return Scaled(_multiply_optional(a.factor, b.factor), _multiply_optional(a.tile, b.tile))


def _select(condition: jax.Array, if_false: jax.Array, if_true: jax.Array) -> jax.Array:
    return jnp.where(condition, if_true, if_false)


_ELEMENTWISE: dict[str, Callable[..., jax.Array]] = {
    "abs": jnp.abs,
    "add": jnp.add,
    "add_any": jnp.add,
    "and": jnp.bitwise_and,
    "div": jnp.divide,
    "eq": jnp.equal,
    "exp2": jnp.exp2,
    "ge": jnp.greater_equal,
    "gt": jnp.greater,
    "le": jnp.less_equal,
    "log1p": log1p_by_series,
    "lt": jnp.less,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "ne": jnp.not_equal,
    "or": jnp.bitwise_or,
    "select_n": _select,
    "sign": jnp.sign,
    "sqrt": jnp.sqrt,
    "square": jnp.square,
    "sub": jnp.subtract,
}
# On one number, these change nothing.
_IDENTITIES = {"broadcast_in_dim", "reduce_sum", "reshape", "reshard", "squeeze", "stop_gradient"}
_CALLS = {"closed_call", "custom_jvp_call", "jit"}
_SPECIAL = {"convert_element_type", "exp", "integer_pow", "mul", "neg"}


def is_supported(jaxpr: Jaxpr) -> bool:
    """Whether `evaluate_on_tiles` can run this program."""
    known = _ELEMENTWISE.keys() | _IDENTITIES | _CALLS | _SPECIAL
    return all(
        equation.primitive.name in known
        and (equation.primitive.name != "select_n" or len(equation.invars) == 3)
        and all(get_aval(var).size == 1 for var in (*equation.invars, *equation.outvars))
        and all(map(is_supported, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def evaluate_on_tiles(jaxpr: Jaxpr, arguments: Sequence[Scaled]) -> list[Scaled]:
    """The results of `jaxpr` for each entry of the tiles among its arguments."""
    constants = [Scaled(np.reshape(constant, ()), None) for constant in jaxpr.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(var: Var | Literal) -> Scaled:
        return Scaled(var.val, None) if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if equation.primitive.name in _CALLS:
            callee = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            values.update(zip(equation.outvars, evaluate_on_tiles(callee, operands), strict=True))
        else:
            values[equation.outvars[0]] = _evaluate_equation(equation, operands)
    return list(map(read, jaxpr.outvars))


def _evaluate_equation(equation: JaxprEqn, operands: list[Scaled]) -> Scaled:
    name, first = equation.primitive.name, operands[0]
    if name in _IDENTITIES:
        return first
    match name:
        case "mul":
            return _multiply(*operands)
        case "neg":
            return _multiply(first, Scaled(-1.0, None))
        case "div" if operands[1].tile is None:
            return _multiply(first, Scaled(1 / operands[1].evaluate(), None))
        case "exp":
            return _apply(jnp.exp2, [_multiply(first, Scaled(math.log2(math.e), None))])
        case "integer_pow":
            exponent = equation.params["y"]
            power = functools.reduce(
                _multiply, [_apply(jnp.asarray, operands)] * abs(exponent), _ONE
            )
            return power if exponent >= 0 else _apply(lambda x: 1 / x, [power])
        case "convert_element_type":
            dtype = equation.params["new_dtype"]
            if get_aval(equation.invars[0]).dtype == dtype:
                return first
            return _apply(lambda x: jnp.asarray(x, dtype), operands)
    return _apply(_ELEMENTWISE[name], operands)


def _apply(fn: Callable[..., jax.Array], operands: list[Scaled]) -> Scaled:
    result = fn(*(operand.evaluate() for operand in operands))
    return Scaled(None, result) if result.ndim else Scaled(result, None)
