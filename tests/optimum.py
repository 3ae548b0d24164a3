"""Reference minimizers in dense NumPy algebra, with error estimates.

Linear systems are solved in float64. Kernel values and residuals are `longdouble`, so that
iterative refinement converges even where λ is far below the rounding error of K.
"""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg

EXTENDED = np.longdouble


@dataclass
class Model:
    """f = Au + Bβ. If `exact`, A is K and ‖f‖² = uᵀKu. Else A is whitened and ‖f‖ = ‖u‖."""

    A: np.ndarray
    exact: bool
    basis: np.ndarray  # B.
    weight: np.ndarray  # Positive, of shape (n, 1).
    lam: float

    def compute_inner_product(self, u, v):
        return np.sum(u * (self.A @ v if self.exact else v))

    def compute_gram(self):
        return self.A if self.exact else self.A @ self.A.T


class NewtonResult(NamedTuple):
    values: np.ndarray  # f at the data.
    coefficients: np.ndarray  # u.
    objective: float
    error_estimate: float  # The RMS of the last Newton step in f.


class Kinks(NamedTuple):
    """The loss Σ max(left (f − at), right (f − at)), summed over the first axis of each field."""

    at: np.ndarray
    left: np.ndarray
    right: np.ndarray


class ObjectiveBounds(NamedTuple):
    lower: float
    upper: float


def whiten_features(K, K_centers):
    """K R⁻¹ with RᵀR = K_centers."""
    m = len(K_centers)
    stack = np.vstack([K_centers, K])
    for j in range(m):
        stack[:, j] -= stack[:, :j] @ stack[j, :j]
        stack[:, j] /= np.sqrt(stack[j, j])
    return stack[m:]


def _solve_equilibrated(A, b):
    scale = 1 / np.abs(A).max(1, keepdims=True)
    with warnings.catch_warnings(action="ignore"):
        factors = scipy.linalg.lu_factor((A * scale).astype(float), check_finite=False)
        return scipy.linalg.lu_solve(factors, (b * scale).astype(float), check_finite=False)


def minimize_smooth(model, loss, y, initial_values, max_steps=300):
    """Newton's method with a line search.

    The first step expands the loss around `initial_values`, which affects only the run time.
    """
    A = model.A.astype(EXTENDED, copy=False)
    lam = model.lam
    weight = model.weight
    B = model.basis
    n, m = A.shape
    c = initial_values.shape[1]
    p = B.shape[1]
    design = np.hstack([A, B]).astype(float)

    def compute_direction(u, gradient, D):
        coupled = D.ndim == 3  # A softmax, whose outputs sum to 0.
        D = (weight[:, :, None] * (D if coupled else D[:, :, None] * np.eye(c))).astype(float)
        D += 1e-12 * min(lam / (n * design.max() + lam), np.abs(D).max() or 1) * np.eye(c)

        def build_block(i, j):
            scaled = D[:, i, j, None] * design
            J = np.vstack([scaled, np.zeros((p, m + p))]) if model.exact else design.T @ scaled
            J[range(m), range(m)] += 2 * lam * (i == j)
            J[m:, :m] += B.T if model.exact and i == j else 0
            J[m:, m:] += D[:, 0, 0].sum() * coupled * np.eye(p)
            return J

        if model.exact:
            G = np.vstack([gradient + 2 * lam * u, B.T @ u])
        else:
            G = np.vstack([A.T @ gradient + 2 * lam * u, B.T @ gradient])
        J = np.block([[build_block(i, j) for j in range(c)] for i in range(c)])
        step = -_solve_equilibrated(J, G.T.reshape(-1, 1)).reshape(c, -1).T.astype(EXTENDED)
        step -= step.mean(1, keepdims=True) * coupled
        return step[:m], A @ step[:m] + B @ step[m:]

    def compute_objective(u, f):
        return np.sum(weight * loss(f, y).value) + lam * model.compute_inner_product(u, u)

    u = np.zeros((m, c), EXTENDED)
    f = np.zeros((n, c), EXTENDED)
    terms = loss(initial_values.astype(EXTENDED), y)
    D = terms.curvature
    shift = np.einsum("nij,nj->ni", D, initial_values) if D.ndim == 3 else D * initial_values
    du, df = compute_direction(u, weight * (terms.gradient - shift), D)
    if compute_objective(du, df) < compute_objective(u, f):
        u = du
        f = df
    for _ in range(max_steps):
        terms = loss(f, y)
        du, df = compute_direction(u, weight * terms.gradient, terms.curvature)
        step_norm = np.sqrt(np.mean(df**2))
        if not step_norm > 1e-11 * np.sqrt(np.mean(f**2)):
            break
        u_du = model.compute_inner_product(u, du)
        du_du = model.compute_inner_product(du, du)
        # Bisect on the directional derivative, which has less rounding error than the objective.
        low = 0.0
        high = 1.0
        t = 1.0
        while high - low > 1e-3 * high > 1e-40:
            slope = np.sum(weight * loss(f + t * df, y).gradient * df)
            slope += 2 * lam * (u_du + t * du_du)
            low, high = (t, high) if slope <= 0 else (low, t)
            t = (low + high) / 2
        if not low:
            break
        u = u + high * du
        f = f + high * df
    return NewtonResult(f, u, compute_objective(u, f), step_norm)


