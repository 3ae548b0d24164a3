"""Run each job beside its peers, in worker processes, and print Markdown tables."""

import argparse
import json
import math
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import bench.jobs  # noqa: F401
from bench import plot, report
from bench.datasets import Data, Source
from bench.harness import JOBS, Job, RepeatPolicy, Request, Result, Suite
from bench.pool import DEADLINE_FAILURE, WorkerPool

GPU_DEADLINE_SECONDS = 450.0  # Leaves time to stop the workers within 8 minutes.
GPU_REPEAT_POLICY = RepeatPolicy(min_duration_seconds=0.2, long_call_seconds=1.0)

type Plan = dict[str, list[str]]  # The labels to run, by job name.


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    job_lists = "Jobs: {}. With --gpu: {}.".format(
        ", ".join(list_jobs("default")), ", ".join(list_jobs("gpu"))
    )
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__, epilog=job_lists)
    add = parser.add_argument
    add("jobs", nargs="*", metavar="JOB", help="names, or parts of names (default: all)")
    add("--gpu", action="store_true", help="the GPU suite: one worker per library, with timeouts")
    add("--data", type=Path, metavar="DIR", help="NAME.npz with X and y (default: synthetic data)")
    add("--quick", action="store_true", help="tiny sizes, as a smoke test")
    add("--repeats", type=int, metavar="N", help="later calls (default: at least 3 unless long)")
    add("--only", action="append", metavar="TEXT", help="implementations with TEXT in the label")
    add("--ours", action="store_true", help="no peers")
    add("--timeout", type=float, metavar="SECONDS", help="of each row (--gpu default: 30 or 60)")
    add("--deadline", type=float, metavar="SECONDS", help="of the whole run (--gpu default: 450)")
    add("--plot", type=Path, metavar="FILE", help="run the job `scaling`, and plot it to FILE")
    add("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    options = parser.parse_intermixed_args(argv)
    options.suite = "gpu" if options.gpu else "default"
    for pattern in options.jobs:
        if not match_jobs(pattern, options.suite):
            names = ", ".join(list_jobs(options.suite))
            parser.error(f"no job matches {pattern!r}; the jobs are {names}")
    for name in ("repeats", "timeout", "deadline"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name} must be positive, not {value}")
    for directory in (options.data, *(f.parent for f in (options.json, options.plot) if f)):
        if directory and not directory.is_dir():
            parser.error(f"{directory} is not a directory")
    if options.plot:
        if options.gpu:
            parser.error("--plot cannot be combined with --gpu")
        if not find_spec("matplotlib"):
            parser.error("--plot requires matplotlib")
        options.jobs.append("scaling")
    return options


def list_jobs(suite: Suite) -> list[str]:
    return [name for name, job in JOBS.items() if suite in job.suites]


def match_jobs(pattern: str, suite: Suite = "default") -> list[str]:
    """The job named `pattern`, or else those that contain it, or else those with all its words."""
    names = list_jobs(suite)
    if pattern in names:
        return [pattern]
    words = set(pattern.split("-"))
    return [n for n in names if pattern in n] or [n for n in names if words <= set(n.split("-"))]


def select_implementations(job: Job, options: argparse.Namespace) -> list[str]:
    """The labels of the job's implementations that `options` select, ours first."""
    if not any(job.name in match_jobs(pattern, options.suite) for pattern in options.jobs or [""]):
        return []
    labels = [
        label
        for label, implementation in job.implementations.items()
        if (implementation.ours or not options.ours)
        and any(text in label for text in options.only or [""])
    ]
    return sorted(labels, key=lambda label: not job.implementations[label].ours)


def build_plan(options: argparse.Namespace) -> Plan:
    """Select the rows to run. Our gradients also need our row of their `forward_job`."""
    plan: Plan = {}
    for job in sorted(JOBS.values(), key=lambda job: job.single_call):
        if labels := select_implementations(job, options):
            if job.forward_job and job.implementations[labels[0]].ours:
                our_label = next(iter(JOBS[job.forward_job].implementations))
                forward_labels = plan.get(job.forward_job, [])
                plan[job.forward_job] = [*dict.fromkeys([our_label, *forward_labels])]
            plan[job.name] = labels
    return plan


def select_repeat_policy(job: Job, options: argparse.Namespace) -> RepeatPolicy:
    if job.single_call:
        return RepeatPolicy(min_repeats=0, min_duration_seconds=0)
    policy = GPU_REPEAT_POLICY if options.gpu else RepeatPolicy()
    if options.repeats or options.quick:
        return policy._replace(min_repeats=options.repeats or 3, min_duration_seconds=0)
    return policy


def measure_job(
    job: Job, labels: list[str], data: Data, options: argparse.Namespace, pool: WorkerPool
) -> Iterator[Result]:
    """Measure the implementations in `labels` one at a time."""
    timeout = options.timeout or (job.timeout_seconds if options.gpu else math.inf)
    repeat_policy = select_repeat_policy(job, options)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        data_path = Path(directory, "data.pickle")
        with data_path.open("wb") as file:
            pickle.dump(data, file, protocol=5)
        for label in labels:
            implementation = job.implementations[label]
            request = Request(label, implementation, data_path, repeat_policy, job.memory_mapped)
            yield pool.run_request(
                request, implementation.library if options.gpu else None, timeout
            )


class Recorder:
    """Collects the results, and rewrites the JSON file after each so that none is ever lost."""

    def __init__(self, environment: dict[str, str], options: argparse.Namespace) -> None:
        self.results: dict[str, list[Result]] = {}
        self._path: Path | None = options.json
        self._jobs: dict[str, dict[str, Any]] = {}
        self._record = {"environment": environment, "quick": options.quick, "jobs": self._jobs}

    def add_result(self, job: Job, data_description: str | None, result: Result) -> None:
        self.results.setdefault(job.name, []).append(result)
        entry = {"title": job.title, "data": data_description, "metric": job.metric, "results": []}
        error = result.error if math.isfinite(result.error) else None
        self._jobs.setdefault(job.name, entry)["results"].append(asdict(result) | {"error": error})
        if self._path:
            self._path.write_text(json.dumps(self._record, indent=2) + "\n")

    def skip_job(self, job: Job, labels: list[str], failure: str) -> None:
        print(f"\n## {job.name}\n\n{', '.join(labels)}: {failure}", flush=True)
        for label in labels:
            self.add_result(
                job, None, Result(label, job.implementations[label].ours, failure=failure)
            )


def run_plan(plan: Plan, options: argparse.Namespace, pool: WorkerPool) -> int:
    """Run and report every row of `plan`, and return the exit status."""
    libraries = [JOBS[name].implementations[label].library for name in plan for label in plan[name]]
    pool.start_workers(["rkhs_jax", *(libraries if options.gpu else [])])
    if failure := pool.startup_failures.get("rkhs_jax"):
        print(f"{failure.log}\nCannot start rkhs_jax: {failure.message}", file=sys.stderr)
        return 1
    if not options.gpu:
        pool.stop_workers()  # It only reported the environment.
    backend = pool.environment["JAX backend"]
    source = Source(options.data, options.quick, gpu=backend in ("gpu", "cuda"))
    if options.gpu and not source.gpu and not options.quick:
        print(f"--gpu requires a GPU or --quick, but JAX uses {backend!r}.", file=sys.stderr)
        return 1
    environment = report.describe_environment(pool.environment)
    print(report.format_header(environment, options.quick, not options.gpu), flush=True)
    recorder = Recorder(environment, options)
    has_missing_data = False
    for name, labels in plan.items():
        job = JOBS[name]
        if pool.is_past_deadline():
            recorder.skip_job(job, labels, DEADLINE_FAILURE)
            continue
        try:
            data = job.load_data(source)
        except (OSError, ImportError, KeyError, ValueError) as error:
            recorder.skip_job(job, labels, f"not run: cannot load the data: {error}")
            has_missing_data = True
            continue
        table = report.Table(job, data, show_memory=not options.gpu)
        print("\n" + table.format_heading(), flush=True)
        for result in measure_job(job, labels, data, options, pool):
            if job.forward_job and result.ours:
                add_forward_ratio(result, recorder.results[job.forward_job][0])
            recorder.add_result(job, data.description, result)
            print(table.format_row(result, baseline=recorder.results[name][0]), flush=True)
        if comparisons := report.format_comparisons(job, recorder.results[name]):
            print("", *comparisons, sep="\n", flush=True)
        if options.plot and name == "scaling":
            plot.draw_scaling_plot(recorder.results[name], options.plot)
    results = [result for job_results in recorder.results.values() for result in job_results]
    return int(has_missing_data or any(result.ours and result.failure for result in results))


def add_forward_ratio(gradient: Result, forward: Result) -> None:
    if not gradient.failure and not forward.failure:
        ratio = gradient.best_seconds / forward.best_seconds
        gradient.notes.insert(0, f"{ratio:.2f} times our forward product")


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if nothing ran, data were missing or one of ours failed. Peers may fail."""
    options = parse_arguments(argv)
    plan = build_plan(options)
    if not plan:
        print("No implementation matches these options.", file=sys.stderr)
        return 1
    duration = options.deadline or (GPU_DEADLINE_SECONDS if options.gpu else math.inf)
    pool = WorkerPool(deadline=time.monotonic() + duration)
    try:
        return run_plan(plan, options, pool)
    finally:
        pool.stop_workers()


if __name__ == "__main__":
    sys.exit(main())
