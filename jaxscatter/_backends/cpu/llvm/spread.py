"""Translates scalar code to LLVM for one element, with the iterations of its independent loops in the lanes."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxscatter._backends.cpu.llvm import memory
from jaxscatter._backends.cpu.llvm.builder import CpuKernel
from jaxscatter._backends.cpu.llvm.pointers import Pointer, Variable
from jaxscatter._backends.cpu.llvm.values import Integer, Value, floor_power_of_two
from jaxscatter._backends.cpu.llvm.vectorize import Vectorizer
from jaxscatter._core.dtypes import BOOL, INT32
from jaxscatter._scalarize import spreading
from jaxscatter._scalarize.ir import WRITES, Node, Order, Scope

# (the number of an output, old scalars, new ones) -> what its reduction makes of them.
Combine = Callable[[int, Sequence[Value], Sequence[Value]], list[Value]]

# An inner loop of up to this many operations waits for its own totals, so several vectors run side by side.
_SHORT_LOOP = 128
_INTERLEAVED = 4
# So many iterations that run in turn share one test of their loop.
_UNROLLED = 4


class Spreader(Vectorizer):
    """Runs an element's work. It reads and writes the streamed outputs where they lie, in `memories`."""

    def __init__(
        self, kernel: CpuKernel, buffers: Sequence[Pointer], memories: Mapping[int, Pointer], combine: Combine
    ) -> None:
        super().__init__(kernel, buffers)
        self._memories = memories
        self._combine = combine

    def _start(self, array: Node) -> Pointer:
        """The address of a `scratch` or of an `output`."""
        if array.op == "scratch":
            return self._values[array].pointer
        base, _ = self._values[array]
        return self._memories[array.detail.buffer] + base

    def _node(self, node: Node, args: list[Any], mask: Value | None) -> Any:
        if node.op == "while" and node.detail.order is Order.INDEPENDENT:
            return _Iterations(self, node).run()
        if node.op == "while" and node.detail.order is Order.INDIRECT:
            return self._indirect(node)
        if node.op == "fetch":
            return (self._start(node.args[0]) + args[1])[node.detail]
        if node.op in WRITES and node.args[0].op == "output":
            with self._kernel.when(args[2]):
                return self._write_apart(node, args[1], 0, args[3:], None)
        return super()._node(node, args, mask)

    def _indirect(self, loop: Node) -> None:
        """Runs a vector of iterations at once where their indices are consecutive, and the others in turn."""
        kernel = self._kernel
        (body,) = loop.scopes
        iterations = _Iterations(self, loop)
        lanes = iterations._lanes
        index = body.nodes[0]
        whole = loop.detail.iterations // lanes * lanes

        def in_turn(start: Integer, count: int) -> None:
            for number in range(count):
                self._scope(body, [kernel.value(True, BOOL), kernel.value(start + number).convert(INT32)], None)

        for start in kernel.range(0, whole, lanes):
            indices = (self._start(index.args[0]) + start + index.detail).load(lanes)
            are_consecutive = _are_consecutive(kernel, indices)
            with kernel.when(are_consecutive):
                iterations.run_vector(kernel.value(start), {index: indices.lane(0)})
            with kernel.when(~are_consecutive):
                for first in kernel.range(0, lanes, min(lanes, _UNROLLED)):
                    in_turn(start + first, min(lanes, _UNROLLED))
        for start in kernel.range(whole, loop.detail.iterations):
            in_turn(start, 1)

    def _write_apart(self, node: Node, base: Value, step: int, values: Sequence[Value], mask: Value | None) -> None:
        """Builds a write whose lanes have places of their own."""
        array = node.args[0]
        # LLVM would make a masked store of a blend, which takes a Zen some 18 cycles.
        start = self._start(array) if mask is None else self._start(array).in_order()
        offsets = node.detail.offsets
        if node.op == "deposit" or mask is not None:
            old = memory.load_strided(start, base, step, offsets, self._lanes)
            if node.op == "deposit":
                values = self._combine(array.detail.buffer, old, [x.convert(start.dtype) for x in values])
            if mask is not None:
                values = [mask.select(x, y) for x, y in zip(values, old, strict=True)]
        memory.store_strided(start, base, step, offsets, values, self._lanes)


