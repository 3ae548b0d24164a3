"""The container format: a JSON manifest and named arrays in one `.npz` file."""

import contextlib
import io
import json
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Buffer, Iterator
from typing import Any, NamedTuple

import numpy as np

FORMAT = "rkhs_jax"
# Increment only if the meaning of an entry changes, and keep reading the earlier versions.
VERSION = 1

_CHUNK_BYTES = 2**18
_MAX_HEADER_BYTES = 2**17
_ZIP_SIGNATURE = b"PK\x03\x04"
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError
_CONTENT_ERRORS = ValueError, KeyError, TypeError, AttributeError, OverflowError


class Archive(NamedTuple):
    root_entry: object  # The JSON entry of the saved object.
    arrays: dict[str, np.ndarray]


def build_corruption_error(path: str, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged or truncated: {reason}.")


def build_version_error(path: str, reason: str) -> ValueError:
    return ValueError(f"{path} requires a newer release of rkhs_jax: {reason}. Upgrade to load it.")


def write_archive(path: str, root_entry: object, arrays: dict[str, np.ndarray]) -> None:
    """Write to a temporary file, and then rename it to `path` atomically."""
    metadata = {name: _compute_array_metadata(array) for name, array in arrays.items()}
    manifest = {"format": FORMAT, "version": VERSION, "arrays": metadata, "object": root_entry}
    manifest_bytes = np.frombuffer(json.dumps(manifest, allow_nan=False).encode(), np.uint8)
    target_path = os.path.realpath(path)  # Replace the target of a symbolic link, not the link.
    if os.path.exists(target_path) and not os.path.isfile(target_path):
        raise ValueError(f"path must name a regular file, but {path} is a directory or a device.")
    if not os.path.isdir(directory := os.path.dirname(target_path)):
        raise FileNotFoundError(f"Cannot save {path}: the directory {directory} does not exist.")
    temporary_path = os.path.join(directory, f".rkhs_jax-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary_path, "xb") as file:
            if os.path.exists(target_path):
                shutil.copymode(target_path, temporary_path)
            np.savez(file, manifest=manifest_bytes, **arrays)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target_path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary_path)


def read_archive(path: str) -> Archive:
    """Read a file, and verify the dtype, shape and checksum of each array against the manifest."""
    format_error = ValueError(f"{path} is not a model that rk.save wrote.")
    with open(path, "rb") as file:
        if not _ZIP_SIGNATURE.startswith(file.read(4)):
            raise format_error
        with _report_errors_as_corruption(path):
            zip_file = zipfile.ZipFile(file)
            manifest = _read_manifest(zip_file)
        if manifest is None:
            raise format_error
        if type(version := manifest.get("version")) is not int or version < 1:
            raise build_corruption_error(path, "the manifest has no valid format version")
        if version > VERSION:
            raise build_version_error(
                path, f"it has format version {version}, and this release reads up to {VERSION}"
            )
        with _report_errors_as_corruption(path):
            arrays = {name: _read_array(zip_file, name) for name in manifest["arrays"]}
            for name, array in arrays.items():
                if _compute_array_metadata(array) != manifest["arrays"][name]:
                    raise ValueError(
                        f"the dtype, shape or checksum of {name} does not match the manifest"
                    )
            return Archive(manifest["object"], arrays)


@contextlib.contextmanager
def _report_errors_as_corruption(path: str) -> Iterator[None]:
    try:
        yield
    except (*_ZIP_ERRORS, *_CONTENT_ERRORS) as error:
        reason = str(error).rstrip(".") or type(error).__name__
        raise build_corruption_error(path, reason) from error


def _read_manifest(zip_file: zipfile.ZipFile) -> dict[str, Any] | None:
    """The manifest, or None if the file has another format."""
    if "manifest.npy" not in zip_file.namelist():
        return None
    content = zip_file.read("manifest.npy")
    try:
        manifest = json.loads(_parse_npy(content).tobytes())
    except ValueError:  # The checksum matched, so the file is intact but of another format.
        return None
    return manifest if isinstance(manifest, dict) and manifest.get("format") == FORMAT else None


def _read_array(zip_file: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read the entire member first, so that its checksum is verified before it is parsed."""
    member = zip_file.getinfo(f"{name}.npy")
    if not _CHUNK_BYTES < member.file_size == member.compress_size:
        return _parse_npy(zip_file.read(member))
    # A CPU device uses 64-byte-aligned memory without a copy.
    buffer = np.empty(member.file_size + 64, np.uint8)
    content = buffer[-buffer.ctypes.data % 64 :][: member.file_size]
    with zip_file.open(member) as stream:
        for start in range(0, len(content), _CHUNK_BYTES):
            chunk = np.frombuffer(stream.read(_CHUNK_BYTES), np.uint8)
            content[start : start + _CHUNK_BYTES] = chunk
    return _parse_npy(content)


def _parse_npy(content: Buffer) -> np.ndarray:
    """Parse `.npy` data. A numeric, C-ordered array of format 1.0 is a view of `content`."""
    header = io.BytesIO(memoryview(content)[:_MAX_HEADER_BYTES])
    if np.lib.format.read_magic(header) == (1, 0):
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(header)
        if dtype.kind in "iuf" and not is_fortran_order:
            return np.frombuffer(content, dtype, offset=header.tell()).reshape(shape)
    return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)


def _compute_array_metadata(array: np.ndarray) -> dict[str, object]:
    checksum = zlib.crc32(np.ascontiguousarray(array).data)
    return {"dtype": array.dtype.str, "shape": list(array.shape), "crc32": checksum}
