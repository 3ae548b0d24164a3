"""The shape of a `Reduction`'s Pallas kernel, within the card's registers and shared memory."""

import dataclasses
from typing import Literal, NamedTuple

from rkhs_jax.backends.config import TensorCores
from rkhs_jax.backends.formula import Coordinates
from rkhs_jax.backends.gpu.reduction import Reduction
from rkhs_jax.backends.gpu.split_float16 import get_split_width

TILE_HEIGHT = 64  # The rows of one tensor-core instruction of a warpgroup of 128 threads.


@dataclasses.dataclass(frozen=True)
class LaunchConfig:
    """How a thread block works through its rows.

    Attributes:
        instruction: The tensor cores' matrix product.
        tile_width: The columns of a tile.
        row_tiles: The tiles that a warpgroup evaluates for each tile of columns that it reads.
        warpgroups: The warpgroups that compute. If there are several, one more copies for them.
        stages: The tiles of columns in shared memory.
        column_splits: The thread blocks that share each row, so that there are enough of them.
    """

    instruction: Literal["wgmma", "mma"]
    tile_width: int
    row_tiles: int = 1
    warpgroups: int = 1
    stages: int = 2
    column_splits: int = 1

    @property
    def block_height(self) -> int:
        return TILE_HEIGHT * self.row_tiles * self.warpgroups


class _Candidate(NamedTuple):
    config: LaunchConfig
    max_registers: int  # Of one thread.


# In order of preference. A wider tile spends less on synchronization, and more rows in a block read
# each column fewer times. Ampere's asynchronous copies need a width of 128.
_CANDIDATES = [
    _Candidate(LaunchConfig("wgmma", tile_width=128, warpgroups=3, stages=3), 160),
    _Candidate(LaunchConfig("wgmma", tile_width=128, warpgroups=2, stages=3), 232),
    _Candidate(LaunchConfig("wgmma", tile_width=64, warpgroups=3, stages=4), 160),
    _Candidate(LaunchConfig("wgmma", tile_width=64, warpgroups=2, stages=3), 232),
    _Candidate(LaunchConfig("wgmma", tile_width=32, warpgroups=2, stages=4), 232),
    _Candidate(LaunchConfig("mma", tile_width=128, row_tiles=2), 140),
    _Candidate(LaunchConfig("mma", tile_width=128), 232),
]


def round_split_width(width: int) -> int:
    """The padded width of a float16 operand. A wide one is copied in rows of 128 bytes."""
    multiple = 16 if width <= 48 else 32 if width <= 96 else 64
    return -(-width // multiple) * multiple


def choose_launch_config(reduction: Reduction, cores: TensorCores) -> LaunchConfig | None:
    """The first candidate that fits the card, or None."""
    coordinates = [term for term in reduction.terms if isinstance(term, Coordinates)]
    products = [term for term in reduction.terms if not isinstance(term, Coordinates)]
    split_width = sum(round_split_width(get_split_width(term)) for term in products)
    weight_columns = sum(-(-V.shape[1] // 8) * 8 for V in reduction.weights)
    row_coordinates = sum(term.rows.shape[1] for term in coordinates)
    column_coordinates = sum(term.columns.shape[1] for term in coordinates)

    # The compiler loads coordinates well ahead, and a derivative keeps each difference for its sum.
    sum_count = len(reduction.trace_entries().outvars) - len(reduction.weights)
    coordinate_tiles = row_coordinates / 16 + min(row_coordinates, max(sum_count - 1, 0))

    def estimate_registers(config: LaunchConfig) -> float:
        """A thread holds 1/128 of each array of `TILE_HEIGHT` rows, and about 32 other values."""
        row_registers = split_width / 4 + weight_columns / 2 + 2 * row_coordinates
        live_tiles = max(len(products), 1) + 0.75 * bool(reduction.weights) + coordinate_tiles
        # The terms' tiles are dead by the time that a product has its accumulator.
        product_columns = len(reduction.weights) * config.tile_width + weight_columns
        tile_registers = max(live_tiles * config.tile_width, product_columns) / 2
        return config.row_tiles * row_registers + tile_registers + 32

    def estimate_shared_bytes(config: LaunchConfig) -> int:
        column_bytes = 2 * split_width + 4 * weight_columns + 4 * column_coordinates
        converts_layout = config.instruction == "mma" and bool(reduction.weights)
        scratch_bytes = 8192 + converts_layout * 4 * TILE_HEIGHT * config.tile_width
        return config.stages * config.tile_width * column_bytes + scratch_bytes

    for config, max_registers in _CANDIDATES:
        if (
            config.instruction == cores.instruction
            and estimate_registers(config) <= max_registers
            and estimate_shared_bytes(config) <= cores.shared_memory_bytes
        ):
            # With 16 blocks for each multiprocessor, the last wave of blocks wastes little time.
            n, m = reduction.shape
            block_count = -(-n // config.block_height)
            splits = min(-(-16 * cores.multiprocessor_count // block_count), max(m // 2048, 1))
            return dataclasses.replace(config, column_splits=splits)
    return None
