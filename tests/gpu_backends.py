"""The GPU back ends on any machine: on the card if it has one, and else emulated on the CPU."""

import contextlib
import dataclasses

import jax
import pytest

from rkhs_jax._runtime.jax_internals import import_pallas
from rkhs_jax.backends import config
from rkhs_jax.backends.gpu import primitive, selection
from rkhs_jax.backends.gpu.xla_reduction import reduce_with_xla

CARDS = {
    "T4": config.TensorCores(None, 40, 64 * 1024),
    "A100": config.TensorCores("mma", 108, 163 * 1024),
    "H100": config.TensorCores("wgmma", 132, 227 * 1024),
}


def make_config(card, **changes):
    return config.DeviceConfig("gpu", 16 * config.GIB, tensor_cores=CARDS[card], **changes)


def interpret_pallas(reduction, launch_config):
    """Run the kernel in Pallas's interpreter, whose side effects a callback hides from JAX."""
    from rkhs_jax.backends.gpu.pallas_reduction import reduce_with_pallas

    def reduce(parameters, terms, weights):
        arrays = {"parameters": parameters, "terms": terms, "weights": weights}
        return reduce_with_pallas(dataclasses.replace(reduction, **arrays), launch_config)

    compiled = jax.jit(reduce)

    def run_interpreter(*arrays):
        interpreter = import_pallas()[1].force_gpu_interpret_mode()
        with jax.default_device(jax.devices("cpu")[-1]), jax.enable_x64(False), interpreter:
            return jax.device_get(compiled(*jax.device_get(arrays)))

    shapes = jax.eval_shape(lambda: reduce_with_xla(reduction, tile_area=2**20))
    arrays = reduction.parameters, reduction.terms, reduction.weights
    return jax.pure_callback(run_interpreter, shapes, *arrays)


@contextlib.contextmanager
def use_card(card, **changes):
    """Choose as for `card`, also for small products. Yields the Pallas kernels that are lowered."""
    instruction = CARDS[card].instruction
    actual = config.get_device_config().tensor_cores
    is_native = actual is not None and actual.instruction in (instruction, "wgmma")
    if instruction and not is_native and (actual or instruction == "mma"):
        pytest.skip(f"needs a GPU with {instruction}")
    if instruction and not is_native and jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter of JAX 0.11 takes no wgmma operand from registers")
    launch_configs = []
    run_pallas = selection._reduce_with_pallas if is_native else interpret_pallas

    def record_kernel(reduction, launch_config):
        launch_configs.append(launch_config)
        return run_pallas(reduction, launch_config)

    settings = {"tile_area": 2**14, "min_large_pairs": 1, "min_pallas_pairs": 1} | changes
    with pytest.MonkeyPatch.context() as patch:
        if is_native and instruction:
            assert selection.check_pallas(jax.devices()[0], CARDS[card])
        else:
            patch.setattr(selection, "check_pallas", lambda *_: True)
            patch.setattr(
                primitive, "select_reducer", lambda c, _: selection.select_reducer(c, True)
            )
        patch.setattr(selection, "_reduce_with_pallas", record_kernel)
        with config.override_device_config(make_config(card, **settings)):
            yield launch_configs
