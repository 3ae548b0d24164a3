"""Contour plots of a model of two features."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.plot.axes import (
    add_legend,
    escape_label,
    get_class_colors,
    get_column_names,
    import_matplotlib,
)
from rkhs_jax.plot.view import (
    GRID_SIZES,
    BatchFunction,
    Model,
    View,
    get_shape,
    read_float64,
    to_matrix,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_MARKERS = "os^DvP*X"  # Classes differ in marker too, so that they do not depend on color alone.


class _EncodedLabels(NamedTuple):
    """The classes in the order of the model's scores, and each row's index in them.

    The index of a missing label is -1. Without y, `class_index` is None.
    """

    classes: list[Hashable]
    class_index: np.ndarray | None


def boundary(
    model: Model,
    X: ArrayInput | None = None,
    y: ArrayInput | Iterable[Hashable] | None = None,
    *,
    ax: "Axes | None" = None,
    span: ArrayInput | None = None,
    classes: Iterable[Hashable] | None = None,
) -> "Axes":
    """Plot the decision regions of a classifier of two features, with its data.

    A single output predicts the second class where it is positive. With several outputs, the
    largest determines the class.

    Args:
        model: A fitted model, or a function of a batch of points.
        X, y: The data, of shapes (n, 2) and (n,). They are drawn as points if both are given.
            y holds labels or class indices.
        ax: The axes. By default, those of a new figure.
        span: The ranges ((left, right), (bottom, top)). By default around X, or else the centers.
        classes: The labels in the order of the model's outputs. By default an estimator's
            `classes_`, or else the sorted labels in y.

    Returns:
        The axes.

    Example:
        >>> ax = rk.plot.boundary(lambda X: X[:, 0], span=[(-1, 1), (-1, 1)], classes=["a", "b"])
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['a', 'b']
    """
    view = View(model, X, y, span, 2)
    coordinates, f = view.evaluate_model()
    scores = to_matrix(f)
    if scores.shape[1] == 1:
        scores = np.hstack([np.zeros_like(scores), scores])
    class_count = scores.shape[1]
    classes = getattr(model, "classes_", None) if classes is None else classes
    encoded = _encode_labels(y, None if classes is None else list(classes), class_count)

    ax = view.prepare_axes(ax)
    sorted_scores = np.sort(scores, axis=1)
    colors = get_class_colors(class_count)
    for index, (label, color) in enumerate(zip(encoded.classes, colors, strict=True)):
        # The margin over the best other class crosses 0 at the boundary, so its contour is smooth.
        best_other = np.where(scores.argmax(1) == index, sorted_scores[:, -2], sorted_scores[:, -1])
        margin = np.ma.masked_invalid(scores[:, index] - best_other).reshape(GRID_SIZES[2], -1)
        if margin.max() > 0:
            ax.contourf(*coordinates, margin, [0, np.inf], colors=[color], alpha=0.2, zorder=0.9)
            if margin.min() < 0:
                ax.contour(*coordinates, margin, [0], colors="0.25", linewidths=0.8)
        if encoded.class_index is None:
            points = np.empty((0, 2))
        else:
            points = view.points[encoded.class_index[view.row_indices] == index]
        ax.scatter(
            points[:, 0],
            points[:, 1],
            view.marker_size,
            color=color,
            marker=_MARKERS[index % len(_MARKERS)],
            lw=0,
            label=escape_label(label),
        )
    outside_axes = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": -(-class_count // 15)}
    placement = outside_axes if class_count > 6 else {}
    return add_legend(ax, markerscale=np.sqrt(30 / view.marker_size), **placement)


def surface(
    model: Model,
    X: ArrayInput | None = None,
    y: ArrayInput | None = None,
    *,
    ax: "Axes | None" = None,
    span: ArrayInput | None = None,
    link: BatchFunction | None = None,
    colorbar: bool = True,
    **style: Any,
) -> "Axes":
    """Plot a model of two features and one output as filled contours, with its data.

    Args:
        model: A fitted model, or a function of a batch of points.
        X, y: The data, of shapes (n, 2) and (n,). If both are given, they are drawn as points on
            the same color scale.
        ax: The axes. By default, those of a new figure.
        span: The ranges ((left, right), (bottom, top)). By default around X, or else the centers.
        link: A function applied to the values. It may select one of several outputs.
        colorbar: Whether to add a color bar beside the axes.
        **style: Options of Matplotlib's `contourf`, such as `cmap` and `levels`.

    Returns:
        The axes.

    Example:
        >>> ax = rk.plot.surface(lambda X: X[:, 0] * X[:, 1], span=[(0, 1), (0, 2)])
        >>> len(ax.figure.axes)  # The plot and its color bar.
        2
    """
    view = View(model, X, y, span, 2)
    coordinates, f = view.evaluate_model()
    f = to_matrix(f if link is None else link(f))
    if f.shape[1] != 1:
        raise ValueError(
            f"surface plots one output, but the model has {f.shape[1]}. Select one with "
            "link=lambda f: f[:, 0], or use boundary for a classifier."
        )
    targets = None if y is None else to_matrix(read_float64(y, "y"))[view.row_indices]
    if targets is not None and targets.shape[1] != 1:
        raise ValueError(f"surface requires one target per row, but y has shape {get_shape(y)}.")

    ax = view.prepare_axes(ax)
    finite_values = f[np.isfinite(f)]
    f_min = finite_values.min()
    style.setdefault(
        "levels", 24 if f_min < finite_values.max() else f_min + np.linspace(-1, 1, 26)
    )
    contours = ax.contourf(*coordinates, f.reshape(GRID_SIZES[2], -1), **style)
    if targets is not None:
        color_scale: dict[str, Any] = {"cmap": contours.cmap, "norm": contours.norm}
        ax.scatter(
            view.points[:, 0],
            view.points[:, 1],
            view.marker_size,
            c=targets[:, 0],
            edgecolors="w",
            lw=0.4,
            **color_scale,
        )
    if colorbar:
        low = min(contours.levels)
        high = max(contours.levels)
        ticks = import_matplotlib("ticker").AutoLocator().tick_values(low, high)
        ticks = ticks[np.abs(ticks - (low + high) / 2) <= 0.5001 * (high - low)]
        ax.figure.colorbar(contours, ax=ax, ticks=ticks, label=get_column_names(y, 1)[0])
    return ax


def _encode_labels(y: object, classes: list[Hashable] | None, class_count: int) -> _EncodedLabels:
    """Match y to `classes` or its own sorted labels, or else to 0, 1, ..., or else to -1 and 1."""
    if classes is not None and len(classes) != class_count:
        raise ValueError(
            f"The model has {class_count} classes, but classes has {len(classes)} entries."
        )
    if y is None:
        return _EncodedLabels(classes or list(range(class_count)), None)
    if (label_array := np.asarray(y)).shape[1:] not in ((), (1,)):
        raise ValueError(f"y must have one label per row, but has shape {label_array.shape}.")
    labels = label_array.ravel().tolist()
    # A missing label is None or unequal to itself. Its row is not drawn.
    distinct = {label for label in labels if label is not None and (label == label) is True}
    candidate_orders: list[list[Hashable]] = [
        classes or sorted(distinct, key=lambda label: (isinstance(label, str), label)),
        list(range(class_count)),
        [-1, 1],
    ]
    for order in candidate_orders:
        if len(order) == class_count and distinct <= set(order):
            index_by_label = {label: index for index, label in enumerate(order)}
            class_index = np.array([index_by_label.get(label, -1) for label in labels])
            return _EncodedLabels(classes or order, class_index)
    raise ValueError(
        f"The model has {class_count} classes, which do not match y's {len(distinct)} labels, such "
        f"as {sorted(map(str, distinct))[:4]}. Pass them in the model's order as classes=, or use "
        "surface for a regression."
    )
