"""Runs a kernel's jaxpr on the CPU, all threads of a batch of blocks in lock step.

The jaxpr is turned into closures while JAX traces, so that running it needs NumPy alone.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from pallas_kernels import _host, _lock_step, _memory
from pallas_kernels._kernel import Buffer, Kernel, KernelError, Scalar
from pallas_kernels._lock_step import Step, Threads
from pallas_kernels._numpy_ops import LAX_OPS, THREAD_OPS, WARP_OPS
from pallas_kernels._trace import BOOL, is_traced, tracing_for

# Enough threads to hide Python's cost per operation, and few enough to keep their values in cache.
_BATCH_THREADS = 2**15
# One contender for an item wins each round of a retry loop, so the cost is quadratic in the size of the batch.
_CONTENDED_BATCH_THREADS = 2**11
_BATCH_SCRATCH_BYTES = 2**24

_thread_op_p = core.Primitive("thread_op")
_thread_op_p.multiple_results = True


@_thread_op_p.def_abstract_eval
def _result_types(*_: Any, results: Sequence[np.dtype], **__: Any) -> list[Any]:
    return [jax.core.ShapedArray((), dtype) for dtype in results]


def _record(op: str, operands: Sequence[Scalar], results: Sequence[np.dtype], params: dict[str, Any]) -> list[Scalar]:
    """Adds one thread's operation to the jaxpr being traced."""
    return _thread_op_p.bind(*operands, op=op, results=tuple(results), **params)


class _Slots:
    """Numbers the variables and literals of a jaxpr. `initial` has each constant's value, and None for the others."""

    def __init__(self) -> None:
        self.initial: list[Any] = []
        self._numbers: dict[Any, int] = {}

    def define(self, var: Any, value: Any = None) -> int:
        """Gives a variable its slot."""
        self._numbers[var] = self._add(var.aval, value)
        return self._numbers[var]

    def find(self, atom: Any) -> int:
        """The slot of a variable that has one, or a new slot for a literal."""
        if isinstance(atom, core.Literal):
            return self._add(atom.aval, atom.val)
        return self._numbers[atom]

    def _add(self, aval: Any, value: Any) -> int:
        if aval.shape:
            raise KernelError(f"a kernel body is scalar code, but it holds an array of type {aval.str_short()}")
        if is_traced(value):
            raise KernelError("the kernel body uses a value traced outside it; pass that value as an input")
        if value is not None:
            value = np.asarray(value).astype(aval.dtype).reshape(1)
        self.initial.append(value)
        return len(self.initial) - 1


class _Wiring(NamedTuple):
    """The slots of an equation's operands and of its results."""

    reads: list[int]
    writes: list[int]


def _last_uses(wirings: Sequence[_Wiring], results: Sequence[int]) -> list[list[int]]:
    """For each equation, the slots that nothing needs after it."""
    last_use = {}
    for position, wiring in enumerate(wirings):
        for slot in (*wiring.reads, *wiring.writes):
            last_use[slot] = position
    dead: list[list[int]] = [[] for _ in wirings]
    for slot in last_use.keys() - set(results):
        dead[last_use[slot]].append(slot)
    return dead


