"""Plot contents, against dense float64 references and models with known values."""

import io
import subprocess
import sys

import jax
import numpy as np
import pytest
import reference
from backend import FLOAT64_PRECISION
from numpy.testing import assert_allclose, assert_array_equal
from problems import KERNEL, make_points
from scipy.interpolate import make_smoothing_spline
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

import rkhs_jax as rk
from rkhs_jax import plot

matplotlib = pytest.importorskip("matplotlib")
from matplotlib.collections import PathCollection, PolyCollection  # noqa: E402
from matplotlib.contour import ContourSet  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

X = make_points(d=2).astype(float)
x = X[:, 0]
y = np.sin(2 * X[:, 0]) + 0.2 * X[:, 1]
LINEAR_FUNCTION = rk.Function(rk.kernels.Linear(), np.eye(2), [2.0, -1.0])


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def posterior():
    return rk.posterior(KERNEL, x, y, lam=0.1, precision=FLOAT64_PRECISION)


def get_collections(ax, kind):
    return [artist for artist in ax.collections if isinstance(artist, kind)]


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_band_edges(band):
    """The lower and upper edge of a band, along the grid."""
    pd = pytest.importorskip("pandas")
    heights = pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1]
    return heights.min(), heights.max()


@pytest.mark.parametrize("noise, link", [(False, None), (True, np.exp)])
def test_posterior_with_data_and_band(ax, posterior, noise, link):
    assert plot.curve(posterior, list(x), list(y), ax=ax, level=0.9, noise=noise, link=link) is ax
    grid, line = ax.lines[0].get_data()
    assert (grid[0], grid[-1]) == (x.min(), x.max())
    cross = reference.gaussian(grid, x, 1.25)
    smoother = np.linalg.solve(reference.gaussian(x, x, 1.25) + 0.1 * np.eye(len(x)), cross.T).T
    mean = smoother @ y
    sd = np.sqrt(1 - np.sum(smoother * cross, 1) + 0.1 * noise)
    expected = (link or np.asarray)([mean, *norm.interval(0.9, mean, sd)])
    assert_allclose(
        [line, *get_band_edges(*get_collections(ax, PolyCollection))], expected, atol=1e-4
    )
    assert_array_equal(get_collections(ax, PathCollection)[0].get_offsets(), np.c_[x, y])
    assert get_legend_labels(ax) == ["90% band" + " of y" * noise]


def test_curve_without_band_spans_centers(ax, posterior):
    plot.curve(posterior, ax=ax, level=None)
    plot.curve(posterior.solution, ax=ax)
    plot.curve(posterior.solution.function, ax=ax, color="red")
    assert not ax.collections and ax.get_legend() is None
    for line in ax.lines:
        assert_array_equal(line.get_xdata()[[0, -1]], [x.min(), x.max()])
        assert_array_equal(line.get_ydata(), ax.lines[0].get_ydata())
    assert [line.get_color() for line in ax.lines][-1] == "red"


def test_large_x_offset_keeps_precision(ax):
    t = 1.7e9 + np.linspace(0, 6, len(y))
    plot.curve(rk.smoothing_spline(t, y, lam=0.01), ax=ax)
    grid, line = ax.lines[0].get_data()
    assert_allclose(grid[[0, -1]], t[[0, -1]], rtol=0, atol=1e-5)
    assert_allclose(line, make_smoothing_spline(t - 1.7e9, y, lam=0.01)(grid - 1.7e9), atol=1e-4)


def test_large_intercept_does_not_quantize_curve(ax):
    for offset in (0, 1e6):
        targets = offset + np.round(8 * y) / 8  # Exact in float32.
        plot.curve(
            rk.fit(KERNEL, x, targets, lam=0.1, intercept=True, precision=FLOAT64_PRECISION), ax=ax
        )
    assert_allclose(ax.lines[1].get_ydata() - 1e6, ax.lines[0].get_ydata(), atol=2e-3)


