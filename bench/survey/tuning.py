"""Criteria, `tune`, paths, posteriors, splines and estimators. The peers compute in float64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.interpolate import RBFInterpolator, make_smoothing_spline
from scipy.linalg import cho_solve, cholesky, eigh, solve_triangular
from scipy.linalg.lapack import dtrtri
from scipy.spatial.distance import pdist
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC, SVR

import rkhs_jax as rk
from bench.survey.cases import MODES, Trial, generate_points, generate_targets, register_case
from rkhs_jax.kernels import Gaussian, Warped
from rkhs_jax.sklearn import KernelClassifier, KernelRegressor

LAM = 0.1
EAGER = ("eager",)
SIZES = (100, 1000, 4000)
LAMS = np.logspace(-4, 1, 50)


def select_modes(n, typical_size=1000):
    """Transformations are timed at the typical size only, because compilation takes seconds."""
    return MODES if n == typical_size else EAGER


def compute_gram(X, Z):
    return rbf_kernel(X.astype(float), Z.astype(float), gamma=0.5 / X.shape[1])


def factorize(A):
    A.flat[:: len(A) + 1] += LAM
    return cholesky(A.T, lower=True, overwrite_a=True, check_finite=False)


def whiten(L, B):
    return solve_triangular(L, B, lower=True, check_finite=False)


def compute_likelihood(X, y):
    L = factorize(compute_gram(X, X))
    return np.sum(whiten(L, y) ** 2) / 2 + np.log(np.diag(L)).sum()


def compute_leave_one_out(X, y):
    T = dtrtri(factorize(compute_gram(X, X)), lower=1, overwrite_c=1)[0]
    return np.mean(((T.T @ (T @ y)).T / np.einsum("ij,ij->j", T, T)) ** 2)


def compute_nystrom_terms(X, y, m, variances):
    features = whiten(cholesky(compute_gram(X[:m], X[:m]), lower=True), compute_gram(X[:m], X))
    L = factorize(features @ features.T)
    return whiten(L, features @ y), variances and np.square(whiten(L, features)).sum(0)


def register_criterion(name, sizes, d, outputs=None, kernel_name="Gaussian", centers=None):
    @register_case(f"{name} {kernel_name} d={d} c={outputs or 1} m={centers}", *sizes)
    def build_criterion_trial(n):
        X = generate_points(n, d)
        k = Gaussian(np.sqrt(d))
        y = generate_targets(X, outputs)
        compute_criterion = getattr(rk.criteria, name)
        kernel = {
            "Gaussian": k,
            "ARD": Gaussian(np.full(d, np.sqrt(d))),
            "composite": 2.0 * k + rk.kernels.Matern(3.0),
            "Custom": rk.kernels.Custom(lambda s, x, z: jax.numpy.exp(-s * (x - z) @ (x - z)), 0.1),
            "Warped": Warped(k, lambda W, x: jax.numpy.tanh(x @ W), np.eye(d, dtype="f4")),
        }[kernel_name]
        compute_exact = (
            compute_likelihood if name == "marginal_likelihood" else compute_leave_one_out
        )
        return Trial(
            lambda k, X, y: compute_criterion(k, X, y, lam=LAM, centers=centers),
            (kernel, X, y),
            lambda: (
                compute_nystrom_terms(X, y, centers, compute_exact is compute_leave_one_out)
                if centers
                else compute_exact(X, y)
            ),
            modes=select_modes(n, 10_000 if centers else 1000),
        )


register_criterion("marginal_likelihood", SIZES, 5)
for kernel_name in ("composite", "Custom", "Warped"):
    register_criterion("marginal_likelihood", [1000], 5, kernel_name=kernel_name)
register_criterion("marginal_likelihood", [1000], 1000, 100, "ARD")
register_criterion("marginal_likelihood", [30_000], 20, centers=300)
register_criterion("leave_one_out", SIZES, 1)
register_criterion("leave_one_out", [10_000, 100_000], 20, centers=300)
register_criterion("gcv", [1000], 50, 100)


def generate_labels(X, class_count):
    return np.argmax(generate_targets(X, class_count), 1)


def register_approximate_leave_one_out(loss, class_count, *sizes):
    @register_case(f"leave_one_out {loss} c={class_count}", *sizes)
    def build_leave_one_out_trial(n):
        X = generate_points(n, 5)
        y = generate_labels(X, class_count)
        peer = GaussianProcessClassifier(RBF(2.0), optimizer=None)
        options = {"lam": 0.5, "loss": loss, "outputs": class_count if class_count > 2 else None}
        return Trial(
            lambda k, X, y: rk.criteria.leave_one_out(k, X, y, **options),
            (Gaussian(2.0), X, y),
            lambda: peer.fit(X, y).predict_proba(X),  # Laplace's fit, and each row's variance.
            modes=select_modes(n),
        )


register_approximate_leave_one_out(rk.losses.Logistic(), 2, 100, 1000)
register_approximate_leave_one_out(rk.losses.Softmax(), 10, 500)


def register_tune(d, lengthscale):
    @register_case(f"tune d={d} lengthscales={np.size(lengthscale)}", 100, 600)
    def build_tune_trial(n):
        X = generate_points(n, d)
        y = generate_targets(X)
        peer = GaussianProcessRegressor(1.0 * RBF(lengthscale) + WhiteKernel())
        arguments = 1.0 * Gaussian(lengthscale), X, y
        return Trial(rk.tune, arguments, lambda: peer.fit(X, y), modes=EAGER)


register_tune(1, 1.0)
register_tune(10, np.ones(10))


@register_case("ridge_path", 100, 1000, 2000)
def build_ridge_path_trial(n):
    X = generate_points(n, 5)
    y = generate_targets(X)

    def run_peer():
        spectrum, V = eigh(compute_gram(X, X), driver="evd", overwrite_a=True, check_finite=False)
        inverse_spectrum = 1 / (spectrum[:, None] + LAMS)
        return V @ (inverse_spectrum * (y @ V)[:, None]) / (V**2 @ inverse_spectrum)

    def run_ours(k, X, y):
        return rk.ridge_path(k, X, y, lams=LAMS).leave_one_out

    return Trial(run_ours, (Gaussian(np.sqrt(5)), X, y), run_peer, modes=("eager", "jit"))


class PosteriorProblem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    kernel: rk.kernels.Kernel
    X_test: np.ndarray


def register_posterior(d, outputs, *sizes):
    def build_problem(n):
        X = generate_points(n, d)
        return PosteriorProblem(
            X, generate_targets(X, outputs), Gaussian(np.sqrt(d)), generate_points(n, d, 1)
        )

    @register_case(f"posterior d={d} c={outputs or 1}", *sizes)
    def build_posterior_trial(n):
        X, y, kernel, X_test = build_problem(n)

        def run_ours(k, X, y):
            posterior = rk.posterior(k, X, y, lam=LAM)
            return posterior.mean(X_test), posterior.variance(X_test)

        def run_peer():
            L = factorize(compute_gram(X, X))
            K = compute_gram(X_test, X)
            return K @ cho_solve((L, True), y), np.square(whiten(L, K.T)).sum(0)

        return Trial(run_ours, (kernel, X, y), run_peer, modes=select_modes(n))

    for method in ("mean", "variance", "covariance"):

        @register_case(f"posterior.{method} d={d} c={outputs or 1}", *sizes[:2])
        def build_method_trial(n, method=method):
            X, y, kernel, X_test = build_problem(n)
            L = factorize(compute_gram(X, X))
            posterior = rk.posterior(kernel, X, y, lam=LAM)
            peer = {
                "mean": lambda: compute_gram(X_test, X) @ y,
                "variance": lambda: np.square(whiten(L, compute_gram(X_test, X).T)).sum(0),
                "covariance": lambda: (
                    compute_gram(X_test, X_test) - (u := whiten(L, compute_gram(X_test, X).T)).T @ u
                ),
            }
            arguments = (
                lambda X_test, b: getattr(b, method)(X_test),
                (X_test, posterior),
                peer[method],
            )
            return Trial(*arguments, modes=select_modes(n))


register_posterior(5, None, *SIZES)
register_posterior(1000, 100, 1000)

for d in (2, 1000):

    @register_case(f"median_lengthscale d={d}", 100, 2000)
    def build_median_lengthscale_trial(n, d=d):
        X = generate_points(n, d)
        return Trial(rk.median_lengthscale, (X,), lambda: np.median(pdist(X)))


@register_case("constrain and unconstrain", 1000)
def build_constrain_trial(d):
    kernel = 2.0 * Gaussian(np.ones(d)) + rk.kernels.Periodic()
    return Trial(lambda k: rk.constrain(rk.unconstrain(k)), (kernel,), flops=40 * d)


class SplineProblem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    fit_peer: Callable[[], Any]


def register_spline(d, lam, outputs, *sizes):
    def build_problem(n):
        X = generate_points(n, d).astype(float)
        grid = np.linspace(-3, 3, n)  # SciPy's cubic needs sorted points that are not close.
        x, y = (
            (grid, generate_targets(grid[:, None], outputs))
            if d == 1
            else (X, generate_targets(X, outputs))
        )
        if d == 1:
            return SplineProblem(x, y, X[:, 0], lambda: make_smoothing_spline(x, y, lam=lam))
        if lam is None:  # SciPy cannot select `lam`, which takes at least one eigendecomposition.
            return SplineProblem(
                x, y, X, lambda: eigh(compute_gram(x, x), driver="evd", overwrite_a=True)
            )
        return SplineProblem(x, y, X, lambda: RBFInterpolator(x, y, smoothing=lam))

    @register_case(f"spline d={d} lam={lam} c={outputs or 1}", *sizes)
    def build_spline_fit_trial(n):
        x, y, _, fit_peer = build_problem(n)
        return Trial(
            lambda y, x: rk.smoothing_spline(x, y, lam).objective,
            (y, x),
            fit_peer,
            modes=select_modes(n, sizes[len(sizes) // 2]) if lam else EAGER,
        )

    if lam:

        @register_case(f"spline.predict d={d} c={outputs or 1}", *sizes)
        def build_spline_predict_trial(n):
            x, y, x_test, fit_peer = build_problem(n)
            our_spline = rk.smoothing_spline(x, y, lam)
            peer_spline = fit_peer()
            return Trial(
                lambda x_test, s: s.predict(x_test),
                (x_test, our_spline),
                lambda: peer_spline(x_test),
                modes=select_modes(n, sizes[len(sizes) // 2]),
            )


register_spline(1, LAM, None, 100, 10_000, 100_000)
register_spline(1, LAM, 100, 10_000)
register_spline(1, None, None, 100, 1000)
register_spline(2, LAM, None, 100, 1000, 4000)
register_spline(2, None, None, 100, 1000)


class EstimatorProblem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    our_estimator: KernelClassifier | KernelRegressor
    peer_estimator: SVC | SVR


def register_estimator(d, class_count):
    name = f"classifier d={d} classes={class_count}" if class_count else f"regressor d={d}"

    def build_problem(n):
        X = generate_points(n, d).astype(float)
        if class_count:
            return EstimatorProblem(X, generate_labels(X, class_count), KernelClassifier(), SVC())
        return EstimatorProblem(X, generate_targets(X), KernelRegressor(), SVR())

    @register_case(f"{name} fit", 500)
    def build_estimator_fit_trial(n):
        X, y, our_estimator, peer_estimator = build_problem(n)
        grid = GridSearchCV(
            peer_estimator, {"C": [1, 10, 100], "gamma": np.array([0.2, 1, 5]) / d}, cv=3
        )
        return Trial(lambda: our_estimator.fit(X, y).lam_, (), lambda: grid.fit(X, y), modes=EAGER)

    @register_case(f"{name} predict", 500)
    def build_estimator_predict_trial(n):
        X, y, our_estimator, peer_estimator = build_problem(n)
        method = getattr(our_estimator.fit(X, y), "predict_proba" if class_count else "predict")
        peer_estimator.fit(X, y)
        return Trial(method, (X,), lambda: peer_estimator.predict(X), modes=EAGER)


for d, class_count in [(1, 0), (1000, 0), (10, 2), (50, 100)]:
    register_estimator(d, class_count)
