"""Seeded random sampling of row indices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from rkhs_jax._runtime.arrays import get_array_namespace
from rkhs_jax._runtime.types import HostOrDeviceArray


class StratifiedSample(NamedTuple):
    """One row index per stratum, and the size of that stratum."""

    indices: HostOrDeviceArray
    stratum_sizes: HostOrDeviceArray


def sample_uniform(key: ArrayLike, count: int) -> Float[Array, " count"]:
    """Sample `count` float32 values uniformly from [0, 1), given raw uint32 key data."""
    # Philox compiles several times faster than Threefry on a CPU.
    _, bits = jax.lax.rng_bit_generator(jnp.resize(key, (4,)), (count,), jnp.uint32)
    return (bits >> 8).astype(jnp.float32) / 2**24


def sample_indices(
    weights: jax.Array, count: int, offsets: jax.Array | None = None
) -> Int[Array, " count"]:
    """Sample indices in proportion to `weights`, one from each of `count` strata of equal weight.

    `offsets` are the positions in [0, 1) within the strata. The default is their midpoints.
    """
    cumulative = jnp.cumsum(weights.astype(jnp.float32))
    offset = 0.5 if offsets is None else offsets[:count]
    positions = (jnp.arange(count, dtype=jnp.float32) + offset) / count * cumulative[-1]
    positions = jnp.minimum(positions, jnp.nextafter(cumulative[-1], 0))
    return jnp.searchsorted(cumulative, positions, side="right").astype(jnp.int32)


def sample_strata(active: int | HostOrDeviceArray, count: int) -> StratifiedSample:
    """Split the active rows into `count` contiguous strata, and sample one row from each.

    `active` is a boolean mask, or the number of rows if all are active.
    """
    xp = get_array_namespace(active)
    cumulative = None if isinstance(active, int) else xp.cumsum(active, dtype=np.int32)
    min_size, remainder = divmod(active if cumulative is None else cumulative[-1], count)
    strata = np.arange(count, dtype=np.int32)
    sizes = min_size + (strata < remainder)
    offsets = np.random.default_rng(0).integers(2**31, size=count, dtype=np.int32)
    ranks = strata * min_size + xp.minimum(strata, remainder) + offsets % xp.maximum(sizes, 1)
    ranks = xp.where(sizes > 0, ranks, 0)
    indices = ranks if cumulative is None else xp.searchsorted(cumulative, ranks, side="right")
    return StratifiedSample(indices.astype(np.int32), sizes.astype(np.float32))
