"""Kernel products for the peers: tiled in NumPy, PyTorch or GPyTorch, or fused by KeOps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench import memory
from bench.datasets import Data
from bench.harness import NOTES, time_call

type Block = Callable[[Any, Any], Any]  # The kernel matrix of two sets of points.
type Product = Callable[[Any, Any, Any], Any]  # K(X, Z) @ v.


class Tile(NamedTuple):
    rows: int
    columns: int


DEFAULT_TILE = Tile(2048, 2048)
CPU_TILES = (Tile(512, 512), Tile(2048, 512), Tile(1024, 1024), DEFAULT_TILE, Tile(128, 16_384))
# The first fits in a large L2 cache.
GPU_TILES = (Tile(2048, 4096), Tile(8192, 8192), Tile(2048, 262_144))
# From this d, KeOps uses an inner product: one operation a feature, where `sqdist` takes two.
KEOPS_MIN_DOT_FEATURES = 16


def to_tensors(data: Data, *arrays: np.ndarray) -> list[Any]:
    """Copy `arrays` to PyTorch's device, and disable TF32."""
    import torch

    torch.set_float32_matmul_precision("highest")
    return [torch.from_numpy(array).to("cuda" if data.source.gpu else "cpu") for array in arrays]


def to_host_float64(array: Any) -> np.ndarray:
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array, np.float64)


def multiply_tiled(compute_block: Block, X: Any, Z: Any, v: Any, tile: Tile) -> Any:
    """K(X, Z) @ v, for arrays or for tensors."""
    rows, columns = tile
    shape = (len(X), *v.shape[1:])
    output = np.zeros(shape, v.dtype) if isinstance(v, np.ndarray) else v.new_zeros(shape)
    column_blocks = [(Z[j : j + columns], v[j : j + columns]) for j in range(0, len(Z), columns)]
    for i in range(0, len(X), rows):
        x = X[i : i + rows]
        output_block = output[i : i + rows]
        for z, weights in column_blocks:
            output_block += compute_block(x, z) @ weights
    return output


def autotune_tile(product: Callable[..., Any], X: Any, Z: Any, v: Any) -> Product:
    """Bind the `tile` that is fastest on a sample of rows. It varies with d and the machine."""
    cuda = memory.get_torch_cuda()
    tiles = GPU_TILES if cuda else CPU_TILES
    sample = X[: max(tile.rows for tile in tiles)]
    tile = min(tiles * 3, key=lambda t: time_call(partial(product, sample, Z, v, tile=t)).seconds)
    NOTES.append(f"tiles of {min(tile.rows, len(X))} × {min(tile.columns, len(Z))}")
    if cuda:
        cuda.reset_peak_memory_stats()
    return partial(product, tile=tile)


def build_gpytorch_kernel(data: Data, name: str, lengthscale: float) -> Any:
    import gpytorch

    kernels = gpytorch.kernels
    kernel = kernels.RBFKernel() if name == "gaussian" else kernels.MaternKernel(nu=1.5)
    kernel.lengthscale = lengthscale
    return kernel.requires_grad_(False).to("cuda" if data.source.gpu else "cpu")


def augment_points(X: Any, Z: Any, scale: float) -> tuple[Any, Any]:
    """Tensors A and B such that A Bᵀ equals scale ‖x − z‖², which saves addmm's extra passes."""
    import torch

    X_norms, Z_norms = (points.square().sum(1, keepdim=True) for points in (X, Z))
    A = torch.cat([-2 * X, X_norms, torch.ones_like(X_norms)], 1)
    B = torch.cat([Z, torch.ones_like(Z_norms), Z_norms], 1)
    return A.mul_(scale), B


def compute_base2_scale(name: str, lengthscale: float) -> float:
    """The `scale` of `augment_points` for `exp2`, which is faster than `exp` in PyTorch."""
    return (-0.5 / math.log(2) if name == "gaussian" else 3 / math.log(2) ** 2) / lengthscale**2


def multiply_torch(
    name: str, lengthscale: float, X: Any, Z: Any, v: Any, tile: Tile = DEFAULT_TILE
) -> Any:
    """A Gaussian or Matérn 3/2 product, in place in buffers that every tile reuses."""
    import torch

    buffer_size = min(tile.rows, len(X)) * min(tile.columns, len(Z))
    distance_buffer = X.new_empty(buffer_size)
    exponential_buffer = X.new_empty(0 if name == "gaussian" else buffer_size)

    def compute_block(A: Any, B: Any) -> Any:
        S = torch.mm(A, B.T, out=distance_buffer[: len(A) * len(B)].view(len(A), len(B)))
        if name == "gaussian":
            return S.exp2_()
        E = torch.neg(
            S.clamp_min_(0).sqrt_(), out=exponential_buffer[: S.numel()].view_as(S)
        ).exp2_()
        return E.addcmul_(E, S, value=math.log(2))

    return multiply_tiled(
        compute_block, *augment_points(X, Z, compute_base2_scale(name, lengthscale)), v, tile
    )


def multiply_keops(name: str, lengthscale: Any, X: Any, Z: Any, V: Any) -> Any:
    """Gaussian or Matérn 3/2 K(X, Z) @ V with KeOps, for V of shape (m, c). Differentiable."""
    from pykeops.torch import LazyTensor

    scale = math.sqrt(0.5 if name == "gaussian" else 3) / lengthscale
    X = scale * X
    Z = scale * Z
    if name == "gaussian" and X.shape[1] >= KEOPS_MIN_DOT_FEATURES:
        A, B = augment_points(X, Z, -1.0)
        return (LazyTensor(A[:, None]) | LazyTensor(B[None])).exp() @ V
    r2 = LazyTensor(X[:, None]).sqdist(LazyTensor(Z[None]))
    K = (-r2).exp() if name == "gaussian" else (1 + r2.sqrt()) * (-r2.sqrt()).exp()
    return K @ V
