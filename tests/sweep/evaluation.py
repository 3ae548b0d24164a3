"""Fit a case, and check the result against the accuracy guarantee."""

import functools
from enum import StrEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from backend import TRACED_PRECISION
from optimum import (
    EXTENDED,
    Kinks,
    Model,
    bound_nonsmooth_minimum,
    evaluate_kinks,
    minimize_smooth,
    whiten_features,
)
from reference import compute_relative_error

import rkhs_jax as rk
from sweep.cases import KERNELS, LOSSES, OPTIMIZERS


class Outcome(StrEnum):
    CORRECT = "correct"
    OBJECTIVE_ONLY = "objective-only"  # Accepted by a documented exception on the objective.
    INCORRECT = "incorrect"
    FAILED = "failed"  # A `ConvergenceError` or a NaN gradient.
    INCONCLUSIVE = "inconclusive"  # The reference is not accurate enough.


class Evaluation(NamedTuple):
    outcome: Outcome
    must_converge: bool
    detail: str


class Comparison(NamedTuple):
    outcome: Outcome
    detail: str


class FitResult(NamedTuple):
    solution: rk.Solution
    predictions: jax.Array
    gradient: jax.Array | None = None  # In factors that multiply λ and the lengthscale.


def _fit(program, X, y, weight, centers, lam, lengthscale):
    def fit(lam, lengthscale, **options):
        return rk.fit(
            KERNELS[program.kernel].build(lengthscale),
            X,
            y,
            lam=lam,
            loss=LOSSES[program.loss].loss,
            sample_weight=weight,
            centers={"selected centers": 24, "given centers": centers}.get(program.method),
            optimizer=OPTIMIZERS.get(program.method),
            outputs=3 if program.loss == "softmax" else None,
            intercept=program.intercept,
            precision="auto" if program.precision == "x64" else program.precision,
            **options,
        )

    init = fit(30 * lam, 1.5 * lengthscale, throw=False) if program.method == "warm start" else None
    solution = fit(lam, lengthscale, init=init)
    return FitResult(solution, solution.predict(X))


def _fit_with_gradient(program, X, y, weight, centers, lam, lengthscale):
    def sum_predictions(factors):
        result = _fit(program, X, y, weight, centers, *factors * jnp.array([lam, lengthscale]))
        return jnp.sum(result.solution.predict(centers).reshape(len(centers), -1)[:, 0]), result

    gradient, result = jax.grad(sum_predictions, has_aux=True)(jnp.ones(2))
    return result._replace(gradient=gradient)


@functools.lru_cache(maxsize=1)
def _build_fit_function(program):
    fit = functools.partial(_fit_with_gradient if program.grad else _fit, program)
    return jax.jit(fit) if program.jit else fit


def _is_limited_to_float32(program):
    traced_smooth = program.jit and not LOSSES[program.loss].kinks
    lacks_fallback = program.precision == "auto" and traced_smooth and TRACED_PRECISION != "auto"
    return program.precision == "float32" or lacks_fallback


