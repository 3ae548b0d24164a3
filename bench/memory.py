"""Measuring and releasing a worker's memory, and checking a peer's memory requirement."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class InsufficientMemoryError(Exception):
    """An implementation requires more memory than the host has."""


def require_host_memory(byte_count: float) -> None:
    """Raise `InsufficientMemoryError` if `byte_count` exceeds 90% of the host's memory."""
    total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if byte_count > 0.9 * total_bytes:
        raise InsufficientMemoryError(
            f"needs about {byte_count / 1e9:.0f} GB, and the host has {total_bytes / 1e9:.0f} GB"
        )


def get_torch_cuda() -> Any:
    """`torch.cuda` if this process has used it, or else None."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def get_peak_bytes(gpu: bool, notes: list[str]) -> int | None:
    """The peak memory on the GPU, or on the host if the implementation ran there."""
    if gpu:
        if device := get_torch_cuda():
            return device.max_memory_allocated()
        if jax := sys.modules.get("jax"):
            return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        notes.append("ran on the CPU; host memory shown")
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _read_process_status("VmHWM")  # On Linux, getrusage's peak is inherited across exec.


def release_device_memory() -> bool:
    """Free what the last case allocated, and return whether this process can run another.

    It cannot after a device error, or if JAX's memory pool has grown past a third of its limit:
    the pool never shrinks, and the other workers need the memory.
    """
    try:
        if jax := sys.modules.get("jax"):
            jax.clear_caches()
        gc.collect()
        if cuda := get_torch_cuda():
            cuda.synchronize()
            cuda.empty_cache()
        if jax:
            jax.numpy.zeros(8).block_until_ready()
            statistics = jax.devices()[0].memory_stats() or {}
            pool_bytes = statistics.get("pool_bytes") or statistics.get("peak_bytes_in_use", 0)
            return pool_bytes <= statistics.get("bytes_limit", 0) / 3
    except RuntimeError:  # CUDA errors persist until the process exits.
        return False
    return True


@contextmanager
def monitor_anonymous_memory(notes: list[str]) -> Iterator[None]:
    """Add the peak anonymous resident memory to `notes`. Linux records no peak, so sample it."""
    sizes = [_read_process_status("RssAnon") or 0]
    stop_event = threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(0.01):
            sizes.append(_read_process_status("RssAnon") or 0)

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
    if max(sizes):
        notes.append(f"peak anonymous memory {max(sizes) / 1e9:.2f} GB")


def _read_process_status(name: str) -> int | None:
    if (status := Path("/proc/self/status")).exists():
        for line in status.read_text().splitlines():
            if line.startswith(f"{name}:"):
                return int(line.split()[1]) * 1024
    return None
