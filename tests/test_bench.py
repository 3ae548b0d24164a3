import importlib
import json
import os
import sys
import time

import numpy as np
import pytest

from bench import datasets, memory, plot, tiles
from bench.__main__ import build_plan, main, match_jobs, parse_arguments
from bench.datasets import Source
from bench.harness import JOBS, Implementation, Job, Result
from bench.jobs.fits import setup_kernel_ridge
from bench.pool import DEADLINE_FAILURE, WorkerPool
from bench.report import format_comparison, format_comparisons

QUICK = Source(quick=True)


def compute_error(setup, data, **settings):
    trial = setup(data, **settings)
    return trial.score(trial.call())


@pytest.mark.slow
def test_quick_run_matches_peer_and_continues_after_peer_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(
        JOBS["exact-kin40k"].implementations, "Broken", Implementation(len, ours=False)
    )
    path = tmp_path / "results.json"
    only = ["--only", "rk.fit", "--only", "KernelRidge", "--only", "Broken"]
    assert main(["exact-kin40k", "--quick", "--repeats", "1", "--json", str(path), *only]) == 0
    ours, peer, broken = json.loads(path.read_text())["jobs"]["exact-kin40k"]["results"]
    assert ours["error"] == pytest.approx(peer["error"], rel=1e-2)
    assert len(ours["seconds"]) == 2
    assert broken["failure"].startswith("failed: TypeError")
    output = capsys.readouterr().out
    assert "synthetic substitute" in output and "| KernelRidge |" in output


@pytest.mark.parametrize(
    ("error", "expected"),
    [(0.35, "2.00 times the speed of the cheapest"), (0.1, "4.00 times the speed of the most")],
)
def test_comparison_selects_peer_of_equal_accuracy(error, expected):
    peers = [Result("peer", False, [s], error=e) for s, e in ((1, 0.4), (2, 0.3), (4, 0.2))]
    ours = Result("ours", True, [9, 1], error=error)
    assert expected in format_comparison(JOBS["centers-nyc_flights"], ours, peers)


def test_each_peer_group_has_a_comparison():
    peers = [Result(g, False, [s], error=0, group=g) for g, s in (("library", 3), ("loop", 2))]
    ours = [Result("ours", True, [1], error=0, group=g) for g in (None, "without peers")]
    library, loop = format_comparisons(JOBS["matvec-gaussian-d3"], ours + peers)
    assert "3.00 times the speed of the fastest library" in library
    assert "2.00 times the speed of the fastest loop" in loop


def test_options_select_jobs_and_implementations():
    assert match_jobs("small-100") == ["small-100"]
    assert "matvec-gaussian-d3" in match_jobs("matvec-d3")
    default_plan = build_plan(parse_arguments([]))
    gpu_plan = build_plan(parse_arguments(["--gpu"]))
    assert all(name.startswith("train-") for name in default_plan.keys() & gpu_plan.keys())
    assert "train-softmax-256" in default_plan and "train-softmax-256" in gpu_plan
    assert "scikit-learn" in default_plan["matvec-gaussian-d3"]
    assert list(gpu_plan)[-1] == "fit-exact-1000000"
    for name, labels in gpu_plan.items():
        assert all(JOBS[name].implementations[label].library for label in labels)
    plan = build_plan(parse_arguments(["--gpu", "200000", "--ours"]))
    assert plan == {"fit-exact-200000": ["rk.fit"]}


@pytest.mark.parametrize("name", ["exact-kin40k", "fit-exact-200000"])
def test_pytorch_peers_match_kernel_ridge(name, monkeypatch):
    pytest.importorskip("gpytorch")
    if name == "fit-exact-200000":
        pytest.importorskip("pykeops")
    monkeypatch.setattr(tiles, "CPU_TILES", [tiles.Tile(96, 150)])  # Includes partial tiles.
    data = JOBS[name].load_data(QUICK)
    for label, implementation in JOBS[name].implementations.items():
        if "PyTorch" in label:
            settings = {key: implementation.setup.keywords[key] for key in ("lengthscale", "lam")}
            expected = compute_error(setup_kernel_ridge, data, **settings)
            assert compute_error(implementation.setup, data) == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(
    ("name", "max_error"),
    [
        ("product-matern-d8", 1e-5),
        ("product-gaussian-d8-c16", 1e-5),
        ("train-ridge-256", 1e-3),
        ("train-softmax-256", 1e-2),
    ],
)
@pytest.mark.slow
def test_jax_peers_match_float64_reference(name, max_error):
    data = JOBS[name].load_data(QUICK)
    (peer,) = (peer for peer in JOBS[name].implementations.values() if peer.library == "jax")
    assert compute_error(peer.setup, data) < max_error


