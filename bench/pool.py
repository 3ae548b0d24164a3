"""Worker processes as the parent sees them: start-up, timeouts, restarts and the deadline.

The parent imports neither JAX nor PyTorch, so it holds no device memory and no driver call can
block it. It runs one request at a time.
"""

import math
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bench.harness import Library, Request, Result

STARTUP_TIMEOUT_SECONDS = 90.0
EXIT_TIMEOUT_SECONDS = 3.0
MAX_LOG_BYTES = 4000
DEADLINE_FAILURE = "not run: the deadline was reached"
# These variables prevent BLAS from selecting its fastest kernels.
REMOVED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class Reply(NamedTuple):
    """A message from a worker.

    Attributes:
        environment: After initialization, the worker's device and versions.
        failure: Why initialization failed.
        result: The measurements of the current request so far.
        finished: Whether the current request is complete.
        reusable: With `finished`, whether the worker can take another request.
    """

    environment: dict[str, str] | None = None
    failure: str | None = None
    result: Result | None = None
    finished: bool = False
    reusable: bool = False


class WorkerError(Exception):
    """A worker timed out, exited or failed to initialize. The message is the row's failure."""


class Worker:
    """A `bench.worker` process. Its constructor does not wait for the initialization."""

    def __init__(self, library: Library | None) -> None:
        inherited = {k: v for k, v in os.environ.items() if k not in REMOVED_VARIABLES}
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "bench.worker", *([library] if library else [])],
            cwd=Path(__file__).parents[1],
            env=inherited | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        threading.Thread(target=self._read_replies, daemon=True).start()

    def send_request(self, request: Request) -> None:
        assert self._process.stdin
        with suppress(OSError):  # If the process has exited, `receive_reply` reports it.
            self._process.stdin.write(pickle.dumps(request))
            self._process.stdin.flush()

    def receive_reply(self, deadline: float, timeout_message: str) -> Reply:
        """Wait for a reply until `time.monotonic()` reaches `deadline`, or raise `WorkerError`."""
        timeout = max(deadline - time.monotonic(), 0) if math.isfinite(deadline) else None
        try:
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            raise WorkerError(timeout_message) from None
        if reply is None:
            raise WorkerError(self._describe_exit())
        if reply.failure:
            raise WorkerError(reply.failure)
        return reply

    def read_log(self) -> str:
        """Return the end of the process's stdout and stderr."""
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - MAX_LOG_BYTES, 0))
        return self._log.read().decode(errors="replace").strip()

    def stop(self, kill: bool) -> None:
        """End the process: at once if `kill`, and otherwise after time to clean up."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        if not kill:
            self._wait_for_exit()
        self._process.kill()
        self._wait_for_exit()
        self._log.close()

    def _wait_for_exit(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_SECONDS)

    def _read_replies(self) -> None:
        assert self._process.stdout
        with self._process.stdout as replies, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(None)

    def _describe_exit(self) -> str:
        self._wait_for_exit()
        if self._process.returncode == -9:
            return "failed: killed, probably out of memory"
        last_line = self.read_log().rpartition("\n")[2]
        return f"failed: exit status {self._process.returncode} {last_line}".strip()


class StartupFailure(NamedTuple):
    message: str
    log: str


class WorkerPool:
    """One persistent worker for each library. The library None gets a new worker per request.

    Attributes:
        deadline: The value of `time.monotonic()` at which every wait ends.
        environment: The devices and versions that the workers reported.
        startup_failures: The libraries that failed to initialize. They are not restarted.
    """

    def __init__(self, deadline: float = math.inf) -> None:
        self.deadline = deadline
        self.environment: dict[str, str] = {}
        self.startup_failures: dict[Library | None, StartupFailure] = {}
        self._workers: dict[Library | None, Worker] = {}

    def is_past_deadline(self) -> bool:
        return time.monotonic() >= self.deadline

    def start_workers(self, libraries: Iterable[Library | None]) -> None:
        """Start the missing workers concurrently, and wait until all are initialized."""
        started = {
            library: Worker(library)
            for library in dict.fromkeys(libraries)
            if library not in self._workers and library not in self.startup_failures
        }
        self._workers |= started
        deadline = min(time.monotonic() + STARTUP_TIMEOUT_SECONDS, self.deadline)
        for library, worker in started.items():
            try:
                reply = worker.receive_reply(deadline, "timed out during the worker's start-up")
                self.environment |= reply.environment or {}
            except WorkerError as error:
                self.startup_failures[library] = StartupFailure(str(error), worker.read_log())
                self._workers.pop(library).stop(kill=True)

    def run_request(self, request: Request, library: Library | None, timeout: float) -> Result:
        """Measure one case within `timeout` seconds, not counting a restart of its worker."""
        result = request.create_result()
        if self.is_past_deadline():
            result.failure = DEADLINE_FAILURE
            return result
        self.start_workers([library])
        if library in self.startup_failures:
            result.failure, result.log = self.startup_failures[library]
            return result
        worker = self._workers[library]
        deadline = min(time.monotonic() + timeout, self.deadline)
        limit = "at the deadline" if deadline == self.deadline else f"after {timeout:g} s"
        worker.send_request(request)
        try:
            while not (reply := worker.receive_reply(deadline, f"timed out {limit}")).finished:
                result = reply.result or result
        except WorkerError as error:
            result.log = result.log or worker.read_log()
            if result.seconds and not result.failure and str(error).startswith("timed out"):
                result.notes.append(f"later calls {error}")
            else:
                result.failure = result.failure or str(error)
            self._workers.pop(library).stop(kill=True)
        else:
            if not reply.reusable:
                self._workers.pop(library).stop(kill=library is not None)
        return result

    def stop_workers(self) -> None:
        while self._workers:
            self._workers.popitem()[1].stop(kill=True)
