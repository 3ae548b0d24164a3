"""A `Reduction` as one Pallas kernel (Mosaic GPU) that keeps each tile in registers.

A warpgroup holds its rows in registers, while the columns stream through shared memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from rkhs_jax._runtime.jax_internals import Jaxpr, import_pallas
from rkhs_jax.backends.formula import Coordinates, SquaredDistance, Term
from rkhs_jax.backends.gpu.launch_config import TILE_HEIGHT, LaunchConfig, round_split_width
from rkhs_jax.backends.gpu.reduction import Outputs, Reduction
from rkhs_jax.backends.gpu.scalar_program import Scaled, evaluate_on_tiles
from rkhs_jax.backends.gpu.split_float16 import (
    choose_scale,
    pad_to_multiple,
    split_array,
    split_term,
)

pl, plgpu = import_pallas()

type Ref = Any  # Pallas has no public type for a reference with its transformations.


class _Program(NamedTuple):
    jaxpr: Jaxpr  # From `Reduction.trace_entries`.
    term_types: list[type[Term]]


class _Rows[T](NamedTuple):
    """What a kernel reads of one term's rows."""

    operand: T | None  # Float16, of shape (n, width), for a matrix product.
    coordinates: list[T]  # Each of shape (n,).


class _Columns[T](NamedTuple):
    """What a kernel reads of the columns."""

    terms: list[T | None]  # Float16 of shape (m, width), or coordinates of shape (q, m) if q > 0.
    weights_high: list[T]  # Each of shape (c, m).
    weights_low: list[T]


class _Registers(NamedTuple):
    """What a warpgroup loads once."""

    scalars: list[jax.Array]  # The parameters, and then the scale of each matrix product.
    row_tiles: list[list[_Rows[jax.Array]]]


