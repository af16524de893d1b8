"""What the networks that classify nodes have in common."""

import abc

import jax.numpy as jnp
import numpy as np
from jax import Array

import _training
import jaxscatter as js
from _graphs import Graph
from _learner import Learner
from _training import Weights


class Classifier(Learner):
    score_name = "accuracy"

    def __init__(self, graph: Graph) -> None:
        self.graph = graph = graph.with_self_loops().with_normalized_features()
        self.validation, self.test = graph.val_idx, graph.test_idx
        # A paper has few of all the words, so the features are a sparse matrix too: edges from words to nodes.
        self.nodes, self.words = np.nonzero(graph.features)
        self.frequencies = jnp.asarray(graph.features[self.nodes, self.words])

    @abc.abstractmethod
    def logits(self, weights: Weights, key: Array | None = None) -> Array:
        """A row for each node. A key turns dropout on."""

    @abc.abstractmethod
    def penalty(self, weights: Weights) -> Array: ...

    def embed(self, table: Array, dropout: float, key: Array | None) -> Array:
        """`features @ table`, as an embedding bag for each node."""
        frequencies = _training.dropout(self.frequencies, dropout, key)
        return js.propagate(table, self.words, self.nodes, self.graph.num_nodes, frequencies)

    def loss(self, weights: Weights, key: Array) -> Array:
        nodes = self.graph.train_idx
        error = _training.cross_entropy(self.logits(weights, key)[nodes], self.graph.labels[nodes])
        return error + self.penalty(weights)

    def score(self, weights: Weights, held_out: Array) -> Array:
        return _training.accuracy(self.logits(weights)[held_out], js.gather(self.graph.labels, held_out))
