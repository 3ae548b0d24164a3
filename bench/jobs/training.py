"""Jitted training steps: the gradient of a held-out loss through a fit, in a network's weights.

A two-layer network maps the inputs, and the kernel is the Gaussian of lengthscale 1 on its outputs.
The fit's weights A solve g(K A) + 2λA = 0, where g is the gradient of the loss. With H the Hessian
of the loss, both a Newton step and the implicit gradient solve a system in H K + 2λI.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench import datasets
from bench.datasets import Data, Source
from bench.harness import Job, Trial

LAM = 0.1
HIDDEN_WIDTH = 64
EMBEDDING_WIDTH = 8
HELD_OUT_ROWS = 256
CLASS_COUNT = datasets.SHAPES["letter"].class_count

# The hand-written Newton-CG. Its tolerances are relative, in the norm of the RKHS.
NEWTON_TOL = 1e-4
NEWTON_CG_TOL = 0.1
ADJOINT_CG_TOL = 1e-4
MAX_NEWTON_STEPS = 50
MAX_CG_STEPS = 500


class Network(NamedTuple):
    hidden_weights: Any
    hidden_bias: Any
    output_weights: Any


class CGState(NamedTuple):
    solution: Any
    residual: Any
    direction: Any
    K_residual: Any
    K_direction: Any
    step_count: Any


class NewtonState(NamedTuple):
    weights: Any
    predictions: Any
    residual: Any
    squared_norm: Any
    step_count: Any


def initialize_network(d: int) -> Network:
    rng = np.random.default_rng(0)
    return Network(
        rng.standard_normal((d, HIDDEN_WIDTH), np.float32) / d**0.5,
        rng.standard_normal(HIDDEN_WIDTH, np.float32) / 10,
        rng.standard_normal((HIDDEN_WIDTH, EMBEDDING_WIDTH), np.float32) / HIDDEN_WIDTH**0.5,
    )


def solve_reference_softmax(K: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The weights A in float64, by Newton's method with backtracking."""
    from scipy.special import logsumexp, softmax

    Y = np.eye(CLASS_COUNT)[labels]

    def compute_objective(A: np.ndarray) -> float:
        F = K @ A
        return logsumexp(F, 1).sum() - np.vdot(F, Y) + LAM * np.vdot(A, F)

    A = np.zeros_like(Y)
    for _ in range(MAX_NEWTON_STEPS):
        P = softmax(K @ A, 1)
        residual = Y - P - 2 * LAM * A
        if np.linalg.norm(residual) <= 1e-8 * np.linalg.norm(Y):
            return A
        step = (residual - solve_reference_adjoint(K, P, K @ residual)) / (2 * LAM)
        max_objective = compute_objective(A) * (1 + 1e-12)
        while compute_objective(A + step) > max_objective:
            step /= 2
        A = A + step
    raise ValueError(f"The reference fit did not converge in {MAX_NEWTON_STEPS} Newton steps.")


def solve_reference_adjoint(K: np.ndarray, P: np.ndarray, B: np.ndarray) -> np.ndarray:
    """(H K + 2λI)⁻¹ H B = S (Sᵀ K S + 2λI)⁻¹ Sᵀ B, where H = S Sᵀ at the probabilities P."""
    from scipy.sparse.linalg import LinearOperator, cg

    def multiply_factor(v: np.ndarray) -> np.ndarray:
        U = np.sqrt(P) * v.reshape(P.shape)
        return U - P * U.sum(1, keepdims=True)

    def multiply_transpose(U: np.ndarray) -> np.ndarray:
        return (np.sqrt(P) * (U - (P * U).sum(1, keepdims=True))).ravel()

    def multiply(v: np.ndarray) -> np.ndarray:
        return multiply_transpose(K @ multiply_factor(v)) + 2 * LAM * v

    operator = LinearOperator((P.size, P.size), multiply, dtype=np.float64)
    solution, _ = cg(operator, multiply_transpose(B), rtol=1e-8, maxiter=MAX_CG_STEPS)
    return multiply_factor(solution)