@pytest.mark.slow
def test_gpu_suite_reports_gradient_as_multiple_of_product(tmp_path, capsys):
    path = tmp_path / "results.json"
    assert main(["--gpu", "product-gradient-d8", "--quick", "--ours", "--json", str(path)]) == 0
    jobs = json.loads(path.read_text())["jobs"]
    assert list(jobs) == ["product-gaussian-d8", "product-gradient-d8"]
    assert all(job["results"][0]["error"] < 1e-4 for job in jobs.values())
    assert "times our forward product" in capsys.readouterr().out


# The source of a module that the workers can import.
MOCK_SETUPS = """
import os, time
from bench.harness import Trial

def setup_process_id(data):
    print("Output on stdout does not corrupt the replies.", flush=True)
    return Trial(os.getpid, float)

def setup_hang(data):
    return Trial(lambda: time.sleep(600), float)

def setup_later_hang(data):
    durations = iter([0, 600])
    return Trial(lambda: time.sleep(next(durations)), lambda _: 0.5)

def setup_crash(data):
    os._exit(3)
"""


@pytest.fixture
def register_mock_job(tmp_path, monkeypatch):
    (tmp_path / "mock_setups.py").write_text(MOCK_SETUPS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delitem(sys.modules, "mock_setups", raising=False)
    mock_setups = importlib.import_module("mock_setups")
    names = []

    def register(name, behaviors, library="rkhs_jax"):
        job = Job(name, "Mock", "Error", datasets.generate_smooth_data, suites=("gpu",))
        names.append(name)
        for index, behavior in enumerate(behaviors):
            setup = getattr(mock_setups, f"setup_{behavior}")
            job.register_peer(f"{behavior} {index}", library=library)(setup)

    yield register
    for name in names:
        del JOBS[name]


def run_mock_jobs(path, *arguments):
    assert main(["--gpu", "mock", "--quick", "--json", str(path), *arguments]) == 0
    jobs = json.loads(path.read_text())["jobs"]
    return [result for job in jobs.values() for result in job["results"]]


@pytest.mark.slow
def test_worker_is_reused_and_restarted_after_timeout_or_crash(register_mock_job, tmp_path):
    behaviors = ["process_id", "process_id", "hang", "crash", "later_hang", "process_id"]
    register_mock_job("mock", behaviors, library="jax")
    first, second, hang, crash, later_hang, last = run_mock_jobs(
        tmp_path / "results.json", "--timeout", "3"
    )
    assert first["error"] == second["error"] != last["error"]
    assert last["failure"] is None
    assert hang["failure"] == "timed out after 3 s"
    assert crash["failure"].startswith("failed: exit status 3")
    assert later_hang["error"] == 0.5
    assert later_hang["notes"] == ["later calls timed out after 3 s"]


def test_deadline_stops_running_case_and_reports_remaining_cases(
    register_mock_job, tmp_path, monkeypatch, capsys
):
    register_mock_job("mock-first", ["hang", "process_id"])
    register_mock_job("mock-second", ["process_id"])
    start_workers = WorkerPool.start_workers

    def start_workers_and_shorten_deadline(pool, libraries):  # Start-up times vary widely.
        start_workers(pool, libraries)
        pool.deadline = min(pool.deadline, time.monotonic() + 1)

    monkeypatch.setattr(WorkerPool, "start_workers", start_workers_and_shorten_deadline)
    failures = [result["failure"] for result in run_mock_jobs(tmp_path / "results.json")]
    assert failures == ["timed out at the deadline", DEADLINE_FAILURE, DEADLINE_FAILURE]
    assert capsys.readouterr().out.count(DEADLINE_FAILURE) == 2


def test_deadline_limits_worker_startup(capsys):
    assert main(["--gpu", "--quick", "--ours", "--deadline", "0.01"]) == 1
    assert "timed out during the worker's start-up" in capsys.readouterr().err


def test_peer_exceeding_host_memory_is_skipped():
    with pytest.raises(memory.InsufficientMemoryError, match="needs about"):
        setup_kernel_ridge(datasets.generate_smooth_data(Source(), 1_000_000), lengthscale=1, lam=1)


def test_memmap_chunks_have_distinct_rows(monkeypatch):
    monkeypatch.setattr(datasets, "CHUNK_ROWS", 150)
    data = datasets.generate_memmap_data(datasets.generate_smooth_data(QUICK), 400, classes=True)
    assert isinstance(data.X, np.memmap) and len(np.unique(data.X, axis=0)) == 400
    assert set(data.y) == set(data.y_test) == {0, 1}


def test_plot_parses_every_label(tmp_path):
    pytest.importorskip("matplotlib")
    results = [Result(label, c.ours, [1.0]) for label, c in JOBS["scaling"].implementations.items()]
    plot.draw_scaling_plot(results, tmp_path / "scaling.png")
    assert (tmp_path / "scaling.png").stat().st_size
