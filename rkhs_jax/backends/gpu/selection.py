"""The choice between Pallas and XLA for a `Reduction`, and the check of Pallas on a card."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.device import get_current_device
from rkhs_jax.backends.config import DeviceConfig, TensorCores
from rkhs_jax.backends.formula import Coordinates, Formula, SquaredDistance, TermValue
from rkhs_jax.backends.gpu.derivatives import Operands, compute_product
from rkhs_jax.backends.gpu.launch_config import LaunchConfig, choose_launch_config
from rkhs_jax.backends.gpu.reduction import Outputs, Reducer, Reduction, trace_profile
from rkhs_jax.backends.gpu.scalar_program import is_supported
from rkhs_jax.backends.gpu.xla_reduction import reduce_with_xla

_logger = logging.getLogger(__name__)


def select_reducer(config: DeviceConfig, allow_pallas: bool) -> Reducer:
    """The function that evaluates each `Reduction` by the fastest back end that can."""

    def reduce(reduction: Reduction) -> Outputs:
        if allow_pallas and (launch_config := _find_launch_config(reduction, config)):
            return _reduce_with_pallas(reduction, launch_config)
        split = config.tensor_cores is not None
        return reduce_with_xla(reduction, tile_area=config.tile_area, split=split)

    return reduce


def can_use_pallas(formula: Formula, column_count: int, config: DeviceConfig) -> bool:
    """Whether a Pallas kernel would multiply this matrix by this many columns."""
    decisions = []

    def record_decision(reduction: Reduction) -> Outputs:
        decisions.append(_find_launch_config(reduction, config) is not None)
        sums = [jnp.zeros(1)] * (0 if reduction.weights else column_count)
        return Outputs(sums, reduction.weights)

    profile, parameters = trace_profile(formula)

    def multiply(V: jax.Array) -> jax.Array:
        return compute_product(record_decision, profile, Operands(parameters, [*formula.terms], V))

    shape = len(formula.terms[0].columns), column_count
    jax.eval_shape(multiply, jax.ShapeDtypeStruct(shape, jnp.float32))
    return all(decisions)


def _find_launch_config(reduction: Reduction, config: DeviceConfig) -> LaunchConfig | None:
    n, m = reduction.shape
    arrays = jax.tree.leaves((reduction.parameters, reduction.terms))
    if config.tensor_cores is None or n * m < config.min_pallas_pairs:
        return None
    if any(a.dtype != jnp.float32 for a in arrays) or not is_supported(reduction.trace_entries()):
        return None
    launch_config = choose_launch_config(reduction, config.tensor_cores)
    is_usable = launch_config and check_pallas(get_current_device(), config.tensor_cores)
    return launch_config if is_usable else None


def _reduce_with_pallas(reduction: Reduction, launch_config: LaunchConfig) -> Outputs:
    # Importing Pallas takes a second, and fails on some installations.
    from rkhs_jax.backends.gpu.pallas_reduction import reduce_with_pallas

    return reduce_with_pallas(reduction, launch_config)


@functools.cache
def check_pallas(device: jax.Device, cores: TensorCores) -> bool:
    """Whether a small Pallas kernel compiles for `device` and matches XLA's result there."""
    try:
        with ThreadPoolExecutor(1) as executor:  # A new thread is outside the caller's trace.
            error = executor.submit(_measure_pallas_error, device, cores).result()
    except Exception as failure:
        _logger.warning("Kernel products use XLA on %s, as Pallas failed: %s", device, failure)
        return False
    if not error < 1e-5:
        _logger.warning("Kernel products use XLA on %s, as Pallas is off by %.1e.", device, error)
    return error < 1e-5


def _measure_pallas_error(device: jax.Device, cores: TensorCores) -> float:
    """The relative difference from XLA, for a reduction with each kind of input and output."""
    X, Z, V = np.random.default_rng(0).standard_normal((3, 700, 8), np.float32) / 3

    def compute_entries(parameters: list[jax.Array], values: list[TermValue]) -> Outputs:
        r2, *weights = jax.tree.leaves(values)
        K = jnp.exp(-parameters[0] * r2)
        return Outputs([K * weights[0] * weights[1]], [K])

    @jax.jit
    def reduce_both(X: jax.Array, Z: jax.Array, V: jax.Array) -> list[Outputs]:
        terms = [SquaredDistance(X, Z), Coordinates(X[:, :1], V[:, :1])]
        reduction = Reduction(compute_entries, [jnp.float32(0.5)], terms, [V])
        launch_config = choose_launch_config(reduction, cores)
        assert launch_config is not None
        expected = reduce_with_xla(reduction, tile_area=2**26)
        return [_reduce_with_pallas(reduction, launch_config), expected]

    with jax.default_device(device), jax.enable_x64(False):
        actual, expected = map(jax.tree.leaves, jax.device_get(reduce_both(X, Z, V)))
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))
