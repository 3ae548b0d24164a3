"""Formatting of results as Markdown."""

import math
import os
import platform
from importlib import metadata
from pathlib import Path

from bench.datasets import Data
from bench.harness import Job, Result

LIBRARIES = (
    "jax",
    "jaxlib",
    "optax",
    "numpy",
    "scipy",
    "scikit-learn",
    "scikit-learn-intelex",
    "torch",
    "gpytorch",
    "tinygp",
    "pykeops",
    "himalaya",
    "falkon",
)
TIME_LEGEND = (
    "The first call includes compilation; the later one is the best of the rest. Scoring is not "
    "measured. Ratios are to the first row, so above 1 is slower or larger than it."
)
MEMORY_LEGEND = (
    "Memory is the process's peak resident size, imports and data included, or on a GPU the "
    "device's peak."
)


def describe_environment(worker_environment: dict[str, str]) -> dict[str, str]:
    """The hardware and the library versions, including those that the workers reported."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "CPU": f"{_get_processor_name()}, {cores} cores",
        **worker_environment,
        "Python": platform.python_version(),
        **{name: _get_version(name) for name in LIBRARIES},
    }


def format_header(environment: dict[str, str], quick: bool, show_memory: bool) -> str:
    parts = [
        "# Benchmarks",
        "; ".join(f"{name}: {value}" for name, value in environment.items()) + ".",
        f"{TIME_LEGEND} {MEMORY_LEGEND}" if show_memory else TIME_LEGEND,
    ]
    if quick:
        parts.append("**A smoke test at tiny sizes: these timings are not meaningful.**")
    return "\n\n".join(parts)


class Table:
    """A job's table, formatted one row at a time."""

    def __init__(self, job: Job, data: Data, show_memory: bool) -> None:
        self._heading = f"## {job.name}\n\n{job.title}. Data: {data.description}."
        self._show_memory = show_memory
        self._pair_count = len(data.X) * len(data.X_test) if job.reports_pair_rate else None
        self._columns = [
            "First call",
            "Later",
            "Ratio",
            *(["Peak memory", "Ratio"] if show_memory else []),
            *(["Pairs a second"] if self._pair_count else []),
            job.metric,
        ]

    def format_heading(self) -> str:
        names = _join_cells(["Implementation", *self._columns, "Notes"])
        alignments = _join_cells(["---", *["---:"] * len(self._columns), "---"])
        return f"{self._heading}\n\n{names}\n{alignments}"

    def format_row(self, result: Result, baseline: Result) -> str:
        label = f"**{result.label}**" if result.ours else result.label
        notes = (result.failure or "; ".join(result.notes)).replace("|", "\\|")
        if result.failure:
            return _join_cells([label, *["–"] * len(self._columns), notes])
        cells = [
            f"{result.seconds[0]:.3g} s",
            f"{result.best_seconds:.3g} s" if len(result.seconds) > 1 else "–",
            "–" if baseline.failure else f"{result.best_seconds / baseline.best_seconds:.2f}",
        ]
        if self._show_memory:
            peak = result.peak_bytes
            cells.append(f"{peak / 1e9:.2f} GB" if peak else "–")
            cells.append(
                f"{peak / baseline.peak_bytes:.2f}" if peak and baseline.peak_bytes else "–"
            )
        if self._pair_count:
            billions = float(f"{self._pair_count / result.best_seconds / 1e9:.3g}")
            cells.append(f"{billions:,g} billion")
        return _join_cells([label, *cells, f"{result.error:.4g}", notes])


def format_comparisons(job: Job, results: list[Result]) -> list[str]:
    """One line for each of ours and each group of peers that it is compared with."""
    scored = [result for result in results if not result.failure and math.isfinite(result.error)]
    groups: dict[str | None, list[Result]] = {}
    for peer in scored:
        if not peer.ours:
            groups.setdefault(peer.group, []).append(peer)
    return [
        format_comparison(job, result, peers)
        for result in scored
        for group, peers in groups.items()
        if result.ours and result.group in (None, group)
    ]


def format_comparison(job: Job, ours: Result, peers: list[Result]) -> str:
    group = peers[0].group or "peer"
    if not job.compare_at_equal_error:
        peer = min(peers, key=lambda result: result.best_seconds)
        description = f"fastest {group}"
    elif accurate_peers := [peer for peer in peers if peer.error <= ours.error]:
        peer = min(accurate_peers, key=lambda result: result.best_seconds)
        description = f"cheapest {group} that is as accurate"
    else:
        peer = min(peers, key=lambda result: (result.error, result.best_seconds))
        description = f"most accurate {group} (none is as accurate as ours)"
    speedup = peer.best_seconds / ours.best_seconds
    return (
        f"- {ours.label} runs at {speedup:.2f} times the speed of the {description}, "
        f"{peer.label}. {job.metric}: {ours.error:.4g} against {peer.error:.4g}."
    )


def _join_cells(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _get_processor_name() -> str:
    if (info := Path("/proc/cpuinfo")).exists():
        for line in info.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _get_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"
