"""Whole training steps of the graph examples: `python -m benchmarks.training [--data DIR]`."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

# The examples are scripts, which import their neighbours by name.
sys.path.append(str(Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import _graphs
import _training
import gat
import gcn
import jaxscatter as js
import potential
import rgcn
from _learner import Learner
from benchmarks import inputs, race

_METHOD = """A step is the loss, its gradient and Adam's update; the time is the median.
Memory is the most that a step holds beyond the graph, the weights and Adam's state. For JAX that is the compiled step's
temporaries, our kernels' scratch among them, from XLA's `memory_analysis`. For PyTorch it is its allocator's peak.
Stock JAX runs the same model with each of our calls written out as its formula, `matrices[ids]` included."""
_TOLERANCE = 1e-3


class Case(NamedTuple):
    """`generate` gives data of about the size of `file`. `peer` names a function in `benchmarks.geometric`."""

    name: str
    model: Callable[[Any], Learner]
    file: str
    load: Callable[[Path], Any]
    generate: Callable[[], Any]
    peer: str


class Contender(NamedTuple):
    step: Callable[[], float]
    peak_bytes: int


def _citations() -> _graphs.Graph:
    return _graphs.generate(num_nodes=2708, num_words=380)


CASES = [
    Case("GCN", gcn.Model, "cora.npz", _graphs.load, _citations, "convolution"),
    Case("GAT", gat.Model, "cora.npz", _graphs.load, _citations, "attention"),
    Case("Relational GCN", rgcn.Model, "wn18rr.npz", rgcn.load, lambda: rgcn.generate(40_943, 11, 86_835), "relations"),
    Case("Potential", potential.Model, "villin_water.npz", potential.load, lambda: potential.generate(21), "forces"),
]


def _gather(x, ids, fill_value=None):
    return jnp.asarray(x).at[ids].get(mode=None if fill_value is None else "fill", fill_value=fill_value)


def _segment_sum(data, ids, num_segments):
    return jax.ops.segment_sum(data if jnp.ndim(data) else jnp.full(ids.shape, data), ids, num_segments)


def _segment_softmax(logits, ids, num_segments):
    powers = jnp.exp(logits - jax.ops.segment_max(jax.lax.stop_gradient(logits), ids, num_segments)[ids])
    return powers / jax.ops.segment_sum(powers, ids, num_segments)[ids]


def _propagate(x, senders, receivers, num_segments, weights):
    weights = jnp.expand_dims(weights, range(weights.ndim, x.ndim))
    return jax.ops.segment_sum(x[senders] * weights, receivers, num_segments)


def stock_jax() -> contextlib.AbstractContextManager[Any]:
    """Inside the block, what the examples call in jaxscatter is the formula that it stands for, in stock JAX."""
    return mock.patch.multiple(
        js,
        Segments=lambda ids, num_segments: ids,
        gather=_gather,
        segment_sum=_segment_sum,
        segment_softmax=_segment_softmax,
        propagate=_propagate,
        edge_dot=lambda a, b, senders, receivers: (a[senders] * b[receivers]).sum(-1),
        gather_mv=lambda matrices, ids, x: jnp.einsum("eij,ej->ei", matrices[ids], x, precision="highest"),
    )


def jax_contender(model: Learner, weights: Any) -> Contender:
    state = jax.tree.map(jnp.array, (weights, _training.Adam.start(weights)))  # Copies, since they are donated.
    step = _training.make_step(model.loss, jax.random.key(1), model.learning_rate)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*state).compile()

    def advance() -> float:
        nonlocal state
        *state, loss = jax.block_until_ready(compiled(*state))
        return float(loss)

    memory = compiled.memory_analysis()
    return Contender(advance, memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes)


def _contenders(case: Case, data: Any, peers: bool) -> dict[str, Contender]:
    model = case.model(data)
    weights = jax.jit(model.initial_weights)(jax.random.key(0))
    ours = jax_contender(model, weights)
    with stock_jax():
        stock = jax_contender(case.model(data), weights)
    # The second loss depends on the first gradient.
    losses = [[contender.step() for _ in range(2)] for contender in (ours, stock)]
    np.testing.assert_allclose(*losses, rtol=_TOLERANCE, err_msg=f"{case.name}: the losses differ from stock JAX's")
    contenders = {"ours": ours, "stock JAX": stock}
    if peers:
        with warnings.catch_warnings(action="ignore"):  # PyTorch Geometric uses what PyTorch has deprecated.
            from benchmarks import geometric

        contenders["PyG"] = Contender(*geometric.contender(getattr(geometric, case.peer), model, weights, _TOLERANCE))
    return contenders


def _seconds(contenders: dict[str, Contender], budget: float) -> list[float]:
    """They take turns, so that a change in the machine's load falls on all. Each takes three steps at least."""
    times: list[list[float]] = [[] for _ in contenders]
    turn = budget / 5
    for number in range(1, 6):
        for samples, contender in zip(times, contenders.values(), strict=True):
            while len(samples) < min(number, 3) or sum(samples) < number * turn:
                start = time.perf_counter()
                contender.step()
                samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]


def _cells(values: Sequence[float]) -> list[str]:
    shown = [f"{value:,.{0 if value >= 100 else 1}f}" for value in values]
    return [shown[0], *(f"{text} ({x / values[0]:.1f}×)" for text, x in zip(shown[1:], values[1:], strict=True))]


def main(_: Sequence[str]) -> None:
    options = flags.FLAGS
    cases = [case for case in CASES if re.search(options.only, case.name)]
    if not cases:
        sys.exit(f"--only={options.only} matches none of: {', '.join(case.name for case in CASES)}")
    try:
        data = [case.load(path) if (path := inputs.real(case.file)) else case.generate() for case in cases]
    except ValueError as error:
        sys.exit(f"--data: {error}")
    peers = options.peers and importlib.util.find_spec("torch_geometric") is not None
    names = ["ours", "stock JAX", *["PyG"] * peers]
    columns = ["Model", "Data", *(f"{unit}, {name}" for unit in ("ms", "MB") for name in names)]
    print(
        race.heading(), _METHOD, "", f"| {' | '.join(columns)} |", "|---|---" + "|--:" * 2 * len(names) + "|", sep="\n"
    )
    for case, dataset in zip(cases, data, strict=True):
        contenders = _contenders(case, dataset, peers)
        milliseconds = [1e3 * seconds for seconds in _seconds(contenders, options.seconds)]
        megabytes = [contender.peak_bytes / 1e6 for contender in contenders.values()]
        source = case.file if options.data else "generated"
        print(f"| {' | '.join([case.name, source, *_cells(milliseconds), *_cells(megabytes)])} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_string("only", "", "Run the models whose name matches this regular expression.")
    flags.DEFINE_float("seconds", 0.7, "For how long each contender is timed on each model.", lower_bound=0)
    flags.DEFINE_boolean("peers", True, "Race PyTorch Geometric if it is installed.")
    app.run(main)
