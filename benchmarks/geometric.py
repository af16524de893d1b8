"""The graph examples in PyTorch Geometric, eagerly and with its own layers, starting from the same weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.nn import functional
from torch_geometric import nn

import gat
import gcn
import potential
import rgcn
from benchmarks.race import on_gpu

_DEVICE = "cuda" if on_gpu() else "cpu"


class Peer(NamedTuple):
    """The two libraries draw different random numbers, so they are compared on an output that needs none.

    Attributes:
        output: of the peer.
        expected: the same of the example, given its weights.
    """

    parameters: Sequence[torch.Tensor]
    loss: Callable[[], torch.Tensor]
    output: Callable[[], torch.Tensor]
    expected: Callable[[Any], Any]


def _tensor(x: Any) -> torch.Tensor:
    x = np.asarray(x)
    return torch.tensor(x, dtype=torch.int64 if x.dtype.kind in "iu" else torch.float32, device=_DEVICE)


def _parameter(x: Any) -> torch.nn.Parameter:
    return torch.nn.Parameter(_tensor(x))


def _classifier(model, table, matrix, layers, activation, dropout, penalty) -> Peer:
    """The layers' own matrices give way to an embedding bag, as in the examples: dense features would be far slower."""
    graph = model.graph
    edges, labels, nodes = (_tensor(x) for x in ([graph.senders, graph.receivers], graph.labels, graph.train_idx))
    words, frequencies = _tensor(model.words), _tensor(model.frequencies)
    offsets = _tensor(np.searchsorted(model.nodes, np.arange(graph.num_nodes)))
    for layer in layers:
        layer.lin = torch.nn.Identity()
    parameters = [table, matrix, *layers.parameters()]

    def logits(training):
        layers.train(training)
        kept = functional.dropout(frequencies, dropout, training)
        x = functional.embedding_bag(words, table, offsets, mode="sum", per_sample_weights=kept)
        return layers[1](functional.dropout(activation(layers[0](x, edges)), dropout, training) @ matrix, edges)

    def loss():
        return functional.cross_entropy(logits(True)[nodes], labels[nodes]) + penalty(parameters)

    return Peer(parameters, loss, lambda: logits(False), model.logits)


def convolution(model: gcn.Model, weights: gcn.Weights) -> Peer:
    layers = torch.nn.ModuleList(nn.GCNConv(*x.shape, cached=True, add_self_loops=False, bias=False) for x in weights)

    def penalty(parameters):
        return gcn.WEIGHT_DECAY / 2 * parameters[0].square().sum()

    return _classifier(model, *map(_parameter, weights), layers, functional.relu, gcn.DROPOUT, penalty)


def attention(model: gat.Model, weights: gat.Weights) -> Peer:
    layers = torch.nn.ModuleList()
    for scorers in weights[1::2]:
        _, heads, width = scorers.shape
        layers.append(nn.GATConv(1, width, heads, dropout=gat.DROPOUT, add_self_loops=False, bias=False))
        layers[-1].att_src, layers[-1].att_dst = (_parameter(scorer[None]) for scorer in scorers)

    def penalty(parameters):
        return gat.WEIGHT_DECAY / 2 * sum(x.square().sum() for x in parameters)

    return _classifier(model, *map(_parameter, weights[::2]), layers, functional.elu, gat.DROPOUT, penalty)


