"""Long loops of small steps, with no batch."""

from __future__ import annotations

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import inputs
from benchmarks.fused import fused
from benchmarks.inputs import normal
from benchmarks.race import Case

_SENSOR = normal(2, 4, seed=1)
_PROCESS_NOISE = 0.1


def _filter(motion, observations):
    """The mean cost of the observations, and all the means."""

    def step(state, observed):
        mean = motion @ state[0]
        spread = motion @ state[1] @ motion.T + _PROCESS_NOISE * jnp.eye(4)
        noise = _SENSOR @ spread @ _SENSOR.T + jnp.eye(2)
        surprise = observed - _SENSOR @ mean
        gain = jnp.linalg.solve(noise, _SENSOR @ spread).T
        cost = surprise @ jnp.linalg.solve(noise, surprise) + jnp.linalg.slogdet(noise)[1]
        return (mean + gain @ surprise, spread - gain @ noise @ gain.T), (cost, mean)

    _, (costs, means) = lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)
    return costs.mean(), means


def _numba_filter(motion, observations):
    """`_filter` as one writes it for speed in Numba: with loops, no allocation in a step, and the 2×2 inverse."""
    import numba

    @numba.njit(fastmath=True, inline="always")
    def multiply(a, b, out):
        for i in range(out.shape[0]):
            for j in range(out.shape[1]):
                total = np.float32(0)
                for k in range(b.shape[0]):
                    total += a[i, k] * b[k, j]
                out[i, j] = total

    @numba.njit(fastmath=True)
    def run(motion, sensor, observations):
        means = np.empty((len(observations), 4), np.float32)
        mean, spread = np.zeros((4, 1), np.float32), np.eye(4, dtype=np.float32)
        moved, square = np.empty_like(mean), np.empty_like(spread)
        seen, gain = np.empty((2, 4), np.float32), np.empty((4, 2), np.float32)
        weighted = np.empty_like(gain)
        noise, inverse = np.empty((2, 2), np.float32), np.empty((2, 2), np.float32)
        surprise, scaled = np.empty((2, 1), np.float32), np.empty((2, 1), np.float32)
        cost = 0.0
        for step in range(len(observations)):
            multiply(motion, mean, moved)
            multiply(motion, spread, square)
            multiply(square, motion.T, spread)
            for i in range(4):
                spread[i, i] += _PROCESS_NOISE
            multiply(sensor, spread, seen)
            multiply(seen, sensor.T, noise)
            multiply(sensor, moved, surprise)
            for i in range(2):
                noise[i, i] += 1
                surprise[i, 0] = observations[step, i] - surprise[i, 0]
            determinant = noise[0, 0] * noise[1, 1] - noise[0, 1] * noise[1, 0]
            inverse[0, 0], inverse[1, 1] = noise[1, 1] / determinant, noise[0, 0] / determinant
            inverse[0, 1], inverse[1, 0] = -noise[0, 1] / determinant, -noise[1, 0] / determinant
            multiply(seen.T, inverse.T, gain)
            multiply(inverse, surprise, scaled)
            cost += surprise[0, 0] * scaled[0, 0] + surprise[1, 0] * scaled[1, 0] + np.log(determinant)
            multiply(gain, surprise, mean)
            multiply(gain, noise, weighted)
            multiply(weighted, gain.T, square)
            for i in range(4):
                mean[i, 0] += moved[i, 0]
                means[step, i] = moved[i, 0]
                for j in range(4):
                    spread[i, j] -= square[i, j]
        return cost / len(observations), means

    work = partial(run, motion, _SENSOR, observations)
    for got, expected in zip(work(), jax.jit(_filter)(motion, observations), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3)
    return work


def kalman(steps=20_000, gradient=False):
    args = 0.9 * np.eye(4, dtype="f4") + 0.01 * normal(4, 4), normal(steps, 2, seed=2)
    if gradient:
        return fused(jax.grad(_filter, has_aux=True), *args)
    return dataclasses.replace(fused(_filter, *args), peers={"numba": _numba_filter})


def attitude(steps=5000):
    """The gradient of one long product of rotations."""

    def turn(rotation, rate):
        skew = jnp.cross(jnp.eye(3), rate / 100)
        rotation @= jnp.eye(3) + skew + skew @ skew / 2
        return 1.5 * rotation - 0.5 * rotation @ rotation.T @ rotation, None

    return fused(jax.grad(lambda rates: lax.scan(turn, jnp.eye(3), rates)[0][0, 1]), normal(steps, 3))


def one_chain(rows=1000, groups=20, samples=8):
    """NUTS on a regression with an intercept and a slope for each group."""
    import blackjax
    from jax.scipy.stats.norm import logpdf

    def run(key, start, group, x, y):
        def density(point):
            intercepts, slopes, logs = point
            scales = jnp.exp(logs)
            prior = logpdf(logs).sum() + logpdf(intercepts, 0, scales[0]).sum() + logpdf(slopes, 0, scales[1]).sum()
            return prior + logpdf(y, intercepts[group] + slopes[group] * x, scales[2]).sum()

        sampler = blackjax.nuts(density, 0.3 / rows**0.5, jnp.ones(2 * groups + 3), max_num_doublings=6)

        def step(state, key):
            state, _ = sampler.step(key, state)
            return state, state.position

        return lax.scan(step, sampler.init(start), jax.random.split(key, samples))[1]

    group = inputs.ids(elements=rows, segments=groups)
    x = normal(rows, seed=1)
    y = normal(groups, seed=2)[group] + x / 2 + normal(rows, seed=3)
    start = [np.zeros(length, "f4") for length in (groups, groups, 3)]
    return fused(run, jax.random.PRNGKey(0), start, group, x, y)


CASES = [
    Case("fuse: one Kalman filter, 20,000 steps", kalman, cpu=25),
    Case("fuse: one Kalman filter, gradient", partial(kalman, gradient=True), cpu=25),
    Case("fuse: one product of 5,000 rotations, gradient", attitude, cpu=1.5),
    Case("fuse: BlackJAX, one chain of NUTS", one_chain, cpu=2, needs="blackjax"),
]
