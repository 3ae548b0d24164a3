"""`python -m bench.survey [NAME ...]` prints one line for each case and size."""

import argparse
import importlib
import pkgutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench.survey.cases import CASES, MODES, Trial

GRADIENT_COST = 3  # A reverse pass costs about twice the forward one.


class Timing(NamedTuple):
    first_seconds: float
    best_seconds: float
    temporary_bytes: int = 0


class MachineProfile(NamedTuple):
    flops_per_second: float  # Of a float32 matrix product.
    dispatch_seconds: float  # Of a trivial compiled call.


class Row(NamedTuple):
    text: str
    slowdown: float  # The largest ratio of a time to the peer's or to the FLOP estimate.


def time_calls(
    call: Callable[[], Any], min_duration_seconds: float = 0.15, long_call_seconds: float = np.inf
) -> Timing:
    """Time the first and the best later call. One over `long_call_seconds` is not repeated."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < min_duration_seconds:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
        if times[0] > long_call_seconds:
            return Timing(times[0], times[0])
    return Timing(times[0], min(times[1:]))


def profile_machine() -> MachineProfile:
    A = jnp.ones((2048, 2048))
    host_array = np.ones(8, np.float32)
    multiply = jax.jit(lambda A: jnp.dot(A, A, precision="highest"))
    add = jax.jit(jnp.add)
    rate = 2 * len(A) ** 3 / time_calls(lambda: multiply(A), 1).best_seconds
    return MachineProfile(rate, time_calls(lambda: add(host_array, host_array)).best_seconds)


def measure_mode(trial: Trial, mode: str) -> Timing:
    """Time `trial` in `mode`. XLA reports the temporary memory of compiled modes only."""
    if mode == "eager":
        return time_calls(lambda: trial.call(*trial.arguments))

    def sum_outputs(*arguments: Any) -> Any:
        return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(trial.call(*arguments)))

    arguments = jax.device_put(trial.arguments)
    start = time.perf_counter()
    function = trial.call if mode == "jit" else jax.value_and_grad(sum_outputs)
    compiled = jax.jit(function).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - start
    timing = time_calls(lambda: compiled(*arguments))
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return Timing(compile_seconds + timing.first_seconds, timing.best_seconds, temporary_bytes)


def measure_row(trial: Trial, modes: list[str], profile: MachineProfile) -> Row:
    peer_seconds = time_calls(trial.peer, long_call_seconds=2).best_seconds if trial.peer else 0
    estimated_seconds = trial.flops / profile.flops_per_second + profile.dispatch_seconds
    cells = [f"peer {1e3 * peer_seconds:9.2f}", f"estimate {1e3 * estimated_seconds:8.2f}"]
    slowdown = 0.0
    for mode in (mode for mode in modes if mode in trial.modes):
        first_seconds, best_seconds, temporary_bytes = measure_mode(trial, mode)
        slowdown = max(
            slowdown,
            best_seconds
            / max(peer_seconds, estimated_seconds)
            / (GRADIENT_COST if mode == "grad" else 1),
        )
        memory_text = f", {temporary_bytes / 2**20:4.0f} MiB" if mode != "eager" else ""
        cells.append(f"{mode} {1e3 * best_seconds:9.2f} ({first_seconds:4.1f} s{memory_text})")
    return Row("  ".join(cells), slowdown)


def main() -> None:
    parser = argparse.ArgumentParser(description="Later calls in ms, with the first in seconds.")
    parser.add_argument("names", nargs="*", help="parts of the names of the cases to run")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--sizes", nargs="+", type=int, default=(0, 1, 2), help="0 is the smallest")
    options = parser.parse_args()
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name != "__main__":
            importlib.import_module(f"bench.survey.{module.name}")
    profile = profile_machine()
    print(f"{profile.flops_per_second / 1e9:.0f} GFLOP/s", end=", ")
    print(f"{1e6 * profile.dispatch_seconds:.0f} µs a call")
    for name, sizes, build_trial in CASES:
        if options.names and not any(part in name for part in options.names):
            continue
        for size in (size for i, size in enumerate(sizes) if i in options.sizes):
            text, slowdown = measure_row(build_trial(size), options.modes, profile)
            print(
                f"{name:34} {size:7}  slowdown {slowdown:5.1f}{' *'[slowdown > 2]} {text}",
                flush=True,
            )
        jax.clear_caches()


if __name__ == "__main__":
    main()
