"""The job `scaling` as a plot of time against the number of rows."""

from pathlib import Path

from bench.harness import Result

PANELS = {"exact": "Exact ridge fit", "500 centers": "Ridge fit on 500 centers"}
COLORS = {"rk.fit": "#0072b2", "PyTorch Cholesky": "#009e73"}  # The rest are scikit-learn's.


def draw_scaling_plot(results: list[Result], path: Path) -> None:
    """Plot `results`, whose labels have the form "NAME, PANEL, n = ROWS", to `path`."""
    from matplotlib.figure import Figure

    lines: dict[tuple[str, str], dict[int, float]] = {}
    for result in results:
        if not result.failure:
            name, panel, rows = result.label.split(", ")
            n = int(rows.removeprefix("n = ").replace(",", ""))
            lines.setdefault((name, panel), {})[n] = result.best_seconds
    figure = Figure(figsize=(7.2, 3), layout="constrained")
    axes = dict(zip(PANELS, figure.subplots(1, len(PANELS)), strict=True))
    for (name, panel), times in lines.items():
        color = COLORS.get(name, "#d55e00")
        axes[panel].loglog(list(times), list(times.values()), "o-", ms=4, c=color, label=name)
        axes[panel].legend(frameon=False)
    for panel, ax in axes.items():
        ax.set(title=PANELS[panel], xlabel="Rows", ylabel="Seconds")
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.tick_params(which="minor", labelbottom=False, labelleft=False)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
    figure.savefig(path, dpi=120)
