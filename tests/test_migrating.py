"""Each conversion in docs/migrating.md, against the library that it converts from."""

import numpy as np
import pytest
from backend import FLOAT64_PRECISION
from problems import N, make_points, make_targets
from sklearn import linear_model, svm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import pairwise_kernels
from sklearn.multiclass import OneVsRestClassifier

import rkhs_jax as rk
from rkhs_jax import kernels
from rkhs_jax.sklearn import KernelClassifier, KernelRegressor

# Far from standard units, to detect any rescaling of the user's parameters.
X, X_TEST = (7 * make_points(seed=seed).astype(float) + 3 for seed in (0, 1))
Y = 40 * make_targets("squared", make_points()).astype(float) + 100
BINARY_LABELS, MULTICLASS_LABELS, COUNTS = (
    make_targets(name, make_points()) for name in ("logistic", "softmax", "poisson")
)
WEIGHT = np.random.default_rng(0).uniform(0.5, 2, N)
GAMMA = 0.005
C = 3.0
RBF = kernels.Gaussian((2 * GAMMA) ** -0.5)


def assert_close(actual, expected, tol):
    assert actual.shape == expected.shape
    assert np.sqrt(np.mean((actual - expected) ** 2)) < tol * expected.std()


def test_kernel_ridge():
    converted = KernelRegressor(RBF, lam=0.03, fit_intercept=False).fit(X, Y, WEIGHT)
    expected = KernelRidge(alpha=0.03, kernel="rbf", gamma=GAMMA).fit(X, Y, WEIGHT)
    assert_close(converted.predict(X_TEST), expected.predict(X_TEST), 1e-5)


def test_gaussian_process():
    converted = KernelRegressor(900 * kernels.Gaussian(9.0), lam=20 + 5, fit_intercept=False).fit(
        X, Y
    )
    kernel = sk.ConstantKernel(900) * sk.RBF(9.0) + sk.WhiteKernel(5)
    expected = GaussianProcessRegressor(kernel, alpha=20, optimizer=None).fit(X, Y)
    (mean, std), (expected_mean, expected_std) = (
        m.predict(X_TEST, True) for m in (converted, expected)
    )
    assert_close(mean, expected_mean, 1e-5)
    assert_close(std**2 + 5, expected_std**2, 1e-5)
    assert converted.noise_std_ == pytest.approx(5)


def test_support_vector_regression():
    converted = KernelRegressor(RBF, loss=rk.losses.EpsilonInsensitive(8.0), lam=1 / (2 * 50))
    expected = svm.SVR(C=50, epsilon=8.0, gamma=GAMMA, tol=1e-8)
    assert_close(converted.fit(X, Y).predict(X_TEST), expected.fit(X, Y).predict(X_TEST), 0.02)


@pytest.mark.parametrize("y", [BINARY_LABELS, MULTICLASS_LABELS], ids=["binary", "multiclass"])
def test_support_vector_classification(y):
    class_weight = {0: 2.0, 1: 0.5} if y is BINARY_LABELS else None
    converted = KernelClassifier(RBF, loss="hinge", lam=1 / (2 * C), class_weight=class_weight)
    expected = OneVsRestClassifier(svm.SVC(C=C, gamma=GAMMA, class_weight=class_weight, tol=1e-8))
    assert_close(
        *(model.fit(X, y).decision_function(X_TEST) for model in (converted, expected)), 0.02
    )


@pytest.mark.parametrize(
    "y", [BINARY_LABELS, pytest.param(MULTICLASS_LABELS, marks=pytest.mark.slow)], ids=["2", "3"]
)
def test_logistic_regression(y):
    converted = KernelClassifier(kernels.Linear(), loss="logistic", lam=1 / (2 * 0.002))
    expected = linear_model.LogisticRegression(C=0.002, tol=1e-10, max_iter=10_000)
    assert_close(*(model.fit(X, y).predict_proba(X_TEST) for model in (converted, expected)), 2e-3)


@pytest.mark.slow
def test_poisson_regression():
    converted = KernelRegressor(kernels.Linear(), loss="poisson", lam=N * 50 / 2)
    expected = linear_model.PoissonRegressor(alpha=50, tol=1e-10)
    assert_close(*(model.fit(X, COUNTS).predict(X_TEST) for model in (converted, expected)), 5e-3)


