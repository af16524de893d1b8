"""The examples run, and learn what they claim to."""

import subprocess
import sys

import jax
import numpy as np
import pytest

pytest.importorskip("tqdm")  # `./run gpu` collects this module too, and installs nothing.

import _graphs
import gcn
import quickstart


def test_quickstart(capsys):
    quickstart.tour(elements=1000, segments=100, matrices=250)
    output = capsys.readouterr().out
    assert output.count("agrees with NumPy") == 6 and output.count(" ms") == 4
    assert "the default on" in output and ": xla" not in output


def test_gcn_is_the_dense_formula():
    graph = _graphs.generate(num_nodes=350)
    model = gcn.Model(graph)
    first, second = weights = jax.jit(model.initial_weights)(jax.random.key(0))
    adjacency = np.eye(graph.num_nodes)
    np.add.at(adjacency, (graph.receivers, graph.senders), 1)
    adjacency /= np.sqrt(np.outer(adjacency.sum(1), adjacency.sum(1)))
    features = graph.features / graph.features.sum(1, keepdims=True)
    expected = adjacency @ np.maximum(adjacency @ features @ np.asarray(first), 0) @ np.asarray(second)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(jax.jit(model.logits)(weights), expected, atol=1e-6)


def test_gcn_as_a_script_on_a_generated_graph():
    done = subprocess.run([sys.executable, gcn.__file__, "--epochs=100"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "100/100" in done.stderr and float(done.stdout.split()[-1].rstrip("%")) > 80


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
