"""Fit the Mauna Loa CO2 record with two losses, and forecast the held-out final years."""

import argparse
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import rkhs_jax as rk

CREDIT = "C. D. Keeling and T. P. Whorf, public domain"
TEST_START_YEAR = 1997  # The months from this year on are held out.
LAM = 0.1


class Co2Series(NamedTuple):
    year: np.ndarray
    ppm: np.ndarray


def load_co2() -> Co2Series:
    """Load the midpoint of each month as a fractional year, and its mean CO2 in ppm."""
    lines = (resources.files("rkhs_jax") / "demo_data" / "co2.csv").read_text().splitlines()
    year, month, ppm = np.loadtxt(lines, delimiter=",", skiprows=1, unpack=True)
    return Co2Series(year + (month - 0.5) / 12, ppm)


def build_co2_kernel() -> rk.kernels.Kernel:
    """Sum a long-term trend, a slowly varying annual cycle and short-term irregularities."""
    kernels = rk.kernels
    trend = 60.0**2 * kernels.Gaussian(lengthscale=60.0)
    annual_cycle = kernels.Periodic(lengthscale=1.4, period=1.0)
    seasonal = 3.0**2 * kernels.Gaussian(lengthscale=100.0) * annual_cycle
    irregular = 0.6**2 * kernels.Matern(nu=1.5, lengthscale=1.0)
    return trend + seasonal + irregular


def save_plot(
    year: np.ndarray, ppm: np.ndarray, solutions: dict[str, rk.Solution], path: Path
) -> None:
    """Plot the whole record and a close-up of the held-out years, and save them to `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, width_ratios=(3, 2))
    for axes, start_year in zip(panels, (year[0], TEST_START_YEAR - 2), strict=True):
        grid = np.linspace(start_year, year[-1], 2000)
        axes.axvspan(TEST_START_YEAR, year[-1], color="0.92", label="held out")
        is_visible = year >= start_year
        axes.plot(year[is_visible], ppm[is_visible], "k.", ms=3, label="monthly mean")
        for (name, solution), style in zip(solutions.items(), ("-", "--"), strict=True):
            axes.plot(grid, solution.predict(grid), style, lw=1, label=f"{name} loss")
        axes.set(xlabel="year", ylabel="CO₂ (ppm)")
    panels[0].legend()
    figure.suptitle(f"CO₂ at Mauna Loa ({CREDIT})")
    figure.savefig(path, dpi=130)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m rkhs_jax", description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default="rkhs_jax_demo.png",
        help="the path of the plot (%(default)s)",
    )
    output_path = parser.parse_args(argv).output

    year, ppm = load_co2()
    train = year < TEST_START_YEAR
    kernel = build_co2_kernel()
    device = jax.devices()[0]
    print(f"Monthly CO2 at Mauna Loa ({CREDIT})")
    print(f"{train.sum()} months to fit, and {(~train).sum()} from {TEST_START_YEAR} on held out")
    print(f"Device: {device} ({device.device_kind}), JAX {jax.__version__}\n")
    print("Loss     Held-out RMSE  Status     Steps  First call, compiling  Repeated")

    solutions = {}
    for name, loss in (("Squared", rk.losses.Squared()), ("Huber", rk.losses.Huber(delta=0.2))):
        seconds = []
        for _ in range(2):
            start_time = time.perf_counter()
            solution = rk.fit(kernel, year[train], ppm[train], loss=loss, lam=LAM, intercept=True)
            solutions[name] = jax.block_until_ready(solution)
            seconds.append(time.perf_counter() - start_time)
        rmse = np.sqrt(np.mean((solution.predict(year[~train]) - ppm[~train]) ** 2))
        print(
            f"{name:7}  {rmse:9.2f} ppm  {solution.status!s:9}  {int(solution.steps):5}"
            f"  {seconds[0]:19.2f} s  {seconds[1]:6.3f} s"
        )

    try:
        save_plot(year, ppm, solutions, output_path)
    except ImportError:
        print("\nFor a plot, install Matplotlib: pip install matplotlib")
    except (OSError, ValueError) as error:
        parser.exit(1, f"\nCould not save {output_path}: {error}\n")
    else:
        print(f"\nSaved {output_path}")


if __name__ == "__main__":
    main()
