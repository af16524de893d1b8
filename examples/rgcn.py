"""Trains a relational graph convolutional network (Schlichtkrull et al., 2018) to complete (head, relation, ?).

python examples/rgcn.py                     # on a generated knowledge graph
python examples/rgcn.py --data wn18rr.npz

The score is how often the true tail beats 50 entities drawn at random, so chance is 2%. That is far easier than the
ranking among all entities that papers report. WN18RR is by Dettmers et al. (2018), after Bordes et al. (2013), from
Princeton's WordNet.
"""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import _graphs
import _learner
import _training
import jaxscatter as js

WIDTH = 32
TARGET_SHARE = 0.2  # Of the triples, in each step. More gives a steadier gradient, but leaves less of the graph.
TRAINING_RIVALS, TEST_RIVALS = 15, 50
EPOCHS = 100


class Triples(NamedTuple):
    """Each array has rows of head, relation and tail. The fields are also the names of the arrays in a file."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray

    @property
    def num_entities(self) -> int:
        return max(int(part[:, ::2].max()) for part in self) + 1

    @property
    def num_relations(self) -> int:
        return max(int(part[:, 1].max()) for part in self) + 1

    def describe(self) -> str:
        return f"{self.num_entities:,} entities, {self.num_relations} relations, {len(self.train):,} training triples"


def load(path: str | Path) -> Triples:
    """Reads an .npz file with an array for each field of `Triples`, or raises a ValueError that says what is wrong."""
    parts = _graphs.read_arrays(path, Triples._fields)
    for name, part in zip(Triples._fields, parts, strict=True):
        if part.shape[1:] != (3,) or part.dtype.kind not in "iu" or not part.size:
            raise ValueError(f"{name} in {path} is {part.dtype}{list(part.shape)}; give rows of three integers")
        if part.min() < 0:
            raise ValueError(f"{name} in {path} holds {part.min()}; number the entities and the relations from 0")
    triples = Triples(*parts)
    if 2 * triples.num_relations * (triples.num_entities + 1) > np.iinfo(np.int32).max:
        raise ValueError(f"{path} has {triples.describe()}: too many pairs for int32; number them without gaps")
    return Triples(*(part.astype(np.int32) for part in parts))


def generate(num_entities: int = 2000, num_relations: int = 5, num_triples: int = 16_000, seed: int = 0) -> Triples:
    """Entities are of 100 hidden kinds, and each relation leads from one kind to one other."""
    random, kinds, held_out = np.random.default_rng(seed), 100, num_triples // 30
    count = num_triples + 2 * held_out
    leads_to = np.stack([random.permutation(kinds) for _ in range(num_relations)])
    heads, relations = random.integers(0, num_entities, count), random.integers(0, num_relations, count)
    tails = leads_to[relations, heads % kinds] + kinds * random.integers(0, num_entities // kinds, count)
    distinct = random.permutation(np.unique(np.stack([heads, relations, tails], axis=1), axis=0))
    return Triples(*np.split(distinct.astype(np.int32), [-2 * held_out, -held_out]))


class Weights(NamedTuple):
    embeddings: Array
    messages: Array  # A matrix for each relation, and one for its inverse.
    own: Array
    queries: Array  # A matrix for each relation.


class Model(_learner.Learner):
    learning_rate = 0.02
    score_name = f"hits at 1 against {TEST_RIVALS} random entities"

    def __init__(self, triples: Triples) -> None:
        self.triples, self.validation, self.test = triples
        self.num_entities, self.num_relations = triples.num_entities, triples.num_relations
        self.num_targets = max(int(TARGET_SHARE * len(self.triples)), 1)
        heads, relations, tails = self.triples.T
        self.senders, self.receivers = np.append(heads, tails), np.append(tails, heads)
        self.edge_types = np.append(relations, relations + self.num_relations)
        self.by_type = js.Segments(self.edge_types, 2 * self.num_relations)

    def initial_weights(self, key: Array) -> Weights:
        count, square = self.num_relations, (WIDTH, WIDTH)
        return Weights(
            *_learner.glorot(key, (self.num_entities, WIDTH), (2 * count, *square), square, (count, *square))
        )

    def encode(self, weights: Weights, receivers: Array | np.ndarray) -> Array:
        """A row for each entity: its own part, plus the mean of the messages of each type."""
        types = 2 * self.num_relations
        groups = receivers * types + self.edge_types
        sizes = js.gather(js.segment_sum(1.0, groups, self.num_entities * types), groups, fill_value=1)
        messages = js.gather_mv(weights.messages, self.by_type, js.gather(weights.embeddings, self.senders))
        received = js.segment_sum(messages / sizes[:, None], receivers, self.num_entities)
        return jnp.tanh(weights.embeddings @ weights.own + received)

    def logits(self, weights: Weights, entities: Array, triples: Array, rivals: int, key: Array) -> Array:
        """For each triple, the score of its tail and then those of random entities."""
        heads, relations, tails = triples.T
        candidates = jnp.column_stack([tails, jax.random.randint(key, (len(tails), rivals), 0, self.num_entities)])
        queries = js.gather_mv(weights.queries, relations, js.gather(entities, heads))
        return js.edge_dot(queries, entities, jnp.arange(len(tails))[:, None], candidates)

    def loss(self, weights: Weights, key: Array) -> Array:
        keys = jax.random.split(key)
        targets = jax.random.randint(keys[0], (self.num_targets,), 0, len(self.triples))
        # The edges to be predicted become padding, or the network would only learn to read them off the graph.
        receivers = jnp.asarray(self.receivers).reshape(2, -1).at[:, targets].set(self.num_entities).ravel()
        entities = self.encode(weights, receivers)
        logits = self.logits(weights, entities, js.gather(self.triples, targets), TRAINING_RIVALS, keys[1])
        return _training.cross_entropy(logits, jnp.zeros(self.num_targets, int))

    def score(self, weights: Weights, held_out: Array) -> Array:
        logits = self.logits(weights, self.encode(weights, self.receivers), held_out, TEST_RIVALS, jax.random.key(0))
        return jnp.mean(logits[:, 0] > logits[:, 1:].max(axis=1))


if __name__ == "__main__":
    _learner.run(Model, generate, load, Triples._fields, EPOCHS)
