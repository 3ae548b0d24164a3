"""Functions and their geometry, predictions, files and plots."""

import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from matplotlib.figure import Figure
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC

import rkhs_jax as rk
from bench.survey.cases import Trial, generate_points, generate_targets, register_case
from rkhs_jax.kernels import Custom, Gaussian, Linear, Warped

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


def compute_gaussian_gram(X, Z):
    """The Gaussian Gram matrix with lengthscale √d, computed in place in NumPy."""
    scale = X.dtype.type(1 / X.shape[1])
    K = (scale * X) @ Z.T
    K -= scale / 2 * np.einsum("ij,ij->i", X, X)[:, None]
    K -= scale / 2 * np.einsum("ij,ij->i", Z, Z)
    return np.exp(K, out=K)


def multiply_blocked(X, Z, w, compute_gram=compute_gaussian_gram):
    block_rows = max(2**18 // len(Z), 64)  # Blocks that stay in the cache.
    if len(X) <= block_rows:
        return compute_gram(X, Z) @ w
    return np.concatenate(
        [compute_gram(X[i : i + block_rows], Z) @ w for i in range(0, len(X), block_rows)]
    )


def evaluate_gaussian(scale, x, z):
    return jnp.exp(-jnp.sum((x - z) ** 2) / (2 * scale))


def apply_tanh(gain, x):
    return jnp.tanh(gain * x)


KERNELS = {  # From d to our kernel and NumPy's Gram function.
    "": lambda d: (Gaussian(d**0.5), compute_gaussian_gram),
    "sum": lambda d: (
        Gaussian(d**0.5) + Linear(),
        lambda X, Z: compute_gaussian_gram(X, Z) + X @ Z.T,
    ),
    "plain": lambda d: (lambda x, z: evaluate_gaussian(d, x, z), compute_gaussian_gram),
    "Custom": lambda d: (Custom(evaluate_gaussian, float(d)), compute_gaussian_gram),
    "Warped": lambda d: (
        Warped(Gaussian(d**0.5), apply_tanh, 1.0),
        lambda X, Z: compute_gaussian_gram(np.tanh(X), np.tanh(Z)),
    ),
}


class SampledFunction(NamedTuple):
    function: rk.Function
    centers: np.ndarray  # On the host, as are the weights.
    weights: np.ndarray


def sample_function(m, d=5, outputs=None, seed=1, kernel=None):
    Z = generate_points(m, d, seed)
    w = generate_targets(Z, outputs)
    return SampledFunction(rk.Function(kernel or Gaussian(d**0.5), Z, w), Z, w)


def register_evaluation(d, outputs=None, name=""):
    @register_case(f"f(X) d={d} c={outputs or 1} {name}", 100, 1000, 10_000)
    def build_batch_trial(n):
        kernel, compute_gram = KERNELS[name](d)
        X = generate_points(n, d)
        f, Z, w = sample_function(min(n, 3000), d, outputs, kernel=kernel)
        return Trial(lambda X, f: f(X), (X, f), lambda: multiply_blocked(X, Z, w, compute_gram))

    if d == 1 or name in ("sum", "Custom"):  # For one point, other cases cover these code paths.
        return

    @register_case(f"f(x) d={d} c={outputs or 1} {name}", 100, 3000, 30_000)
    def build_point_trial(m):
        kernel, compute_gram = KERNELS[name](d)
        X = generate_points(1, d)
        f, Z, w = sample_function(m, d, outputs, kernel=kernel)
        return Trial(lambda x, f: f(x), (X[0], f), lambda: compute_gram(X, Z) @ w)


for shape in (1,), (5,), (1000,), (20, 100), *((5, None, name) for name in KERNELS if name):
    register_evaluation(*shape)


@register_case("predict, fitted in float64", 1, 1000, 10_000)
def build_float64_predict_trial(n):
    Z = generate_points(1000, 5, 1).astype(float)
    X = generate_points(n, 5).astype(float)
    solution = rk.fit(
        Gaussian(5**0.5), Z, generate_targets(Z), lam=1e-3, intercept=True, precision="float64"
    )
    peer = KernelRidge(alpha=1e-3, kernel="rbf", gamma=0.1).fit(Z, generate_targets(Z))
    return Trial(lambda X, solution: solution.predict(X), (X, solution), lambda: peer.predict(X))


@register_case("predict, 50 sizes up to", 200, 2000, 20_000)
def build_varying_size_trial(n):
    f, Z, w = sample_function(500)
    X = generate_points(n, 5)
    sizes = np.random.default_rng(0).integers(1, n, 50)
    peer = lambda: [multiply_blocked(X[:size], Z, w) for size in sizes]  # noqa: E731
    return Trial(lambda: [f(X[:size]) for size in sizes], (), peer, modes=("eager",))


@register_case("eager grad of f(x)", 100, 3000, 30_000)
def build_eager_gradient_trial(m):
    """An eager derivative's time is mostly tracing, so the peer is plain JAX."""
    f, Z, w = sample_function(m)
    x = generate_points(1, 5)[0]
    Z, w = jax.device_put((Z, w))
    peer = jax.grad(
        jax.jit(lambda x, Z, w: jax.vmap(evaluate_gaussian, (None, None, 0))(5, x, Z) @ w)
    )
    return Trial(jax.grad(f), (x,), lambda: peer(x, Z, w), modes=("eager",))


@register_case("section", 1, 100, 1000)
def build_section_trial(d):
    """Creating a function copies two arrays to the device, and so does the peer."""
    x = generate_points(1, d)
    weight = np.ones(1, np.float32)
    arguments = x[0], Gaussian()
    return Trial(
        lambda x, k: rk.section(k, x).centers, arguments, lambda: jax.device_put((x, weight))
    )


@register_case("f + 2 g", 100, 10_000, 100_000)
def build_sum_trial(m):
    f, Z, a = sample_function(m)
    g, X, b = sample_function(m, seed=2)
    peer = lambda: jax.device_put((np.vstack([Z, X]), np.hstack([a, 2 * b])))  # noqa: E731
    return Trial(lambda f, g: (f + 2 * g).expansion, (f, g), peer)


def register_geometry(d, outputs=None):
    """The inner product and the norm are in float64, and so are their peers."""

    def sample_float64_pair(m):
        samples = (sample_function(m, d, outputs, seed) for seed in (1, 2))
        return [SampledFunction(f, Z.astype(float), w.astype(float)) for f, Z, w in samples]

    @register_case(f"inner d={d} c={outputs or 1}", 100, 600, 6000)
    def build_inner_trial(m):
        (f, Z, a), (g, X, b) = sample_float64_pair(m)
        return Trial(rk.inner, (f, g), lambda: np.vdot(b, multiply_blocked(X, Z, a)))

    @register_case(f"objective d={d} c={outputs or 1}", 100, 2000, 20_000)
    def build_objective_trial(n):
        f, Z, w = sample_function(min(n, 1000), d, outputs)
        X = generate_points(n, d)
        y = generate_targets(X, outputs)
        return Trial(
            lambda f, X, y: rk.objective(f, X, y, lam=0.1),
            (f, X, y),
            lambda: (
                np.sum((multiply_blocked(X, Z, w) - y) ** 2)
                + 0.1 * np.vdot(w, multiply_blocked(Z, Z, w))
            ),
        )

    if outputs:  # The remaining cases would repeat these products.
        return

    @register_case(f"norm d={d}", 100, 600, 6000)
    def build_norm_trial(m):
        f, Z, a = sample_float64_pair(m)[0]
        return Trial(rk.norm, (f,), lambda: np.vdot(a, multiply_blocked(Z, Z, a)) ** 0.5)

    @register_case(f"project d={d}", 30, 200, 2000)
    def build_project_trial(n):
        (f, Z, a), (g, X, _) = sample_float64_pair(n)

        def run_peer():  # LAPACK's pivoted Cholesky, as the points may be dependent.
            R, order, rank, _ = scipy.linalg.lapack.dpstrf(
                compute_gaussian_gram(X, X).T, overwrite_a=True
            )
            values = multiply_blocked(X[order[:rank] - 1], Z, a)
            return scipy.linalg.cho_solve((R[:rank, :rank], False), values, check_finite=False)

        return Trial(lambda f, X: rk.project(f, X).weights, (f, np.asarray(g.centers)), run_peer)


register_geometry(5)
register_geometry(100, 20)


class SavedFiles(NamedTuple):
    function: rk.Function
    save_peer: Callable[[], None]
    our_path: str
    peer_path: str


def save_files(m):
    """The peer is NumPy's own archive, which also has checksums."""
    f, Z, w = sample_function(m, 50)
    our_path = f"{TEMPORARY_DIRECTORY.name}/ours"
    peer_path = f"{TEMPORARY_DIRECTORY.name}/peer"

    def save_peer():
        with open(peer_path, "wb") as file:
            np.savez(file, Z, w)
            file.flush()
            os.fsync(file.fileno())

    rk.save(our_path, f)
    save_peer()
    return SavedFiles(f, save_peer, our_path, peer_path)


@register_case("save", 100, 20_000, 200_000)
def build_save_trial(m):
    saved = save_files(m)
    return Trial(rk.save, (saved.our_path, saved.function), saved.save_peer, modes=("eager",))


@register_case("load", 100, 20_000, 200_000)
def build_load_trial(m):
    saved = save_files(m)
    return Trial(
        rk.load,
        (saved.our_path,),
        lambda: jax.device_put({**np.load(saved.peer_path)}),
        modes=("eager",),
    )


def register_plot(name, d, draw_peer):
    """The peer draws a fitted SVC, with at most as many centers, on the same grid."""

    @register_case(f"plot {name}", 100, 500, 2000)
    def build_plot_trial(n):
        X = generate_points(n, d)
        y = generate_targets(X) > 0
        peer = SVC().fit(X, y)
        solution = rk.fit(Gaussian(), X, y, lam=0.5, loss=rk.losses.Logistic())
        return Trial(
            lambda: getattr(rk.plot, name)(solution, X, y, ax=Figure().subplots()),
            (),
            lambda: draw_peer(peer, X, y, Figure().subplots()),
            modes=("eager",),
        )


def draw_curve(model, X, y, ax):
    grid = np.linspace(X.min(), X.max(), 1000)
    ax.plot(grid, model.decision_function(grid[:, None]))
    ax.scatter(X, y)


def draw_regions(model, X, y, ax):
    DecisionBoundaryDisplay.from_estimator(model, X, grid_resolution=200, ax=ax)
    ax.scatter(*X.T, c=y)


register_plot("curve", 1, draw_curve)
register_plot("boundary", 2, draw_regions)
register_plot("surface", 2, draw_regions)
