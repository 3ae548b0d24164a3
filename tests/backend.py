"""Test settings that depend on the default backend."""

import jax

IS_CPU = jax.default_backend() == "cpu"

# With precision="auto", a CPU solves small problems in float64. A GPU starts in float32, and stops
# at the documented tolerance. A test that asserts a smaller error passes this `precision`.
FLOAT64_PRECISION = "auto" if IS_CPU else "float64"

# Under `jit`, `vmap` or `scan`, a GPU has no float64 fallback for a smooth loss. A traced fit whose
# `lam` is too small for float32 passes this `precision`.
TRACED_PRECISION = "auto" if IS_CPU else "float64"
