"""The examples run, and learn what they claim to."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("tqdm")  # `./run gpu` collects this module too, and installs nothing.
pytest.importorskip("matplotlib")
pytest.importorskip("optax")
pytest.importorskip("diffrax")

from scipy.ndimage import map_coordinates
from scipy.spatial import KDTree
from scipy.special import expit

import _graphs
import _meshes
import _molecules
import dynamics
import elastic
import embeddings
import epidemics
import gcn
import hash_grid
import jaxscatter as js
import matching
import pair_forces
import quickstart
import rays
from tests.helpers import assert_close


def test_quickstart(capsys):
    quickstart.tour(elements=1000, segments=100, matrices=250)
    output = capsys.readouterr().out
    assert output.count("agrees with NumPy") == 6 and output.count(" ms") == 4
    assert "the default on" in output and ": xla" not in output


def test_matching_is_one_kernel_and_finds_the_tracks(native, capsys):
    assert matching.run(frames=200) > 0.98
    assert capsys.readouterr().out.startswith("1 kernel, from 1 fused region.\n")


@pytest.mark.slow
def test_epidemics_finds_the_rates(tmp_path):
    truth, counts = epidemics.generate(towns=512)
    fitted = epidemics.fit(counts, steps=200)
    assert abs(fitted.recovery - truth.recovery) < 0.02
    assert np.median(np.abs(fitted.contact - truth.contact)) < 0.02
    epidemics.draw(truth, fitted, counts, tmp_path / "fit.png")
    assert (tmp_path / "fit.png").stat().st_size > 10_000


def test_gcn_is_the_dense_formula(random):
    graph = _graphs.generate(num_nodes=350)
    inputs = gcn.prepare(graph)
    first = random.uniform(-0.2, 0.2, (graph.num_words, 16)).astype(np.float32)
    second = random.uniform(-0.5, 0.5, (16, graph.num_classes)).astype(np.float32)
    adjacency = np.eye(graph.num_nodes)
    np.add.at(adjacency, (graph.receivers, graph.senders), 1)
    adjacency /= np.sqrt(np.outer(adjacency.sum(1), adjacency.sum(1)))
    features = graph.features / graph.features.sum(1, keepdims=True)
    expected = adjacency @ np.maximum(adjacency @ features @ first, 0) @ second
    logits = jax.jit(lambda weights: gcn.logits(weights, inputs))
    np.testing.assert_allclose(logits(gcn.Weights(first=first, second=second)), expected, atol=1e-6)


@pytest.mark.slow
def test_gcn_as_a_script_on_a_generated_graph():
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # They would take most of the time.
    command = [sys.executable, gcn.__file__, "--epochs=100"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert "100/100" in done.stderr and float(done.stdout.split()[-1].rstrip("%")) > 80


@pytest.mark.slow
def test_gcn_on_cora(real_data):
    _, accuracy = gcn.train(_graphs.load(real_data("cora.npz")), progress=False)
    assert accuracy >= 0.8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": None}, "lacks the arrays labels"),
        ({"features": np.ones(350)}, "features in .* must be a matrix"),
        ({"senders": np.ones(3)}, r"senders in .* is float64\[3\]"),
        ({"test_idx": np.array([350])}, r"test_idx in .* keep it in \[0, 350\)"),
        ({"labels": np.array([0, 1])}, "labels in .* has length 2"),
    ],
)
def test_a_bad_graph_is_refused(tmp_path, changes, message):
    arrays = _graphs.generate(num_nodes=350)._asdict() | changes
    np.savez(tmp_path / "graph.npz", **{name: x for name, x in arrays.items() if x is not None})
    with pytest.raises(ValueError, match=message):
        _graphs.load(tmp_path / "graph.npz")


def test_a_bad_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is not a file"):
        _graphs.load(tmp_path / "absent.npz")
    with pytest.raises(ValueError, match=r"is not an \.npz file"):
        _graphs.load(__file__)


def test_the_elastic_solid_settles_where_the_textbook_forces_balance(tmp_path):
    mesh = _meshes.generate(cells=2)
    u = np.asarray(elastic.run(mesh, tmp_path / "solid.png"), np.float64)
    inverse = np.linalg.inv(mesh.edges())
    f = mesh._replace(tet_vertices=mesh.tet_vertices + u).edges() @ inverse
    j = np.linalg.det(f)[:, None, None]
    volumes = mesh.volumes()[:, None, None]
    stress = elastic.MU * f + ((elastic.LAMBDA + elastic.MU) * (j - 1) - elastic.MU) * j * np.linalg.inv(f).mT
    slopes = np.concatenate([-inverse.sum(1, keepdims=True), inverse], 1)
    forces = np.zeros_like(u)
    np.add.at(forces, mesh.tets, -volumes * (slopes @ stress.mT + [0, elastic.WEIGHT / 4, 0]))
    held = mesh.tet_vertices[:, 1] == 0
    assert np.abs(forces[~held]).max() < 0.01 * elastic.WEIGHT * volumes.mean()
    assert not u[held].any() and u[:, 1].min() < -0.05 and (tmp_path / "solid.png").stat().st_size


def test_pair_forces_are_the_dense_formula(tmp_path):
    atoms = _molecules.generate(side=5)
    pairs = _molecules.find_pairs(atoms, pair_forces.CUTOFF)
    positions, diameters, depths = (np.asarray(x, np.float64) for x in pair_forces.with_parameters(atoms))
    offsets = (positions[:, None] - positions + atoms.box / 2) % atoms.box - atoms.box / 2
    squares = (offsets**2).sum(-1) + 1e6 * np.eye(len(positions))
    sixth = (np.add.outer(diameters, diameters) ** 2 / 4 / squares) ** 3 * (squares < pair_forces.CUTOFF**2)
    expected = np.einsum(
        "ij,ijk->ik", 24 * np.sqrt(np.outer(depths, depths)) * sixth * (2 * sixth - 1) / squares, offsets
    )
    neighbours = _molecules.neighbour_lists(pairs, len(positions))
    assert (neighbours < 0).any()
    assert_close(pair_forces.run(atoms, pairs, tmp_path / "forces.png"), expected, 1e-4, scale=1)
    assert_close(pair_forces.from_neighbours(pair_forces.with_parameters(atoms), neighbours, atoms.box), expected, 1e-4)


def test_the_cell_list_finds_the_pairs_of_a_tree_and_notices_an_overflow(random):
    box = np.array([9.5, 12.5, 16], np.float32)
    grid = dynamics.cell_grid(box, 3.0)
    room = dynamics.Room(in_a_cell=12, pairs=1000)
    # Most of the atoms are outside the box.
    positions = (box * random.uniform(-1, 2, (150, 3))).astype(np.float32)
    expected = sorted(KDTree(positions % box, boxsize=box).query_pairs(3.0))
    pairs, needed = jax.device_get(dynamics.list_pairs(positions, box, reach=3.0, grid=grid, room=room))
    assert sorted(map(tuple, np.sort(pairs[: needed.pairs]))) == expected and (pairs[needed.pairs :] == -1).all()
    assert needed.in_a_cell == np.histogramdd(positions % box, grid, [(0, side) for side in box])[0].max()
    _, needed = dynamics.list_pairs(positions % 1, box, reach=3.0, grid=grid, room=room)
    assert needed.in_a_cell == 150


@pytest.mark.slow
def test_dynamics_reports_an_overflow_and_then_runs_as_with_room(capsys):
    atoms = _molecules.generate(side=7)
    roomy = dynamics.simulate(atoms, stretches=4, margin=3)
    assert "Overflow" not in capsys.readouterr().out
    cramped = dynamics.simulate(atoms, stretches=4, margin=0.5)
    assert "Overflow" in capsys.readouterr().out
    assert_close(cramped, roomy, 1e-4, scale=roomy.max())
    assert np.ptp(roomy.sum(1)) < 1e-3 * np.ptp(roomy[:, 1])


@pytest.mark.slow
def test_dynamics_has_the_energy_of_all_pairs_after_the_atoms_have_moved_far(random):
    atoms = _molecules.generate(side=7)
    system = dynamics.make_system(atoms)
    velocities = random.normal(0, 0.03, atoms.positions.shape).astype(np.float32)
    room = dynamics.Room(in_a_cell=40, pairs=10_000)
    state, energies = dynamics.advance(atoms.positions, velocities, system, grid=(3, 3, 3), room=room)
    positions = np.asarray(state.positions, np.float64)
    _, diameters, depths = (np.asarray(x, np.float64) for x in system.atoms)
    i, j = np.triu_indices(len(positions), 1)
    distances = np.linalg.norm((positions[i] - positions[j] + atoms.box / 2) % atoms.box - atoms.box / 2, axis=1)
    sixth = ((diameters[i] + diameters[j]) / 2 / distances) ** 6
    fading = np.maximum(1 - (distances / dynamics.CUTOFF) ** 8, 0) ** 2
    assert_close(energies[-1, 0], (4 * np.sqrt(depths[i] * depths[j]) * sixth * (sixth - 1) * fading).sum(), 1e-4)
    assert state.rebuilds > 3


def test_the_hash_grid_spreads_each_sample_once_over_each_level():
    points = np.array([[0.3, 0.55], [0.9, 0.1]], np.float32)
    coverage = np.asarray(jax.jit(js.map(hash_grid.corners, js.keyed((hash_grid.LEVELS, hash_grid.ROWS))))(points))
    np.testing.assert_allclose(coverage.sum(1), len(points), rtol=1e-5)
    # At the first level, the first point lies at (2.4, 4.4).
    assert coverage[0, (2 ^ 4 * 2_654_435_761) % hash_grid.ROWS] == pytest.approx(0.6 * 0.6, rel=1e-5)


@pytest.mark.slow
def test_the_hash_grid_learns_points_that_it_has_not_seen(tmp_path, random):
    table = hash_grid.fit(hash_grid.sample(100_000), steps=15)
    unseen = random.random((2000, 2), np.float32)
    wanted = jax.vmap(hash_grid.julia)(unseen)
    error = jax.vmap(hash_grid.colour, (None, 0))(table, unseen) - wanted
    assert (error**2).mean() < 0.2 * wanted.var(0).mean()
    hash_grid.draw(table, tmp_path / "fit.png", side=32)
    assert (tmp_path / "fit.png").stat().st_size


def test_steps_of_the_embeddings_are_dense_adagrad(random):
    table = random.normal(0, 0.2, (400, embeddings.WIDTH))
    squares = np.zeros(len(table))
    model = embeddings.Model(table=jnp.array(table, jnp.float32), squares=jnp.array(squares, jnp.float32))
    for _ in range(2):
        batch = embeddings.sample(random, len(table), size=30)
        pairs, signs = jax.device_get(batch)
        assert len(np.unique(pairs)) < pairs.size
        margins = signs * table[pairs].prod(1).sum(1)
        slopes = np.zeros_like(table)
        np.add.at(slopes, pairs, (-signs / (1 + np.exp(margins)))[:, None, None] * table[pairs[:, ::-1]])
        squares += (slopes**2).mean(1)
        table -= embeddings.LEARNING_RATE * slopes / np.sqrt(squares + embeddings.EPSILON)[:, None]
        model, loss = embeddings.step(model, batch)
        assert_close((model, loss), (table, squares, np.log1p(np.exp(-margins)).mean()), 1e-4, scale=0.1)


@pytest.mark.slow
def test_the_embeddings_learn_the_kinds_without_a_copy_of_the_table(random):
    rows = 500_000
    model = embeddings.train(rows, batch_size=4096, steps=200)
    batch = embeddings.sample(random, rows, size=4096)
    scores = np.asarray(model.table[batch.pairs]).prod(1).sum(1)
    assert (np.sign(scores) == batch.signs).mean() > 0.8
    memory = embeddings.step.lower(model, batch).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= model.table.nbytes
    assert memory.temp_size_in_bytes < model.table.nbytes / 10


def test_packed_rays_composite_as_a_loop_from_far_to_near(random):
    volume = random.normal(0, 2, (*3 * [rays.VOXELS], 4)).astype(np.float32)
    occupied = random.random(volume.shape[:3]) < 0.3
    camera = rays.cameras(np.array([0.7]), side=3)

    @jax.jit
    def rendered(volume, occupied):
        samples, count = rays.march(occupied, camera, size=400)
        return rays.render(volume, samples, num_rays=9), count

    expected = np.full((9, 3), rays.BACKGROUND)
    channels = np.moveaxis(volume, -1, 0)
    count = 0
    for pixel, origin, direction in zip(expected, *jax.device_get(camera), strict=True):
        for step in reversed(range(rays.STEPS_ALONG_A_RAY)):
            place = (origin + (step + 0.5) * rays.STEP_LENGTH * direction + 1) * rays.VOXELS / 2
            if place.min() >= 0 and place.max() < rays.VOXELS and occupied[*place.astype(int)]:
                features = [map_coordinates(x, place[:, None] - 0.5, order=1, mode="nearest") for x in channels]
                density, *colour = np.concatenate(features, dtype=np.float64)
                opacity = expit(density - 3)  # One minus the exponential of minus its softplus.
                pixel += opacity * (expit(colour) - pixel)
                count += 1
    assert_close(rendered(volume, occupied), (expected, np.array(count)), 1e-4)


@pytest.mark.slow
def test_the_fitted_volume_looks_right_from_a_new_angle(tmp_path):
    wanted, rendered = rays.new_view(*rays.fit(side=48, steps=40), side=48)
    assert ((rendered - wanted) ** 2).mean() < 0.1 * wanted.var((0, 1)).mean()
    rays.draw(tmp_path / "fit.png", wanted, rendered)
    assert (tmp_path / "fit.png").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "name"), [(elastic, "spot_mesh.npz"), (pair_forces, "villin_water.npz"), (dynamics, "villin_water.npz")]
)
@pytest.mark.parametrize("real", [False, True])
def test_a_simulation_as_a_script(tmp_path, real_data, example, name, real):
    data = [f"--data={real_data(name)}"] if real else []
    command = [sys.executable, example.__file__, f"--picture={tmp_path / 'picture.png'}", *data]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and (tmp_path / "picture.png").exists(), done.stderr


@pytest.mark.parametrize(
    ("module", "changes", "message"),
    [
        (_meshes, {"tet_vertices": np.ones((4, 2))}, "three finite coordinates"),
        (_meshes, {"tets": np.ones((4, 3), int)}, "four integers for each tetrahedron"),
        (_meshes, {"tets": np.array([[0, 1, 2, -1]])}, "spans -1 to 2"),
        (_meshes, {"tets": np.array([[0, 1, 2, 2]])}, "tetrahedron 0 in .* has no volume"),
        (_molecules, {"positions": np.full((8, 3), np.nan)}, "three finite coordinates"),
        (_molecules, {"box": np.zeros(3)}, "three positive lengths"),
        (_molecules, {"residue": np.arange(3)}, "an integer for each atom"),
    ],
)
def test_a_bad_mesh_or_molecule_is_refused(tmp_path, module, changes, message):
    np.savez(tmp_path / "input.npz", **module.generate(2)._asdict() | changes)
    with pytest.raises(ValueError, match=message):
        module.load(tmp_path / "input.npz")