def evaluate_case(program, case):
    gram = functools.partial(KERNELS[program.kernel].gram, scale=case.lengthscale)
    active = case.weight > 0
    X = case.X[active]
    subsample = X[:: -(-active.sum() // 2400)]
    K = gram(subsample, subsample)
    spectral_norm = _compute_largest_eigenvalue(K.astype(float)) * len(X) / len(subsample)
    must_converge = case.lam >= (1e-4 if _is_limited_to_float32(program) else 1e-9) * spectral_norm
    ratio = f"λ/‖K‖ = {case.lam / spectral_norm:.0e}"
    try:
        with jax.enable_x64(program.precision == "x64"):
            arguments = case.X, case.y, case.weight, case.centers, case.lam, case.lengthscale
            result = jax.device_get(_build_fit_function(program)(*arguments))
        result.solution.status.raise_on_failure("The fit")
    except rk.ConvergenceError as error:
        return Evaluation(Outcome.FAILED, must_converge, f"{ratio}: {str(error)[16:50]}")

    f = result.solution.function
    centers = f.centers
    weights = f.weights.astype(EXTENDED).reshape(len(f.centers), -1)
    if f.remainder is not None:
        weights += f.remainder.weights.reshape(weights.shape)
    support = np.any(weights != 0, 1) | (~weights.any() & (np.arange(len(weights)) == 0))
    exact = program.method not in ("selected centers", "given centers")
    centers = centers[support]
    weights = weights[support]
    K_centers = K if np.array_equal(centers, subsample) else gram(centers, centers)
    loss = LOSSES[program.loss]
    y = case.y[active].astype(EXTENDED).reshape(len(X), -1)
    predictions = result.predictions[active].reshape(len(X), -1)
    weight = case.weight[active, None].astype(EXTENDED)
    basis = np.ones((len(X), int(program.intercept)))

    def sum_reference_predictions(factors):
        """The minimizer's sum over `case.centers`, with λ and the lengthscale times `factors`."""
        lam = case.lam * factors[0]
        scale = case.lengthscale * factors[1]
        Z = X if exact else centers
        rows = np.vstack([X, case.centers])
        A = gram(rows, Z, scale=scale)
        A = A if exact else whiten_features(A, gram(Z, Z, scale=scale))
        model = Model(A[: len(X)], exact, basis, weight, lam)
        minimum = minimize_smooth(model, loss.smooth, y, predictions)
        u = minimum.coefficients
        return np.sum(A[len(X) :] @ u + minimum.values[0] - A[0] @ u, 0)[0]

    with np.errstate(all="ignore"):
        A = K if exact else whiten_features(gram(X, centers), K_centers)
        model = Model(A, exact, basis, weight, case.lam)
        penalty = case.lam * np.sum(weights * (K_centers @ weights))
        compare = _compare_nonsmooth_fit if loss.kinks else _compare_smooth_fit
        comparison = compare(model, loss, y, predictions, penalty)
        if result.gradient is not None and comparison.outcome == Outcome.CORRECT:
            comparison = _compare_gradient(
                sum_reference_predictions, result.gradient, np.abs(predictions).mean()
            )
    detail = f"{ratio}: {comparison.detail}, estimate {result.solution.error:.1e}"
    return Evaluation(comparison.outcome, must_converge, detail)


def _compare_gradient(fn, gradient, prediction_scale):
    if np.isnan(gradient).any():
        return Comparison(Outcome.FAILED, "a NaN gradient")
    expected, coarse = (
        np.array([fn(1 + step) - fn(1 - step) for step in h * np.eye(2, dtype=EXTENDED)]) / (2 * h)
        for h in (1e-4, 3e-4)
    )
    # Below this, doubling a parameter changes the predictions by less than their rounding error.
    rounding_error = 24 * np.finfo(gradient.dtype).eps * prediction_scale
    tolerance = 0.01 * np.linalg.norm(expected) + rounding_error
    detail = f"gradient {gradient}, expected {expected.astype(float)}"
    if not np.linalg.norm(expected - coarse) <= 0.1 * tolerance:
        return Comparison(Outcome.INCONCLUSIVE, detail)
    correct = np.linalg.norm(gradient - expected) <= tolerance
    return Comparison(Outcome.CORRECT if correct else Outcome.INCORRECT, detail)


def _compute_largest_eigenvalue(K):
    if len(K) < 200:
        return np.linalg.eigvalsh(K)[-1]
    return scipy.sparse.linalg.eigsh(K, 1, v0=np.ones(len(K)), tol=1e-3)[0][0]


def _compare_smooth_fit(model, loss, y, predictions, penalty):
    minimum = minimize_smooth(model, loss.smooth, y, predictions, 300 if len(y) < 500 else 25)
    expected = minimum.values
    tolerance = 1e-6 if predictions.dtype == np.float64 else 2e-3
    error = reference_error = 0
    if predictions.any() or expected.any():
        error = compute_relative_error(predictions, expected)
    if minimum.error_estimate:
        reference_error = compute_relative_error(expected + minimum.error_estimate, expected)
    objective = np.sum(model.weight * loss.smooth(predictions.astype(EXTENDED), y).value) + penalty
    excess = objective - minimum.objective
    excess /= minimum.objective - np.sum(model.weight * loss.lower_bound(y.astype(float)))
    detail = f"error {error:.1e} ± {reference_error:.0e}, objective {excess:+.1e}"
    if not reference_error < 0.1 * tolerance:
        return Comparison(Outcome.INCONCLUSIVE, detail)
    if error <= tolerance:
        return Comparison(Outcome.CORRECT, detail)
    accepted = predictions.dtype == np.float32 and excess <= 1e-3
    return Comparison(Outcome.OBJECTIVE_ONLY if accepted else Outcome.INCORRECT, detail)


def _compare_nonsmooth_fit(model, loss, y, predictions, penalty):
    y = y[:, 0]
    f = predictions[:, 0]
    kinks = Kinks(*np.array([np.broadcast_arrays(*kink) for kink in loss.kinks(y)]).swapaxes(0, 1))
    bounds = bound_nonsmooth_minimum(model, kinks)
    # A float32 prediction can approach a kink only to within half an ulp.
    half_ulp = np.spacing(np.abs(f)).astype(EXTENDED) / 2
    terms = np.min(
        [evaluate_kinks(kinks, np.clip(at, f - half_ulp, f + half_ulp)) for at in kinks.at], 0
    )
    objective = model.weight[:, 0] @ terms + penalty
    detail = f"objective {objective:.6g}, expected {bounds.lower:.6g} to {bounds.upper:.6g}"
    atol = 1e-12 * model.weight[:, 0] @ np.abs(y)
    if objective <= 1.001 * bounds.lower + atol:
        return Comparison(Outcome.CORRECT, detail)
    # The documented exception: an objective that is 0 up to the rounding error of the predictions.
    ulp = np.spacing(np.abs(kinks.at).astype(f.dtype))
    if objective <= np.sum(model.weight[:, 0] * (kinks.right - kinks.left) * ulp):
        return Comparison(Outcome.OBJECTIVE_ONLY, detail)
    incorrect = objective > 1.001 * bounds.upper + atol
    return Comparison(Outcome.INCORRECT if incorrect else Outcome.INCONCLUSIVE, detail)
