"""The Nyström approximation of a kernel matrix, and its features."""

from collections.abc import Callable
from typing import NamedTuple, Self, override

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import dot, dot_transposed, index_leaves
from rkhs_jax._runtime.pytree import static
from rkhs_jax._runtime.types import DeviceMesh, PyTree, Scalar
from rkhs_jax.backends import tiles
from rkhs_jax.backends.blocked_product import multiply_block
from rkhs_jax.backends.sharding import map_shards, pad_for_mesh, sum_shards
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg import products
from rkhs_jax.linalg.cholesky import assemble_symmetric, get_panel_slices
from rkhs_jax.linalg.operators import LinearOperator, RowIndices


class _FeatureTiles(NamedTuple):
    """A matrix of shape (m, n), in tiles of columns."""

    compute_panels: Callable[[PyTree], list[jax.Array]]  # From one tile's input to its row panels.
    inputs: PyTree  # With one entry for each tile.


class NystromMatrix(LinearOperator):
    """ΦΦᵀ ≈ K(X, X), with the features Φ = K(X, Z) Tᵀ.

    The function with the weights Tᵀθ on Z has the values Φθ at X, and the norm ‖θ‖.

    Attributes:
        kernel: The kernel.
        X: The n points.
        Z: The m centers.
        whitener: The lower triangular T with T K(Z, Z) Tᵀ = I.
        stored: Φᵀ with the shape (tile_count, m, tile_size), or None to recompute it at each use.
        mesh: The devices, each of which stores or computes only its own rows of Φ.
    """

    kernel: Kernel
    X: jax.Array
    Z: jax.Array
    whitener: Float[Array, "m m"]
    stored: jax.Array | None = None
    mesh: DeviceMesh | None = static(default=None)

    def store_features(self) -> Self:
        """Return a copy that stores Φ."""
        if self.mesh is not None:
            stored = self._run_on_shards(map_shards, lambda shard: shard.store_features().stored)
            return self.replace(stored=stored)
        compute_panels, inputs = self._split_features()
        stored = jax.lax.map(lambda tile: jnp.concatenate(compute_panels(tile)), inputs)
        return self.replace(stored=stored)

    def replace_points(self, X: jax.Array) -> Self:
        """Return the approximation with the same centers at other points."""
        return self.replace(X=X, stored=None)

    @override
    def multiply(self, V: Float[Array, "n c"]) -> Float[Array, "n c"]:
        return self.multiply_features(self.multiply_features_transposed(V))

    @override
    def compute_diagonal(self) -> Float[Array, " n"]:
        if self.mesh is not None:
            return self._run_on_shards(map_shards, NystromMatrix.compute_diagonal)[: len(self.X)]
        compute_panels, inputs = self._split_features()
        squared_norms = jax.lax.map(
            lambda tile: sum(jnp.square(panel).sum(0) for panel in compute_panels(tile)), inputs
        )
        return jnp.ravel(squared_norms)[: len(self.X)]

    @override
    def compute_rows(self, indices: RowIndices) -> Float[Array, "r n"]:
        return self.multiply_features(dot(self.whitener, self.compute_kernel_rows(indices).T)).T

    @override
    def to_dense(self) -> Float[Array, "n n"]:
        features = self.multiply_features(jnp.eye(len(self.Z), dtype=self.whitener.dtype))
        return dot(features, features.T)

    def compute_kernel_rows(self, indices: RowIndices) -> Float[Array, "r m"]:
        """Compute K(X[indices], Z)."""
        return products.compute_kernel_matrix(self.kernel, self.X[indices], self.Z)

    def map_kernel_rows(
        self, fn: Callable[[jax.Array], jax.Array], extra_columns: Float[Array, "n q"]
    ) -> jax.Array:
        """Apply `fn` to [K(X, Z), extra_columns] in tiles of rows, and concatenate the results."""
        pairs = self.kernel.prepare(self.X, self.Z)

        def apply_to_tile(tile: tuple[PyTree, jax.Array]) -> jax.Array:
            rows, extra_block = tile
            return fn(jnp.hstack([pairs.compute_block(rows, pairs.columns), extra_block]))

        return tiles.map_rows(apply_to_tile, (pairs.rows, extra_columns), self._tile_size)

    def compute_center_gram(self) -> Float[Array, "m m"]:
        """Compute T K(Z, Z) Tᵀ, which carries the derivative of K(Z, Z) if T is a constant."""
        K = products.compute_kernel_matrix(self.kernel, self.Z, self.Z)
        gram = dot(dot(self.whitener, K), self.whitener.T)
        return (gram + gram.T) / 2

    def compute_weights(self, theta: Float[Array, "m c"]) -> Float[Array, "m c"]:
        """Compute the weights Tᵀθ on the centers."""
        return dot_transposed(self.whitener, theta)

    def multiply_features(self, theta: Float[Array, "m c"]) -> Float[Array, "n c"]:
        """Compute Φθ."""
        if self.mesh is not None:
            values = self._run_on_shards(map_shards, lambda shard: shard.multiply_features(theta))
            return values[: len(self.X)]
        if self.stored is None:
            weights = self.compute_weights(theta)
            return products.multiply_kernel(self.kernel, self.X, self.Z, weights)
        values = jax.lax.map(lambda tile: dot_transposed(tile, theta), self.stored)
        return values.reshape(-1, theta.shape[1])[: len(self.X)]

    def multiply_features_transposed(self, V: Float[Array, "n c"]) -> Float[Array, "m c"]:
        """Compute ΦᵀV."""
        if self.mesh is not None:
            return self._run_on_shards(sum_shards, NystromMatrix.multiply_features_transposed, V)
        if self.stored is None:
            product = products.multiply_kernel_transposed(self.kernel, self.X, self.Z, V)
            return dot(self.whitener, product)
        V_tiles = tiles.split_rows(V, self._tile_size, zeros=True)
        if V.shape[1] > 1:
            return tiles.sum_tiles(dot, self.stored, V_tiles)
        return jax.vmap(multiply_block)(self.stored, V_tiles).sum(0)

    def compute_feature_gram(
        self,
        weight: Float[Array, " n"],
        extra_columns: Float[Array, "n q"],
        tolerance: Scalar | None = None,
    ) -> Float[Array, "m+q m+q"]:
        """Compute [Φ, extra_columns]ᵀ diag(weight) [Φ, extra_columns].

        Whitening the sum instead of each tile halves the work, but squares the rounding error. It
        is done if that error is within `tolerance`, which requires float64.
        """
        if self.mesh is not None:
            shard_tolerance = None if tolerance is None else tolerance / self.mesh.size
            return self._run_on_shards(
                sum_shards,
                lambda shard, *arrays: shard.compute_feature_gram(*arrays, shard_tolerance),
                weight,
                extra_columns,
            )

        def sum_outer_products(features: _FeatureTiles) -> jax.Array:
            def compute_lower_blocks(
                tile: PyTree, sqrt_weight: jax.Array, extra_block: jax.Array
            ) -> list[list[jax.Array]]:
                A = [a * sqrt_weight for a in (*features.compute_panels(tile), extra_block.T)]
                return [[dot(a, b.T) for b in A[: i + 1]] for i, a in enumerate(A)]

            arrays = jnp.sqrt(weight), extra_columns
            array_tiles = tiles.split_rows(arrays, self._tile_size, zeros=True)
            blocks = tiles.sum_tiles(compute_lower_blocks, features.inputs, *array_tiles)
            return assemble_symmetric(blocks)

        def whiten_tiles() -> jax.Array:
            return sum_outer_products(self._split_features())

        def whiten_sum() -> jax.Array:
            total = sum_outer_products(self._split_kernel_matrix())
            T = block_diag(self.whitener, jnp.eye(extra_columns.shape[1], dtype=total.dtype))
            return dot(dot(T, total), T.T)

        if self.stored is not None or tolerance is None or weight.dtype != jnp.float64:
            return whiten_tiles()
        center_diagonal = products.compute_kernel_diagonal(self.kernel, self.Z)
        amplification = jnp.sum(jnp.square(self.whitener * center_diagonal))
        is_accurate = jnp.finfo(weight.dtype).eps * weight.sum() * amplification <= tolerance
        return jax.lax.cond(is_accurate, whiten_sum, whiten_tiles)

    @property
    def _tile_size(self) -> int:
        return tiles.choose_tile_size(len(self.X), max(tiles.get_tile_area() // len(self.Z), 1024))

    def _split_features(self) -> _FeatureTiles:
        """Split Φᵀ into tiles."""
        panels = get_panel_slices(len(self.Z))
        if self.stored is not None:
            return _FeatureTiles(lambda tile: [tile[panel] for panel in panels], self.stored)
        pairs = self.kernel.prepare(self.X, self.Z)

        def compute_panels(rows: PyTree) -> list[jax.Array]:
            K = pairs.compute_block(rows, pairs.columns)
            return [dot(self.whitener[p, : p.stop], K[:, : p.stop].T) for p in panels]

        return _FeatureTiles(compute_panels, tiles.split_rows(pairs.rows, self._tile_size))

    def _split_kernel_matrix(self) -> _FeatureTiles:
        """Split K(Z, X) into tiles."""
        pairs = self.kernel.prepare(self.Z, self.X)
        panel_rows = [index_leaves(pairs.rows, panel) for panel in get_panel_slices(len(self.Z))]
        return _FeatureTiles(
            lambda columns: [pairs.compute_block(rows, columns) for rows in panel_rows],
            tiles.split_rows(pairs.columns, self._tile_size),
        )

    def _run_on_shards(
        self,
        combine_shards: Callable[..., jax.Array],
        method: Callable[..., jax.Array | None],
        *arrays: jax.Array,
    ) -> jax.Array:
        """Call `method(shard, *arrays)` on each device's rows. `arrays` are padded with zeros."""
        assert self.mesh is not None

        def run_on_shard(
            X: jax.Array, stored: jax.Array | None, *shards: jax.Array | None
        ) -> jax.Array | None:
            restored = (
                jnp.zeros((len(X), 0), a.dtype) if shard is None else shard
                for a, shard in zip(arrays, shards, strict=True)
            )
            return method(self.replace(X=X, stored=stored, mesh=None), *restored)

        # JAX 0.11 crashes when it compiles a `shard_map` of a matrix without columns.
        padded = [pad_for_mesh(a, self.mesh, zeros=True) if a.size else None for a in arrays]
        X = pad_for_mesh(self.X, self.mesh)
        return combine_shards(run_on_shard, self.mesh, X, self.stored, *padded)
