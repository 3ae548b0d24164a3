"""The JAX primitive that runs a function in float64 inside a float32 program.

Its operands are the float32 parts of the function's arguments. It joins them, computes in float64
and splits the results. Each of its rules enters `jax.enable_x64` again, so it composes with `jit`,
`vmap` and differentiation, which that context manager alone does not.

The primitive has three parameters:
    fn: A function from arrays to a sequence of arrays.
    part_counts: The number of operands that each argument of `fn` is split into.
    platforms: The platforms that compute in float64. All others compute in float32.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rkhs_jax._runtime.arrays import cast_float, is_eager, is_float
from rkhs_jax._runtime.derivatives import restrict_arguments
from rkhs_jax._runtime.device import get_platform
from rkhs_jax._runtime.jax_internals import (
    LoweringRuleContext,
    MlirValue,
    ShapedArray,
    UndefinedPrimal,
    ZeroTangent,
    convert_dimension_variables_to_int64,
    create_zero_tangent,
    define_primitive,
    instantiate_zeros,
    is_undefined_primal,
    lower_function,
    move_batch_axis_to_front,
)
from rkhs_jax._runtime.types import ArrayLeaf

type FlatFunction = Callable[..., Sequence[jax.Array]]


class JitWithCompilerOptions[T]:
    """`jax.jit` with two static arguments, and compiler options on top-level calls.

    JAX rejects compiler options on a nested `jit`.
    """

    def __init__(self, fn: Callable[..., T]) -> None:
        self.nested = jax.jit(fn, static_argnums=(0, 1))
        # XLA defaults to 256-bit vectors; AVX-512 makes kernel tiles a third faster.
        options = {"xla_cpu_prefer_vector_width": 512}
        self.top_level = jax.jit(fn, static_argnums=(0, 1), compiler_options=options)

    def __call__(self, *args: object) -> T:
        return (self.top_level if is_eager(args[2:]) else self.nested)(*args)


def join_parts(parts: Iterable[jax.Array], dtype: DTypeLike) -> jax.Array:
    """The sum of the parts, each cast to `dtype` if it is floating point."""
    return functools.reduce(jnp.add, [cast_float(part, dtype) for part in parts])


def _split_into_parts(value: jax.Array) -> tuple[jax.Array, ...]:
    """(high, low) in float32 for a floating-point value. Any other value has one part."""
    if not is_float(value):
        return (value.astype(np.int32) if value.dtype == np.int64 else value,)
    if value.dtype == np.float32:
        return value, jnp.zeros_like(value)
    # A compiler may elide a cast to float32 and back; it must keep `reduce_precision`.
    high = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=23)
    return high.astype(np.float32), jnp.where(jnp.isinf(high), 0, value - high).astype(np.float32)


def group_parts[T](operands: Iterable[T], part_counts: Iterable[int]) -> list[tuple[T, ...]]:
    """Partition `operands` into consecutive groups of lengths `part_counts`."""
    remaining = iter(operands)
    return [tuple(itertools.islice(remaining, part_count)) for part_count in part_counts]


def bind_float64(
    fn: FlatFunction, platforms: tuple[str, ...], argument_parts: Sequence[Sequence[ArrayLeaf]]
) -> list[tuple[jax.Array, ...]]:
    """Apply the primitive to the parts of each argument, and return the parts of each result."""
    operands = [part for parts in argument_parts for part in parts]
    part_counts = tuple(map(len, argument_parts))
    if is_eager(operands):  # `Primitive.bind` would take longer than a small fit.
        outputs = _evaluate(*operands, fn=fn, part_counts=part_counts, platforms=platforms)
    else:
        outputs = _float64_primitive.bind(
            *map(_as_jax_array, operands), fn=fn, part_counts=part_counts, platforms=platforms
        )
    remaining = iter(outputs)
    return [(part, next(remaining)) if is_float(part) else (part,) for part in remaining]


def _as_jax_array(value: ArrayLeaf) -> jax.Array:
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


@JitWithCompilerOptions
def _run_on_parts(
    call: tuple[FlatFunction, tuple[int, ...]], dtype: DTypeLike, *operands: jax.Array
) -> list[jax.Array]:
    fn, part_counts = call
    results = fn(*(join_parts(parts, dtype) for parts in group_parts(operands, part_counts)))
    return [part for result in results for part in _split_into_parts(jnp.asarray(result))]


class _ComputeMode(NamedTuple):
    dtype: DTypeLike
    create_context: Callable[[], contextlib.AbstractContextManager[object]]


_FLOAT32_MODE = _ComputeMode(np.float32, contextlib.nullcontext)
_FLOAT64_MODE = _ComputeMode(np.float64, functools.partial(jax.enable_x64, True))


def _get_compute_mode(use_float64: bool) -> _ComputeMode:
    return _FLOAT64_MODE if use_float64 else _FLOAT32_MODE


def _evaluate(
    *operands: ArrayLeaf,
    fn: FlatFunction,
    part_counts: tuple[int, ...],
    platforms: tuple[str, ...],
) -> list[jax.Array]:
    mode = _get_compute_mode(get_platform() in platforms)
    with mode.create_context():
        return _run_on_parts((fn, part_counts), mode.dtype, *operands)


def _evaluate_shapes(
    *operands: ShapedArray,
    fn: FlatFunction,
    part_counts: tuple[int, ...],
    platforms: tuple[str, ...],
) -> list[ShapedArray]:
    mode = _get_compute_mode(get_platform() in platforms)
    with mode.create_context():
        results = _run_on_parts.nested.eval_shape((fn, part_counts), mode.dtype, *operands)
    return [ShapedArray(result.shape, result.dtype) for result in results]


def _lower_to_mlir(
    platform: str,
    context: LoweringRuleContext,
    *operands: MlirValue,
    fn: FlatFunction,
    part_counts: tuple[int, ...],
    platforms: tuple[str, ...],
) -> Sequence[MlirValue]:
    mode = _get_compute_mode(platform in platforms)
    with mode.create_context():
        if mode.dtype == np.float64:
            context = convert_dimension_variables_to_int64(context)
        run = functools.partial(_run_on_parts.nested, (fn, part_counts), mode.dtype)
        return lower_function(run)(context, *operands)


@dataclasses.dataclass(frozen=True)
class _BatchedFunction:
    """`fn`, mapped over axis 0 of the arguments where `is_batched` is true."""

    fn: FlatFunction
    is_batched: tuple[bool, ...]

    def __call__(self, *values: jax.Array) -> Sequence[jax.Array]:
        restricted = restrict_arguments(self.fn, values, self.is_batched)
        batched_values = list(itertools.compress(values, self.is_batched))
        # A CPU is faster on chunks of a few dozen small problems, which fit in its cache.
        n = len(batched_values[0])
        chunk_size = max(size for size in range(1, 65) if n % size == 0)
        if n >= 256 and chunk_size >= 16 and get_platform() == "cpu":
            chunks = [x.reshape(n // chunk_size, chunk_size, *x.shape[1:]) for x in batched_values]
            results = jax.lax.map(lambda chunk: jax.vmap(restricted)(*chunk), chunks)
            return [x.reshape(n, *x.shape[2:]) for x in results]
        return jax.vmap(restricted)(*batched_values)


@dataclasses.dataclass(frozen=True)
class _TangentFunction:
    """(primals, tangents of the perturbed primals) -> tangents of the floating-point results."""

    fn: FlatFunction
    is_perturbed: tuple[bool, ...]

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        primals = operands[: len(self.is_perturbed)]
        tangents = operands[len(self.is_perturbed) :]
        restricted = restrict_arguments(self.fn, primals, self.is_perturbed)
        perturbed_primals = tuple(itertools.compress(primals, self.is_perturbed))
        _, result_tangents = jax.jvp(restricted, perturbed_primals, tangents)
        return list(filter(is_float, result_tangents))


@dataclasses.dataclass(frozen=True)
class _TransposedFunction:
    """(nonlinear arguments, cotangents of the results) -> cotangents of the linear arguments."""

    fn: FlatFunction
    linear_shapes: tuple[tuple[int, ...] | None, ...]  # None for each nonlinear argument.

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]:
        is_linear = [shape is not None for shape in self.linear_shapes]
        remaining = iter(operands)
        dtype = operands[-1].dtype
        primals = [
            next(remaining) if shape is None else jnp.zeros(shape, dtype)
            for shape in self.linear_shapes
        ]
        restricted = restrict_arguments(self.fn, primals, is_linear)
        _, pullback = jax.vjp(restricted, *itertools.compress(primals, is_linear))
        return pullback(list(remaining))


def _apply_batching_rule(
    operands: Sequence[jax.Array],
    batch_axes: Sequence[int | None],
    *,
    fn: FlatFunction,
    part_counts: tuple[int, ...],
    platforms: tuple[str, ...],
) -> tuple[list[jax.Array], list[int]]:
    operands_with_axes = list(zip(operands, batch_axes, strict=True))
    batch_size = next(x.shape[axis] for x, axis in operands_with_axes if axis is not None)
    groups = group_parts(operands_with_axes, part_counts)
    is_batched = tuple(any(axis is not None for _, axis in group) for group in groups)
    argument_parts = [
        [move_batch_axis_to_front(x, axis, batch_size) if batched else x for x, axis in group]
        for group, batched in zip(groups, is_batched, strict=True)
    ]
    result_parts = bind_float64(_BatchedFunction(fn, is_batched), platforms, argument_parts)
    results = list(itertools.chain(*result_parts))
    return results, [0] * len(results)


def _apply_jvp_rule(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | ZeroTangent],
    *,
    fn: FlatFunction,
    part_counts: tuple[int, ...],
    platforms: tuple[str, ...],
) -> tuple[list[jax.Array], list[jax.Array | ZeroTangent]]:
    primal_parts = group_parts(primals, part_counts)
    tangent_parts = [
        [tangent for tangent in group if not isinstance(tangent, ZeroTangent)]
        for group in group_parts(tangents, part_counts)
    ]
    tangent_fn = _TangentFunction(fn, tuple(map(bool, tangent_parts)))
    results = list(itertools.chain(*bind_float64(fn, platforms, primal_parts)))
    result_tangents = itertools.chain(
        *bind_float64(tangent_fn, platforms, [*primal_parts, *filter(None, tangent_parts)])
    )
    return results, [
        next(result_tangents) if is_float(result) else create_zero_tangent(result)
        for result in results
    ]


def _apply_transpose_rule(
    cotangents: Sequence[jax.Array | ZeroTangent],
    *operands: jax.Array | UndefinedPrimal,
    fn: FlatFunction,
    part_counts: tuple[int, ...],
    platforms: tuple[str, ...],
) -> list[jax.Array | None]:
    # Splitting and joining are each other's transposes, so cotangents keep their precision too.
    groups: list[tuple[Any, ...]] = group_parts(operands, part_counts)
    linear_parts = [list(filter(is_undefined_primal, group)) for group in groups]
    shapes = tuple(parts[0].aval.shape if parts else None for parts in linear_parts)
    nonlinear_parts = [group for group, shape in zip(groups, shapes, strict=True) if shape is None]
    cotangent_parts = group_parts(map(instantiate_zeros, cotangents), [2] * (len(cotangents) // 2))
    argument_cotangents = iter(
        bind_float64(_TransposedFunction(fn, shapes), platforms, nonlinear_parts + cotangent_parts)
    )
    results = []
    for group, shape in zip(groups, shapes, strict=True):
        parts = iter(() if shape is None else next(argument_cotangents))
        results += [next(parts) if is_undefined_primal(operand) else None for operand in group]
    return results


_float64_primitive = define_primitive(
    "in_float64",
    implementation=_evaluate,
    abstract_eval_rule=_evaluate_shapes,
    lowering_rule=_lower_to_mlir,
    batching_rule=_apply_batching_rule,
    jvp_rule=_apply_jvp_rule,
    transpose_rule=_apply_transpose_rule,
)