def evaluate_kinks(kinks, f):
    return np.maximum(kinks.left * (f - kinks.at), kinks.right * (f - kinks.at)).sum(0)


def bound_nonsmooth_minimum(model, kinks):
    """Bounds on the minimum of the objective, by an interior-point method on its dual.

    Each field of `kinks` has the shape (k, n). The dual minimizes sᵀKs/4λ + s·at over the
    subgradients left ≤ s ≤ right, with Σs = 0 if B is an intercept; then f = −Ks/2λ + b.
    """
    weighted = Kinks(kinks.at, model.weight[:, 0] * kinks.left, model.weight[:, 0] * kinks.right)
    at, left, right = (np.asarray(part, EXTENDED).ravel() for part in weighted)
    Q = np.tile(model.compute_gram() / (2 * model.lam), (len(kinks.at),) * 2)
    n = len(model.A)
    p = model.basis.shape[1]
    size = len(at)
    fraction = np.clip(-left.sum() / (right - left).sum(), 1e-9, 1 - 1e-9) if p else 0.5
    left_slack = fraction * (right - left)
    right_slack = (1 - fraction) * (right - left)
    lower = 0.0
    upper = np.inf
    b = 0.0
    left_dual = right_dual = np.full(size, np.abs(Q @ (left + left_slack) + at).mean() + 1)
    for _ in range(150):
        s = np.where(left_slack < right_slack, left + left_slack, right - right_slack)
        Qs = Q @ s
        # The optimal intercept puts one prediction on a kink.
        intercepts = np.append(at + Qs, b) if p else np.zeros(1)
        losses = evaluate_kinks(
            Kinks(*(part[:, None] for part in weighted)), intercepts[:, None] - Qs[:n]
        )
        upper = min(upper, losses.sum(1).min() + s @ Qs / 2)
        lower = max(lower, -s @ Qs / 2 - s @ at - p * abs(s.sum()) * np.abs(intercepts).max())
        if upper - lower <= 1e-5 * upper:
            break
        mu = 0.1 * (left_slack @ left_dual + right_slack @ right_dual) / (2 * size)
        barrier_hessian = np.diag(left_dual / left_slack + right_dual / right_slack)
        J = np.block([[Q + barrier_hessian, -np.ones((size, p))],
                      [np.ones((p, size)), np.zeros((p, p))]])  # fmt: skip
        residual = np.append(Qs + at - b - mu / left_slack + mu / right_slack, [s.sum()] * p)
        step = _solve_equilibrated(J, -residual[:, None]).astype(EXTENDED)
        step = (step + _solve_equilibrated(J, -residual[:, None] - J @ step))[:, 0]
        ds = step[:size]
        variables = left_slack, right_slack, left_dual, right_dual
        directions = (
            ds,
            -ds,
            (mu - left_dual * ds) / left_slack - left_dual,
            (mu + right_dual * ds) / right_slack - right_dual,
        )
        t = 0.99 / max(0.99, *(np.max(-d / a) for a, d in zip(variables, directions, strict=True)))
        left_slack, right_slack, left_dual, right_dual = (
            a + t * d for a, d in zip(variables, directions, strict=True)
        )
        b += t * step[size:].sum()
    return ObjectiveBounds(lower, upper)
