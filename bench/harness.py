"""The registry of jobs, and the measurement of one implementation in a worker process.

Every process imports every job, so an implementation imports its libraries inside its function.
"""

import pickle
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bench import memory
from bench.datasets import Data, Source

MIN_DURATION_SECONDS = 1.0  # By default, later calls repeat until they total this duration.
LONG_CALL_SECONDS = 8.0  # By default, a later call that exceeds this is not repeated.
LONG_FIRST_CALL_SECONDS = 30.0  # The same for a first call, unless it may include JAX compilation.

type Library = Literal["rkhs_jax", "jax", "torch", "keops"]
type Suite = Literal["default", "gpu"]


class Trial(NamedTuple):
    """The call to time, and the function from its output to its error."""

    call: Callable[[], Any]
    score: Callable[[Any], float]


type Setup = Callable[..., Trial]


@dataclass(frozen=True)
class Implementation:
    """One row of a table.

    Attributes:
        setup: Prepares the call to time.
        ours: Whether it uses this library.
        group: The name of its category of peers in the comparisons. One of ours is compared with
            each group of peers, or only with the group that it names.
        library: The persistent worker that runs it under `--gpu`.
    """

    setup: Callable[[Data], Trial]
    ours: bool
    group: str | None = None
    library: Library | None = None


@dataclass
class Job:
    """One table of the report. Creating a job registers it.

    Attributes:
        name: Its name on the command line.
        title: What is timed, with its settings.
        metric: The name of the error metric. Lower is better.
        load_data: Loads the data.
        compare_at_equal_error: Whether ours are compared with the fastest peer that is at least
            as accurate, instead of the fastest of all.
        reports_pair_rate: Whether to report pairs of a training and a held-out point per second.
        memory_mapped: Whether the data are memory-mapped. If so, anonymous memory is reported.
        suites: The suites that include it. `--gpu` selects "gpu".
        timeout_seconds: The timeout of each implementation under `--gpu`.
        single_call: Whether it is too slow to repeat. Such jobs run last.
        forward_job: For a gradient, the job of the forward computation. Our time is also reported
            as a multiple of our time there.
    """

    name: str
    title: str
    metric: str
    load_data: Callable[[Source], Data]
    compare_at_equal_error: bool = False
    reports_pair_rate: bool = False
    memory_mapped: bool = False
    suites: tuple[Suite, ...] = ("default",)
    timeout_seconds: float = 60.0
    single_call: bool = False
    forward_job: str | None = None
    implementations: dict[str, Implementation] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if JOBS.setdefault(self.name, self) is not self:
            raise ValueError(f"A job with name={self.name!r} is already registered.")

    def register_ours(
        self, label: str, *, group: str | None = None, **settings: object
    ) -> Callable[[Setup], Setup]:
        """Return a decorator that registers `setup(data, **settings)` for this library."""
        return partial(self._register, label, settings, ours=True, group=group, library="rkhs_jax")

    def register_peer(
        self,
        label: str,
        *,
        group: str | None = None,
        library: Library | None = None,
        **settings: object,
    ) -> Callable[[Setup], Setup]:
        """Return a decorator that registers `setup(data, **settings)` for another library."""
        return partial(self._register, label, settings, ours=False, group=group, library=library)

    def _register(
        self,
        label: str,
        settings: dict[str, object],
        setup: Setup,
        *,
        ours: bool,
        group: str | None,
        library: Library | None,
    ) -> Setup:
        if label in self.implementations:
            raise ValueError(f"Job {self.name!r} already has an implementation with {label=}.")
        configured_setup = partial(setup, **settings)
        self.implementations[label] = Implementation(configured_setup, ours, group, library)
        return setup


JOBS: dict[str, Job] = {}
NOTES: list[str] = []  # Notes that the running implementation adds to its row.


@dataclass
class Result:
    """One implementation's measurements, or its failure with the traceback or output in `log`."""

    label: str
    ours: bool
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    error: float = float("nan")
    notes: list[str] = field(default_factory=list)
    failure: str | None = None
    group: str | None = None
    log: str | None = None

    @property
    def best_seconds(self) -> float:
        """The shortest duration after the first call, or that of the only call."""
        return min(self.seconds[1:] or self.seconds)


class RepeatPolicy(NamedTuple):
    """Calls after the first continue until both minimums are met, or one is long."""

    min_repeats: int = 3
    min_duration_seconds: float = MIN_DURATION_SECONDS
    long_call_seconds: float = LONG_CALL_SECONDS


class Request(NamedTuple):
    """One case for a worker: an implementation, and the file that holds its pickled `Data`."""

    label: str
    implementation: Implementation
    data_path: Path
    repeat_policy: RepeatPolicy
    memory_mapped: bool = False

    def create_result(self) -> Result:
        return Result(self.label, self.implementation.ours, group=self.implementation.group)


class TimedOutput(NamedTuple):
    output: Any
    seconds: float


def measure_implementation(request: Request, persistent: bool) -> Iterator[Result]:
    """Time and score one implementation in this process. The last result yielded is final.

    A `persistent` worker also yields the first call's time and error, which then survive a timeout
    in the later calls. It reports no peak memory, because JAX's peak cannot be reset.
    """
    result = request.create_result()
    NOTES.clear()
    try:
        with request.data_path.open("rb") as file:
            data = pickle.load(file)
        with warnings.catch_warnings(record=True) as caught:
            call, score = request.implementation.setup(data)
            with memory.monitor_anonymous_memory(NOTES) if request.memory_mapped else nullcontext():
                while not result.seconds or _should_repeat(result.seconds, request.repeat_policy):
                    output = None  # Otherwise the previous output counts toward the peak memory.
                    output, seconds = time_call(call)
                    result.seconds.append(seconds)
                    if persistent and len(result.seconds) == 1:
                        result.error = float(score(output))
                        yield result
            if not persistent:
                result.peak_bytes = memory.get_peak_bytes(data.source.gpu, NOTES)
                result.error = float(score(output))
        result.notes = [*dict.fromkeys(NOTES)]
        result.notes += sorted({f"warned: {_get_first_line(w.message)}" for w in caught})
    except Exception as error:
        result.failure = describe_exception(error)
        result.log = traceback.format_exc()
    yield result


def describe_exception(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"not installed: {error.name}"
    if isinstance(error, memory.InsufficientMemoryError):
        return f"skipped: {error}"
    return f"failed: {type(error).__name__}: {_get_first_line(error)}"


def time_call(call: Callable[[], object]) -> TimedOutput:
    """Run `call`, and time it until its device is synchronized."""
    start = time.perf_counter()
    output = call()
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(output)
    if cuda := memory.get_torch_cuda():
        cuda.synchronize()
    return TimedOutput(output, time.perf_counter() - start)


def _should_repeat(seconds: list[float], policy: RepeatPolicy) -> bool:
    repeat_count = len(seconds) - 1
    if repeat_count >= policy.min_repeats and sum(seconds[1:]) >= policy.min_duration_seconds:
        return False
    if repeat_count:
        is_long = seconds[-1] > policy.long_call_seconds
    else:
        is_long = seconds[0] > LONG_FIRST_CALL_SECONDS and "jax" not in sys.modules
    if is_long:
        count = {1: "once", 2: "twice"}.get(len(seconds), f"{len(seconds)} times")
        NOTES.append(f"long call, run only {count}")
    return not is_long


def _get_first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]
