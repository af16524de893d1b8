"""Trains the two-layer graph convolutional network of Kipf and Welling (2017) to classify nodes.

python examples/gcn.py                   # on a generated graph
python examples/gcn.py --data cora.npz

Cora is by McCallum et al. (2000) and Sen et al. (2008), with the split of Yang, Cohen and Salakhutdinov (2016).
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import _graphs
import _learner
import _training
import jaxscatter as js
from _classifier import Classifier
from _graphs import Graph

Weights = tuple[Array, ...]

# The published set-up, except that we keep the epoch with the best validation accuracy where it stops early.
HIDDEN_WIDTH = 16
DROPOUT = 0.5
WEIGHT_DECAY = 5e-4  # On the first layer alone.
EPOCHS = 200


class Model(Classifier):
    learning_rate = 0.01
    edges: tuple[ArrayLike, ArrayLike, ArrayLike]  # Senders, receivers and weights.

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        senders, receivers = self.graph.senders, self.graph.receivers
        degrees = js.segment_sum(1.0, receivers, graph.num_nodes)
        self.edges = senders, receivers, jax.lax.rsqrt(js.gather(degrees, senders) * js.gather(degrees, receivers))

    def initial_weights(self, key: Array) -> Weights:
        num_words, num_classes = self.graph.features.shape[1], self.graph.num_classes
        return _learner.glorot(key, (num_words, HIDDEN_WIDTH), (HIDDEN_WIDTH, num_classes))

    def convolve(self, x: Array) -> Array:
        senders, receivers, edge_weights = self.edges
        return js.propagate(x, senders, receivers, self.graph.num_nodes, edge_weights)

    def logits(self, weights: Weights, key: Array | None = None) -> Array:
        keys = (None, None) if key is None else jax.random.split(key)
        hidden = jax.nn.relu(self.convolve(self.embed(weights[0], DROPOUT, keys[0])))
        return self.convolve(_training.dropout(hidden, DROPOUT, keys[1]) @ weights[1])

    def penalty(self, weights: Weights) -> Array:
        return WEIGHT_DECAY / 2 * jnp.sum(weights[0] ** 2)


def train(graph: Graph, *, epochs: int = EPOCHS, seed: int = 0, progress: bool = True) -> tuple[Weights, float]:
    """Returns the trained weights, and their accuracy on the test nodes."""
    return Model(graph).train(epochs, seed, progress)


if __name__ == "__main__":
    _learner.run(Model, _graphs.generate, _graphs.load, Graph._fields, EPOCHS)
