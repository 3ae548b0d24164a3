import os
from pathlib import Path

# Tests run in several processes, and compilation dominates their run time.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share one GPU.

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

MESH_SIZE = 4

jax.config.update("jax_num_cpu_devices", MESH_SIZE)
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=15,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],  # Examples share `cpu_device`.
)
settings.load_profile("seeded")

DATA_DIRECTORY = Path(
    os.environ.get("RKHS_JAX_DATA", Path(__file__).parents[2] / "shared" / "data")
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def cpu_device():
    """Run the test on the CPU. Only for tests of behavior that is specific to the CPU."""
    device = jax.devices("cpu")[0]
    with jax.default_device(device):
        yield device


@pytest.fixture
def mesh_devices(request):
    """Four devices of the default backend, or four CPU devices if it has fewer."""
    if jax.device_count() >= MESH_SIZE:
        return jax.devices()[:MESH_SIZE]
    request.getfixturevalue("cpu_device")
    return jax.devices("cpu")[:MESH_SIZE]


@pytest.fixture
def load_dataset():
    """Load a public data set: raw, or n random rows, standardized. Skip if the file is missing."""

    def load(name, n=None, keys="Xy"):
        if not (path := DATA_DIRECTORY / f"{name}.npz").exists():
            pytest.skip(f"no {name}.npz in RKHS_JAX_DATA")
        if n is None:
            return [np.load(path)[key] for key in keys]
        X, y = load(name)
        rows = np.random.default_rng(0).permutation(len(X))[:n]
        X = X[rows].astype(float)
        y = y[rows]
        y = (
            np.unique(y, return_inverse=True)[1]
            if y.dtype.kind in "US"
            else (y - y.mean()) / y.std()
        )
        return ((X - X.mean(0)) / X.std(0)).astype(np.float32), y.astype(np.float32)

    return load


@pytest.fixture
def compilations():
    """A list with one entry for each XLA compilation during the test."""
    events = []

    def record_event(event, _, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