def compute_reference_gradient(data: Data) -> np.ndarray:
    """The flattened gradient in float64, from its formula and without JAX."""
    from scipy.linalg import cho_factor, cho_solve
    from scipy.spatial.distance import cdist
    from scipy.special import softmax

    n = len(data.X)
    X = np.vstack([data.X, data.X_test]).astype(np.float64)
    network = initialize_network(X.shape[1])
    hidden = np.tanh(X @ network.hidden_weights + network.hidden_bias)
    E = hidden @ network.output_weights
    K_all = np.exp(-0.5 * cdist(E, E[:n], "sqeuclidean"))
    K, K_test = np.split(K_all, [n])
    if data.y.dtype.kind == "i":
        A = solve_reference_softmax(K, data.y)
        G = (softmax(K_test @ A, 1) - np.eye(CLASS_COUNT)[data.y_test]) / len(K_test)
        U = solve_reference_adjoint(K, softmax(K @ A, 1), K_test.T @ G)
    else:
        factor = cho_factor(K + LAM * np.eye(n))
        A = cho_solve(factor, data.y[:, None])
        G = 2 * (K_test @ A - data.y_test[:, None]) / len(K_test)
        U = cho_solve(factor, K_test.T @ G)
    terms = K_all * (np.vstack([-U, G]) @ A.T)
    E_gradient = terms @ E[:n] - terms.sum(1)[:, None] * E
    E_gradient[:n] += terms.T @ E - terms.sum(0)[:, None] * E[:n]
    preactivation_gradient = E_gradient @ network.output_weights.T * (1 - hidden**2)
    gradient = Network(
        X.T @ preactivation_gradient, preactivation_gradient.sum(0), hidden.T @ E_gradient
    )
    return flatten_network(gradient)


def flatten_network(network: Network) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in network])


def load_training_data(source: Source, name: str, n: int) -> Data:
    train, test = (0.25, 0.1) if source.quick else (n, HELD_OUT_ROWS)
    data = datasets.load_split(source, name, train, test)
    return replace(data, expected={"gradient": compute_reference_gradient(data)})


def multiply_highest(A: Any, B: Any) -> Any:
    import jax.numpy as jnp

    return jnp.matmul(A, B, precision="highest")


def build_step_trial(data: Data, fit_and_predict: Callable[[Any, Any, Any], Any]) -> Trial:
    """Time a step through `fit_and_predict(E, y, E_test)`, where E holds the network's outputs."""
    import jax
    import jax.numpy as jnp

    def embed_points(network: Network, X: jax.Array) -> jax.Array:
        hidden = jnp.tanh(multiply_highest(X, network.hidden_weights) + network.hidden_bias)
        return multiply_highest(hidden, network.output_weights)

    def compute_loss(network: Network, X: Any, y: Any, X_test: Any, y_test: Any) -> jax.Array:
        predictions = fit_and_predict(embed_points(network, X), y, embed_points(network, X_test))
        if predictions.ndim == 1:
            return jnp.mean((predictions - y_test) ** 2)
        return -jnp.take_along_axis(jax.nn.log_softmax(predictions), y_test[:, None], 1).mean()

    def score(output: tuple[jax.Array, Network]) -> float:
        expected = data.expected["gradient"]
        difference = flatten_network(output[1]) - expected
        return float(np.linalg.norm(difference) / np.linalg.norm(expected))

    arguments = initialize_network(data.X.shape[1]), data.X, data.y, data.X_test, data.y_test
    arguments = jax.block_until_ready(jax.device_put(arguments))
    return Trial(partial(jax.jit(jax.value_and_grad(compute_loss)), *arguments), score)


def setup_our_step(data: Data) -> Trial:
    import rkhs_jax as rk

    is_classification = data.y.dtype.kind == "i"
    options = {"loss": rk.losses.Softmax(), "outputs": CLASS_COUNT} if is_classification else {}

    def fit_and_predict(E: Any, y: Any, E_test: Any) -> Any:
        return rk.fit(rk.kernels.Gaussian(1.0), E, y, lam=LAM, **options).predict(E_test)

    return build_step_trial(data, fit_and_predict)


def compute_jax_gram(X: Any, Z: Any) -> Any:
    import jax.numpy as jnp

    return jnp.exp(multiply_highest(X, Z.T) - (X * X).sum(1)[:, None] / 2 - (Z * Z).sum(1) / 2)


def setup_jax_ridge_step(data: Data) -> Trial:
    import jax
    import jax.numpy as jnp

    def fit_and_predict(E: jax.Array, y: jax.Array, E_test: jax.Array) -> jax.Array:
        A = jax.scipy.linalg.solve(
            compute_jax_gram(E, E) + LAM * jnp.eye(len(E)), y, assume_a="pos"
        )
        return multiply_highest(compute_jax_gram(E_test, E), A)

    return build_step_trial(data, fit_and_predict)


def multiply_hessian(P: Any, U: Any) -> Any:
    return P * (U - (P * U).sum(1, keepdims=True))


