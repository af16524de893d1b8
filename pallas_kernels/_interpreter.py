"""Runs a kernel's jaxpr on the CPU, all threads of a batch of blocks in lock step.

The jaxpr is turned into closures while JAX traces, so that running it needs NumPy alone. A value is an array with
an item for each running thread, or with one item for them all. A branch or a loop runs on just the threads that
enter it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

from pallas_kernels import _host, _memory
from pallas_kernels._kernel import WARP, Buffer, Kernel, KernelError
from pallas_kernels._numpy_ops import LAX_OPS, THREAD_OPS, WARP_OPS
from pallas_kernels._trace import BOOL, is_traced, thread_op_p, tracing_for

# Enough threads to hide Python's cost per operation, and few enough to keep their values in cache.
_BATCH_THREADS = 2**15
# One contender for an item wins each round of a retry loop, so the cost is quadratic in the size of the batch.
_CONTENDED_BATCH_THREADS = 2**11
_BATCH_SCRATCH_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class _Threads:
    """The running threads: `ids` numbers them, in ascending order, within the batch of `blocks`."""

    ids: np.ndarray
    blocks: np.ndarray
    block_size: int
    memory: dict[Buffer, _memory.Memory]

    def subset(self, keep: np.ndarray) -> _Threads:
        return _Threads(self.ids[keep], self.blocks, self.block_size, self.memory)

    def spread(self, value: np.ndarray) -> np.ndarray:
        return value if len(value) == len(self.ids) else np.repeat(value, len(self.ids))

    def require_converged(self, op: str, group: str, size: int) -> None:
        counts = np.bincount(self.ids // size)
        if (partial := np.flatnonzero(counts % size)).size:
            block, count = self.blocks[partial[0] * size // self.block_size], counts[partial[0]]
            raise KernelError(
                f"{op} in a diverged {group}: only {count} of its {size} threads got there, in block {block}"
            )


_Step: TypeAlias = Callable[..., Sequence[np.ndarray]]
"""Takes the running threads and then its operands, and returns its results."""


def _take(values: Sequence[np.ndarray], keep: np.ndarray) -> list[np.ndarray]:
    return [x if len(x) == 1 else x[keep] for x in values]


def _access(
    op: str,
    params: dict[str, Any],
    threads: _Threads,
    _address: np.ndarray,
    index: np.ndarray,
    mask: np.ndarray,
    *operands: np.ndarray,
) -> list[np.ndarray]:
    memory, results = threads.memory[params["buffer"]], params["results"]
    live = slice(None) if mask.all() else np.flatnonzero(threads.spread(mask))
    ids, index = threads.ids[live], threads.spread(index)[live]
    if op in ("store", "atomic"):
        values = np.stack([threads.spread(x)[live] for x in operands], axis=1)
        (memory.store if op == "store" else functools.partial(memory.atomic, params["combine"]))(ids, index, values)
        return []
    if op == "load":
        found = memory.load(ids, index, results[0], len(results))
        if found.dtype == bool:
            found = found.view(np.uint8) != 0
    else:
        found = memory.compare_and_swap(ids, index, *(threads.spread(x)[live] for x in operands))[:, None]
    # The first operand is what a masked thread gets.
    columns = np.empty((len(results), len(threads.ids)), results[0])
    columns[:] = operands[0]
    columns[:, live] = found.T
    return list(columns)


def _across_warp(op: str, threads: _Threads, *operands: np.ndarray) -> list[np.ndarray]:
    threads.require_converged(op, "warp", WARP)
    return [WARP_OPS[op](*map(threads.spread, operands))]


def _barrier(threads: _Threads) -> list[np.ndarray]:
    threads.require_converged("barrier", "block", threads.block_size)
    for memory in threads.memory.values():
        memory.synchronise(threads.ids[:: threads.block_size] // threads.block_size)
    return []


def _cond(
    branches: Sequence[_Step], dtypes: Sequence[np.dtype], threads: _Threads, which: np.ndarray, *operands: np.ndarray
) -> Sequence[np.ndarray]:
    if (which == which[0]).all():
        return branches[which[0]](threads, *operands)
    results = [np.empty(len(which), dtype) for dtype in dtypes]
    for k, branch in enumerate(branches):
        if (keep := np.flatnonzero(which == k)).size:
            for result, value in zip(results, branch(threads.subset(keep), *_take(operands, keep)), strict=True):
                result[keep] = value
    return results


def _while(
    test: _Step, body: _Step, test_count: int, body_count: int, threads: _Threads, *operands: np.ndarray
) -> list[np.ndarray]:
    constants, carry = operands[: test_count + body_count], operands[test_count + body_count :]
    results = [np.empty(len(threads.ids), x.dtype) for x in carry]
    places = np.arange(len(threads.ids))
    values, state = list(constants), list(carry)
    while True:
        (again,) = test(threads, *values[:test_count], *state)
        if not again.all():
            again = threads.spread(again)
            done, keep = np.flatnonzero(~again), np.flatnonzero(again)
            for result, value in zip(results, _take(state, done), strict=True):
                result[places[done]] = value
            if not keep.size:
                return results
            threads, places, values, state = threads.subset(keep), places[keep], _take(values, keep), _take(state, keep)
        state = list(body(threads, *values[test_count:], *state))


class _Translator:
    """Turns a jaxpr into a `_Step`, and notes whether it has a compare-and-swap."""

    def __init__(self) -> None:
        self.swaps = False

    def jaxpr(self, closed: core.ClosedJaxpr) -> _Step:
        jaxpr = closed.jaxpr
        slots: dict[Any, int] = {}
        initial: list[Any] = []

        def slot(atom: Any, value: Any = None) -> int:
            if atom.aval.shape:
                raise KernelError(
                    f"a kernel body is scalar code, but it holds an array of type {atom.aval.str_short()}"
                )
            if is_traced(value):
                raise KernelError("the kernel body uses a value traced outside it; pass that value as an input")
            if isinstance(atom, core.Literal):
                value = atom.val
            elif slots.setdefault(atom, len(initial)) < len(initial):
                return slots[atom]
            initial.append(None if value is None else np.asarray(value).astype(atom.aval.dtype).reshape(1))
            return len(initial) - 1

        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            slot(var, value)
        arguments = [slot(var) for var in jaxpr.invars]
        wiring = [([slot(x) for x in eqn.invars], [slot(x) for x in eqn.outvars]) for eqn in jaxpr.eqns]
        results = [slot(x) for x in jaxpr.outvars]
        steps = [self.equation(eqn) for eqn in jaxpr.eqns]

        # Dropping each value after its last use keeps a long body's memory small.
        last_use = {k: position for position, (reads, writes) in enumerate(wiring) for k in (*reads, *writes)}
        dead: list[list[int]] = [[] for _ in steps]
        for k in last_use.keys() - set(results):
            dead[last_use[k]].append(k)

        def evaluate(threads: _Threads, *operands: np.ndarray) -> list[np.ndarray]:
            values = initial.copy()
            for k, value in zip(arguments, operands, strict=True):
                values[k] = value
            for step, (reads, writes), unused in zip(steps, wiring, dead, strict=True):
                for k, value in zip(writes, step(threads, *[values[k] for k in reads]), strict=True):
                    values[k] = value
                for k in unused:
                    values[k] = None
            return [values[k] for k in results]

        return evaluate

    def equation(self, eqn: Any) -> _Step:
        params, dtypes = eqn.params, [var.aval.dtype for var in eqn.outvars]
        ours = eqn.primitive is thread_op_p
        op = params["op"] if ours else eqn.primitive.name
        if compute := (THREAD_OPS if ours else LAX_OPS).get(op):
            return lambda _, *operands: [compute(*operands)]
        match op:
            case "convert_element_type" if dtypes[0] == BOOL and eqn.invars[0].aval.dtype != BOOL:
                raise KernelError("Mosaic cannot lower astype(bool); write x != 0")
            case "convert" | "convert_element_type":
                return lambda _, x: [x.astype(dtypes[0])]
            case "bitcast" | "bitcast_convert_type":
                return lambda _, x: [x.view(dtypes[0])]
            case "block_id":
                return lambda threads: [threads.blocks[threads.ids // threads.block_size].astype(np.int32)]
            case "thread_in_block":
                return lambda threads: [(threads.ids % threads.block_size).astype(np.int32)]
            case "load" | "store" | "atomic" | "compare_and_swap":
                self.swaps |= op == "compare_and_swap"
                return functools.partial(_access, op, params)
            case "shuffle" | "ballot" | "match_any":
                return functools.partial(_across_warp, op)
            case "barrier":
                return _barrier
            case "jit":
                return self.jaxpr(params["jaxpr"])
            case "cond":
                return functools.partial(_cond, [self.jaxpr(branch) for branch in params["branches"]], dtypes)
            case "while":
                test, body = self.jaxpr(params["cond_jaxpr"]), self.jaxpr(params["body_jaxpr"])
                return functools.partial(_while, test, body, params["cond_nconsts"], params["body_nconsts"])
        raise KernelError(f"a kernel body cannot use lax.{op}; write it with the operations of pallas_kernels.thread")


def batches(kernel: Kernel, threads: int, rng: np.random.Generator | None) -> list[np.ndarray]:
    """The grid's blocks in the order that they run, in groups of at most `threads` threads or else one block."""
    scratch = sum(x.nbytes for x in kernel.shared) + kernel.block_size * sum(x.nbytes for x in kernel.local)
    count = max(1, min(threads // kernel.block_size, _BATCH_SCRATCH_BYTES // max(scratch, 1)))
    order = np.arange(kernel.blocks) if rng is None else rng.permutation(kernel.blocks)
    return [order[first : first + count] for first in range(0, kernel.blocks, count)]


def run(kernel: Kernel, operands: list[jax.Array]) -> list[jax.Array]:
    """Interprets `kernel`, at once or when the surrounding program runs."""

    def body() -> None:
        kernel.body(list(kernel.inputs), list(kernel.outputs), list(kernel.shared), list(kernel.local))

    with tracing_for(kernel.target):
        jaxpr = jax.make_jaxpr(body)()
    kernel = kernel.without_body()
    translator = _Translator()
    program = translator.jaxpr(jaxpr)
    batch_threads = _CONTENDED_BATCH_THREADS if translator.swaps else _BATCH_THREADS

    def simulate(data: dict[Buffer, np.ndarray]) -> None:
        rng = None if kernel.target.seed is None else np.random.default_rng(kernel.target.seed)
        memory = {x: _memory.allocate(x, data.get(x), kernel.block_size, rng) for x in kernel.buffers}
        for blocks in batches(kernel, batch_threads, rng):
            for buffer in memory.values():
                buffer.begin(blocks)
            program(_Threads(np.arange(len(blocks) * kernel.block_size), blocks, kernel.block_size, memory))

    return _host.call(simulate, kernel, operands)
