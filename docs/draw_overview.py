"""Plot synthetic data and fits to overview.png, in the directory of this script."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import rkhs_jax as rk

rng = np.random.default_rng(0)
kernel = rk.kernels.Gaussian(1.2)
figure = Figure(figsize=(11, 3.5), layout="constrained")
posterior_ax, quantile_ax, class_ax = figure.subplots(1, 3, subplot_kw={"xticks": [], "yticks": []})

x = np.concatenate([rng.uniform(0, 4, 20), rng.uniform(6.5, 10, 16)])
y = np.sin(1.3 * x) + 0.2 * rng.normal(size=len(x))
rk.plot.curve(rk.posterior(kernel, x, y, lam=0.04), x, y, ax=posterior_ax)
posterior_ax.set_title("Squared loss: a mean and its band")
posterior_ax.legend(loc="upper left", fontsize="small")

x = rng.uniform(0, 10, 300)
y = np.sin(x) + (0.1 + 0.06 * x) * rng.normal(size=len(x))
levels = [0.05, 0.25, 0.5, 0.75, 0.95]
quantile_fit = rk.fit(kernel, x, y, lam=0.2, loss=rk.losses.Pinball(levels), intercept=True)
rk.plot.curve(quantile_fit, x, y, ax=quantile_ax, quantiles=levels, color="C1")
quantile_ax.set_title("Pinball loss: quantiles")
quantile_ax.legend(loc="upper left", fontsize="small")

labels = np.arange(300) % 3
radius = rng.uniform(0.3, 3, 300)
angle = 2 * np.pi * labels / 3 + 1.3 * radius + 0.25 * rng.normal(size=len(labels))
X = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
classifier = rk.fit(kernel, X, labels, lam=0.01, loss=rk.losses.Softmax())
rk.plot.boundary(classifier, X, labels, ax=class_ax)
class_ax.set_title("Softmax loss: classes")
class_ax.get_legend().remove()

figure.savefig(Path(__file__).with_name("overview.png"), dpi=110)
