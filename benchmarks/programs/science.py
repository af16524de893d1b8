"""Simulation, geometry, interpolation and quadrature."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.fused import NO_LOSS, fused
from benchmarks.inputs import normal
from benchmarks.race import Case


def _uniform(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def neurons(cells=40):
    """Branched Hodgkin-Huxley cells with synapses. Half of them are recorded."""
    import jaxley
    from jaxley.channels import HH
    from jaxley.connect import fully_connect
    from jaxley.synapses import IonotropicSynapse

    cell = jaxley.Cell(jaxley.Branch(jaxley.Compartment(), 4), parents=[-1, 0, 0, 1, 1, 2, 2])
    network = jaxley.Network([cell] * cells)
    network.insert(HH())
    first, second = range(cells // 2), range(cells // 2, cells)
    fully_connect(network.cell(first), network.cell(second), IonotropicSynapse())
    network.cell(second).branch(0).loc(0.0).record(verbose=False)
    network.select(edges="all").make_trainable("IonotropicSynapse_gS", verbose=False)
    stimulated = network.cell(first).branch(0).loc(0.0)

    def run(parameters, current):
        stimuli = stimulated.data_stimulate(current, None)
        return jaxley.integrate(network, params=parameters, data_stimuli=stimuli, delta_t=0.025)

    return fused(run, network.get_parameters(), jaxley.step_current(0.5, 3.0, 0.1, 0.025, 5.0))


def cosmos(side=64, gradient=False):
    """Three particle-mesh steps."""
    from jaxpm.pm import pm_forces

    def step(state, _):
        positions, velocities = state
        velocities += 0.1 * pm_forces(positions, mesh_shape=(side,) * 3)
        return (positions + 0.1 * velocities, velocities), None

    def run(positions):
        (_, velocities), _ = lax.scan(step, (positions, jnp.zeros_like(positions)), length=3)
        return velocities

    function = jax.grad(lambda positions: (run(positions) ** 2).sum()) if gradient else run
    return fused(function, np.moveaxis(np.indices((side,) * 3, "f4"), 0, -1) + normal(side, side, side, 3))


def tricubic(queries=100_000):
    import interpax

    axis = jnp.linspace(0, 1, 48)
    return fused(
        lambda table, at: interpax.interp3d(*at, axis, axis, axis, table), normal(48, 48, 48), _uniform(3, queries)
    )


def pose_graph(poses=5000, edges=30_000):
    """The gradient of the errors between relative poses."""
    from jaxlie import SE3

    def error(first, second, measured):
        return (SE3.exp(measured).inverse() @ SE3.exp(first).inverse() @ SE3.exp(second)).log()

    def loss(twists, pairs, measured):
        return (jax.vmap(error)(twists[pairs[0]], twists[pairs[1]], measured) ** 2).sum()

    pairs = np.random.default_rng(0).integers(poses, size=(2, edges))
    return fused(jax.grad(loss), normal(poses, 6) / 4, pairs, normal(edges, 6, seed=1) / 4)


def transit(times=20_000):
    """The light curve of a planet on an eccentric orbit."""
    from jaxoplanet.light_curves import limb_dark_light_curve
    from jaxoplanet.orbits.keplerian import Central, System

    def curve(radius, time):
        planet = {"period": 3.0, "radius": radius, "eccentricity": 0.2, "omega_peri": 0.4, "impact_param": 0.3}
        return limb_dark_light_curve(System(Central(mass=1.0, radius=1.0)).add_body(**planet), [0.3, 0.2])(time)

    return fused(curve, np.float32(0.1), np.linspace(-0.1, 0.1, times, dtype="f4"))


def integrals(count=2048):
    import quadax

    def integral(rate):
        return quadax.quadgk(lambda x: jnp.exp(-rate * x) * jnp.cos(3 * x), jnp.array([0.0, 2.0]))[0]

    return fused(jax.vmap(integral), 1 + _uniform(count))


def series(count=200_000):
    from orthax import legendre

    return fused(legendre.legval, 2 * _uniform(count) - 1, normal(24))


CASES = [
    Case("fuse: Jaxley, 40 neurons", neurons, cpu=2, needs="jaxley"),
    Case("fuse: JaxPM, three steps of 64³ particles", cosmos, cpu=2, needs="jaxpm"),
    Case("fuse: JaxPM, three steps, gradient", functools.partial(cosmos, gradient=True), cpu=2.5, needs="jaxpm"),
    Case("fuse: interpax, tricubic, 100,000 points", tricubic, cpu=2.5, needs="interpax"),
    Case("fuse: jaxlie, pose graph, gradient", pose_graph, cpu=NO_LOSS, needs="jaxlie"),
    Case("fuse: jaxoplanet, light curve", transit, cpu=NO_LOSS, needs="jaxoplanet"),
    Case("fuse: quadax, 2,048 adaptive integrals", integrals, cpu=NO_LOSS, needs="quadax"),
    Case("fuse: orthax, Legendre series", series, cpu=NO_LOSS, needs="orthax"),
]
