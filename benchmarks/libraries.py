"""Other libraries' own functions, with `js.vmap` where their users would write `jax.vmap`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import itertools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxscatter as js
from benchmarks.race import Case, Race

Vmap = Callable[..., Callable[..., Any]]

_FACE_CENTRES = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2


def _swapped(function: Callable[..., Any], *args: Any, **keywords: Any) -> Race:
    """The race of `function(vmap, *args)` between the two vmaps."""
    return Race(
        args=args, ours=functools.partial(function, js.vmap), stock=functools.partial(function, jax.vmap), **keywords
    )


def _cube(side: int) -> tuple[np.ndarray, np.ndarray]:
    """The vertices and the hexahedra of a unit cube."""
    numbers = np.arange((side + 1) ** 3).reshape(3 * [side + 1])
    bottom = [(0, 0), (1, 0), (1, 1), (0, 1)]
    corners = [numbers[i : i + side, j : j + side, k : k + side] for k in (0, 1) for i, j in bottom]
    return np.indices(numbers.shape).reshape(3, -1).T / side, np.stack(corners, -1).reshape(-1, 8)


def _neo_hookean(gradient: Array) -> Array:
    deformation = gradient + jnp.eye(3)
    volume = jnp.linalg.det(deformation)
    stretch = volume ** (-2 / 3) * jnp.trace(deformation.T @ deformation)
    return 1.9 * (stretch - 3) + 4.2 * (volume - 1) ** 2


def solid(side: int) -> tuple[Any, np.ndarray]:
    """jax-fem's problem for a Neo-Hookean cube, and a displacement of each vertex."""
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a banner.
        import jax_fem
        from jax_fem.generate_mesh import Mesh
        from jax_fem.problem import Problem
    jax_fem.logger.setLevel("WARNING")

    class Solid(Problem):
        def get_tensor_map(self) -> Callable[[Array], Array]:
            return jax.grad(_neo_hookean)

    vertices, cells = _cube(side)
    problem = Solid(Mesh(vertices, cells), vec=3, dim=3, ele_type="HEX8")
    return problem, np.random.default_rng(0).normal(0, 0.05 / side, vertices.shape)


def cell_arguments(problem: Any, displacements: np.ndarray) -> list[np.ndarray]:
    """What jax-fem passes to its kernels, with a row for each cell."""
    (cells,) = problem.cells_list
    geometry = (problem.physical_quad_points, problem.shape_grads, problem.JxW, problem.v_grads_JxW)
    return [displacements[cells].reshape(len(cells), -1), *map(np.asarray, geometry)]


def stiffness(side: int = 14) -> Race:
    """jax-fem's residual and stiffness of each cell. It takes the second by forward mode."""
    problem, displacements = solid(side)
    of_cell = inspect.unwrap(problem.kernel_jac)
    return _swapped(lambda vmap, *args: vmap(of_cell)(*args), *cell_arguments(problem, displacements))


def _crystal(basis: np.ndarray, cells: int, spacing: float) -> tuple[np.ndarray, float]:
    """The atoms of a cubic crystal, each a little out of its place, and the side of their periodic box."""
    lattice = np.array(list(itertools.product(range(cells), repeat=3)))[:, None] + basis
    box = cells * spacing
    positions = spacing * lattice.reshape(-1, 3)
    positions += np.random.default_rng(0).normal(0, spacing / 100, positions.shape)
    return (positions % box).astype(np.float32), box


def face_centred(cells: int, spacing: float) -> tuple[np.ndarray, float]:
    """A crystal with 4 atoms in each of `cells`³ cubes, and the side of its box."""
    return _crystal(_FACE_CENTRES, cells, spacing)


def silicon(cells: int) -> tuple[np.ndarray, float]:
    """A crystal with 8 atoms in each of `cells`³ cubes, and the side of its box, in ångströms."""
    return _crystal(np.concatenate([_FACE_CENTRES, _FACE_CENTRES + 0.25]), cells, spacing=5.428)


