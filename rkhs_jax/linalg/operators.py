"""The interface of a symmetric matrix that need not be stored, and the kernel matrix."""

import abc
from typing import Self, override

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from rkhs_jax._runtime.pytree import Pytree, static
from rkhs_jax._runtime.types import DeviceMesh
from rkhs_jax.backends import tiles
from rkhs_jax.backends.blocked_product import multiply_block
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.backends.product import outruns_stored_matrix
from rkhs_jax.backends.sharding import map_shards, pad_for_mesh
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg import products

type RowIndices = Int[Array, " r"] | slice


class LinearOperator(Pytree, abc.ABC):
    """A symmetric positive semidefinite n × n matrix A."""

    @abc.abstractmethod
    def multiply(self, V: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """Compute AV."""

    @abc.abstractmethod
    def compute_diagonal(self) -> Float[Array, " n"]:
        """Compute the diagonal of A."""

    @abc.abstractmethod
    def compute_rows(self, indices: RowIndices) -> Float[Array, "r n"]:
        """Compute A[indices]."""

    @abc.abstractmethod
    def to_dense(self) -> Float[Array, "n n"]:
        """Compute all of A."""


class KernelMatrix(LinearOperator):
    """K(X, X). Unless it is stored, each product recomputes it in tiles.

    Attributes:
        kernel: The kernel.
        X: The n points.
        stored: The entries, or None. On a mesh, the rows are padded to a multiple of its size.
        mesh: The devices, each of which stores or computes only its own part of a product.
    """

    kernel: Kernel
    X: jax.Array
    stored: jax.Array | None = None
    mesh: DeviceMesh | None = static(default=None)

    @classmethod
    def build(
        cls,
        kernel: Kernel,
        X: jax.Array,
        dtype: DTypeLike,
        mesh: DeviceMesh | None = None,
        *,
        will_factorize: bool = False,
    ) -> Self:
        """Build the operator for many products, and store its entries if that is faster.

        `will_factorize` says that the caller needs `to_dense` too. The entries are then stored
        even if a product could recompute them faster than it reads them.
        """
        matrix = cls(kernel, X, None, mesh)
        rows_per_device = len(X) if mesh is None else len(X) // mesh.size
        if not tiles.should_store_matrix(rows_per_device, len(X), dtype, X[0].size):
            return matrix
        if will_factorize or not matrix.is_faster_to_recompute(dtype):
            return matrix.store_entries()
        return matrix

    def is_faster_to_recompute(self, dtype: DTypeLike) -> bool:
        """Return whether a fused product computes the entries faster than it could read them."""
        if get_device_config().is_cpu:  # Saves the time to trace `prepare`.
            return False
        return outruns_stored_matrix(self.kernel.prepare(self.X, self.X), dtype)

    def store_entries(self) -> Self:
        """Return a copy that stores its entries."""

        def compute_block(rows: jax.Array) -> jax.Array:
            return products.compute_kernel_matrix(self.kernel, rows, self.X)

        if self.mesh is None:
            return self.replace(stored=compute_block(self.X))
        shards = pad_for_mesh(self.X, self.mesh)
        return self.replace(stored=map_shards(compute_block, self.mesh, shards))

    @override
    def multiply(self, V: Float[Array, "n c"]) -> Float[Array, "n c"]:
        if self.stored is None:
            return products.multiply_symmetric(self.kernel, self.X, V, self.mesh)
        if self.mesh is None:
            return multiply_block(self.stored, V)
        return map_shards(lambda K: multiply_block(K, V), self.mesh, self.stored)[: len(V)]

    @override
    def compute_diagonal(self) -> Float[Array, " n"]:
        return products.compute_kernel_diagonal(self.kernel, self.X)

    @override
    def compute_rows(self, indices: RowIndices) -> Float[Array, "r n"]:
        if self.stored is not None and self.mesh is None:  # On a mesh, indexing would gather K.
            return self.stored[indices]
        return products.compute_kernel_matrix(self.kernel, self.X[indices], self.X)

    @override
    def to_dense(self) -> Float[Array, "n n"]:
        if self.stored is None:
            return products.compute_kernel_matrix(self.kernel, self.X, self.X)
        return self.stored[: len(self.X)]
