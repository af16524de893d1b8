"""Whole programs, as their libraries' users write them, with and without `js.fuse` round them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import sparse
from jax.flatten_util import ravel_pytree

import jaxscatter as js
from benchmarks import inputs, libraries, robots
from benchmarks.inputs import ELEMENTS, SEGMENTS
from benchmarks.race import Case, Race

# Where there is nothing to gain, the target is to lose no more than the noise.
NO_LOSS = 0.95


def fused(function: Callable[..., Any], *args: Any) -> Race:
    return Race(args=args, ours=js.fuse(function), stock=function)


def _fused_stock(build: Callable[[], Race]) -> Race:
    """The race of another race's stock side against itself, fused."""
    race = build()
    return fused(race.stock, *race.args)


def _forces(neighbour_list: Any, energy: Callable[..., Array], positions: np.ndarray) -> Race:
    """The forces from one of jax-md's energies. The list of neighbours is made beforehand."""
    from jax_md import quantity

    def forces(positions: Array, neighbours: Any) -> Array:
        return quantity.force(energy)(positions, neighbor=neighbours)

    return fused(forces, positions, neighbour_list.allocate(jnp.asarray(positions)))


def lennard_jones(dense: bool = False, cells: int = 10) -> Race:
    """Forces at the density of the liquid, 0.84. By default jax-md lists each pair once."""
    from jax_md import energy, partition, space

    positions, box = libraries.face_centred(cells, spacing=1.68)
    displacement, _ = space.periodic(box)
    keywords = {"format": partition.Dense} if dense else {}
    return _forces(*energy.lennard_jones_neighbor_list(displacement, box, **keywords), positions)


def liquid(cells: int = 10, steps: int = 40) -> Race:
    """A run with a thermostat, and with the updates of its list of neighbours."""
    from jax_md import energy, simulate, space

    positions, box = libraries.face_centred(cells, spacing=1.68)
    displacement, shift = space.periodic(box)
    lists, potential = energy.lennard_jones_neighbor_list(displacement, box, dr_threshold=0.3, capacity_multiplier=1.5)
    start, advance = simulate.nvt_nose_hoover(potential, shift, dt=5e-3, kT=1.44)
    allocated = lists.allocate(jnp.asarray(positions))
    first = jax.jit(start)(jax.random.PRNGKey(0), positions, neighbor=allocated)

    def step(_: Array, carry: Any) -> Any:
        state, near = carry
        near = near.update(state.position)
        return advance(state, neighbor=near), near

    return fused(lambda *carry: jax.lax.fori_loop(0, steps, step, carry)[0].momentum, first, allocated)


def stillinger_weber(cells: int = 8) -> Race:
    from jax_md import energy, space

    positions, box = libraries.silicon(cells)
    displacement, _ = space.periodic(box)
    return _forces(*energy.stillinger_weber_neighbor_list(displacement, box), positions)


def embedded_atoms(cells: int = 10, knots: int = 500) -> Race:
    """Forces in a metal with copper's lattice and cutoff. The three tables are made up, and smooth.

    It is in f64, since the derivative of jax-md's spline is NaN at a knot, and in f32 a few distances fall on one.
    """
    from jax_md import energy, interpolate, space

    def tabulated(function: Callable[[np.ndarray], np.ndarray], end: float) -> Callable[[Array], Array]:
        points, step = np.linspace(0, end, knots, retstep=True)
        return interpolate.spline(function(points), step)

    cutoff = 4.95

    def decay(distance: np.ndarray) -> np.ndarray:
        return np.exp(2.55 - distance) * (1 - (distance / cutoff) ** 2) ** 2

    charge = tabulated(decay, cutoff)
    embedding = tabulated(lambda density: -np.sqrt(density + 1), end=40)
    pairwise = tabulated(lambda distance: decay(distance) ** 2 - decay(distance), cutoff)
    positions, box = libraries.face_centred(cells, spacing=3.615)
    displacement, _ = space.periodic(box)
    model = energy.eam_neighbor_list(
        displacement, box, charge, embedding, pairwise, cutoff, fractional_coordinates=False
    )
    return _forces(*model, positions.astype(np.float64))


def residual(side: int = 14) -> Race:
    """jax-fem's residual at each vertex. It gathers, runs its kernel on 20 slices of the cells, and assembles."""
    problem, displacements = libraries.solid(side)
    return fused(problem.compute_residual, [displacements])


def stiffness(side: int = 14) -> Race:
    """jax-fem's kernel for the stiffness of each cell. Its caller assembles in NumPy, which cannot be traced."""
    problem, displacements = libraries.solid(side)
    return fused(problem.kernel_jac, *libraries.cell_arguments(problem, displacements))


def edge_differences(width: int = 32) -> Race:
    def loss(x: Array, senders: Array, receivers: Array) -> Array:
        summed = jnp.zeros_like(x).at[receivers].add(jax.nn.relu(x[senders] - x[receivers]))
        return (summed**2).sum()

    return fused(jax.grad(loss), inputs.normal(SEGMENTS, width), inputs.ids(seed=3), inputs.ids())


def sparse_product() -> Race:
    indices = np.stack([inputs.ids("sorted"), inputs.ids(seed=3)], axis=1)
    matrix = sparse.BCOO((inputs.normal(ELEMENTS), indices), shape=(SEGMENTS, SEGMENTS))
    return fused(lambda matrix, vector: matrix @ vector, matrix, inputs.normal(SEGMENTS, seed=2))


