"""Matplotlib utilities for axes, legends, colors and labels."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType


def escape_label(label: object) -> str | None:
    """Convert a label to text that Matplotlib shows verbatim.

    Matplotlib parses `$…$` as math, and omits a label with a leading underscore from the legend.
    """
    if label is None:
        return None
    text = str(label)
    text = text.replace("$", r"\$") if import_matplotlib().rcParams["text.parse_math"] else text
    return " " + text if text.startswith("_") else text


def get_column_names(data: object, column_count: int) -> list[str | None]:
    """Return the escaped column names of a data frame or series, or None for each column."""
    names = list(getattr(data, "columns", [getattr(data, "name", None)]))
    if len(names) != column_count:
        return [None] * column_count
    return [escape_label(name) for name in names]


def get_class_colors(class_count: int) -> "list[ColorType]":
    """Return the style's color cycle if it is long enough, and otherwise samples of a colormap."""
    matplotlib = import_matplotlib()
    cycle = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if class_count <= len(cycle):
        return cycle[:class_count]
    return [tuple(rgba) for rgba in matplotlib.colormaps["turbo"](np.linspace(0, 1, class_count))]


def draw_band(
    ax: "Axes",
    x: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    color: "ColorType",
    label: str | None,
    opacity_factor: float = 1,
) -> None:
    alpha = 0.25 * opacity_factor
    ax.fill_between(x, lower, upper, color=color, alpha=alpha, lw=0, label=label, zorder=0.9)


def prepare_axes(ax: "Axes | None", xlabel: str | None, ylabel: str | None) -> "Axes":
    """Return `ax`, or new axes if it is None, and set the axis labels that are still empty."""
    if ax is None:
        _, ax = import_matplotlib("pyplot").subplots(layout="constrained")
    elif not isinstance(ax, import_matplotlib("axes").Axes):
        raise ValueError(f"ax must be one Matplotlib Axes, not a {type(ax).__name__}.")
    for axis, text in ((ax.xaxis, xlabel), (ax.yaxis, ylabel)):
        if text and not axis.get_label_text():
            axis.set_label_text(text)
    return ax


def add_legend(ax: "Axes", **options: object) -> "Axes":
    """Add a legend if any artist has a label, and return `ax`."""
    handles, _ = ax.get_legend_handles_labels()
    if handles:
        ax.legend(**options)
    return ax


def import_matplotlib(*submodules: str) -> ModuleType:
    try:
        return import_module(".".join(("matplotlib", *submodules)))
    except ModuleNotFoundError as error:
        raise ImportError("Plotting requires Matplotlib: pip install matplotlib") from error
