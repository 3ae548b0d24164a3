"""Fits inside user-written training loops. Each step compiles once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from backend import FLOAT64_PRECISION, TRACED_PRECISION
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from problems import make_points

import rkhs_jax as rk
from rkhs_jax.kernels import Gaussian, Matern, Warped

X = make_points(128, 6)
Y = np.sin(2 * X @ np.full(6, 6**-0.5, "f4"))  # It varies along one direction of six.


class Network(NamedTuple):
    apply: Callable
    params: object


class TrainingResult(NamedTuple):
    params: object
    losses: np.ndarray


def train(loss, params, batches, compilations, learning_rate=0.03):
    optimizer = optax.adam(learning_rate)

    @jax.jit
    def take_step(params, optimizer_state, batch):
        value, gradient = jax.value_and_grad(loss)(params, batch)
        update, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(params, update), optimizer_state, value

    optimizer_state = optimizer.init(params)
    values = []
    compilations.clear()
    for batch in batches:
        params, optimizer_state, value = take_step(params, optimizer_state, batch)
        values.append(value)
    assert len(compilations) == 1
    return TrainingResult(params, np.array(values))


def build_jax_network():
    params = {"in": make_points(6, 8, 1) / 4, "out": make_points(8, 2, 2) / 2}
    return Network(lambda p, x: jnp.tanh(x @ p["in"]) @ p["out"], params)


def build_flax_network():
    nn = pytest.importorskip("flax.linen")
    network = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(2)])
    return Network(network.apply, network.init(jax.random.key(0), X[0]))


def build_equinox_network():
    eqx = pytest.importorskip("equinox")
    params, static = eqx.partition(
        eqx.nn.MLP(6, 2, 8, 1, jnp.tanh, key=jax.random.key(0)), eqx.is_array
    )
    return Network(lambda p, x: eqx.combine(p, static)(x), params)


def test_deep_kernel_through_fit(compilations):
    networks, initial_params = zip(
        build_jax_network(), build_flax_network(), build_equinox_network(), strict=True
    )

    def compute_features(params, x):
        return sum(network(p, x) for network, p in zip(networks, params, strict=True))

    def compute_validation_loss(unconstrained, _):
        s = rk.fit(rk.constrain(unconstrained), X[:64], Y[:64], lam=0.01)
        return jnp.mean((s.predict(X[64:]) - Y[64:]) ** 2)

    unconstrained = rk.unconstrain(Warped(Gaussian(), compute_features, initial_params))
    unconstrained, values = train(compute_validation_loss, unconstrained, range(150), compilations)
    assert values[-1] < 0.05 * values[0]
    for before, after in zip(initial_params, rk.constrain(unconstrained).params, strict=True):
        assert np.abs(ravel_pytree(after)[0] - ravel_pytree(before)[0]).mean() > 0.05


def test_centers_and_weights_train_on_minibatches(compilations, rng):
    x = rng.uniform(-3, 3, 1000).astype("f4")

    def loss(expansion, batch):
        return rk.objective(
            rk.Function(Gaussian(0.5), *expansion), batch, jnp.sin(2 * batch), lam=1e-3
        )

    initial_params = np.linspace(-2, 2, 8, dtype="f4"), np.zeros(8, "f4")
    expansion = train(loss, initial_params, rng.choice(x, (1500, 32)), compilations).params
    assert np.std(rk.Function(Gaussian(0.5), *expansion)(x) - np.sin(2 * x)) < 0.1


def test_vmap_over_ragged_tasks(rng):
    sizes = rng.integers(1, 33, 1000)
    mask = np.arange(32) < sizes[:, None]
    x = np.where(mask, rng.normal(size=(1000, 32)), np.nan).astype("f4")

    def fit_and_predict(x, mask):
        return rk.fit(
            Gaussian(), x, jnp.sin(x), lam=1e-3, sample_weight=mask, precision=FLOAT64_PRECISION
        ).predict(0.5)

    for value, row, size in zip(
        jax.jit(jax.vmap(fit_and_predict))(x, mask).tolist(), x, sizes, strict=True
    ):
        K = reference.gaussian(row[:size], row[:size]) + 1e-3 * np.eye(size)
        expected = reference.gaussian([0.5], row[:size]) @ np.linalg.solve(K, np.sin(row[:size]))
        assert_allclose(value, expected[0], atol=1e-4)


def test_bayesian_optimization(compilations):
    grid = np.linspace(0, 1, 201, dtype="f4")

    def compute_cost(x):
        return (6 * x - 2) ** 2 * jnp.sin(12 * x - 4) / 6  # The minimum is at 0.757.

    @jax.jit
    def add_point(x, count):
        posterior = rk.posterior(
            Matern(0.2, nu=2.5),
            x,
            compute_cost(x),
            lam=1e-6,
            sample_weight=jnp.arange(16) < count,
            precision=TRACED_PRECISION,
        )
        return x.at[count].set(
            jnp.asarray(grid)[
                jnp.argmin(posterior.mean(grid) - 2 * jnp.sqrt(posterior.variance(grid)))
            ]
        )

    x = np.zeros(16, "f4")
    compilations.clear()
    for count in range(1, 16):
        x = add_point(x, count)
    assert len(compilations) == 1
    assert abs(x[jnp.argmin(compute_cost(x))] - 0.757) < 0.01
