"""The JAX APIs without a stability guarantee: tracers, jaxprs, primitives and MLIR lowering.

Other modules import these from here. tests/test_jax_internals.py tests each assumption about them.
"""

import functools
import importlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray, Tracer, eval_jaxpr
from jax.extend.core import (
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    check_jaxpr,
    find_top_trace,
    jaxprs_in_params,
)
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.interpreters.ad import UndefinedPrimal, instantiate_zeros, is_undefined_primal
from jax.interpreters.ad import Zero as ZeroTangent
from jax.interpreters.batching import bdim_at_front as move_batch_axis_to_front
from jax.interpreters.mlir import LoweringRuleContext
from jax.interpreters.mlir import lower_fun as lower_function
from jax.tree_util import PyTreeDef

__all__ = [
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "LoweringRuleContext",
    "MlirValue",
    "Primitive",
    "ShapedArray",
    "TraceResult",
    "Tracer",
    "UndefinedPrimal",
    "Var",
    "ZeroTangent",
    "allows_device_kernels",
    "compute_jaxpr_key",
    "convert_dimension_variables_to_int64",
    "create_zero_tangent",
    "define_primitive",
    "eval_jaxpr",
    "get_aval",
    "get_constant_avals",
    "get_output_aval",
    "import_pallas",
    "instantiate_zeros",
    "is_undefined_primal",
    "is_untransformed",
    "iterate_compared_literals",
    "jaxprs_in_params",
    "lower_function",
    "move_batch_axis_to_front",
    "promote_float32_literals",
    "trace_to_jaxpr",
    "unwrap_tracer",
]

MlirValue = ir.Value

_COMPARISON_PRIMITIVES = {"eq", "ne", "lt", "le", "gt", "ge"}
# The equation parameters that hold the rules of `jax.custom_jvp` and `jax.custom_vjp`.
_DERIVATIVE_RULE_PARAMETERS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
# From the platform names of lowering rules to those of `jax.default_backend()`.
_BACKEND_BY_LOWERING_PLATFORM = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu"}


# Tracers


def is_untransformed() -> bool:
    """Whether no JAX transformation is active, in which case no value is a tracer."""
    return type(find_top_trace(())).__name__ == "EvalTrace"


def unwrap_tracer(value: object) -> Any:
    """The concrete value of a tracer, or None if it is abstract. Other values are unchanged."""
    while isinstance(value, Tracer):
        value = value.to_concrete_value()
    return value


# Jaxprs


class TraceResult(NamedTuple):
    jaxpr: Jaxpr  # It holds no values for its constant variables.
    constants: list[jax.Array | np.ndarray]
    output_treedef: PyTreeDef


def trace_to_jaxpr(fn: Callable[..., object], *args: object) -> TraceResult:
    """Trace fn(*args), and separate the jaxpr from the arrays that `fn` closes over."""
    jaxpr, output = jax.make_jaxpr(fn, return_shape=True)(*args)
    constants = [c if isinstance(c, jax.Array) else np.asarray(c) for c in jaxpr.consts]
    # A jaxpr that kept JAX's float32 copy of a host array alive would leak it into later traces.
    jaxpr = jaxpr.with_consts([None] * len(constants))
    return TraceResult(jaxpr, constants, jax.tree.structure(output))


def get_output_aval(jaxpr: Jaxpr) -> ShapedArray:
    """The shape and dtype of the first output."""
    return get_aval(jaxpr.outvars[0])


def get_constant_avals(jaxpr: Jaxpr) -> list[ShapedArray]:
    """The shape and dtype of each closed-over constant."""
    return list(map(get_aval, jaxpr.constvars))


def get_aval(atom: Var | Literal) -> ShapedArray:
    return atom.aval  # type: ignore[return-value]


def iterate_compared_literals(jaxpr: Jaxpr) -> Iterator[float]:
    """The float64 literals that are compared, or passed to a sub-jaxpr that might compare them."""
    for equation in jaxpr.eqns:
        subjaxprs = list(jaxprs_in_params(equation.params))
        for subjaxpr in subjaxprs:
            yield from iterate_compared_literals(subjaxpr)
        if subjaxprs or equation.primitive.name in _COMPARISON_PRIMITIVES:
            for atom in equation.invars:
                if isinstance(atom, Literal) and np.asarray(atom.val).dtype == np.float64:
                    yield from np.ravel(atom.val)[:1].tolist()


def promote_float32_literals(jaxpr: Jaxpr, constants: Iterable[object]) -> Jaxpr:
    """Cast to float64 the float32 literals that leaked into a float64 trace.

    While JAX's cached float32 copy of a host array is alive, float64 traces use it without a cast.

    Raises:
        TypeError: If such a copy is among the `constants`, and makes the jaxpr ill-typed.
    """
    jaxpr = jaxpr.replace(eqns=list(map(_promote_operands, jaxpr.eqns)))
    if any(isinstance(c, np.ndarray) and c.dtype == np.float32 for c in constants):
        with jax.enable_x64(True):
            check_jaxpr(jaxpr)
    return jaxpr