def stillinger_weber(cells: int = 8, neighbours: int = 25) -> Race:
    """Forces in silicon, from jax-md's terms for one atom, against its own energy of the whole."""
    from jax_md import energy, partition, space
    from scipy.spatial import KDTree

    positions, box = silicon(cells)
    # Places beyond the cutoff and a skin hold the count of atoms, as in jax-md's own lists.
    _, ids = KDTree(positions, boxsize=box).query(positions, range(2, neighbours + 2), distance_upper_bound=4.3)
    displacement, _ = space.periodic(box)
    _, of_all = energy.stillinger_weber_neighbor_list(displacement, box)
    defaults = {name: x.default for name, x in inspect.signature(energy.stillinger_weber).parameters.items()}
    sigma = defaults["sigma"]
    cutoff = defaults["cutoff"]
    radial = functools.partial(energy._sw_radial_interaction, sigma, defaults["B"], cutoff)
    angular = functools.partial(energy._sw_angle_interaction, defaults["gamma"], sigma, cutoff)

    def ours(positions: Array, ids: Array) -> Array:
        def of_atom(own: Array, ids: Array) -> Array:
            is_there = ids < len(positions)
            offsets = jax.vmap(displacement, (0, None))(positions[ids], own)
            pairs = (radial(space.distance(offsets)) * is_there).sum()
            triples = jax.vmap(jax.vmap(angular, (0, None)), (None, 0))(offsets, offsets) * is_there * is_there[:, None]
            return defaults["epsilon"] * (defaults["A"] * pairs + defaults["lam"] * triples.sum()) / 2

        return js.vmap(of_atom)(positions, ids).sum()

    def stock(positions: Array, ids: Array) -> Array:
        return of_all(positions, neighbor=types.SimpleNamespace(idx=ids, format=partition.Dense))

    return Race(args=(positions, ids.astype(np.int32)), ours=jax.grad(ours), stock=jax.grad(stock))


def convolution(channels: int = 128, edges: int = 9000, nodes: int = 300) -> Race:
    """The gradient of e3nn's tensor product of a sender's features with the edge's harmonics, summed by receiver."""
    import e3nn_jax as e3nn

    irreps = channels * e3nn.Irreps("0e + 1o + 2e + 3o")
    harmonics = e3nn.Irreps.spherical_harmonics(3)
    paths = e3nn.tensor_product(irreps, harmonics, filter_ir_out=harmonics).num_irreps
    random = np.random.default_rng(0)
    senders = random.integers(0, nodes, edges, np.int32)
    receivers = np.sort(random.integers(0, nodes, edges, np.int32))

    def message(features: Array, vector: Array, weights: Array) -> Array:
        angular = e3nn.spherical_harmonics(harmonics, vector, normalize=True)
        product = e3nn.tensor_product(e3nn.IrrepsArray(irreps, features), angular, filter_ir_out=harmonics)
        return (product * weights).array

    def ours(features: Array, vectors: Array, weights: Array, senders: Array, receivers: Array) -> Array:
        return js.map(message, js.into(receivers, nodes))(js.rows(features, senders), vectors, weights)

    def stock(features: Array, vectors: Array, weights: Array, senders: Array, receivers: Array) -> Array:
        return jax.ops.segment_sum(jax.vmap(message)(features[senders], vectors, weights), receivers, nodes)

    def gradient(layer: Callable[..., Array]) -> Callable[..., Any]:
        return jax.grad(lambda *args: (layer(*args) ** 2).sum(), (0, 1, 2))

    args = [random.standard_normal(shape, np.float32) for shape in ((nodes, irreps.dim), (edges, 3), (edges, paths))]
    return Race(args=[*args, senders, receivers], ours=gradient(ours), stock=gradient(stock))


CASES = [
    Case("jax-fem: HEX8 Neo-Hookean stiffness, f64, 14³ cells", stiffness, cpu=40, needs="jax_fem", x64=True),
    Case("jax-md: Stillinger-Weber forces, 4,096 atoms", stillinger_weber, cpu=8, needs="jax_md"),
    Case("e3nn: convolution, 128 channels, 9,000 edges, gradient", convolution, cpu=4, needs="e3nn_jax"),
]