def relations(model: rgcn.Model, weights: rgcn.Weights) -> Peer:
    layer = nn.RGCNConv(rgcn.WIDTH, rgcn.WIDTH, 2 * model.num_relations, bias=False)
    layer.weight, layer.root = _parameter(weights.messages.mT), _parameter(weights.own)
    embeddings, matrices = _parameter(weights.embeddings), _parameter(weights.queries.mT)
    edges, types, triples = (_tensor(x) for x in ([model.senders, model.receivers], model.edge_types, model.triples))

    def encode(kept):
        return layer(embeddings, edges[:, kept], types[kept]).tanh()

    def loss():
        targets = torch.randint(len(triples), (model.num_targets,), device=_DEVICE)
        kept = torch.ones(len(triples), dtype=torch.bool, device=_DEVICE).index_fill(0, targets, False)
        entities, chosen = encode(kept.repeat(2)), triples[targets]
        heads, kinds, tails = chosen[chosen[:, 1].argsort()].T
        runs = entities.index_select(0, heads).split(kinds.bincount(minlength=len(matrices)).tolist())
        queries = torch.cat([run @ matrix for run, matrix in zip(runs, matrices, strict=True)])
        rivals = torch.randint(model.num_entities, (len(tails), rgcn.TRAINING_RIVALS), device=_DEVICE)
        candidates = functional.embedding(torch.column_stack([tails, rivals]), entities)
        return functional.cross_entropy((queries[:, None] * candidates).sum(-1), torch.zeros_like(tails))

    parameters = [embeddings, matrices, *layer.parameters()]
    return Peer(parameters, loss, lambda: encode(slice(None)), lambda weights: model.encode(weights, model.receivers))


class _Shells(nn.MessagePassing):
    def __init__(self):
        super().__init__(aggr="sum", node_dim=0)

    def forward(self, x, edges, shells):
        return self.propagate(edges, x=x, shells=shells)

    def message(self, x_j, shells):
        return x_j * shells[..., None]


def forces(model: potential.Model, weights: potential.Weights) -> Peer:
    embeddings, sends, receives, readout = parameters = [_parameter(x) for x in weights]
    pairs, species, box, copies = (_tensor(x) for x in (model.pairs, model.species, model.atoms.box, model.training))
    layer, centres = _Shells(), torch.arange(potential.RADIAL, device=_DEVICE)

    def predict(positions):
        positions = positions.clone().requires_grad_()
        offsets = positions.index_select(0, pairs[0]) - positions.index_select(0, pairs[1])
        scaled = (offsets - box * (offsets / box).round()).norm(dim=1, keepdim=True) / potential.CUTOFF
        shells = (-((scaled * potential.RADIAL - centres) ** 2) / 2).exp() * (1 - scaled**2).relu() ** 2
        x = embeddings[species]
        for send, receive in zip(sends, receives, strict=True):
            received = layer((x @ send).view(len(x), potential.RADIAL, -1), pairs, shells)
            x = x + functional.silu(received.flatten(1) @ receive)
        return -torch.autograd.grad((x @ readout).sum(), positions, create_graph=True)[0]

    def loss():
        positions, labels = copies[torch.randint(len(copies), ())]
        return functional.mse_loss(predict(positions), labels)

    return Peer(
        parameters, loss, lambda: predict(copies[0, 0]), lambda weights: model.forces(weights, model.training[0, 0])
    )


def _peak_bytes(step: Callable[[], float]) -> int:
    if on_gpu():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    # The CPU's allocator keeps no statistics, but reports each allocation and release to the profiler.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def contender(
    build: Callable[..., Peer], model: Any, weights: Any, tolerance: float
) -> tuple[Callable[[], float], int]:
    """A training step and its peak memory, once the peer has been seen to compute what the example does."""
    peer = build(model, jax.device_get(weights))
    with jax.default_matmul_precision("highest"):
        expected = _tensor(jax.jit(peer.expected)(weights))
    if not (error := float((peer.output().detach() - expected).norm() / expected.norm())) <= tolerance:
        raise AssertionError(f"PyTorch Geometric's {build.__name__} differs from the example by {error:.1e}")
    adam = torch.optim.Adam(peer.parameters, model.learning_rate, fused=True)

    def step() -> float:
        loss = peer.loss()
        loss.backward()
        adam.step()
        adam.zero_grad()
        return loss.item()

    step()  # Allocates Adam's state.
    return step, _peak_bytes(step)