class _Translator:
    """Turns a jaxpr into a `Step`, and notes whether it has a compare-and-swap."""

    def __init__(self) -> None:
        self.swaps = False

    def jaxpr(self, closed: core.ClosedJaxpr) -> Step:
        jaxpr = closed.jaxpr
        slots = _Slots()
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            slots.define(var, value)
        arguments = [slots.define(var) for var in jaxpr.invars]
        wirings = []
        for eqn in jaxpr.eqns:
            reads = [slots.find(atom) for atom in eqn.invars]
            writes = [slots.define(var) for var in eqn.outvars]
            wirings.append(_Wiring(reads=reads, writes=writes))
        results = [slots.find(atom) for atom in jaxpr.outvars]
        steps = [self._equation(eqn) for eqn in jaxpr.eqns]
        initial = slots.initial
        # Dropping each value after its last use keeps a long body's memory small.
        dead = _last_uses(wirings, results)

        def evaluate(threads: Threads, *operands: np.ndarray) -> list[np.ndarray]:
            values = initial.copy()
            for slot, value in zip(arguments, operands, strict=True):
                values[slot] = value
            for step, wiring, unused in zip(steps, wirings, dead, strict=True):
                computed = step(threads, *[values[slot] for slot in wiring.reads])
                for slot, value in zip(wiring.writes, computed, strict=True):
                    values[slot] = value
                for slot in unused:
                    values[slot] = None
            return [values[slot] for slot in results]

        return evaluate

    def _equation(self, eqn: Any) -> Step:
        dtypes = [var.aval.dtype for var in eqn.outvars]
        if eqn.primitive is _thread_op_p:
            return self._thread_op(eqn.params, dtypes)
        return self._lax_op(eqn, dtypes)

    def _thread_op(self, params: dict[str, Any], dtypes: Sequence[np.dtype]) -> Step:
        op = params["op"]
        if op in THREAD_OPS:
            compute = THREAD_OPS[op]
            return lambda _, *operands: [compute(*operands)]
        if op in WARP_OPS:
            return functools.partial(_lock_step.across_warp, op)
        match op:
            case "convert":
                return lambda _, x: [x.astype(dtypes[0])]
            case "bitcast":
                return lambda _, x: [x.view(dtypes[0])]
            case "block_id":
                return _lock_step.block_id
            case "thread_in_block":
                return _lock_step.thread_in_block
            case "load":
                return functools.partial(_lock_step.load, params["buffer"], dtypes)
            case "store":
                return functools.partial(_lock_step.store, params["buffer"])
            case "atomic":
                return functools.partial(_lock_step.atomic, params["buffer"], params["combine"])
            case "compare_and_swap":
                self.swaps = True
                return functools.partial(_lock_step.compare_and_swap, params["buffer"])
            case "exchange":
                # What it takes depends on the order, and in a small batch fewer additions come all at once.
                self.swaps = True
                return functools.partial(_lock_step.exchange, params["buffer"])
            case "barrier":
                return _lock_step.barrier
            case "warp_barrier":
                return _lock_step.warp_barrier
        raise NotImplementedError(f"the interpreter has no operation {op!r}")

    def _lax_op(self, eqn: Any, dtypes: Sequence[np.dtype]) -> Step:
        op = eqn.primitive.name
        params = eqn.params
        if op in LAX_OPS:
            compute = LAX_OPS[op]
            return lambda _, *operands: [compute(*operands)]
        match op:
            case "convert_element_type":
                if dtypes[0] == BOOL and eqn.invars[0].aval.dtype != BOOL:
                    raise KernelError("Mosaic cannot lower astype(bool); write x != 0")
                return lambda _, x: [x.astype(dtypes[0])]
            case "bitcast_convert_type":
                return lambda _, x: [x.view(dtypes[0])]
            case "jit":
                return self.jaxpr(params["jaxpr"])
            case "cond":
                branches = [self.jaxpr(branch) for branch in params["branches"]]
                return functools.partial(_lock_step.cond, branches, dtypes)
            case "while":
                test = self.jaxpr(params["cond_jaxpr"])
                body = self.jaxpr(params["body_jaxpr"])
                return functools.partial(
                    _lock_step.while_loop, test, body, params["cond_nconsts"], params["body_nconsts"]
                )
        raise KernelError(f"a kernel body cannot use lax.{op}; write it with the operations of pallas_kernels.thread")


def batches(kernel: Kernel, threads: int, rng: np.random.Generator | None) -> list[np.ndarray]:
    """The grid's blocks in the order that they run, in groups of at most `threads` threads or else one block."""
    shared_bytes = sum(buffer.nbytes for buffer in kernel.shared)
    local_bytes = sum(buffer.nbytes for buffer in kernel.local)
    block_bytes = shared_bytes + kernel.block_size * local_bytes
    fit_in_memory = _BATCH_SCRATCH_BYTES // max(block_bytes, 1)
    count = max(min(threads // kernel.block_size, fit_in_memory), 1)
    order = np.arange(kernel.blocks) if rng is None else rng.permutation(kernel.blocks)
    return [order[first : first + count] for first in range(0, kernel.blocks, count)]


def trace(kernel: Kernel) -> core.ClosedJaxpr:
    """The jaxpr of one thread."""

    def body() -> None:
        kernel.body(list(kernel.inputs), list(kernel.outputs), list(kernel.shared), list(kernel.local))

    with tracing_for(kernel.target, _record):
        return jax.make_jaxpr(body)()


def run(kernel: Kernel, operands: list[jax.Array]) -> list[jax.Array]:
    """Interprets `kernel`, at once or when the surrounding program runs."""
    translator = _Translator()
    program = translator.jaxpr(trace(kernel))
    kernel = kernel.without_body()
    batch_threads = _CONTENDED_BATCH_THREADS if translator.swaps else _BATCH_THREADS

    def simulate(data: dict[Buffer, np.ndarray]) -> None:
        rng = None if kernel.target.seed is None else np.random.default_rng(kernel.target.seed)
        memory = {x: _memory.allocate(x, data.get(x), kernel.block_size, rng) for x in kernel.buffers}
        for blocks in batches(kernel, batch_threads, rng):
            for buffer in memory.values():
                buffer.begin(blocks)
            ids = np.arange(len(blocks) * kernel.block_size)
            program(Threads(ids=ids, blocks=blocks, block_size=kernel.block_size, memory=memory))

    return _host.call(simulate, kernel, operands)
