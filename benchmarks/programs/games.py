"""Search, reinforcement learning and recommendation."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.fused import NO_LOSS, fused
from benchmarks.inputs import normal
from benchmarks.race import Case


def search(games=256, simulations=128):
    import mctx
    import pgx

    game = pgx.make("connect_four")

    def network(weights, state):
        out = jnp.tanh(state.observation.reshape(games, -1).astype(float) @ weights[0]) @ weights[1]
        return jnp.where(state.legal_action_mask, out[:, 1:], -1e9), jnp.tanh(out[:, 0])

    def expand(weights, _key, action, before):
        state = jax.vmap(game.step)(before, action)
        logits, value = network(weights, state)
        reward = state.rewards[jnp.arange(games), before.current_player]
        discount = jnp.where(state.terminated, 0.0, -1.0)
        return mctx.RecurrentFnOutput(reward=reward, discount=discount, prior_logits=logits, value=value), state

    def run(weights, state):
        logits, value = network(weights, state)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)
        invalid = ~state.legal_action_mask
        policy = mctx.gumbel_muzero_policy(weights, jax.random.key(0), root, expand, simulations, invalid)
        return policy.action_weights

    state = jax.jit(jax.vmap(game.init))(jax.random.split(jax.random.key(0), games))
    return fused(run, (normal(84, 64) / 5, normal(64, 8, seed=1) / 5), state)


def recommender(rows=1_000_000, batch=512, steps=16):
    """Bags of 20 ids, an MLP, and Optax's dense Adagrad."""
    import optax

    optimiser = optax.adagrad(0.01)

    def loss(weights, bag, item, label):
        table, hidden, last = weights
        user = (table[bag] * (bag > 0)[..., None]).mean(1)
        features = jnp.concatenate([user, table[item], user * table[item]], -1)
        return optax.sigmoid_binary_cross_entropy(jax.nn.relu(features @ hidden) @ last, label).mean()

    def step(state, data):
        weights, memory = state
        value, gradient = jax.value_and_grad(loss)(weights, *data)
        updates, memory = optimiser.update(gradient, memory)
        return (optax.apply_updates(weights, updates), memory), value

    random = np.random.default_rng(0)
    weights = [normal(rows, 32), normal(96, 64, seed=1) / 10, normal(64, seed=2) / 8]
    labels = random.integers(2, size=(steps, batch)).astype("f4")
    data = random.integers(rows, size=(steps, batch, 20)), random.integers(rows, size=(steps, batch)), labels
    return fused(lambda state, data: lax.scan(step, state, data), (weights, optimiser.init(weights)), data)


def advantages(episodes=4096, steps=64):
    import rlax

    def errors(values, rewards, ratios):
        return rlax.vtrace(values[:-1], values[1:], rewards, jnp.full(steps, 0.99), ratios)

    ratios = np.exp(normal(episodes, steps, seed=2) / 4)
    return fused(jax.vmap(errors), normal(episodes, steps + 1), normal(episodes, steps, seed=1), ratios)


def projection(batch=4096, atoms=51):
    """The step of distributional Q-learning that moves a distribution onto its support."""
    import rlax

    support = np.linspace(-10, 10, atoms, dtype="f4")

    def project(logits, reward):
        return rlax.categorical_l2_project(reward + 0.99 * support, jax.nn.softmax(logits), jnp.asarray(support))

    return fused(jax.vmap(project), normal(batch, atoms), normal(batch, seed=1))


def matching(frames=4096):
    import optax

    return fused(jax.vmap(optax.assignment.hungarian_algorithm), normal(frames, 8, 8))


def cart_poles(count=512, steps=64):
    """A policy with one hidden layer of 32 acts in each step, and one key draws the actions of all poles."""
    import gymnax

    environment, settings = gymnax.make("CartPole-v1")
    advance = jax.vmap(environment.step, (0, 0, 0, None))

    def run(first, second):
        def step(carry, key):
            seen, state = carry
            of_policy, of_steps = jax.random.split(key)
            actions = jax.random.categorical(of_policy, jnp.tanh(seen @ first) @ second)
            seen, state, *_ = advance(jax.random.split(of_steps, count), state, actions, settings)
            return (seen, state), actions

        start = jax.vmap(environment.reset, (0, None))(jax.random.split(jax.random.key(0), count), settings)
        return jax.lax.scan(step, start, jax.random.split(jax.random.key(1), steps))[1]

    return fused(run, normal(4, 32), normal(32, 2) / 10)


CASES = [
    Case("fuse: gymnax, 512 rollouts with a policy", cart_poles, cpu=2.5, needs="gymnax"),
    Case("fuse: mctx, search of 256 games", search, cpu=NO_LOSS, needs="mctx"),
    Case("fuse: Optax, Adagrad on a table of 1M rows", recommender, cpu=2.5, needs="optax"),
    Case("fuse: Optax, 4,096 assignments", matching, cpu=NO_LOSS, needs="optax"),
    Case("fuse: RLax, V-trace", advantages, cpu=NO_LOSS, needs="rlax"),
    Case("fuse: RLax, categorical projection", projection, cpu=NO_LOSS, needs="rlax"),
]
