"""Line plots: a model of one feature, and the convergence history of a fit."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.gp.posterior import Posterior
from rkhs_jax.plot.axes import add_legend, draw_band, escape_label, prepare_axes
from rkhs_jax.plot.view import (
    BatchFunction,
    Model,
    View,
    get_shape,
    read_float64,
    require_single_concrete_model,
    to_matrix,
)
from rkhs_jax.solvers.solution import Solution
from rkhs_jax.tuning.tune import Tuned

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType


def curve(
    model: Model,
    X: ArrayInput | None = None,
    y: ArrayInput | None = None,
    *,
    ax: "Axes | None" = None,
    span: ArrayInput | None = None,
    label: str | Sequence[str] | None = None,
    link: BatchFunction | None = None,
    level: float | None = 0.95,
    noise: bool = False,
    quantiles: ArrayInput | None = None,
    **style: Any,
) -> "Axes":
    """Plot a model of one feature as one line per output, with its data.

    Args:
        model: A fitted model, or a function of a batch of points.
        X, y: The data, of shapes (n,) or (n, 1), and (n,) or (n, outputs). They are drawn as
            points if both are given.
        ax: The axes. By default, those of a new figure.
        span: The range (low, high). By default that of X, or else of the centers.
        label: The legend label of the line, or one label per output.
        link: A function applied to the values, such as `numpy.exp` for a Poisson fit.
        level: The probability of a `Posterior`'s credible band, or None for no band.
        noise: Whether the band is for a new observation, instead of for f.
        quantiles: The quantile levels of a `Pinball` fit. The area between the k-th lowest and the
            k-th highest is shaded.
        **style: Matplotlib line properties, such as `color`.

    Returns:
        The axes.

    Example:
        >>> ax = rk.plot.curve(np.sin, span=(0, 6), label="sine")
        >>> [line.get_label() for line in ax.lines]
        ['sine']
    """
    view = View(model, X, y, span, 1)
    (x,), f = view.evaluate_model()
    link = link or np.asarray
    lines = to_matrix(link(f))
    output_count = lines.shape[1]
    targets = None if y is None else to_matrix(read_float64(y, "y"))[view.row_indices]
    if targets is not None and targets.shape[1] not in (1, output_count):
        raise ValueError(f"The model has {output_count} outputs, but y has shape {get_shape(y)}.")
    q = None if quantiles is None else np.ravel(read_float64(quantiles, "quantiles"))
    line_labels = _build_line_labels(label, output_count, q)
    if level is not None and not 0 < level < 1:
        raise ValueError(f"level must be a probability between 0 and 1, but is {level}.")
    if noise and not isinstance(model, Posterior):
        raise ValueError(
            f"noise=True requires the result of rk.posterior, not a {type(model).__name__}."
        )

    ax = view.prepare_axes(ax, y)
    order = np.arange(output_count) if q is None else np.argsort(q)
    colors: list[ColorType] = []
    for rank, output in enumerate(order):
        (line,) = ax.plot(x, lines[:, output], label=line_labels[output], **style)
        if q is not None and 2 * rank + 1 != output_count:
            line.set_linewidth(line.get_linewidth() / 2)
        if q is not None and colors:
            line.set_color(colors[0])
        colors.append(line.get_color())

    if q is not None:
        band_count = output_count // 2
        for band in range(band_count):
            low = order[band]
            high = order[-1 - band]
            band_label = _join_label(
                label, f"{_format_percent(q[low])} to {_format_percent(q[high])}"
            )
            opacity_factor = (band + 1) / band_count
            draw_band(ax, x, lines[:, low], lines[:, high], colors[0], band_label, opacity_factor)
    elif isinstance(model, Posterior) and level is not None:
        variance = read_float64(model.variance(x), "The variance") + noise * float(
            model.solution.lam
        )
        half_width = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(variance)
        lower = to_matrix(link((f.T - half_width).T)).T
        upper = to_matrix(link((f.T + half_width).T)).T
        suffix = f"{_format_percent(level)} band" + (" of y" if noise else "")
        band_label = _join_label(label if output_count == 1 else None, suffix)
        for output, color in enumerate(colors):
            draw_band(ax, x, lower[output], upper[output], color, None if output else band_label)

    if targets is not None:
        for column, color in zip(targets.T, colors, strict=False):
            color = "0.35" if targets.shape[1] == 1 else color
            ax.scatter(view.points[:, 0], column, view.marker_size, color=color, alpha=0.6, lw=0)
    return add_legend(ax)


def history(
    result: Solution | Posterior | Tuned,
    *,
    ax: "Axes | None" = None,
    label: str | None = None,
    **style: Any,
) -> "Axes":
    """Plot the convergence history of a fit or of a hyperparameter search.

    Args:
        result: A `Solution` or a `Posterior`, for the estimated error at each convergence check, or
            a `Tuned`, for the criterion at each step.
        ax: The axes. By default, those of a new figure.
        label: The legend label of the line.
        **style: Matplotlib line properties, such as `color`.

    Returns:
        The axes.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> solution = rk.fit(rk.kernels.Gaussian(), X, X[:, 0] ** 2, lam=0.1)
        >>> rk.plot.history(solution).get_ylabel()
        'estimated error'
    """
    result = result.solution if isinstance(result, Posterior) else result
    if not isinstance(result, Solution | Tuned):
        raise ValueError(f"result must come from fit or tune, but is a {type(result).__name__}.")
    require_single_concrete_model(result)
    values = np.array(() if result.history is None else result.history, float).ravel()
    values = values[~np.isnan(values)]

    if isinstance(result, Tuned):
        ax = prepare_axes(ax, "step", "criterion")
        first_index = 0
    else:
        ax = prepare_axes(ax, "convergence check", "estimated error")
        first_index = 1
        values = values if len(values) else np.array([result.error], float)
        values[values == 0] = np.finfo(float).eps  # A logarithmic axis cannot show 0.
        ax.set_yscale("log")
    (line,) = ax.plot(first_index + np.arange(len(values)), values, ".-", label=escape_label(label))
    line.set(**style)
    ax.locator_params("x", integer=True, min_n_ticks=1)
    return add_legend(ax)


def _build_line_labels(
    label: str | Sequence[str] | None, output_count: int, quantiles: np.ndarray | None
) -> list[str | None]:
    """Build the legend label of each output's line, or None to omit it from the legend."""
    if quantiles is not None:
        if len(quantiles) != output_count:
            raise ValueError(
                f"The model has {output_count} outputs, but quantiles has {len(quantiles)} entries."
            )
        labels: list[str | None] = [None] * output_count
        if output_count % 2:  # The other lines are labeled by the bands between them.
            middle = np.argsort(quantiles)[output_count // 2]
            q = quantiles[middle]
            suffix = "median" if q == 0.5 else f"{_format_percent(q)} quantile"
            labels[middle] = _join_label(label, suffix)
        return labels
    if label is None or not np.ndim(label):
        return [escape_label(label)] + [None] * (output_count - 1)
    if len(label) != output_count:
        raise ValueError(f"The model has {output_count} outputs, but label has {len(label)} names.")
    return [escape_label(name) for name in label]


def _join_label(label: object, suffix: str) -> str:
    return suffix if label is None else f"{escape_label(label)}, {suffix}"


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.5g}%"
