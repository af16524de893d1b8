"""`js.map` against `jax.vmap` of the same body."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

import jaxscatter as js
from benchmarks import bodies, inputs
from benchmarks.race import Case, Race, warp_peer


def polar() -> Race:
    matrices = np.eye(3, dtype=np.float32) + 0.25 * inputs.normal(250_000, 3, 3)
    return Race([matrices], js.map(bodies.polar_factor), jax.vmap(bodies.polar_factor), peers=warp_peer("polar"))


def tet_forces() -> Race:
    if path := inputs.real("spot_mesh.npz"):
        vertices, tets = np.load(path)["tet_vertices"].astype(np.float32), np.load(path)["tets"]
    else:
        vertices, cells = bodies.cube_mesh(17)
        tets = bodies.split_into_tets(cells)
    return Race(
        (bodies.deformed(vertices), tets, *bodies.rest_shapes(vertices, tets)),
        jax.grad(lambda x, tets, *rest: js.map(bodies.tet_energy, js.total)(js.rows(x, tets), *rest)),
        jax.grad(lambda x, tets, *rest: jax.vmap(bodies.tet_energy)(x[tets], *rest).sum()),
        peers=warp_peer("tet_forces"),
    )


def pairs(cutoff: float = 6.0) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Positions, the senders and the sorted receivers of the pairs within the cutoff, and the box."""
    if path := inputs.real("villin_water.npz"):
        positions, box = np.load(path)["positions"], np.load(path)["box"]
    else:
        lattice = np.indices((21, 21, 21)).reshape(3, -1).T
        positions, box = 2.15 * lattice + 0.2 * inputs.normal(*lattice.shape), np.full(3, 21 * 2.15)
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

    return Race(pairs(), ours, stock, peers=warp_peer("pair_forces"))


def particles_to_grid() -> Race:
    count, grid = 100_000, (32, 32, 32)
    position = np.random.default_rng(0).uniform(1, 30, (count, 3)).astype(np.float32)
    return Race(
        (position, inputs.normal(count, 3), inputs.normal(count, 3, 3)),
        lambda *args: js.map(bodies.particle_to_grid, js.into(bodies.grid_nodes(args[0]), grid))(*args),
        lambda *args: (
            jnp.zeros((*grid, 4)).at[bodies.grid_nodes(args[0])].add(jax.vmap(bodies.particle_to_grid)(*args))
        ),
    )


def hexahedra() -> Race:
    rest, cells = bodies.cube_mesh(30)
    residual = bodies.hexahedron_residual
    return Race(
        (bodies.deformed(rest), rest, cells),
        lambda x, rest, cells: js.map(residual, js.into(cells, len(x)))(js.rows(x, cells), js.rows(rest, cells)),
        lambda x, rest, cells: jnp.zeros_like(x).at[cells].add(jax.vmap(residual)(x[cells], rest[cells])),
    )


CASES = [
    Case("map: polar factor by Newton's iteration", polar, cpu=40, gpu=10),
    Case("map: Neo-Hookean forces", tet_forces, cpu=5, gpu=2),
    Case("map: Lennard-Jones forces", pair_forces, cpu=4),
    Case("map: particles to 27 grid nodes", particles_to_grid, cpu=1),
    Case("map: residual of hexahedra", hexahedra, cpu=1),
]
