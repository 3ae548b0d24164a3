"""The scikit-learn estimators. tests/test_migrating.py compares them with scikit-learn's own."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from backend import IS_CPU
from hypothesis import given
from hypothesis import strategies as st
from problems import KERNEL, N, make_points, make_targets
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import rkhs_jax as rk
from bench import datasets
from bench.jobs import estimators as jobs
from rkhs_jax.sklearn import KernelClassifier, KernelRegressor, variance
from rkhs_jax.solvers import cost_model

X, X_TEST = (make_points(seed=seed).astype(float) for seed in (0, 1))
Y, BINARY_LABELS, MULTICLASS_LABELS = (
    make_targets(name, X).astype(float) for name in ("squared", "logistic", "softmax")
)
COLUMNS = ["age", "height", "mass"]


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def compute_signal(X):
    return np.sin(2 * X[:, 0]) + 0.5 * X[:, -1] * X[:, 0]


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


def fit_and_predict(X=X, y=Y, X_test=X_TEST, weight=None, **settings):
    return KernelRegressor(**settings).fit(X, y, weight).predict(X_test)


def test_default_recovers_signal_and_irrelevant_feature():
    fitted = KernelRegressor().fit(X, Y)
    assert (
        compute_rms(fitted.predict(X_TEST) - compute_signal(X_TEST))
        < 0.4 * compute_signal(X_TEST).std()
    )
    assert np.argmax(fitted.kernel_.lengthscale) == 1
    assert fitted.noise_std_ == pytest.approx(0.3, rel=0.3)


@given(st.lists(st.integers(-9, 9), min_size=4, max_size=4), st.sampled_from([0, 1e3, 1e9]))
def test_predictions_are_invariant_to_units_and_offsets(exponents, offset):
    *scales, unit = 10.0 ** np.array(exponents)
    transformed = fit_and_predict(
        (X + offset) * scales, (Y + offset) * unit, (X_TEST + offset) * scales
    )
    assert compute_rms(transformed / unit - offset - fit_and_predict()) < 2e-3


@pytest.mark.parametrize("kernel", [None, rk.kernels.Gaussian(3600.0)], ids=["tuned", "given"])
def test_unix_timestamps_keep_precision(kernel):
    seconds = 3600 * X[:, :1]
    X_test = 3600 * X_TEST[:, :1]
    shifted = fit_and_predict(seconds + 1.3e9, Y + 1000, X_test + 1.3e9, kernel=kernel, lam=0.1)
    assert (
        compute_rms(shifted - 1000 - fit_and_predict(seconds, Y, X_test, kernel=kernel, lam=0.1))
        < 1e-4
    )


def test_tuned_gp_is_reported_in_input_units():
    raw = X * [1, 50, 0.01] + 9
    X_test = X_TEST * [1, 50, 0.01] + 9
    y = 20 * Y
    fitted = KernelRegressor(fit_intercept=False).fit(raw, y)
    noise = fitted.noise_std_**2
    kernel = Matern(np.asarray(fitted.kernel_.lengthscale), nu=1.5)
    gp = GaussianProcessRegressor(noise / fitted.lam_ * kernel, alpha=noise, optimizer=None)
    expected = gp.fit(raw, y).predict(X_test, return_std=True)
    np.testing.assert_allclose(fitted.predict(X_test, return_std=True), expected, atol=1e-3)
    # At the maximum-likelihood amplitude, the whitened targets have unit variance.
    assert y @ gp.alpha_ / N == pytest.approx(1, rel=1e-3)


def test_feature_scaling_is_robust_to_outlier():
    corrupted = X.copy()
    corrupted[0, 0] = 9999
    assert compute_rms(fit_and_predict(corrupted) - compute_signal(X_TEST)) < 1.1 * compute_rms(
        fit_and_predict() - compute_signal(X_TEST)
    )


def test_given_kernel_and_lam_are_not_tuned():
    assert KernelRegressor(lam=0.37).fit(X, 100 * Y).lam_ == 0.37
    small, large = (KernelRegressor(KERNEL).fit(X, unit * Y) for unit in (1, 1000))
    assert large.kernel_ is KERNEL and large.lam_ == pytest.approx(small.lam_, rel=1e-3)
    lams = small.lam_ * np.array([0.7, 1, 1.4])
    K = np.asarray(rk.gram(KERNEL, X), float)
    contrasts = np.linalg.svd(np.ones((N, 1)))[0][:, 1:]
    covariances = [contrasts.T @ (K + lam * np.eye(N)) @ contrasts for lam in lams]
    y = contrasts.T @ Y
    negative_likelihoods = [
        len(y) * np.log(y @ np.linalg.solve(C, y)) + np.linalg.slogdet(C)[1] for C in covariances
    ]
    assert np.argmin(negative_likelihoods) == 1


def test_weights_drop_and_repeat_rows_in_any_order(rng):
    weight = rng.integers(1, 4, N) * (np.arange(N) > 4)
    corrupted = np.where(weight[:, None], X, np.nan)
    order = rng.permutation(weight.sum())
    repeated = (np.repeat(part, weight, 0)[order] for part in (X, Y))
    np.testing.assert_array_equal(
        fit_and_predict(corrupted, weight=weight), fit_and_predict(*repeated)
    )


@pytest.mark.parametrize("weight", [1 / N, 50])
def test_predictions_are_invariant_to_weight_scale(weight):
    assert compute_rms(fit_and_predict(weight=weight) - fit_and_predict()) < 1e-3


def test_class_weights_equal_sample_weights():
    y = Y > 0.8
    balanced = KernelClassifier(KERNEL, lam=0.1, class_weight="balanced").fit(X, y)
    weighted = KernelClassifier(KERNEL, lam=0.1).fit(X, y, N / 2 / np.bincount(y)[1 * y])
    np.testing.assert_allclose(
        *(m.decision_function(X_TEST) for m in (balanced, weighted)), atol=1e-5
    )
    excluded = KernelClassifier(KERNEL, lam=0.1, class_weight={0: 0}).fit(X, MULTICLASS_LABELS)
    assert (
        set(excluded.predict(X_TEST)) == {1, 2} and not excluded.predict_proba(X_TEST)[:, 0].any()
    )


@pytest.mark.parametrize(
    "labels",
    [["no", "yes"], [1, 2], [False, True], [3, 7, 42], ["only"], np.array([4, 9], object)],
    ids=str,
)
def test_labels_round_trip_and_predict_matches_predict_proba(labels):
    label_indices = {1: np.zeros(N), 2: BINARY_LABELS, 3: MULTICLASS_LABELS}[len(labels)].astype(
        int
    )
    y = np.asarray(labels)[label_indices]
    fitted = KernelClassifier().fit(X, y)
    assert fitted.predict(X).dtype == y.dtype and np.mean(fitted.predict(X) == y) > 0.8
    probabilities = fitted.predict_proba(X_TEST)
    np.testing.assert_array_equal(fitted.classes_[probabilities.argmax(1)], fitted.predict(X_TEST))
    np.testing.assert_allclose(probabilities.sum(1), 1)


def test_probabilities_are_calibrated(rng):
    probability, test_probability = (1 / (1 + np.exp(-3 * part[:, 0])) for part in (X, X_TEST))
    fitted = KernelClassifier().fit(X, rng.random(N) < probability)
    assert compute_rms(fitted.predict_proba(X_TEST)[:, 1] - test_probability) < 0.12


def test_multiple_targets_keep_shapes_and_units():
    both, stds = (
        KernelRegressor(KERNEL, lam=0.1).fit(X, np.c_[Y, 1e6 * BINARY_LABELS]).predict(X_TEST, True)
    )
    assert stds.shape == (N, 2)
    assert compute_rms(both[:, 0] - fit_and_predict(kernel=KERNEL, lam=0.1)) < 1e-5
    assert fit_and_predict(y=Y[:, None], kernel=KERNEL, lam=0.1).shape == (N, 1)
    labels = KernelClassifier().fit(X, np.c_[BINARY_LABELS, MULTICLASS_LABELS]).predict(X_TEST)
    np.testing.assert_array_equal(
        labels[:, 1], KernelClassifier().fit(X, MULTICLASS_LABELS).predict(X_TEST)
    )


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_estimators_accept_dataframes_and_lists(library):
    module = pytest.importorskip(library)
    frame = module.DataFrame(dict(zip(COLUMNS, X.T, strict=True)))
    expected = fit_and_predict(X_test=X)
    np.testing.assert_allclose(fit_and_predict(frame, module.Series(Y), frame), expected, atol=1e-6)
    np.testing.assert_array_equal(fit_and_predict(X.tolist(), list(Y), X.tolist()), expected)
    fitted = KernelClassifier().fit(frame, module.Series(["ab"[int(y)] for y in BINARY_LABELS]))
    assert set(fitted.predict(frame)) == {"a", "b"}
    with pytest.raises(ValueError, match=r"now \['mass', 'age', 'height'\]"):
        fitted.predict(frame[["mass", "age", "height"]])


def test_missing_value_error_names_row_and_column(pd):
    complete = pd.DataFrame(X, columns=COLUMNS)
    frame = complete.astype("Float64")
    frame.loc[17, "height"] = pd.NA
    with pytest.raises(ValueError, match="row 17.*'height'"):
        KernelRegressor().fit(frame, Y)
    with pytest.raises(ValueError, match="row 17.*'height'"):
        KernelRegressor().fit(complete, Y).predict(frame)
    with pytest.raises(ValueError, match="label at row 2"):
        KernelClassifier().fit(X, ["a", "b", None] * (N // 3))


def test_non_numeric_column_error_names_columns(pd):
    frame = pd.DataFrame(X, columns=COLUMNS).assign(
        town="Oslo", day=pd.date_range("2020", periods=N)
    )
    with pytest.raises(ValueError, match=r"\['town', 'day'\]"):
        KernelRegressor().fit(frame, Y)
    assert (
        KernelClassifier().fit(X, pd.Series(BINARY_LABELS > 0, dtype="boolean")).predict(X).dtype
        == bool
    )


def test_constant_columns_and_targets():
    with_constant_column = fit_and_predict(
        np.c_[X, np.full(N, 0.1)], X_test=np.c_[X_TEST, np.arange(N)]
    )
    assert compute_rms(with_constant_column - fit_and_predict()) < 1e-3
    np.testing.assert_array_equal(fit_and_predict(y=np.full(N, 0.7)), 0.7)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (KernelRegressor(kernel="cubic"), "one of matern"),
        (KernelRegressor(loss="hinge"), "one of squared"),
        (KernelRegressor(loss=rk.losses.Hinge()), "Use KernelClassifier"),
        (KernelRegressor(lam=0), "lam must be positive"),
        (KernelRegressor(centers="few"), "centers must be"),
        (KernelRegressor(centers=X[:, :2]), "3 features"),
        (KernelRegressor(scale="no"), "True or False"),
        (KernelClassifier(class_weight={0: -1}), "not negative"),
    ],
)
def test_invalid_parameters_raise(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, BINARY_LABELS)


def test_set_params_copies_nested_parameters():
    kernel = 2.0 * KERNEL + rk.kernels.Linear()
    original = KernelRegressor(kernel, loss=rk.losses.Huber(2.0))
    changed = clone(original).set_params(kernel__left__kernel__lengthscale=3.0, loss__delta=5)
    assert changed.kernel.left.kernel.lengthscale == 3 and changed.get_params()["loss__delta"] == 5
    assert original.get_params()["kernel__left__kernel__lengthscale"] == 1.25
    assert (
        KernelRegressor().set_params(kernel__lengthscale=2, kernel=KERNEL).kernel.lengthscale == 2
    )
    with pytest.raises(ValueError, match="It has: kernel__left"):
        original.set_params(kernel__lengthscale=1.0)
    with pytest.raises(ValueError, match="must be positive"):
        original.set_params(loss__delta=-1)


def test_cross_validation_and_grid_search_do_not_recompile(compilations):
    pipeline = make_pipeline(StandardScaler(), KernelRegressor(KERNEL, lam=0.1))
    grid = GridSearchCV(pipeline, {"kernelregressor__kernel__lengthscale": [0.01, 1.5, 100]})
    for estimator in (pipeline, KernelRegressor()):
        estimator.fit(X, Y).predict(X[:20])
    compilations.clear()
    assert list(grid.fit(X, Y).best_params_.values()) == [1.5]
    assert cross_val_score(KernelRegressor(), X, Y, cv=7).mean() > 0.5
    # A GPU may compile its float64 fallback: a fit and a prediction for each of the two kernels.
    assert len(compilations) <= (0 if IS_CPU else 4)


@pytest.mark.slow
def test_pickled_estimator_predicts_identically_in_new_process():
    fitted = KernelClassifier().fit(X, BINARY_LABELS)
    script = (
        "import pickle, sys, rkhs_jax; assert 'sklearn' not in sys.modules;"
        "model, X = pickle.load(sys.stdin.buffer);"
        "pickle.dump(model.predict_proba(X), sys.stdout.buffer)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps((fitted, X_TEST))
    )
    np.testing.assert_array_equal(pickle.loads(output), fitted.predict_proba(X_TEST))


def test_robust_loss_is_tuned_despite_outliers():
    y = 1000 * (Y + 500 * (np.arange(N) % 12 == 0))
    fitted = KernelRegressor(loss="absolute").fit(X, y)
    assert (
        compute_rms(fitted.predict(X_TEST) / 1000 - compute_signal(X_TEST))
        < 0.7 * compute_signal(X_TEST).std()
    )
    refitted = fit_and_predict(y=y, kernel=fitted.kernel_, lam=fitted.lam_, loss="absolute")
    assert compute_rms(refitted - fitted.predict(X_TEST)) < 20
    with pytest.raises(ValueError, match="squared loss"):
        fitted.predict(X_TEST, return_std=True)


@pytest.mark.slow
def test_huber_delta_is_in_target_units_for_class_and_function():
    def huber(f, y):
        return rk.losses.Huber(10.0)(f, y)

    scaled, from_function = (
        fit_and_predict(y=50 * Y + 7, kernel=KERNEL, lam=0.1, loss=loss)
        for loss in (rk.losses.Huber(10.0), huber)
    )
    assert compute_rms(scaled - from_function) < 4e-3 * from_function.std()


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_other_losses_are_tuned(loss):
    fitted = KernelClassifier(loss=loss).fit(X, BINARY_LABELS)
    test_labels = make_targets("logistic", X_TEST)
    assert fitted.score(X_TEST, test_labels) > 0.75
    assert log_loss(test_labels, fitted.predict_proba(X_TEST)) < 0.5


@pytest.mark.slow
def test_centers_and_neighbors_are_used_above_size_limits(monkeypatch):
    X_large = make_points(640).astype(float)
    y = make_targets("squared", X_large)
    mean, std = KernelRegressor().fit(X_large, y).predict(X_TEST, return_std=True)
    for name, value in {
        "MAX_EXACT_ROWS": 600,
        "MAX_CENTERS": 32,
        "NEIGHBOR_COUNT": 256,
        "MEAN_CLUSTER_SIZE": 64,
    }.items():
        monkeypatch.setattr(variance, name, value)
    fitted = KernelRegressor().fit(X_large, y)
    approximate_std = fitted.predict(X_TEST, return_std=True)[1]
    assert compute_rms(approximate_std / std - 1) < 0.1
    assert fitted.predict(X_TEST[:1], return_std=True)[1] == pytest.approx(
        approximate_std[0], rel=1e-5
    )
    monkeypatch.setattr(cost_model, "ESTIMATOR_BUDGET_SECONDS", 0)
    fitted = KernelRegressor().fit(X_large, y)
    assert len(fitted.solution_.function.centers) == 512
    assert compute_rms(fitted.predict(X_TEST) - mean) < 0.02


@pytest.mark.slow
def test_duplicate_points_with_both_labels_give_calibrated_probabilities(rng):
    grid = np.argwhere(np.ones((4, 4, 3)))
    probability = rng.uniform(0.05, 0.95, len(grid))
    rows = rng.integers(0, len(grid), 2000)
    fitted = KernelClassifier().fit(grid[rows], rng.random(2000) < probability[rows])
    assert compute_rms(fitted.predict_proba(grid)[:, 1] - probability) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["concrete", "co2_1959_1997"])
def test_default_outperforms_grid_search(name, load_dataset):
    X, y = load_dataset(name)
    is_test = np.random.default_rng(0).random(len(X)) < 0.25
    data = datasets.Data(datasets.Source(), name, X[~is_test], y[~is_test], X[is_test], y[is_test])
    default_error, grid_error = (
        score(run())
        for run, score in (jobs.setup_default_estimator(data), jobs.setup_grid_search(data))
    )
    assert default_error < grid_error


@pytest.mark.slow
def test_parallel_cross_validation_matches_serial():
    one, two = (cross_val_score(KernelRegressor(), X, Y, n_jobs=jobs) for jobs in (1, 2))
    np.testing.assert_allclose(two, one, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [KernelRegressor(), KernelClassifier()], ids=str)
def test_sklearn_check_estimator(estimator):
    check_estimator(estimator)


def test_failed_fit_preserves_previous_model():
    model = KernelRegressor(KERNEL, lam=0.1).fit(X, Y)
    before = model.predict(X_TEST)
    with pytest.raises(ValueError, match="lam"):
        model.set_params(lam=-1).fit(X, 1000 * Y)
    np.testing.assert_array_equal(model.predict(X_TEST), before)


def test_dates_and_reordered_center_columns_raise(pd):
    frame = pd.DataFrame(X, columns=COLUMNS)
    with pytest.raises(ValueError, match="seconds"):
        KernelRegressor().fit(np.arange(N).astype("datetime64[D]")[:, None], Y)
    with pytest.raises(ValueError, match="columns were"):
        KernelRegressor(centers=frame[["mass", "age", "height"]][:20]).fit(frame, Y)


def test_label_of_zero_weight_row_is_not_a_class():
    weight = np.arange(N) >= 3
    model = KernelClassifier(KERNEL, lam=0.1).fit(X, np.where(weight, BINARY_LABELS, -1), weight)
    assert model.classes_.tolist() == [0, 1]


def test_nonsmooth_loss_accepts_targets_with_different_units():
    both = fit_and_predict(y=np.c_[Y, 1e5 * Y], loss="absolute")
    assert (
        compute_rms(both[:, 0] - both[:, 1] / 1e5) < 0.01
        and compute_rms(both[:, 0] - compute_signal(X_TEST)) < 0.45
    )


def test_std_uses_closure_values_from_fit_time():
    rate = np.array(0.5)
    model = KernelRegressor(lambda x, z: 1 / (1 + rate * ((x - z) ** 2).sum()), lam=0.1).fit(X, Y)
    rate = np.array(5.0)
    K, K_cross = (1 / (1 + 0.5 * ((X[:, None] - Z) ** 2).sum(2)) for Z in (X, X_TEST))
    bordered = np.block([[K + 0.1 * np.eye(N), np.ones((N, 1))], [np.ones(N), 0]])
    K_cross = np.vstack([K_cross, np.ones(N)])
    expected = np.sqrt(1 - np.sum(K_cross * np.linalg.solve(bordered, K_cross), 0))
    np.testing.assert_allclose(model.predict(X_TEST, return_std=True)[1], expected, rtol=1e-3)