def solve_newton_system(K: Any, P: Any, B: Any, tol: float) -> Any:
    """(H K + 2λI)⁻¹ B by CG in the inner product of K, with one product with K a step."""
    import jax
    import jax.numpy as jnp

    K_B = multiply_highest(K, B)
    threshold = tol**2 * jnp.sum(B * K_B)

    def should_continue(state: CGState) -> jax.Array:
        squared_norm = jnp.sum(state.residual * state.K_residual)
        return (squared_norm > threshold) & (state.step_count < MAX_CG_STEPS)

    def take_step(state: CGState) -> CGState:
        squared_norm = jnp.sum(state.residual * state.K_residual)
        image = multiply_hessian(P, state.K_direction) + 2 * LAM * state.direction
        alpha = squared_norm / jnp.sum(state.K_direction * image)
        residual = state.residual - alpha * image
        K_residual = multiply_highest(K, residual)
        beta = jnp.sum(residual * K_residual) / squared_norm
        return CGState(
            state.solution + alpha * state.direction,
            residual,
            residual + beta * state.direction,
            K_residual,
            K_residual + beta * state.K_direction,
            state.step_count + 1,
        )

    initial_state = CGState(jnp.zeros_like(B), B, B, K_B, K_B, 0)
    return jax.lax.while_loop(should_continue, take_step, initial_state).solution


def solve_jax_softmax(K: Any, Y: Any) -> Any:
    """The weights A for the one-hot labels Y, by Newton-CG with a vectorized line search."""
    import jax
    import jax.numpy as jnp

    step_sizes = 0.5 ** jnp.arange(6)

    def build_state(A: jax.Array, F: jax.Array, step_count: Any) -> NewtonState:
        residual = Y - jax.nn.softmax(F) - 2 * LAM * A
        squared_norm = jnp.sum(residual * multiply_highest(K, residual))
        return NewtonState(A, F, residual, squared_norm, step_count)

    def take_step(state: NewtonState) -> NewtonState:
        P = jax.nn.softmax(state.predictions)
        direction = solve_newton_system(K, P, state.residual, NEWTON_CG_TOL)
        K_direction = multiply_highest(K, direction)

        def compute_objective(step_size: jax.Array) -> jax.Array:
            F = state.predictions + step_size * K_direction
            A = state.weights + step_size * direction
            return jnp.sum(LAM * A * F - Y * jax.nn.log_softmax(F))

        objectives = jax.vmap(compute_objective)(step_sizes)
        # The longest step that is best up to float32 rounding.
        step_size = step_sizes[jnp.argmax(objectives <= objectives.min() * (1 + 1e-6))]
        A = state.weights + step_size * direction
        return build_state(A, state.predictions + step_size * K_direction, state.step_count + 1)

    initial_state = build_state(jnp.zeros_like(Y), jnp.zeros_like(Y), 0)

    def should_continue(state: NewtonState) -> jax.Array:
        threshold = NEWTON_TOL**2 * initial_state.squared_norm
        return (state.squared_norm > threshold) & (state.step_count < MAX_NEWTON_STEPS)

    return jax.lax.while_loop(should_continue, take_step, initial_state).weights


def setup_jax_softmax_step(data: Data) -> Trial:
    import jax

    @jax.custom_vjp
    def solve(K: jax.Array, Y: jax.Array) -> jax.Array:
        return solve_jax_softmax(K, Y)

    def solve_forward(K: jax.Array, Y: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        A = solve_jax_softmax(K, Y)
        return A, (K, A)

    def solve_backward(
        saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
    ) -> tuple[Any, None]:
        K, A = saved
        P = jax.nn.softmax(multiply_highest(K, A))
        U = solve_newton_system(K, P, multiply_hessian(P, cotangent), ADJOINT_CG_TOL)
        return -multiply_highest(U, A.T), None

    solve.defvjp(solve_forward, solve_backward)

    def fit_and_predict(E: jax.Array, y: jax.Array, E_test: jax.Array) -> jax.Array:
        A = solve(compute_jax_gram(E, E), jax.nn.one_hot(y, CLASS_COUNT))
        return multiply_highest(compute_jax_gram(E_test, E), A)

    return build_step_trial(data, fit_and_predict)


for loss, dataset, sizes, peer_label, setup_peer in [
    ("ridge", "kin40k", (256, 1024, 4000), "Hand-written JAX, Cholesky", setup_jax_ridge_step),
    ("softmax", "letter", (256, 1024), "Hand-written JAX, Newton-CG", setup_jax_softmax_step),
]:
    for n in sizes:
        job = Job(
            f"train-{loss}-{n}",
            f"Jitted value and gradient, in a network's weights, of the held-out loss of a {loss} "
            f"fit; Gaussian on {EMBEDDING_WIDTH} learned features, λ = {LAM:g}",
            "Gradient's relative error",
            partial(load_training_data, name=dataset, n=n),
            suites=("default", "gpu"),
        )
        job.register_ours("rk.fit")(setup_our_step)
        job.register_peer(peer_label, library="jax")(setup_peer)
