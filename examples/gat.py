"""Trains the two-layer graph attention network of Veličković et al. (2018) to classify nodes.

python examples/gat.py                   # on a generated graph
python examples/gat.py --data cora.npz

Cora is by McCallum et al. (2000) and Sen et al. (2008), with the split of Yang, Cohen and Salakhutdinov (2016).
"""

import jax
import jax.numpy as jnp
from jax import Array

import _graphs
import _learner
import _training
import jaxscatter as js
from _classifier import Classifier

Weights = tuple[Array, ...]

HEADS, HEAD_WIDTH = 8, 8
DROPOUT = 0.6
WEIGHT_DECAY = 5e-4
EPOCHS = 300


class Model(Classifier):
    learning_rate = 0.005

    def initial_weights(self, key: Array) -> Weights:
        """For each layer a matrix, and the vectors that score a sender and a receiver in each head."""
        num_words, width, num_classes = self.graph.features.shape[1], HEADS * HEAD_WIDTH, self.graph.num_classes
        return _learner.glorot(
            key, (num_words, width), (2, HEADS, HEAD_WIDTH), (width, num_classes), (2, 1, num_classes)
        )

    def attend(self, x: Array, scorers: Array, key: Array | None) -> Array:
        """Each node takes a weighted mean of its neighbours. An edge stores a number for each head, and never a row."""
        senders, receivers, num_nodes = self.graph.senders, self.graph.receivers, self.graph.num_nodes
        x = x.reshape(num_nodes, *scorers.shape[1:])
        as_sender, as_receiver = ((x * scorer).sum(-1) for scorer in scorers)
        scores = jax.nn.leaky_relu(js.gather(as_sender, senders) + js.gather(as_receiver, receivers), 0.2)
        attention = _training.dropout(js.segment_softmax(scores, receivers, num_nodes), DROPOUT, key)
        return js.propagate(x, senders, receivers, num_nodes, attention).reshape(num_nodes, -1)

    def logits(self, weights: Weights, key: Array | None = None) -> Array:
        table, first_scorers, matrix, second_scorers = weights
        keys = [None] * 4 if key is None else jax.random.split(key, 4)
        hidden = jax.nn.elu(self.attend(self.embed(table, DROPOUT, keys[0]), first_scorers, keys[1]))
        return self.attend(_training.dropout(hidden, DROPOUT, keys[2]) @ matrix, second_scorers, keys[3])

    def penalty(self, weights: Weights) -> Array:
        return WEIGHT_DECAY / 2 * jnp.stack([jnp.sum(x**2) for x in weights]).sum()


if __name__ == "__main__":
    _learner.run(Model, _graphs.generate, _graphs.load, _graphs.Graph._fields, EPOCHS)
