"""What the library knows of the hardware: memory, tile sizes, rates and instructions."""

import dataclasses
import functools
import math
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

import jax

from rkhs_jax._runtime.device import get_current_device

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class TensorCores:
    """The float16 matrix units of an NVIDIA GPU.

    Attributes:
        instruction: What a Pallas kernel can use: "wgmma" on Hopper, "mma" on other cards from
            Ampere on, and None on older ones.
        multiprocessor_count: The number of streaming multiprocessors.
        shared_memory_bytes: The shared memory that one thread block can have.
    """

    instruction: Literal["wgmma", "mma"] | None
    multiprocessor_count: int
    shared_memory_bytes: int


@dataclasses.dataclass(frozen=True)
class DeviceConfig:
    """The properties of a device on which the choice of an algorithm or a tile depends.

    Attributes:
        platform: "cpu", "gpu" or "tpu".
        memory_bytes: The memory that this process can use.
        multiplications_per_second: The rough rate of float32 matrix products.
        tile_area: The pairs in a tile, which fits a CPU's cache or keeps an accelerator busy.
        stream_chunk_size: The numbers in a chunk of streamed rows, enough to hide its transfer.
        max_stored_bytes: The largest matrix that is quicker to read than to recompute, for points
            of up to 64 features.
        max_direct_features: Up to this many features, differences give squared distances as
            quickly as a float32 matrix product.
        max_preconditioner_rank: The largest rank of a Nyström preconditioner.
        min_large_pairs: With fewer pairs, a product takes the form that compiles soonest.
        min_pallas_pairs: With fewer pairs, a Pallas kernel does not repay its compilation.
        tensor_cores: None on other devices than NVIDIA GPUs from Volta on.
    """

    platform: str
    memory_bytes: int
    multiplications_per_second: float = 1.5e13
    tile_area: int = 2**26
    stream_chunk_size: int = 2**23
    max_stored_bytes: float = math.inf
    max_direct_features: int = 16
    max_preconditioner_rank: int = 6144
    min_large_pairs: int = 2**23
    min_pallas_pairs: int = 2**26
    tensor_cores: TensorCores | None = None

    @property
    def is_cpu(self) -> bool:
        """Whether it shares the host's memory, runs serial loops well and has cheap float64."""
        return self.platform == "cpu"

    @property
    def supports_float64(self) -> bool:
        return self.platform in ("cpu", "gpu")


_override = jax.make_user_context()  # A part of the key of JAX's caches.


def get_device_config() -> DeviceConfig:
    """The configuration of the device on which the current call runs."""
    return _override.value or describe_device(get_current_device())


def override_device_config(config: DeviceConfig) -> AbstractContextManager[None]:
    """Make every choice for `config`, to test or lower the code for another device."""
    return _override(config)


@functools.cache
def describe_device(device: jax.Device) -> DeviceConfig:
    memory_bytes = (device.memory_stats() or {}).get("bytes_limit") or read_host_memory_limit()
    if device.platform != "cpu":
        return DeviceConfig(device.platform, memory_bytes, tensor_cores=_find_tensor_cores(device))
    return DeviceConfig(
        "cpu",
        memory_bytes,
        multiplications_per_second=7e10 * min(os.cpu_count() or 1, 16),
        tile_area=2**19,
        stream_chunk_size=2**19,
        max_stored_bytes=GIB // 4,
        max_direct_features=8,
        max_preconditioner_rank=3072,
    )


def _find_tensor_cores(device: jax.Device) -> TensorCores | None:
    major = getattr(device, "compute_capability", "").partition(".")[0]  # AMD's is like "gfx90a".
    if not major.isdigit() or int(major) < 7:
        return None
    instruction: Literal["wgmma", "mma"] = "wgmma" if major == "9" else "mma"
    return TensorCores(
        instruction if int(major) >= 8 else None,
        device.core_count,
        device.shared_memory_per_block_optin,
    )


def read_host_memory_limit(root: Path = Path("/")) -> int:
    """The bytes of physical memory, or the least limit of this process's control groups."""
    if not hasattr(os, "sysconf"):  # Windows.
        return 16 * GIB
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _read_optional_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):  # Version 2, and version 1.
            continue
        mount = root / "sys/fs/cgroup" / controllers
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group_path = Path(group.lstrip("/"))
        for ancestor in (group_path, *group_path.parents):
            if (limit := _read_optional_text(mount / ancestor / name).strip()).isdigit():
                limits.append(int(limit))
    return min(limits)


def _read_optional_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
