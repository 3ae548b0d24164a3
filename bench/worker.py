"""The process that measures implementations: `python -m bench.worker [LIBRARY]`.

It reads pickled `Request`s from stdin and writes pickled `Reply`s to stdout. With LIBRARY it is
persistent: it initializes that library and its device first, and frees memory after each request.
"""

import os
import pickle
import shutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from bench import memory
from bench.harness import describe_exception, measure_implementation
from bench.pool import Reply


def initialize_jax(import_ours: bool) -> dict[str, str]:
    import jax

    jax.numpy.zeros(8).block_until_ready()
    device = jax.devices()[0]
    environment = {"JAX backend": device.platform, "JAX device": device.device_kind}
    if import_ours:
        import rkhs_jax

        environment["rkhs_jax"] = rkhs_jax.__version__
    return environment


def initialize_torch() -> dict[str, str]:
    import torch

    if not torch.cuda.is_available():
        return {"PyTorch device": "cpu"}
    A = torch.ones(8, 8, device="cuda")
    (A @ A).cpu()  # Creates the CUDA context and the cuBLAS handle.
    return {"PyTorch device": torch.cuda.get_device_name(), "PyTorch CUDA": str(torch.version.cuda)}


def initialize_keops() -> dict[str, str]:
    """Compile KeOps's bindings, which would otherwise count toward the first formula's time."""
    import torch  # Before KeOps, which loads the system's CUDA libraries globally.

    environment = initialize_torch()
    if nvcc := shutil.which("nvcc"):
        os.environ.setdefault("CUDA_PATH", str(Path(nvcc).resolve().parents[1]))

    import pykeops
    from pykeops.torch import LazyTensor

    if torch.cuda.is_available():
        if not pykeops.config.gpu_available:
            raise RuntimeError("KeOps found no GPU. Check that libcuda and libnvrtc are loadable.")
        x = torch.ones(8, 1, device="cuda")
        (LazyTensor(x[:, None]) * LazyTensor(x[None])).sum(1)
    return environment


def initialize_library(library: str) -> dict[str, str]:
    """Import `library`, initialize its device, and return entries for the report's header."""
    if library == "keops":
        return initialize_keops()
    if library == "torch":
        # GPyTorch imports KeOps if it can, and two processes must not compile into one cache.
        sys.modules["pykeops"] = None  # type: ignore[assignment]
        return initialize_torch()
    return initialize_jax(import_ours=library == "rkhs_jax")


def serve_requests(library: str | None, requests: BinaryIO) -> Iterator[Reply]:
    """Yield a reply on initialization, and then the replies to each request."""
    try:
        environment = initialize_library(library) if library else {}
    except Exception as error:
        traceback.print_exc()
        yield Reply(failure=describe_exception(error))
        return
    yield Reply(environment=environment)
    while True:
        try:
            request = pickle.load(requests)
        except EOFError:
            return
        for result in measure_implementation(request, persistent=library is not None):
            yield Reply(result=result)
        yield Reply(finished=True, reusable=library is not None and memory.release_device_memory())


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # Libraries and their compilers print to stdout, which would corrupt replies.
        for reply in serve_requests(sys.argv[1] if sys.argv[1:] else None, sys.stdin.buffer):
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    main()
