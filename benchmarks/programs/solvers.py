"""Many small differential equations, fits, roots and filters."""

from __future__ import annotations

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.fused import fused
from benchmarks.inputs import normal
from benchmarks.race import Case


def _uniform(low, high, *shape, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def predator_and_prey(solver="Tsit5", count=2048, gradient=False):
    import diffrax

    def change(time, animals, rates):
        prey, predators = animals
        return jnp.stack([prey * (rates[0] - rates[1] * predators), predators * (rates[3] * prey - rates[2])])

    def solve(animals, rates):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(change),
            getattr(diffrax, solver)(),
            t0=0.0,
            t1=10.0,
            dt0=0.1,
            y0=animals,
            args=rates,
            max_steps=512,
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, 16)),
            stepsize_controller=diffrax.PIDController(1e-4, 1e-6),
        ).ys

    def loss(animals, rates):
        return (jax.vmap(solve)(animals, rates) ** 2).mean()

    function = jax.grad(loss, 1) if gradient else jax.vmap(solve)
    return fused(function, _uniform(0.5, 2, count, 2), _uniform(0.5, 1.5, count, 4, seed=1))


def double_well(count=2048):
    import diffrax

    def solve(seed, start):
        path = diffrax.VirtualBrownianTree(0, 1, 1e-2, (2,), jax.random.key(seed))
        drift = diffrax.ODETerm(lambda time, x, _: x - x**3)
        noise = diffrax.ControlTerm(lambda time, x, _: 0.3 * jnp.eye(2), path)
        return diffrax.diffeqsolve(diffrax.MultiTerm(drift, noise), diffrax.Heun(), 0, 1, 0.02, start, max_steps=64).ys

    return fused(jax.vmap(solve), np.arange(count, dtype=np.int32), normal(count, 2))


def landings(count=2048):
    """The times at which balls that are thrown up through the air hit the ground."""
    import diffrax
    import optimistix

    def change(time, ball, _):
        return jnp.stack([ball[1], -9.8 - 0.1 * ball[1] * jnp.abs(ball[1])])

    def solve(ball):
        event = diffrax.Event(lambda t, y, args, **_: y[0], optimistix.Newton(1e-4, 1e-4))
        keywords = {"event": event, "stepsize_controller": diffrax.PIDController(1e-5, 1e-5), "max_steps": 256}
        return diffrax.diffeqsolve(diffrax.ODETerm(change), diffrax.Tsit5(), 0, 20, 0.1, ball, **keywords).ts

    return fused(jax.vmap(solve), _uniform(1, 10, count, 2))


def decay_curves(count=4096):
    import optimistix

    times = np.linspace(0, 4, 24, dtype=np.float32)

    def curve(parameters):
        height, rate, floor = parameters
        return height * jnp.exp(-rate * times) + floor

    def fit(data):
        solver = optimistix.LevenbergMarquardt(1e-3, 1e-3)
        return optimistix.least_squares(lambda x, y: curve(x) - y, solver, jnp.ones(3), data, max_steps=32, throw=False)

    data = jax.vmap(curve)(_uniform(0.5, 2, count, 3)) + 0.01 * normal(count, len(times))
    return fused(jax.vmap(lambda data: fit(data).value), data)


def roots(count=16_384):
    import optimistix

    def residual(x, target):
        return 3 * x + jnp.tanh(x[::-1]) + 0.1 * x**3 - target

    def solve(target):
        return optimistix.root_find(residual, optimistix.Newton(1e-4, 1e-4), jnp.zeros(3), target).value

    return fused(jax.vmap(solve), normal(count, 3))


def linear_systems(count=16_384):
    import lineax

    def solve(a, b):
        return lineax.linear_solve(lineax.MatrixLinearOperator(a), b).value

    return fused(jax.vmap(solve), normal(count, 4, 4) + 6 * np.eye(4, dtype=np.float32), normal(count, 4, seed=1))


def filters(count=512, steps=100):
    """The gradient of Kalman filters, each with its own level of noise."""
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM, lgssm_filter

    model, _ = LinearGaussianSSM(4, 2).initialize(jax.random.key(0))

    def likelihood(noise, observations):
        dynamics = model.dynamics._replace(cov=noise * jnp.eye(4))
        return lgssm_filter(model._replace(dynamics=dynamics), observations).marginal_loglik

    gradient = jax.grad(lambda *args: jax.vmap(likelihood)(*args).sum())
    return fused(gradient, _uniform(0.1, 1, count), normal(count, steps, 2))


def _roughly(build, **keywords):
    """One rounding can change an adaptive step, and then the solution within the solver's tolerance."""
    return dataclasses.replace(build(**keywords), tolerance=5e-3)


_solves = partial(_roughly, predator_and_prey)

CASES = [
    Case("fuse: diffrax, 2,048 adaptive solves", _solves, cpu=6, needs="diffrax"),
    Case("fuse: diffrax, 2,048 implicit solves", partial(_solves, solver="Kvaerno5"), cpu=25, needs="diffrax"),
    Case("fuse: diffrax, 2,048 adaptive solves, gradient", partial(_solves, gradient=True), cpu=4, needs="diffrax"),
    Case("fuse: diffrax, 2,048 stochastic equations", double_well, cpu=2, needs="diffrax"),
    Case("fuse: diffrax, 2,048 solves up to an event", landings, cpu=2, needs="diffrax"),
    Case("fuse: Optimistix, 4,096 curve fits", decay_curves, cpu=25, needs="optimistix"),
    Case("fuse: Optimistix, 16,384 roots", roots, cpu=40, needs="optimistix"),
    Case("fuse: Lineax, 16,384 systems of side 4", linear_systems, cpu=30, needs="lineax"),
    Case("fuse: Dynamax, 512 Kalman filters, gradient", filters, cpu=60, needs="dynamax"),
]
