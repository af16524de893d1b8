"""Trains the two-layer graph convolutional network of Kipf and Welling (2017) to classify nodes.

python examples/gcn.py                   # on a generated graph
python examples/gcn.py --data cora.npz
"""

import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import Array

import _graphs
import _training
import jaxscatter as js
from _graphs import Graph

Weights = tuple[Array, Array]

# The published set-up, except that we keep the epoch with the best validation accuracy where it stops early.
HIDDEN_WIDTH = 16
DROPOUT = 0.5
WEIGHT_DECAY = 5e-4  # On the first layer alone.
LEARNING_RATE = 0.01
EPOCHS = 200


def aggregate(x: Array, senders: Array, receivers: Array, weights: Array, num_nodes: int) -> Array:
    """Computes `out[receivers[e]] += weights[e] * x[senders[e]]`, the product of a sparse matrix with x."""
    return js.segment_sum(weights[:, None] * js.gather(x, senders), receivers, num_nodes)


class Model:
    """The network on one graph. What does not depend on the weights is worked out once, here."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph = graph.with_self_loops().with_normalized_features()
        degrees = js.segment_sum(1.0, graph.receivers, graph.num_nodes)
        self.edge_weights = jax.lax.rsqrt(js.gather(degrees, graph.senders) * js.gather(degrees, graph.receivers))
        # A paper has few of all the words, so the features are a sparse matrix too: edges from words to nodes.
        self.nodes, self.words = np.nonzero(graph.features)
        self.frequencies = jnp.asarray(graph.features[self.nodes, self.words])

    def initial_weights(self, key: Array) -> Weights:
        glorot, keys = jax.nn.initializers.glorot_uniform(), jax.random.split(key)
        num_words, num_classes = self.graph.features.shape[1], self.graph.num_classes
        return glorot(keys[0], (num_words, HIDDEN_WIDTH)), glorot(keys[1], (HIDDEN_WIDTH, num_classes))

    def convolve(self, x: Array) -> Array:
        return aggregate(x, self.graph.senders, self.graph.receivers, self.edge_weights, self.graph.num_nodes)

    def logits(self, weights: Weights, key: Array | None = None) -> Array:
        """A row for each node. A key turns dropout on."""
        keys = (None, None) if key is None else jax.random.split(key)
        frequencies = _training.dropout(self.frequencies, DROPOUT, keys[0])
        embedded = aggregate(weights[0], self.words, self.nodes, frequencies, self.graph.num_nodes)
        hidden = jax.nn.relu(self.convolve(embedded))
        return self.convolve(_training.dropout(hidden, DROPOUT, keys[1]) @ weights[1])

    def loss(self, weights: Weights, key: Array) -> Array:
        nodes = self.graph.train_idx
        error = _training.cross_entropy(self.logits(weights, key)[nodes], self.graph.labels[nodes])
        return error + WEIGHT_DECAY / 2 * jnp.sum(weights[0] ** 2)

    def accuracy(self, weights: Weights, nodes: Array) -> Array:
        return _training.accuracy(self.logits(weights)[nodes], js.gather(self.graph.labels, nodes))


def train(graph: Graph, *, epochs: int = EPOCHS, seed: int = 0, progress: bool = True) -> tuple[Weights, float]:
    """Returns the trained weights, and their accuracy on the test nodes."""
    model = Model(graph)
    initial_key, dropout_key = jax.random.split(jax.random.key(seed))
    weights = _training.fit(
        model.loss,
        lambda weights: model.accuracy(weights, graph.val_idx),
        jax.jit(model.initial_weights)(initial_key),
        dropout_key,
        epochs=epochs,
        learning_rate=LEARNING_RATE,
        progress=progress,
    )
    return weights, float(jax.jit(model.accuracy)(weights, graph.test_idx))


def main(arguments: Sequence[str]) -> None:
    options = flags.FLAGS
    if arguments[1:]:
        sys.exit(f"unexpected argument {arguments[1]!r}; name a graph with --data")
    try:
        graph = _graphs.generate() if options.data is None else _graphs.load(options.data)
    except ValueError as error:
        sys.exit(f"--data: {error}. Leave the flag out to train on a generated graph.")
    sizes = f"{graph.num_nodes:,} nodes, {graph.senders.size:,} edges, {graph.num_classes} classes"
    print(f"{options.data or 'A generated graph'}: {sizes}", flush=True)
    _, accuracy = train(graph, epochs=options.epochs, seed=options.seed)
    print(f"Test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    # absl's flags are global, so defining them on import would clash with another example's.
    flags.DEFINE_string("data", None, f"An .npz file with the arrays {', '.join(Graph._fields)}.")
    flags.DEFINE_integer("epochs", EPOCHS, "How many steps to train for.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Decides the initial weights and the dropout.")
    app.run(main)
