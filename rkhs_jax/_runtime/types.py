"""Type aliases shared by all packages."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh


class SupportsArray(Protocol):
    """An object that NumPy converts to an array, such as a data frame."""

    def __array__(self) -> np.ndarray: ...


class SupportsShape(Protocol):
    """An array of any storage, of which only the shape is read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...


#: An array on the host or on a device, or a tracer.
type HostOrDeviceArray = jax.Array | np.ndarray
#: A pytree leaf that compiled functions trace. All other leaves are static.
type ArrayLeaf = jax.Array | np.ndarray | np.generic
#: What users may pass for an array: an array, a number, a nested sequence or a data frame.
type ArrayInput = jax.typing.ArrayLike | Sequence[ArrayInput] | SupportsArray
type Scalar = float | jax.Array | np.ndarray
type DeviceMesh = Mesh | AbstractMesh
#: Arbitrarily nested containers of arrays, which Python's type system cannot express. Use it only
#: where the structure really is arbitrary; where it is preserved, use a type parameter.
type PyTree = Any
