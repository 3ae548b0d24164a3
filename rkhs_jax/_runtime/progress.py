"""A progress bar for long eager computations, on a terminal or in a notebook."""

import contextlib
import itertools
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.typing import ArrayLike
from tqdm import tqdm

DISPLAY_DELAY_SECONDS = 1.0  # Calls that finish sooner show no bar.

_bars_by_handle: dict[int, tqdm] = {}
_handle_counter = itertools.count()


def is_visible() -> bool:
    """Whether progress bars are displayed: in a notebook, or if stderr is a terminal."""
    return "ipykernel" in sys.modules or sys.stderr.isatty()


def create_bar(title: str, total: float | None, unit: str = "") -> tqdm:
    """A percentage bar up to `total`, or a counter of `unit` if `total` is None or 0."""
    progress_format = "{percentage:3.0f}%|{bar}|" if total else f"{{n}} {unit},"
    return tqdm(
        desc=title,
        total=total,
        bar_format="{desc}: " + progress_format + " {elapsed}{postfix}",
        delay=DISPLAY_DELAY_SECONDS,
        miniters=0,
        disable=not is_visible(),
    )


@contextlib.contextmanager
def track_progress(title: str) -> Iterator[np.ndarray]:
    """Yield a handle for `report_progress`. Exiting, as on Ctrl-C, cancels the computation."""
    handle = next(_handle_counter)
    with create_bar(title, 1.0) as _bars_by_handle[handle]:
        try:
            yield np.asarray(handle, np.int32)
        finally:
            del _bars_by_handle[handle]


def report_progress(handle: ArrayLike | None, error: ArrayLike, tol: ArrayLike) -> jax.Array | bool:
    """Show log(error) / log(tol) from compiled code. Returns whether the call was canceled."""
    if handle is None:
        return False
    result_struct = jax.ShapeDtypeStruct((), bool)
    return io_callback(_update_bar, result_struct, handle, jnp.float32(error), jnp.float32(tol))


def _update_bar(handle: jax.Array, error: jax.Array, tol: jax.Array) -> np.bool_:
    if (bar := _bars_by_handle.get(int(handle))) is None:
        return np.True_
    fraction = _compute_completed_fraction(float(error), float(tol))
    bar.set_postfix_str(f"error {float(error):.1e}", refresh=False)
    bar.update(max(fraction - bar.n, 0.0))
    return np.False_


def _compute_completed_fraction(error: float, tol: float) -> float:
    return np.log(max(error, tol)) / np.log(tol) if error < 1 and tol < 1 else 0.0
