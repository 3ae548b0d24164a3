"""The public functions `save` and `load`."""

import contextlib
import os
from typing import Any

import jax

from rkhs_jax._runtime.arrays import is_staging
from rkhs_jax._runtime.pytree import Pytree, iterate_nodes
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.io.archive import read_archive, write_archive
from rkhs_jax.io.deserializer import Deserializer
from rkhs_jax.io.float64_arrays import adapt_to_x64_setting
from rkhs_jax.io.serializer import Serializer
from rkhs_jax.kernels.base import as_kernel


def save(path: str | os.PathLike[str], obj: object, *, points: ArrayInput | None = None) -> None:
    """Write a model to one `.npz` file, without pickle.

    The write is atomic: if it fails, an existing file at `path` is unchanged.

    Args:
        path: The file path. No suffix is added.
        obj: A kernel, loss, function, solution or other result, or a dict, list or tuple of these
            and of arrays, numbers and strings. User-defined code is not saved: see `load`.
        points: A few valid inputs, shape `(n, ...)`, for a user-defined kernel that is saved
            without a function. Required only if the kernel does not accept plain vectors.

    Raises:
        ValueError: If `obj` contains traced values or objects of unsupported types.
        FileNotFoundError: If the parent directory of `path` does not exist.

    Example:
        >>> import os, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     rk.save(f"{directory}/kernel.npz", rk.kernels.Gaussian(0.5))
        ...     os.listdir(directory)
        ['kernel.npz']
    """
    path = _normalize_path(path)
    if callable(obj) and not isinstance(obj, Pytree):
        obj = as_kernel(obj)
    serializer = Serializer(points)
    with _evaluate_eagerly():
        root_entry = serializer.encode_value(obj)
    if next(iterate_nodes(obj, Pytree), None) is None:
        raise ValueError(
            f"save takes a kernel, function or solution as obj, not a {type(obj).__name__}."
        )
    write_archive(path, root_entry, serializer.arrays)


def load(path: str | os.PathLike[str], like: object = None) -> Any:
    """Read a file that `save` wrote, in this release or an earlier one.

    No code in the file is executed.

    Args:
        path: The file path. No suffix is added.
        like: A template, required if the model contains user-defined code: its kernel, its
            `null_space` function, the pair of both, or an object like the saved one. The template
            provides the code, and the file provides the parameters.

    Returns:
        The saved object.

    Raises:
        ValueError: If the file is damaged, was not written by `save` or requires a newer release.
            Also if the template is missing, has a different structure, or computes different
            values than the saved model did.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     rk.save(f"{directory}/kernel.npz", rk.kernels.Gaussian(0.5))
        ...     rk.load(f"{directory}/kernel.npz")
        Gaussian(lengthscale=0.5)
    """
    path = _normalize_path(path)
    archive = read_archive(path)
    with _evaluate_eagerly():
        obj = Deserializer(path, archive.arrays).decode_value(archive.root_entry, like)
        return adapt_to_x64_setting(obj)


def _normalize_path(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise ValueError(f"The first argument, path, must be a path, not a {type(path).__name__}.")
    return os.fsdecode(path)


def _evaluate_eagerly() -> contextlib.AbstractContextManager[None]:
    """Files are read and written immediately, even while an enclosing `jit` is tracing."""
    return jax.ensure_compile_time_eval() if is_staging() else contextlib.nullcontext()
