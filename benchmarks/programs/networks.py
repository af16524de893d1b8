"""Graph networks with an MLP on each edge."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from benchmarks import inputs
from benchmarks.fused import fused
from benchmarks.inputs import normal
from benchmarks.race import Case


def _compiled_by_torch(loss):
    """The gradient of `loss(torch, floats, senders, receivers)` under `torch.compile`, as a peer."""

    def set_up(floats, senders, receivers):
        import torch

        floats = [torch.tensor(x, requires_grad=True) for x in floats]
        ids = [torch.tensor(x).long() for x in (senders, receivers)]
        compiled = torch.compile(lambda floats, *ids: loss(torch, floats, *ids))
        return lambda: torch.autograd.grad(compiled(floats, *ids), floats)

    return {"torch": set_up}


def _graph(nodes, edges):
    return [inputs.ids(elements=edges, segments=nodes, seed=seed) for seed in (3, 4)]


def edge_mlp(nodes=10_000, edges=80_000, width=128):
    def loss(floats, senders, receivers):
        x, e, first, second = floats
        hidden = jax.nn.silu(jnp.concatenate([e, x[senders], x[receivers]], -1) @ first)
        return (jax.ops.segment_sum(hidden @ second, receivers, nodes) ** 2).sum()

    def in_torch(torch, floats, senders, receivers):
        x, e, first, second = floats
        hidden = torch.nn.functional.silu(torch.cat([e, x[senders], x[receivers]], -1) @ first)
        return (torch.zeros_like(x).index_add(0, receivers, hidden @ second) ** 2).sum()

    floats = [normal(rows, width, seed=seed) / 8 for seed, rows in enumerate((nodes, edges, 3 * width, width))]
    race = fused(jax.grad(loss), floats, *_graph(nodes, edges))
    return dataclasses.replace(race, peers=_compiled_by_torch(in_torch))


def mesh_network(nodes=5000, edges=30_000, width=64):
    """Two rounds of jraph's interaction network, with a norm after each MLP. The gradient is in the weights."""
    import jraph

    x, e = normal(nodes, width, seed=5), normal(edges, width, seed=6)

    def loss(weights, senders, receivers):
        def updated(first, second, own, *others):
            return own + jax.nn.standardize(jax.nn.silu(jnp.concatenate([own, *others], -1) @ first) @ second)

        graph = jraph.GraphsTuple(
            jnp.asarray(x), jnp.asarray(e), receivers, senders, None, jnp.array([nodes]), jnp.array([edges])
        )
        layer = jraph.InteractionNetwork(
            lambda *rows: updated(*weights[:2], *rows), lambda *rows: updated(*weights[2:], *rows)
        )
        return (layer(layer(graph)).nodes ** 3).mean()

    def in_torch(torch, weights, senders, receivers):
        def updated(first, second, own, *others):
            hidden = torch.nn.functional.silu(torch.cat([own, *others], -1) @ first)
            return own + torch.nn.functional.layer_norm(hidden @ second, [width])

        at_nodes, at_edges = torch.from_numpy(x), torch.from_numpy(e)
        for _ in range(2):
            at_edges = updated(*weights[:2], at_edges, at_nodes[senders], at_nodes[receivers])
            at_nodes = updated(*weights[2:], at_nodes, torch.zeros_like(at_nodes).index_add(0, receivers, at_edges))
        return (at_nodes**3).mean()

    weights = [normal(k * width, width, seed=seed) / (k * width) ** 0.5 for seed, k in enumerate([3, 1, 2, 1])]
    race = fused(jax.grad(loss), weights, *_graph(nodes, edges))
    return dataclasses.replace(race, peers=_compiled_by_torch(in_torch))


CASES = [
    Case("fuse: MLP on 80,000 edges, gradient", edge_mlp, cpu=2.5),
    Case("fuse: jraph, mesh network, gradient", mesh_network, cpu=1.5, needs="jraph"),
]