def inverses(count: int = 100_000) -> Race:
    well_conditioned = inputs.normal(count, 3, 3) / 4 + 2 * np.eye(3, dtype=np.float32)
    return fused(jnp.linalg.inv, well_conditioned)


def _layers(*widths: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The weights and biases of an MLP."""
    return [
        (inputs.normal(before, after, seed=depth) / before**0.5, inputs.normal(after, seed=depth))
        for depth, (before, after) in enumerate(itertools.pairwise(widths))
    ]


def _mlp(layers: list[tuple[Array, Array]], x: Array) -> Array:
    for weights, biases in layers[:-1]:
        x = jax.nn.relu(x @ weights + biases)
    weights, biases = layers[-1]
    return x @ weights + biases


def graph_network(nodes: int = 10_000, edges: int = 100_000, graphs: int = 100, width: int = 64) -> Race:
    """The value and gradient of one round of jraph's message passing, with an MLP for each of its three updates."""
    import jraph

    def loss(parameters: dict[str, Any], graph: Any) -> Array:
        updates = {name: jraph.concatenated_args(partial(_mlp, layers)) for name, layers in parameters.items()}
        updated = jraph.GraphNetwork(**updates)(graph)
        return (updated.nodes**2).mean() + (updated.globals**2).mean()

    first_nodes = np.arange(edges, dtype=np.int32) // (edges // graphs) * (nodes // graphs)
    graph = jraph.GraphsTuple(
        nodes=inputs.normal(nodes, width),
        edges=inputs.normal(edges, width, seed=1),
        globals=inputs.normal(graphs, width, seed=2),
        senders=first_nodes + inputs.ids(elements=edges, segments=nodes // graphs, seed=3),
        receivers=first_nodes + inputs.ids(elements=edges, segments=nodes // graphs, seed=4),
        n_node=np.full(graphs, nodes // graphs, np.int32),
        n_edge=np.full(graphs, edges // graphs, np.int32),
    )
    parameters = {
        "update_edge_fn": _layers(4 * width, width, width),
        "update_node_fn": _layers(4 * width, width, width),
        "update_global_fn": _layers(3 * width, width, width),
    }
    return fused(jax.value_and_grad(loss), parameters, graph)


def classifier(batch: int = 4096, classes: int = 10) -> Race:
    """The value and gradient of an MLP's cross entropy."""

    def loss(layers: list[tuple[Array, Array]], x: Array, labels: Array) -> Array:
        likelihoods = jax.nn.log_softmax(_mlp(layers, x))
        return -jnp.take_along_axis(likelihoods, labels[:, None], axis=1).mean()

    labels = inputs.ids(elements=batch, segments=classes)
    return fused(jax.value_and_grad(loss), _layers(784, 512, 512, classes), inputs.normal(batch, 784), labels)


def transformer(batch: int = 8, tokens: int = 256, width: int = 256) -> Race:
    """The value and gradient of a causal transformer block in Flax."""
    from flax import linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x: Array) -> Array:
            attention = nn.MultiHeadDotProductAttention(num_heads=8)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
            hidden = nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)))
            return x + nn.Dense(width)(hidden)

    def loss(parameters: Any, x: Array) -> Array:
        return (Block().apply(parameters, x) ** 2).mean()

    x = inputs.normal(batch, tokens, width)
    race = fused(jax.value_and_grad(loss), jax.jit(Block().init)(jax.random.key(0), x), x)
    # The gradient in the keys' bias is zero but for rounding, so it cannot be compared by itself.
    return dataclasses.replace(race, invariant=lambda result: (result[0], ravel_pytree(result[1])[0]))


CASES = [
    Case("fuse: jax-md, Lennard-Jones forces, 4,000 atoms", lennard_jones, cpu=4, needs="jax_md"),
    Case("fuse: jax-md, Lennard-Jones forces, Dense list", partial(lennard_jones, dense=True), cpu=4, needs="jax_md"),
    Case("fuse: jax-md, 40 steps of a liquid with its lists", liquid, cpu=4, needs="jax_md"),
    Case("fuse: jax-md, Stillinger-Weber forces, 4,096 atoms", stillinger_weber, cpu=6, needs="jax_md"),
    Case("fuse: jax-md, EAM forces, f64, 4,000 atoms", embedded_atoms, cpu=2, needs="jax_md", x64=True),
    Case("fuse: jax-fem, HEX8 residual, f64, 14³ cells", residual, cpu=12, needs="jax_fem", x64=True),
    Case("fuse: jax-fem, HEX8 stiffness, f64, 14³ cells", stiffness, cpu=25, needs="jax_fem", x64=True),
    Case(
        "fuse: MJX, step of 4,096 worlds, 2 links",
        partial(_fused_stock, partial(robots.states, links=2)),
        cpu=10,
        needs="mujoco",
    ),
    Case("fuse: e3nn, convolution, gradient", partial(_fused_stock, libraries.convolution), cpu=2.5, needs="e3nn_jax"),
    Case("fuse: sum of relu(x[s] - x[r]), 1M edges, width 32, gradient", edge_differences, cpu=4),
    Case("fuse: BCOO @ vector, 1M entries", sparse_product, cpu=1.5),
    Case("fuse: jnp.linalg.inv, 100k of 3×3", inverses, cpu=20),
    Case("fuse: jraph, GraphNetwork, 100k edges, gradient", graph_network, cpu=NO_LOSS, needs="jraph"),
    Case("fuse: MLP, batch of 4,096, gradient", classifier, cpu=NO_LOSS),
    Case("fuse: Flax, transformer block, gradient", transformer, cpu=NO_LOSS, needs="flax"),
]