def _promote_operands(equation: JaxprEqn) -> JaxprEqn:
    """Promote the float32 literals of an equation that has no other float32 value."""
    subjaxpr_inputs = [var for inner in jaxprs_in_params(equation.params) for var in inner.invars]
    variables = [atom for atom in equation.invars if not isinstance(atom, Literal)]
    if not any(map(_is_float32, equation.invars)) or any(
        map(_is_float32, [*subjaxpr_inputs, *variables, *equation.outvars])
    ):
        return equation
    operands = [
        _promote_literal(atom) if isinstance(atom, Literal) and _is_float32(atom) else atom
        for atom in equation.invars
    ]
    return equation.replace(invars=operands)


def _promote_literal(literal: Literal) -> Literal:
    value = np.asarray(literal.val, np.float64)[()]
    return Literal(value, literal.aval.update(dtype=np.dtype(np.float64)))


def _is_float32(atom: Var | Literal) -> bool:
    return getattr(atom.aval, "dtype", None) == np.float32


def compute_jaxpr_key(jaxpr: Jaxpr) -> Hashable:
    """A cache key that is equal for jaxprs with the same equations, up to variable names.

    `str(jaxpr)` is not such a key, because it omits the constants of sub-jaxprs.
    """
    variable_indices: dict[Var, int] = {}

    def compute_atom_key(atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return _compute_value_key(np.asarray(atom.val))
        return variable_indices.setdefault(atom, len(variable_indices)), atom.aval

    inputs = tuple(map(compute_atom_key, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (
            equation.primitive,
            _compute_value_key(equation.params),
            *map(compute_atom_key, [*equation.invars, *equation.outvars]),
        )
        for equation in jaxpr.eqns
    )
    return inputs, equations, tuple(map(compute_atom_key, jaxpr.outvars))


def _compute_value_key(value: object) -> Hashable:
    """A cache key for a literal or for an equation's parameters."""
    if isinstance(value, Jaxpr):
        return compute_jaxpr_key(value), _compute_value_key([*value.consts])
    if isinstance(value, dict):
        # Each trace wraps custom derivative rules in new objects, so only the primal jaxpr counts.
        return tuple(
            (name, _compute_value_key(item))
            for name, item in value.items()
            if name not in _DERIVATIVE_RULE_PARAMETERS
        )
    if isinstance(value, list | tuple):
        return tuple(map(_compute_value_key, value))
    if hasattr(value, "__array__") and not isinstance(value, Tracer):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return value if isinstance(value, Hashable) else id(value)


# Primitives


def define_primitive(
    name: str,
    *,
    implementation: Callable[..., Sequence[jax.Array]],
    abstract_eval_rule: Callable[..., Sequence[ShapedArray]],
    lowering_rule: Callable[..., Sequence[MlirValue]],
    batching_rule: Callable[..., object],
    jvp_rule: Callable[..., object],
    transpose_rule: Callable[..., object],
) -> Primitive:
    """Create a primitive with multiple results, and register its rules.

    `lowering_rule` takes an extra first argument, the target platform: "cpu", "gpu" or "other".
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(implementation)
    primitive.def_abstract_eval(abstract_eval_rule)
    mlir.register_lowering(primitive, functools.partial(lowering_rule, "other"))
    for platform, backend in _BACKEND_BY_LOWERING_PLATFORM.items():
        rule = functools.partial(lowering_rule, backend)
        mlir.register_lowering(primitive, rule, platform=platform)
    batching.primitive_batchers[primitive] = batching_rule
    ad.primitive_jvps[primitive] = jvp_rule
    ad.primitive_transposes[primitive] = transpose_rule
    return primitive


def create_zero_tangent(primal: jax.Array) -> ZeroTangent:
    return ZeroTangent(jax.typeof(primal).to_tangent_aval())


def convert_dimension_variables_to_int64(context: LoweringRuleContext) -> LoweringRuleContext:
    """The lowering context for use under `jax.enable_x64` inside a float32 program.

    `jax.export` passes symbolic dimensions and the platform index to every function, as int64 under
    `jax.enable_x64`. Functions lowered with and without it are therefore not interchangeable, so
    the result has its own lowering caches. Without symbolic dimensions, `context` is unchanged.
    """
    if not context.dim_var_values:
        return context
    int64 = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
    return context.replace(
        module_context=context.module_context.replace(
            lowering_cache={}, cached_primitive_lowerings={}
        ),
        dim_var_values=[stablehlo.convert(int64, value) for value in context.dim_var_values],
    )


def allows_device_kernels(context: LoweringRuleContext) -> bool:
    """Whether the program may hold a kernel for one card, which XLA cannot partition or export."""
    module = context.module_context
    if module.lowering_parameters.for_export:
        return False
    axes: Any = module.axis_context
    if hasattr(axes, "manual_axes"):  # Inside `shard_map`.
        return set(axes.manual_axes) == set(axes.mesh.axis_names)
    return axes.num_devices == 1


def import_pallas() -> tuple[ModuleType, ModuleType]:
    """Pallas and its Mosaic GPU back end."""
    name = "jax.pallas" if jax.__version_info__ >= (0, 12) else "jax.experimental.pallas"
    return importlib.import_module(name), importlib.import_module(f"{name}.mosaic_gpu")
