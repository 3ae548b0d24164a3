"""Loading 64-bit arrays without `jax_enable_x64`. The opposite case needs no conversion."""

import jax
import numpy as np

from rkhs_jax._runtime.arrays import canonicalize_array, get_float_dtype
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.types import ArrayLeaf
from rkhs_jax.gp.posterior import PosteriorCovariance
from rkhs_jax.kernels import Kernel
from rkhs_jax.losses import Loss
from rkhs_jax.space.function import Function
from rkhs_jax.space.null_space import NullPart
from rkhs_jax.space.split_storage import narrow_to_float32, split_into_parts
from rkhs_jax.splines.sweeps import PiecewiseCubic
from rkhs_jax.statistics.pca import Centering

# These are used only inside `run_compiled`, which joins the parts of a `SplitFloat64`.
_COMPILED_ONLY_TYPES = Centering, NullPart, PiecewiseCubic, PosteriorCovariance
_CONVERTED_TYPES = Function, Kernel, Loss, *_COMPILED_ONLY_TYPES


def restore_array(array: np.ndarray, kind: str) -> ArrayLeaf:
    """Convert `array` to its saved `kind`: "jax", "numpy" or "scalar".

    A JAX array stays on the host if transferring it to a device would lose precision.
    """
    if kind != "jax":
        return array[()] if kind == "scalar" else array.copy()
    with np.errstate(over="ignore"):
        canonical = canonicalize_array(array)
    is_lossless = canonical.dtype == array.dtype or (
        array.dtype.kind in "iu" and (canonical == array).all()
    )
    return jax.device_put(canonical) if is_lossless else array.copy()


def adapt_to_x64_setting[T](tree: T) -> T:
    """Without `jax_enable_x64`, convert the float64 arrays that predictions use to float32 parts.

    Other values, such as an objective, stay on the host in float64.
    """
    if get_float_dtype() == np.float64:
        return tree
    return jax.tree.map(_convert_node, tree, is_leaf=lambda x: isinstance(x, _CONVERTED_TYPES))


def _convert_node(node: object) -> object:
    if isinstance(node, Function):
        return narrow_to_float32(node)
    if isinstance(node, Kernel | Loss):
        return round_to_float32(split_into_parts(node))
    return split_into_parts(node) if isinstance(node, _COMPILED_ONLY_TYPES) else node