def test_quantiles_are_paired_in_any_order(ax):
    q = np.array([0.9, 0.5, 0.25, 0.1, 0.75])
    plot.curve(lambda x: x[:, None] + q, x, y, ax=ax, quantiles=q)
    grid = ax.lines[0].get_xdata()
    assert get_legend_labels(ax) == ["median", "10% to 90%", "25% to 75%"]
    for band, low in zip(get_collections(ax, PolyCollection), (0.1, 0.25), strict=True):
        assert_allclose(get_band_edges(band), [grid + low, grid + 1 - low], atol=1e-12)
    assert len({line.get_color() for line in ax.lines}) == 1


def test_scatter_is_subsampled_within_span(ax):
    x_large = np.append(np.linspace(0, 2, 50_000), np.nan)
    plot.curve(np.sin, x_large, np.sin(x_large), ax=ax, span=(0, 1))
    x_plotted, y_plotted = get_collections(ax, PathCollection)[0].get_offsets().T
    assert len(x_plotted) == 10_000 and 0.99 < x_plotted.max() <= 1
    assert_allclose(y_plotted, np.sin(x_plotted))


@pytest.mark.parametrize("names", [[False, True], [-1, 1], [3, 42], ["no", "yes"]])
def test_binary_decision_boundary(ax, names):
    positive = 2 * X[:, 0] > X[:, 1]
    plot.boundary(LINEAR_FUNCTION, X, [names[int(p)] for p in positive], ax=ax)
    assert get_legend_labels(ax) == list(map(str, names))
    for scatter, members in zip(
        get_collections(ax, PathCollection), (~positive, positive), strict=True
    ):
        assert_array_equal(scatter.get_offsets(), X[members])
    decision_boundary = (
        next(c for c in get_collections(ax, ContourSet) if not c.filled).get_paths()[0].vertices
    )
    assert_allclose(2 * decision_boundary[:, 0], decision_boundary[:, 1], atol=1e-5)


@pytest.mark.parametrize("count", [3, 12])
def test_class_colors_match_decision_regions(ax, count):
    def score_by_distance(P):
        return -np.linalg.norm(P[:, None] - X[:count], axis=2)

    # The last class has no rows, and one row has no label.
    labels = [*range(count - 1), None]
    plot.boundary(score_by_distance, X[:count], labels, ax=ax, span=[(-3, 3), (-3, 3)])
    regions = [c for c in get_collections(ax, ContourSet) if c.filled]
    inside = [region.get_paths()[0].contains_points(X[:count]) for region in regions]
    assert_array_equal(inside, np.eye(count))
    scatter = get_collections(ax, PathCollection)
    assert [len(d.get_offsets()) for d in scatter] == [1] * (count - 1) + [0]
    colors = [[tuple(c.get_facecolor()[0, :3]) for c in part] for part in (regions, scatter)]
    assert colors[0] == colors[1] and len(set(colors[0])) == count


@pytest.mark.filterwarnings("error")
def test_dataframe_labels_are_rendered_literally(ax):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, columns=["cost in $ or $", "_b"])
    labels = pd.Series(np.array(["_low", r"$\oops$", "$1-$2"])[np.digitize(x, [-0.5, 0.5])])
    plot.boundary(LogisticRegression().fit(frame, labels), frame, labels, ax=ax)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    for name in (*frame.columns, *labels.unique()):
        assert f"{name}</text>" in svg.getvalue()


def test_surface_and_scatter_share_color_scale(ax):
    pd = pytest.importorskip("pandas")
    ax.set_xlabel("existing label")
    target = pd.Series(y, name="height")
    plot.surface(
        LINEAR_FUNCTION, pd.DataFrame(X, columns=["a", "b"]), target, ax=ax, levels=[-1, 0, 2]
    )
    (filled,) = get_collections(ax, ContourSet)
    (scatter,) = get_collections(ax, PathCollection)
    values = filled.get_paths()[1].vertices @ [2, -1]
    assert_allclose([values.min(), values.max()], [0, 2], atol=1e-5)
    assert scatter.norm is filled.norm
    assert_array_equal(scatter.get_array(), y)
    labels = ax.get_xlabel(), ax.get_ylabel(), filled.colorbar.ax.get_ylabel()
    assert labels == ("existing label", "b", "height")


