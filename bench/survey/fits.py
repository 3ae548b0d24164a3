"""`fit`, by method and loss. Each call also predicts, as the peers' do."""

import jax.numpy as jnp
import numpy as np
import optax
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import HuberRegressor, LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR

import rkhs_jax as rk
from bench.survey.cases import Trial, generate_points, generate_targets, register_case

kernels = rk.kernels
losses = rk.losses
EXACT_SIZES = (100, 1000, 10_000)
CENTERS_SIZES = (1000, 20_000, 200_000)


def register_fit(
    name, sizes, generate_y, build_peer, *, d=5, kernel=kernels.Gaussian, lam=0.1, **options
):
    """`build_peer(gamma, n)` is an estimator for the Gaussian kernel of lengthscale √d."""

    def fit_and_predict(scale, X, y, queries):
        return rk.fit(kernel(scale), X, y, lam=lam, **options).predict(queries)

    @register_case(f"fit {name}", *sizes)
    def build_fit_trial(n):
        X = generate_points(n, d)
        queries = generate_points(100, d, seed=1)
        y = generate_y(X)
        estimator = build_peer(0.5 / d, n)
        arguments = np.float32(np.sqrt(d)), X, y, queries
        return Trial(fit_and_predict, arguments, lambda: estimator.fit(X, y).predict(queries))


def build_kernel_ridge(gamma, n, lam=0.1):
    return KernelRidge(alpha=lam, kernel="rbf", gamma=gamma)


def prepend_nystroem(model, max_components=300):
    """For n > `max_components`, the peer solves an easier problem than the exact fit."""
    return lambda gamma, n: make_pipeline(
        Nystroem(gamma=gamma, n_components=min(n, max_components)), model
    )


def build_label_generator(class_count):
    return lambda X: np.unique(generate_targets(X, class_count).argmax(1), return_inverse=True)[1]


def generate_counts(X):
    return np.random.default_rng(0).poisson(np.exp(1 + generate_targets(X)))


def build_plain_kernel(scale):
    return lambda x, z: jnp.exp(-0.5 * jnp.sum(((x - z) / scale) ** 2))


for d in 1, 5, 100, 1000:
    register_fit(f"ridge d={d}", EXACT_SIZES, generate_targets, build_kernel_ridge, d=d)
register_fit("ridge c=100", EXACT_SIZES, lambda X: generate_targets(X, 100), build_kernel_ridge)
register_fit(
    "ridge small lam",
    EXACT_SIZES,
    generate_targets,
    lambda *a: build_kernel_ridge(*a, 1e-3),
    lam=1e-3,
)
register_fit(
    "ridge composite",
    EXACT_SIZES,
    generate_targets,
    build_kernel_ridge,
    kernel=lambda s: kernels.Gaussian(s) + kernels.Matern(s, nu=2.5),
)
register_fit(
    "ridge function", EXACT_SIZES, generate_targets, build_kernel_ridge, kernel=build_plain_kernel
)
register_fit(
    "ridge warped",
    EXACT_SIZES,
    generate_targets,
    build_kernel_ridge,
    kernel=lambda s: kernels.Warped(kernels.Gaussian(), jnp.multiply, 1 / s),
)

logistic = LogisticRegression(C=5, tol=1e-6, max_iter=2000)
SMOOTH_LOSSES = {
    "logistic": (build_label_generator(2), logistic, {"loss": losses.Logistic()}),
    "softmax c=5": (build_label_generator(5), logistic, {"loss": losses.Softmax(), "outputs": 5}),
    "softmax c=100": (
        build_label_generator(100),
        logistic,
        {"loss": losses.Softmax(), "outputs": 100},
    ),
    "poisson": (
        generate_counts,
        PoissonRegressor(alpha=1e-4, max_iter=2000),
        {"loss": losses.Poisson()},
    ),
    "huber": (
        generate_targets,
        HuberRegressor(alpha=0.2, max_iter=2000),
        {"loss": losses.Huber(0.3)},
    ),
}
for name, (generate_y, model, options) in SMOOTH_LOSSES.items():
    register_fit(name, (100, 500, 5000), generate_y, prepend_nystroem(model, 2000), **options)
    sizes = CENTERS_SIZES if "100" not in name else (1000, 3000, 30_000)
    register_fit(
        f"centers {name}", sizes, generate_y, prepend_nystroem(model), centers=300, **options
    )
for d in 1, 5, 1000:
    register_fit(
        f"centers ridge d={d}",
        (1000, 10_000, 100_000),
        generate_targets,
        prepend_nystroem(Ridge(0.1)),
        d=d,
        centers=300,
    )
register_fit(
    "centers ridge c=100",
    CENTERS_SIZES,
    lambda X: generate_targets(X, 100),
    prepend_nystroem(Ridge(0.1)),
    centers=300,
)
register_fit(
    "lbfgs",
    CENTERS_SIZES,
    build_label_generator(2),
    prepend_nystroem(logistic),
    centers=300,
    loss=losses.Logistic(),
    optimizer=optax.lbfgs(),
)

for C in 5, 500:
    settings = {"lam": 0.5 / C, "intercept": True}
    register_fit(
        f"hinge C={C}",
        EXACT_SIZES,
        build_label_generator(2),
        lambda g, n, C=C: SVC(C=C, gamma=g),
        loss=losses.Hinge(),
        **settings,
    )
    register_fit(
        f"epsilon C={C}",
        (100, 500, 5000),
        generate_targets,
        lambda g, n, C=C: SVR(C=C, gamma=g),
        loss=losses.EpsilonInsensitive(),
        **settings,
    )