def reduce_with_pallas(reduction: Reduction, config: LaunchConfig) -> Outputs:
    """Evaluate a float32 `reduction`, whose entries `is_supported` must accept."""
    n, m = reduction.shape
    column_multiple = config.tile_width * config.column_splits
    reduction = reduction.pad_columns(column_multiple)
    scalars = [jnp.reshape(parameter, ()) for parameter in reduction.parameters]
    rows: list[_Rows[jax.Array]] = []
    columns: _Columns[jax.Array] = _Columns([], [], [])
    for term in reduction.terms:
        if isinstance(term, Coordinates):
            rows.append(_Rows(None, list(pad_to_multiple(term.rows.T, 1, config.block_height))))
            columns.terms.append(term.columns.T if term.columns.size else None)
        else:
            operands = split_term(term)
            width = round_split_width(operands.rows.shape[1])
            scalars.append(operands.scale)
            rows.append(_Rows(pad_to_multiple(operands.rows, config.block_height, width), []))
            columns.terms.append(pad_to_multiple(operands.columns, 1, width))
    weights = [split_array(V.T, axis=1) for V in reduction.weights]
    columns.weights_high.extend(pad_to_multiple(V.high, 8, 1) for V in weights)
    columns.weights_low.extend(pad_to_multiple(V.low, 8, 1) for V in weights)

    program = _Program(reduction.trace_entries(), list(map(type, reduction.terms)))
    block_count = -(-n // config.block_height)
    shape: tuple[int, ...] = config.column_splits, block_count * config.block_height
    output_shapes = [shape] * (len(program.jaxpr.outvars) - len(weights))
    output_shapes += [(*shape, len(V)) for V in columns.weights_high]
    threads = {"num_threads": config.warpgroups + 1, "thread_name": "warpgroup"}
    results = plgpu.kernel(
        functools.partial(_run_block, program, config, -(-m // column_multiple)),
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in output_shapes],
        grid=(config.column_splits, block_count),
        grid_names=("split", "block"),
        kernel_name="fused_kernel_product",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        **(threads if config.warpgroups > 1 else {}),
    )(jnp.array([*scalars, 0], jnp.float32), rows, columns)
    totals = [result.sum(0)[:n] for result in results]
    products = [total for total in totals if total.ndim == 2]
    return Outputs(
        [total for total in totals if total.ndim == 1],
        [P[:, : len(V.high)] * V.scale.T for P, V in zip(products, weights, strict=True)],
    )


def _run_block(
    program: _Program,
    config: LaunchConfig,
    step_count: int,
    scalars_ref: Ref,
    row_refs: list[_Rows[Ref]],
    column_refs: _Columns[Ref],
    *output_refs: Ref,
) -> None:
    split = lax.axis_index("split")
    warpgroup = lax.axis_index("warpgroup") if config.warpgroups > 1 else 0
    first_tile = (lax.axis_index("block") * config.warpgroups + warpgroup) * config.row_tiles
    slices = [pl.ds((first_tile + i) * TILE_HEIGHT, TILE_HEIGHT) for i in range(config.row_tiles)]
    flat_column_refs, column_treedef = jax.tree.flatten(column_refs)
    registers = _Registers([], [])

    def add_column_tile(_: object, *args: list[list[jax.Array]]) -> list[list[jax.Array]]:
        *refs, totals = args
        columns = jax.tree.unflatten(column_treedef, refs)
        return [
            _add_tile(program, config, registers.scalars, rows, columns, row_totals)
            for rows, row_totals in zip(registers.row_tiles, totals, strict=True)
        ]

    def compute(run_pipeline: Callable[[list[list[jax.Array]]], list[list[jax.Array]]]) -> None:
        registers.scalars.extend(scalars_ref[i] for i in range(scalars_ref.shape[0] - 1))
        registers.row_tiles.extend(
            [_load_rows(config, r, rows) for r in row_refs] for rows in slices
        )
        zeros = [
            _cast_layout(config, jnp.zeros((TILE_HEIGHT, *ref.shape[2:]), jnp.float32))
            for ref in output_refs
        ]
        for rows, totals in zip(slices, run_pipeline([zeros] * len(slices)), strict=True):
            for ref, total in zip(output_refs, totals, strict=True):
                ref[split, rows] = total

    def get_block_spec(ref: Ref, axis: int) -> object:
        shape = [config.tile_width if i == axis else size for i, size in enumerate(ref.shape)]
        return plgpu.BlockSpec(
            tuple(shape),
            lambda j: tuple(split * step_count + j if i == axis else 0 for i in (0, 1)),
        )

    specs = [
        get_block_spec(ref, axis=1 if rows.operand is None else 0)
        for ref, rows in zip(column_refs.terms, row_refs, strict=True)
        if ref is not None
    ]
    specs += [get_block_spec(ref, 1) for ref in column_refs.weights_high + column_refs.weights_low]
    options = {"grid": (step_count,), "in_specs": specs, "max_concurrent_steps": config.stages}
    if config.warpgroups == 1:
        emit = functools.partial(plgpu.emit_pipeline, add_column_tile, **options)
        compute(lambda zeros: emit(init_carry=zeros)(*flat_column_refs))
    else:
        plgpu.emit_pipeline_warp_specialized(
            add_column_tile,
            wg_axis="warpgroup",
            num_compute_wgs=config.warpgroups,
            memory_registers=40 if config.warpgroups == 2 else 32,
            compute_context=compute,
            **options,
        )(*flat_column_refs)


def _get_layout(config: LaunchConfig, ndim: int) -> object:
    """The distribution over threads of a tile, or of a vector with an entry for each row."""
    is_wgmma = config.instruction == "wgmma"
    layout = plgpu.Layout.WGMMA if is_wgmma else plgpu.Layout.MMA_ACC(jnp.float16)
    return layout if ndim == 2 else layout.reduce(1)


def _cast_layout(config: LaunchConfig, array: jax.Array) -> jax.Array:
    return plgpu.layout_cast(array, _get_layout(config, array.ndim))


def _load_rows(config: LaunchConfig, refs: _Rows[Ref], rows: object) -> _Rows[jax.Array]:
    def load(ref: Ref) -> jax.Array:
        is_mma_operand = config.instruction == "mma" and ref is refs.operand
        layout = (
            plgpu.Layout.MMA_LHS(jnp.float16) if is_mma_operand else _get_layout(config, ref.ndim)
        )
        return plgpu.load(ref.at[rows], layout=layout, optimized=False)

    return jax.tree.map(load, refs)


def _add_tile(
    program: _Program,
    config: LaunchConfig,
    scalars: list[jax.Array],
    rows: list[_Rows[jax.Array]],
    columns: _Columns[Ref],
    totals: list[jax.Array],
) -> list[jax.Array]:
    """Add the contribution of one tile to each output."""
    shape = TILE_HEIGHT, config.tile_width
    parameter_count = len(scalars) - sum(term.operand is not None for term in rows)
    arguments = [Scaled(parameter, None) for parameter in scalars[:parameter_count]]
    scales = iter(scalars[parameter_count:])

    def broadcast(vector: jax.Array, axis: int) -> Scaled:
        return Scaled(None, _cast_layout(config, lax.broadcast_in_dim(vector, shape, [axis])))

    for term_type, term, ref in zip(program.term_types, rows, columns.terms, strict=True):
        arguments += [broadcast(x, 0) for x in term.coordinates]
        if ref is not None and term.operand is not None:
            value = Scaled(next(scales), _sum_matmuls(config, [(term.operand, ref)]))
            # Unscaled, an inner product is about 2³⁰, so a product of several would overflow.
            is_bounded = term_type is SquaredDistance
            arguments.append(value if is_bounded else Scaled(None, value.evaluate()))
        elif ref is not None:
            arguments += [broadcast(ref[k], 1) for k in range(ref.shape[0])]

    weights = zip(columns.weights_high, columns.weights_low, strict=True)
    results = []
    for entry, total in zip(evaluate_on_tiles(program.jaxpr, arguments), totals, strict=True):
        tile = entry.tile
        if tile is None:  # A constant, such as the derivative of a linear kernel.
            tile = _cast_layout(config, jnp.ones(shape, jnp.float32))
        if total.ndim == 1:
            results.append(total + Scaled(entry.factor, tile.sum(1)).evaluate())
        else:
            results.append(
                total + _multiply_tile(config, Scaled(entry.factor, tile), *next(weights))
            )
    return results


def _multiply_tile(config: LaunchConfig, entry: Scaled, v_high: Ref, v_low: Ref) -> jax.Array:
    """A float32 tile times the split weights. Each row is scaled to the range of float16."""
    assert entry.tile is not None
    scale = choose_scale(jnp.abs(entry.tile).max(1))
    K = entry.tile * lax.broadcast_in_dim(1 / scale, entry.tile.shape, [0])
    # Masking the mantissa is cheaper than converting back from float16.
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(K, jnp.int32) & -(2**13), jnp.float32)
    low = (K - high).astype(jnp.float16)
    high = high.astype(jnp.float16)
    if config.instruction == "mma":
        high, low = map(_convert_to_mma_operand, (high, low))
    product = _sum_matmuls(config, [(low, v_high), (high, v_low), (high, v_high)])
    return product * lax.broadcast_in_dim(
        Scaled(entry.factor, scale).evaluate(), product.shape, [0]
    )


def _convert_to_mma_operand(tile: jax.Array) -> jax.Array:
    """Mosaic GPU has no direct conversion from the layout of `mma`'s result to its operand's."""

    def convert(buffer: Ref) -> jax.Array:
        buffer[...] = tile
        return plgpu.layout_cast(buffer[...], plgpu.Layout.MMA_LHS(jnp.float16))

    return pl.run_scoped(convert, plgpu.SMEM(tile.shape, tile.dtype))


def _sum_matmuls(config: LaunchConfig, operands: Sequence[tuple[jax.Array, Ref]]) -> jax.Array:
    """Σ left @ rightᵀ in a new accumulator. Tensor cores truncate, so a long sum would drift."""
    shape = TILE_HEIGHT, operands[0][1].shape[0]
    if config.instruction == "mma":
        total = jnp.zeros(shape, jnp.float32)
        for left, right in operands:
            total = plgpu.mma(total, left, right.transpose((1, 0))[...])
        return total

    def multiply(accumulator: Ref) -> jax.Array:
        for left, right in operands:
            plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
