"""Models of every type on synthetic data, and their predictions.

Run as a script, it writes the files of the current format version. Never overwrite older ones:
they represent models that users have saved, and fix the names of the functions and keys below.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import rkhs_jax as rk
from rkhs_jax import kernels as K
from rkhs_jax import losses as L

rng = np.random.default_rng(0)
X = rng.uniform(0.1, 2, (12, 2)).astype(np.float32)
Y = np.sin(3 * X[:, 0]) * X[:, 1]
QUERIES = X[:5] + np.float32(0.125)
TIMES = 1.7e9 + 1000 * X.astype(float) + 0.3


def cauchy(x, z):
    return 1 / (1 + jnp.sum((x - z) ** 2))


def shifted(p, x, z):
    return (p["shift"] + x @ z) ** 2


def squash(p, x):
    return jnp.tanh(p * x)


def slope(x):
    return x @ np.array([[1.0], [0.25]])


class Ramp(K.Kernel):
    height: float

    def __call__(self, x, z):
        return self.height * jnp.minimum(x, z).sum()


def build_user_kernel(value):
    warped = K.Warped(K.Gaussian(value), squash, value)
    return K.Custom(shifted, {"shift": value}) + warped + K.OnColumns(cauchy, 1) * Ramp(value)


TEMPLATES = {"own": (build_user_kernel(1.0), slope)}


def build_models():
    smooth = 2.0 * K.Gaussian([1.0, 0.7]) + K.Matern(1.5, nu=2.5) * K.Periodic(2.0, period=3.0)
    fit = rk.fit(smooth, X, Y, lam=1e-6, intercept=True, centers="auto")
    with jax.enable_x64(True):
        x64 = rk.smoothing_spline(TIMES, Y.astype(float), 1.0)
    radial = K.Laplacian(2.0) + K.RationalQuadratic(1.5, alpha=0.5) + K.Geographic(99.0, nu=0.5)
    dot = K.Normalized(K.Polynomial(3, 0.5)) + K.Linear() ** 2 + K.Cosine() + 0.25
    other = K.ChiSquared(0.5) + K.SpectralMixture([1, 0.5], [2, 3], [0.1, 0.2])
    k = K.Gaussian(0.8)
    return {
        "kernel": radial + dot + other,
        "discrete": K.Categorical() + K.Precomputed(np.eye(5) + 1 / 3),
        "fit": fit,
        "own": rk.fit(build_user_kernel(0.5), X, Y, lam=0.1, null_space=slope),
        "cubic": rk.smoothing_spline(X[:, 0], Y, 1e-3),
        "x64": x64,
        "posterior": rk.posterior(k, X, Y, lam=0.1, intercept=True),
        "path": rk.ridge_path(k, X, Y, lams=[0.01, 1.0]),
        "pca": rk.kernel_pca(k, X, components=2),
        "tuned": rk.tune(k, X, Y, max_steps=3),
        "compressed": rk.compress(rk.Function(k, X, Y), centers=4),
        "test": rk.mmd_test(k, X, QUERIES, permutations=19),
        "losses": [L.Squared(), L.Huber(0.25), L.Absolute(), L.Pinball(0.9), L.Poisson()]
        + [L.EpsilonInsensitive(0.2), L.Logistic(), L.Hinge(), L.SquaredHinge(), L.Softmax()],
    }


PREDICTIONS = {
    "kernel": lambda k: rk.gram(k, QUERIES),
    "discrete": lambda k: rk.gram(k, np.arange(5)),
    "fit": lambda s: s.predict(QUERIES),
    "own": lambda s: s.predict(QUERIES),
    "cubic": lambda s: s.predict(QUERIES[:, 0]),
    "x64": lambda s: s.predict(TIMES[:5] + 125),
    "posterior": lambda p: np.array([p.mean(QUERIES), p.variance(QUERIES)]),
    "path": lambda p: p.predict(QUERIES),
    "pca": lambda p: p.transform(QUERIES),
    "tuned": lambda t: t.solution.predict(QUERIES),
    "compressed": lambda c: c.function(QUERIES),
    "test": lambda t: np.array([t.statistic, t.p_value]),
    "losses": lambda losses: jax.jit(
        lambda: jnp.array([loss(QUERIES[0], 1).sum() for loss in losses])
    )(),
}

if __name__ == "__main__":
    stem = Path(__file__).with_name(f"version_{rk.io.archive.VERSION}")
    models = build_models()
    expected = {name: PREDICTIONS[name](model) for name, model in models.items()}
    with jax.enable_x64(True):
        expected["x64"] = PREDICTIONS["x64"](models["x64"])
    with open(f"{stem}_predictions.npz", "xb") as file:
        np.savez(file, **expected)
    rk.save(f"{stem}.npz", models)