def test_margin_is_clipped_to_kernel_domain(ax):
    plot.surface(rk.Function(rk.kernels.ChiSquared(), np.eye(2), [1.0, -1.0]), ax=ax)
    assert ax.get_xlim() == ax.get_ylim() == (0, 1)


def test_history_plots(posterior):
    solution = posterior.solution
    errors, criteria = Figure().subplots(2)
    plot.history(solution.replace(history=np.array([1, 0.1, 1e-4, np.nan])), ax=errors)
    plot.history(solution.replace(history=None), ax=errors)
    plot.history(solution, ax=errors, label="direct", marker="x")
    assert errors.lines[0].get_xydata().tolist() == [[1, 1], [2, 0.1], [3, 1e-4]]
    for line in errors.lines[1:]:
        assert_allclose(line.get_ydata(), [solution.error])
    assert (errors.get_yscale(), get_legend_labels(errors)) == ("log", ["direct"])

    plot.history(rk.Tuned(KERNEL, 0.1, solution, np.array([3.0, -1.0]), 1.0), ax=criteria)
    assert criteria.lines[0].get_xydata().tolist() == [[0, 3], [1, -1]]
    assert criteria.get_yscale() == "linear"


@pytest.mark.parametrize(
    "plot_fn, arguments, options, message",
    [
        (plot.curve, (LINEAR_FUNCTION,), {}, r"one feature.*\(2, 2\)"),
        (plot.surface, (LINEAR_FUNCTION, make_points()), {}, r"two features.*\(96, 3\)"),
        (plot.boundary, (np.sin, x), {}, "For one, use curve"),
        (plot.curve, (np.sin, x, y[1:]), {}, r"96 rows.*\(95,\)"),
        (plot.curve, (np.sin, x, X), {}, r"1 outputs.*\(96, 2\)"),
        (plot.curve, (np.sin,), {}, "Pass span="),
        (plot.curve, (np.sin,), {"span": (1, 0)}, "increasing"),
        (plot.curve, (np.sin, x), {"level": 95}, "probability"),
        (plot.curve, (np.sin, x), {"quantiles": [0.1, 0.9]}, "quantiles has 2"),
        (plot.curve, (lambda x: np.nan * x, x), {}, "no finite value"),
        (plot.curve, (x, y), {}, "must be a fit"),
        (plot.curve, (KERNEL, x), {}, "rk.section"),
        (plot.surface, (np.sin, X), {}, "model has 2"),
        (plot.boundary, (LINEAR_FUNCTION, X, y), {}, "96 labels"),
        (plot.boundary, (LINEAR_FUNCTION, X), {"classes": "abc"}, "classes has 3"),
        (plot.history, (LINEAR_FUNCTION,), {}, "fit or tune"),
    ],
)
def test_invalid_input_raises_before_plotting(ax, plot_fn, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        plot_fn(*arguments, ax=ax, **options)
    assert not ax.has_data()


def test_batch_of_solutions_raises(ax, posterior):
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), posterior.solution)
    for plot_fn in (plot.curve, plot.history):
        with pytest.raises(ValueError, match="batch of solutions"):
            plot_fn(batch, ax=ax)


def test_matplotlib_is_imported_lazily_and_its_state_is_unchanged():
    script = """
import sys, numpy as np
from rkhs_jax import plot
assert "matplotlib" not in sys.modules
import matplotlib.figure
matplotlib.use("agg")
settings = dict(matplotlib.rcParams)
plot.surface(lambda X: X[:, 0], np.eye(2), ax=matplotlib.figure.Figure().subplots())
assert "matplotlib.pyplot" not in sys.modules and dict(matplotlib.rcParams) == settings
assert plot.curve(np.sin, [0, 1]).figure is not plot.curve(np.sin, [0, 1]).figure
"""
    subprocess.run([sys.executable, "-c", script], check=True)