def test_sklearn_kernels():
    P = np.abs(make_points(8)).astype(float)

    def compute_sklearn_gram(metric, **settings):
        return pairwise_kernels(P, metric=metric, **settings)

    for converted, expected in [
        (kernels.Gaussian((2 * 0.3) ** -0.5), compute_sklearn_gram("rbf", gamma=0.3)),
        (kernels.Laplacian(1 / 0.3), compute_sklearn_gram("laplacian", gamma=0.3)),
        (
            0.3**3 * kernels.Polynomial(degree=3, offset=2 / 0.3),
            compute_sklearn_gram("poly", gamma=0.3, coef0=2),
        ),
        (kernels.Linear(), compute_sklearn_gram("linear")),
        (kernels.Cosine(), compute_sklearn_gram("cosine")),
        (kernels.ChiSquared(0.3), compute_sklearn_gram("chi2", gamma=0.3)),
        (kernels.Matern(2.0, nu=2.5), sk.Matern(2.0, nu=2.5)(P)),
        (kernels.RationalQuadratic(2.0, 0.7), sk.RationalQuadratic(2.0, 0.7)(P)),
        (kernels.Linear() + 1.5**2, sk.DotProduct(1.5)(P)),
    ]:
        np.testing.assert_allclose(rk.gram(converted, P), expected, rtol=2e-5)
    periodic = rk.gram(kernels.Periodic(2.0, 0.7), P[:, :1])
    np.testing.assert_allclose(periodic, sk.ExpSineSquared(2.0, 0.7)(P[:, :1]), rtol=2e-5)
    scaled, explicit = (svm.SVR(gamma=g).fit(X, Y) for g in ("scale", 1 / (3 * X.var())))
    np.testing.assert_allclose(scaled.predict(X_TEST), explicit.predict(X_TEST))


def test_gpytorch_kernels():
    gp = pytest.importorskip("gpytorch").kernels
    torch = pytest.importorskip("torch")
    P = np.abs(make_points(8))
    lengthscales = torch.tensor([1.0, 2.0, 3.0])
    for converted, kernel, values in [
        (
            kernels.Gaussian(lengthscales.numpy()),
            gp.RBFKernel(ard_num_dims=3),
            {"lengthscale": lengthscales},
        ),
        (kernels.Matern(2.0, nu=2.5), gp.MaternKernel(nu=2.5), {"lengthscale": 2.0}),
        (kernels.RationalQuadratic(2.0, 0.7), gp.RQKernel(), {"lengthscale": 2.0, "alpha": 0.7}),
        (
            kernels.Periodic(2**0.5, 0.7),
            gp.PeriodicKernel(),
            {"lengthscale": 2.0, "period_length": 0.7},
        ),
        (0.3 * kernels.Linear(), gp.LinearKernel(), {"variance": 0.3}),
        (kernels.Polynomial(degree=3, offset=2.0), gp.PolynomialKernel(3), {"offset": 2.0}),
        (
            kernels.OnColumns(kernels.Gaussian(2.0), [0, 2]),
            gp.RBFKernel(active_dims=[0, 2]),
            {"lengthscale": 2.0},
        ),
    ]:
        expected = kernel.initialize(**values)(torch.tensor(P)).to_dense().detach()
        np.testing.assert_allclose(rk.gram(converted, P), expected, rtol=1e-4)


def test_gpytorch_exact_gp():
    gpytorch = pytest.importorskip("gpytorch")
    torch = pytest.importorskip("torch")

    class ExactModel(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))

    x, y, x_test = map(torch.tensor, (X, Y, X_TEST))
    likelihood = gpytorch.likelihoods.GaussianLikelihood().initialize(noise=25.0)
    model = ExactModel(x, y, likelihood)
    base = gpytorch.kernels.RBFKernel().initialize(lengthscale=9.0)
    model.kernel = gpytorch.kernels.ScaleKernel(base).initialize(outputscale=900.0)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model.double())(model(x), y)
    kernel = 900 * kernels.Gaussian(9.0)
    likelihood_value = rk.criteria.marginal_likelihood(
        kernel, X, Y, lam=25.0, precision=FLOAT64_PRECISION
    )
    assert -likelihood_value / N == pytest.approx(evidence.item(), rel=1e-5)

    posterior = rk.posterior(kernel, X, Y, lam=25.0, precision=FLOAT64_PRECISION)
    with torch.no_grad():
        f = model.eval()(x_test)
        assert_close(posterior.mean(X_TEST), f.mean.numpy(), 1e-5)
        assert_close(posterior.covariance(X_TEST), f.covariance_matrix.numpy(), 1e-4)
        assert_close(posterior.variance(X_TEST) + 25, likelihood(f).variance.numpy(), 1e-4)
