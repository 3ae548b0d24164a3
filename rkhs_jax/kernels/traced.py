"""Block evaluation of any function of two points, at nearly the speed of a built-in kernel.

Under `vmap`, a sum over features such as Σ (x − z)² materializes its terms for all pairs, which is
ten times slower than accumulating them. So the function is traced to a jaxpr, each sum of
element-wise terms is computed by `prepare_feature_sum`, and only the remainder runs under `vmap`.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.jax_internals import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    get_aval,
    jaxprs_in_params,
)
from rkhs_jax.backends.pairs import Pairs, combine_pairs
from rkhs_jax.kernels.distances import prepare_feature_sum

type _Atom = Var | Literal
type _Environment = dict[Var, jax.Array]

_ELEMENTWISE_PRIMITIVES = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "min", "max", "select_n"),
    *("square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tanh", "logistic", "erf", "convert_element_type"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
}


def prepare_traced_pairs(
    fn: Callable[[jax.Array, jax.Array], jax.Array], X: jax.Array, Z: jax.Array
) -> Pairs:
    """Prepare the block evaluation of `fn(x, z)` for the rows x of X and z of Z."""
    program = _Program(fn, X.max(0), Z.max(0))  # Only the shape and dtype of each point matter.
    # With effects, such as writes to a `jax.Ref`, no equation can be evaluated in isolation.
    has_effects = any(equation.effects for equation in program.equations)
    feature_sums = {
        equation.outvars[0]: feature_sum
        for equation in ([] if has_effects else program.equations)
        if (feature_sum := program.extract_feature_sum(equation, X, Z)) is not None
    }

    def evaluate_remainder(x: jax.Array, z: jax.Array, *totals: jax.Array) -> jax.Array:
        environment = {program.x: x, program.z: z, **dict(zip(feature_sums, totals, strict=True))}
        return program.evaluate_outputs([program.output], environment)[0]

    sum_axes = (0,) * len(feature_sums)
    evaluate_row = jax.vmap(evaluate_remainder, (None, 0, *sum_axes))
    evaluate_block = jax.vmap(evaluate_row, (0, None, *sum_axes))
    pairs = combine_pairs(
        lambda points, *totals: evaluate_block(*points, *totals),
        Pairs(X, Z, lambda x, z: (x, z), is_fused=True),
        *feature_sums.values(),
    )
    remaining_equations = [
        equation
        for equation in _find_live_equations(program.equations, [program.output], feature_sums)
        if program.depends_on_both_points(equation)
    ]
    fused = pairs.is_fused and all(map(_is_elementwise, remaining_equations))
    width = max(_iterate_output_sizes(remaining_equations), default=1)
    return dataclasses.replace(pairs, values_per_pair=width, is_fused=fused)


class _Program:
    """The jaxpr of a function of x and z, in which any subset of variables can be evaluated."""

    def __init__(
        self, fn: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, z: jax.Array
    ) -> None:
        nested = jax.make_jaxpr(fn)(x, z)
        inlined = jax.make_jaxpr(functools.partial(_evaluate_jaxpr, nested))(x, z)
        self.equations: list[JaxprEqn] = inlined.jaxpr.eqns
        self.x, self.z = inlined.jaxpr.invars
        self.output: _Atom = inlined.jaxpr.outvars[0]
        self.constants = dict(zip(inlined.jaxpr.constvars, inlined.consts, strict=True))
        # For each variable, the subset of {x, z} that it depends on.
        self.dependencies = {self.x: {self.x}, self.z: {self.z}}
        for equation in self.equations:
            inputs = _get_variables(equation.invars)
            points = {point for var in inputs for point in self.dependencies.get(var, ())}
            self.dependencies.update(dict.fromkeys(equation.outvars, points))

    def depends_on_both_points(self, equation: JaxprEqn) -> bool:
        return any(len(self.dependencies[var]) == 2 for var in equation.outvars)

    def evaluate_outputs(
        self, outputs: Sequence[_Atom], environment: _Environment
    ) -> list[jax.Array]:
        return _evaluate_equations(self.equations, outputs, {**self.constants, **environment})

    def extract_feature_sum(self, equation: JaxprEqn, X: jax.Array, Z: jax.Array) -> Pairs | None:
        """Prepare the output of `equation` as a feature sum, or return None if it is not one.

        A feature sum reduces to a scalar an element-wise function of arrays, each of which depends
        on at most one of the two points.
        """
        factors = equation.invars
        name = equation.primitive.name
        if name not in ("reduce_sum", "dot_general") or not self.depends_on_both_points(equation):
            return None
        shape = get_aval(factors[0]).shape
        output = get_aval(equation.outvars[0])
        if output.shape or (name == "dot_general" and len(shape) != 1):
            return None
        # Arrays of this shape are stored for every point.
        if not 0 < math.prod(shape) <= max(get_aval(self.x).size, 256):
            return None
        pairwise_equations = list(filter(self.depends_on_both_points, self.equations))
        term_equations = _find_live_equations(pairwise_equations, factors, ())
        if name == "dot_general" and not term_equations:  # A matrix product is faster.
            return None
        if not all(map(_is_elementwise, term_equations)):
            return None
        # A scalar `select_n` may have a literal operand, which it would not broadcast to a block.
        if any(map(_is_scalar_select, term_equations)):
            return None
        intermediates = {step.outvars[0] for step in term_equations}
        operands = [*factors, *(atom for step in term_equations for atom in step.invars)]
        inputs = [var for var in _get_variables(operands) if var not in intermediates]
        x_inputs = [var for var in inputs if self.x in self.dependencies.get(var, ())]
        z_inputs = [var for var in inputs if var not in x_inputs]

        def evaluate_per_point(
            outputs: list[Var], point_var: Var, points: jax.Array
        ) -> list[jax.Array]:
            """Evaluate each of `outputs` as a matrix of shape (points, terms)."""
            values = jax.vmap(lambda p: self.evaluate_outputs(outputs, {point_var: p}))(points)
            return [jax.vmap(lambda a: jnp.broadcast_to(a, shape).ravel())(v) for v in values]

        def evaluate_term(x: list[jax.Array], z: list[jax.Array]) -> jax.Array:
            environment = dict(zip(x_inputs + z_inputs, jnp.broadcast_arrays(*x, *z), strict=True))
            values = _evaluate_equations(term_equations, factors, environment)
            return functools.reduce(operator.mul, [value.astype(output.dtype) for value in values])

        rows = evaluate_per_point(x_inputs, self.x, X)
        columns = evaluate_per_point(z_inputs, self.z, Z)
        return prepare_feature_sum(evaluate_term, rows, columns)


def _is_elementwise(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _ELEMENTWISE_PRIMITIVES


def _is_scalar_select(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "select_n" and not get_aval(equation.outvars[0]).shape


def _get_variables(atoms: Iterable[_Atom]) -> list[Var]:
    """Return the distinct variables among `atoms`, in order and without the literals."""
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal)))


def _find_live_equations(
    equations: Sequence[JaxprEqn], outputs: Sequence[_Atom], available: Container[Var]
) -> list[JaxprEqn]:
    """Find the equations that have effects, or that compute `outputs` from `available`."""
    live_variables = set(_get_variables(outputs))
    live_equations = []
    for equation in reversed(equations):
        if equation.effects or any(
            var in live_variables and var not in available for var in equation.outvars
        ):
            live_equations.append(equation)
            live_variables.update(_get_variables(equation.invars))
    return live_equations[::-1]


def _evaluate_equations(
    equations: Sequence[JaxprEqn], outputs: Sequence[_Atom], environment: _Environment
) -> list[jax.Array]:
    """Evaluate `outputs`, inlining each nested `jit`. Intermediates are added to `environment`."""

    def read_atom(atom: _Atom) -> jax.Array:
        return atom.val if isinstance(atom, Literal) else environment[atom]

    for equation in _find_live_equations(equations, outputs, environment):
        primitive = equation.primitive
        operands = map(read_atom, equation.invars)
        if primitive.name == "jit":
            results = _evaluate_jaxpr(equation.params["jaxpr"], *operands)
        else:
            with equation.ctx.manager:
                result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = result if primitive.multiple_results else [result]
        environment.update(zip(equation.outvars, results, strict=True))
    return list(map(read_atom, outputs))


def _evaluate_jaxpr(closed_jaxpr: Jaxpr, *operands: jax.Array) -> list[jax.Array]:
    jaxpr = closed_jaxpr.jaxpr
    variables = [*jaxpr.constvars, *jaxpr.invars]
    environment = dict(zip(variables, [*closed_jaxpr.consts, *operands], strict=True))
    return _evaluate_equations(jaxpr.eqns, jaxpr.outvars, environment)


def _iterate_output_sizes(equations: Iterable[JaxprEqn]) -> Iterator[int]:
    """Yield the size of each array that `equations` compute, including those of nested jaxprs."""
    for equation in equations:
        yield from (getattr(var.aval, "size", 1) for var in equation.outvars)
        for nested in jaxprs_in_params(equation.params):
            yield from _iterate_output_sizes(nested.eqns)
