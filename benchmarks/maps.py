"""`js.map` against `jax.vmap` of the same body."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

import jaxscatter as js
from benchmarks import bodies, drjit_kernels, inputs
from benchmarks.race import Case, Race, warp_peer


def polar() -> Race:
    matrices = np.eye(3, dtype=np.float32) + 0.25 * inputs.normal(250_000, 3, 3)
    return Race(
        args=[matrices],
        ours=js.map(bodies.polar_factor),
        stock=jax.vmap(bodies.polar_factor),
        peers=warp_peer("polar") | {"drjit": drjit_kernels.polar},
    )


def tet_forces() -> Race:
    def our_energy(x, tets, rest_inverses, volumes):
        return js.map(bodies.tet_energy, js.total)(js.rows(x, tets), rest_inverses, volumes)

    def stock_energy(x, tets, rest_inverses, volumes):
        return jax.vmap(bodies.tet_energy)(x[tets], rest_inverses, volumes).sum()

    path = inputs.real("spot_mesh.npz")
    if path:
        with np.load(path) as file:
            vertices = file["tet_vertices"].astype(np.float32)
            tets = file["tets"]
    else:
        vertices, cells = bodies.cube_mesh(17)
        tets = bodies.split_into_tets(cells)
    rest_inverses, volumes = bodies.rest_shapes(vertices, tets)
    return Race(
        args=(bodies.deformed(vertices), tets, rest_inverses, volumes),
        ours=jax.grad(our_energy),
        stock=jax.grad(stock_energy),
        peers=warp_peer("tet_forces"),
    )


def pairs(cutoff: float = 6.0) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Positions, the senders and the sorted receivers of the pairs within the cutoff, and the box."""
    path = inputs.real("villin_water.npz")
    if path:
        with np.load(path) as file:
            positions = file["positions"]
            box = file["box"]
    else:
        lattice = np.indices((21, 21, 21)).reshape(3, -1).T
        positions = 2.15 * lattice + 0.2 * inputs.normal(*lattice.shape)
        box = np.full(3, 21 * 2.15)
    positions = positions.astype(np.float64) % box
    half = KDTree(positions, boxsize=box).query_pairs(cutoff, output_type="ndarray")
    both = np.concatenate([half, half[:, ::-1]]).astype(np.int32)
    senders, receivers = both[np.lexsort(both.T)].T.copy()
    return positions.astype(np.float32), senders, receivers, box.astype(np.float32)


def pair_forces() -> Race:
    def ours(x, senders, receivers, box):
        forces = js.map(bodies.lennard_jones, js.into(receivers, len(x)))
        return forces(js.rows(x, receivers), js.rows(x, senders), js.whole(box))

    def stock(x, senders, receivers, box):
        forces = jax.vmap(bodies.lennard_jones, (0, 0, None))(x[receivers], x[senders], box)
        return jax.ops.segment_sum(forces, receivers, len(x))

    return Race(args=pairs(), ours=ours, stock=stock, peers=warp_peer("pair_forces"))


def particles_to_grid() -> Race:
    count = 100_000
    grid = (32, 32, 32)

    def ours(position, velocity, affine):
        nodes = bodies.grid_nodes(position)
        return js.map(bodies.particle_to_grid, js.into(nodes, grid))(position, velocity, affine)

    def stock(position, velocity, affine):
        empty = jnp.zeros((*grid, 4))
        nodes = bodies.grid_nodes(position)
        shares = jax.vmap(bodies.particle_to_grid)(position, velocity, affine)
        return empty.at[nodes].add(shares)

    position = np.random.default_rng(0).uniform(1, 30, (count, 3)).astype(np.float32)
    velocity = inputs.normal(count, 3)
    affine = inputs.normal(count, 3, 3)
    return Race(args=(position, velocity, affine), ours=ours, stock=stock)


def hexahedra() -> Race:
    def ours(x, rest, cells):
        residual = js.map(bodies.hexahedron_residual, js.into(cells, len(x)))
        return residual(js.rows(x, cells), js.rows(rest, cells))

    def stock(x, rest, cells):
        residuals = jax.vmap(bodies.hexahedron_residual)
        return jnp.zeros_like(x).at[cells].add(residuals(x[cells], rest[cells]))

    rest, cells = bodies.cube_mesh(30)
    return Race(args=(bodies.deformed(rest), rest, cells), ours=ours, stock=stock)


CASES = [
    Case("map: polar factor by Newton's iteration", polar, cpu=40, gpu=10),
    Case("map: Neo-Hookean forces", tet_forces, cpu=6, gpu=2),
    Case("map: Lennard-Jones forces", pair_forces, cpu=5),
    Case("map: particles to 27 grid nodes", particles_to_grid, cpu=1),
    Case("map: residual of hexahedra", hexahedra, cpu=1),
]