class _Iterations(Spreader):
    """One independent loop. An index that follows its counter is also kept as a scalar, that of the first lane."""

    def __init__(self, element: Spreader, loop: Node) -> None:
        super().__init__(element._kernel, element._buffers, element._memories, element._combine)
        (self._body,) = loop.scopes
        self._values = element._values
        self._count: int = loop.detail.iterations
        self._counter = self._body.parameters[1]
        self._lanes = self._width()
        self._mark_varying(self._body, [self._counter])
        self._firsts: dict[Node, Value] = {}
        self._rising: set[Node] = set()
        self._changed = {node.args[0] for node in self._body.nodes if node.op in WRITES}
        self._fresh: Value | None = None
        self._neighbours: dict[Node, list[Node]] = {}
        self._fetched: dict[Node, Value] = {}

    def _width(self) -> int:
        width = max(self._kernel.machine.vector_bytes // 4, 8)
        waits = any(node.op == "while" and node.scopes[0].size() <= _SHORT_LOOP for node in self._body.nodes)
        return min(_INTERLEAVED * width if waits else width, floor_power_of_two(self._count))

    def run(self) -> None:
        kernel = self._kernel
        lanes = self._lanes
        rereads = any(x.op in ("fetch", "deposit") and x.args[0] in self._changed for x in self._body.nodes)
        for start in kernel.range(0, self._count, lanes):
            if self._count > lanes:
                kernel.hide_loop()
            first = kernel.value(start)
            # The last vector moves back to end with the loop. Its repeated lanes must not change an item twice.
            if self._count % lanes:
                first = kernel.min(start, self._count - lanes)
                self._fresh = _numbers(kernel, lanes) >= (start - first).convert(INT32) if rereads else None
            self.run_vector(first, {})

    def run_vector(self, first: Value, consecutive: Mapping[Node, Value]) -> None:
        """Runs the iterations from `first` on. Like the counter, some indices are known to rise by 1 from a value."""
        self._firsts = {self._counter: first.convert(INT32), **consecutive}
        self._rising = set(self._firsts)
        counters = _numbers(self._kernel, self._lanes) + self._firsts[self._counter]
        self._scope(self._body, [self._kernel.value(True, BOOL), counters], None)

    def _stride(self, node: Node) -> int | None:
        return 1 if node in self._rising else spreading.stride(node, self._counter, self._varying.__contains__)

    def _first(self, node: Node) -> Value:
        return self._firsts[node] if node in self._varying else self._get(node)

    def _scope(self, scope: Scope, args: Sequence[Value], mask: Value | None) -> list[Value]:
        groups: dict[tuple[Node, ...], list[Node]] = collections.defaultdict(list)
        for node in scope.nodes:
            if node.op == "fetch" and node.args[0] not in self._changed:
                self._neighbours[node] = groups[node.args]
                groups[node.args].append(node)
        return super()._scope(scope, args, mask)

    def _node(self, node: Node, args: list[Any], mask: Value | None) -> Any:
        if node.op == "load":
            return self._read(self._buffers[node.detail.buffer], node.args[0], node.detail.offsets)
        if node.op == "fetch":
            return self._fetch_with_neighbours(node)
        if node.op in WRITES:
            return self._write_items(node, args[2], args[3:])
        if node in self._varying and self._stride(node) is not None:
            self._firsts[node] = super()._node(node, list(map(self._first, node.args)), mask)
        return super()._node(node, args, mask)

    def _read(self, start: Pointer, base: Node, offsets: Sequence[int]) -> list[Value]:
        step = self._stride(base)
        if step is not None:
            return memory.load_strided(start, self._first(base), step, offsets, self._lanes)
        indices = self._get(base)
        if len(offsets) > 1:
            return memory.load(start, indices, 0, offsets, self._lanes)
        # Ids often name a range, and so do the clamped indices of a padded array.
        kernel = self._kernel
        items = Variable(kernel, start.dtype.type(0), self._lanes)
        are_consecutive = _are_consecutive(kernel, indices)
        with kernel.when(are_consecutive):
            items.set(*memory.load_strided(start, indices.lane(0), 1, offsets, self._lanes))
        with kernel.when(~are_consecutive):
            items.set(*memory.load(start, indices, 0, offsets, self._lanes))
        return [items.get()]

    def _fetch_with_neighbours(self, node: Node) -> Value:
        """Fetches all that a scope takes at one base, since neighbours are transposed together."""
        if node not in self._fetched:
            group = self._neighbours.get(node, [node])
            array, base = node.args
            self._fetched |= zip(group, self._read(self._start(array), base, [x.detail for x in group]), strict=True)
        return self._fetched.pop(node)

    def _write_items(self, node: Node, is_enabled: Value, values: Sequence[Value]) -> None:
        _, base, enabled, *_ = node.args
        mask = self._fresh
        if not enabled.known:
            mask = is_enabled if mask is None else mask & is_enabled
        step = self._stride(base)
        assert step
        self._write_apart(node, self._first(base), step, values, mask)


def _numbers(kernel: CpuKernel, lanes: int) -> Value:
    return kernel.vector(range(lanes)).convert(INT32)


def _are_consecutive(kernel: CpuKernel, indices: Value) -> Value:
    numbers = kernel.vector(range(indices.lanes)).convert(indices.dtype)
    return ~(indices - numbers).ne(indices.lane(0)).any()
