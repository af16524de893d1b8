"""Replays spread code for a team of threads: a warp or a block, which keeps an element's arrays in shared memory."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxscatter._backends.gpu.scalar_jax import Replay, Stream
from jaxscatter._core.layout import Layout
from jaxscatter._scalarize import barriers, passes
from jaxscatter._scalarize.element import Element, build
from jaxscatter._scalarize.ir import Node, Scope, Slot, Team
from jaxscatter._scalarize.scalars import Unsupported
from pallas_kernels import thread
from pallas_kernels._sizes import ceil_div
from pallas_kernels.kernels import blocks
from pallas_kernels.kernels.elements import BLOCK
from pallas_kernels.thread import WARP, Buffer, Scalar

# The shared memory that a block may have, by compute capability. Other cards have 99 KiB.
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_OTHER_SHARED_KIB = 99
# The schedule's own: for totals, and for its tables of hot segments.
_RESERVED_BYTES = 2 << 10
_TABLE_BYTES = 20 << 10
# An array that could be computed or loaded again is kept up to the first of these sizes with which all fit.
_KEPT_BYTES = (96 << 10, 4 << 10, 0)


def element_of(layout: Layout, size: int, sm: int) -> Element:
    """An element's work, for a team of this size. Raises `Unsupported`."""
    for kept_bytes in _KEPT_BYTES:
        element = build(layout, layout.offset_type, None, spreads=True, team=Team(kept_bytes))
        has_tables = any(layout.accumulates(number) and not flag for number, flag in enumerate(element.streamed))
        room = (_SHARED_KIB.get(sm, _OTHER_SHARED_KIB) << 10) - (_TABLE_BYTES if has_tables else _RESERVED_BYTES)
        needed = shared_bytes(element.values, size)
        if needed <= room:
            return element
    raise Unsupported(f"it needs {needed} bytes of shared memory in a block, where the limit is {room}")


def _pitch(slot: Slot) -> int:
    """The distance between the copies of two teams, which keeps each aligned for the widest access."""
    vector = blocks.ACCESS_BYTES // slot.dtype.itemsize
    return ceil_div(slot.length, vector) * vector


def arrays(function: Scope, size: int) -> list[jax.ShapeDtypeStruct]:
    """The memory that a lone thread needs for a function, or a block of teams of this size."""
    slots = passes.slots(function)
    return [jax.ShapeDtypeStruct((x.length if size == 1 else BLOCK // size * _pitch(x),), x.dtype) for x in slots]


def shared_bytes(function: Scope, size: int) -> int:
    return sum(x.size * x.dtype.itemsize for x in arrays(function, size))


def _in_lanes(function: Scope) -> set[Node]:
    """The arrays of which each lane of a warp makes one item, and that only uniform code reads.

    Such are the pieces of a reduction. They stay in registers, and are fetched by shuffles.
    """
    uses: dict[Node, list[Node]] = collections.defaultdict(list)
    for node in function.walk():
        if node.op in ("fetch", "put") and node.args[0].op == "scratch":
            uses[node.args[0]].append(node)
    scopes = [function, *(inner for node in function.walk() for inner in node.scopes)]
    spread = {inner for node in function.walk() if barriers.is_spread(node) for inner in node.scopes[0].walk()}
    found = set()
    for scope in scopes:
        for loop in filter(barriers.is_spread, scope.nodes):
            (body,) = loop.scopes
            for put in (node for node in body.nodes if node.op == "put" and loop.detail.iterations <= WARP):
                array, base, enabled, *_ = put.args
                is_own_item = base is body.parameters[1] and enabled.known and put.detail.offsets == (0,)
                is_only_read = all(x is put or (x.op == "fetch" and x not in spread) for x in uses[array])
                if is_own_item and is_only_read and array in scope.nodes and array.op == "scratch":
                    found.add(array)
    return found


class TeamReplay(Replay):
    """Runs one function of an element in a team of `size` threads."""

    def __init__(
        self,
        function: Scope,
        size: int,
        buffers: Sequence[Buffer],
        scratch: Mapping[Slot, Buffer],
        streams: Mapping[int, Stream],
        exists: Scalar,
    ) -> None:
        super().__init__(buffers, scratch, streams, exists)
        self._function = function
        self._size = size
        self._barriers = barriers.find(function)
        self._barrier = thread.warp_barrier if size == WARP else thread.barrier
        self._in_lanes = _in_lanes(function) if size == WARP else set()
        self._registers: dict[Node, Scalar] = {}
        self._team, self._member = blocks.divide(thread.thread_in_block(), size)
        self._writes = self._member == np.int32(0)

    def run(self, args: Sequence[Any]) -> list[Any]:
        results = self(self._function, args)
        self._barrier()  # The team's next element takes the same memory.
        return results

    def _step(self, node: Node, operands: list[Any], values: dict[Node, Any], lanes: int) -> Any:
        if node in self._barriers:
            self._barrier()
        if barriers.is_spread(node):
            return self._share_out(node, values)
        if node.op in ("fetch", "put") and node.args[0] in self._in_lanes:
            if node.op == "fetch":
                return thread.shuffle(self._registers[node.args[0]], blocks.shifted(operands[1], node.detail))
            self._registers[node.args[0]] = operands[3]
            return None
        if node.op in ("fetch", "put") and node.args[0].op == "scratch" and self._size < BLOCK:
            operands[1] = thread.apply("add", operands[1], self._team * np.int32(_pitch(node.args[0].detail)))
        if node.op in ("put", "deposit"):
            operands[2] = thread.apply("and", operands[2], self._writes)
        return super()._step(node, operands, values, lanes)

    def _share_out(self, loop: Node, values: Mapping[Node, Any]) -> list[Any]:
        """Runs an independent loop, with neighbouring iterations in neighbouring threads."""
        (body,) = loop.scopes
        count = np.int32(loop.detail.iterations)
        kept = [node.args[0] for node in body.nodes if node.op == "put" and node.args[0] in self._in_lanes]

        def iteration(counter: Scalar) -> Scalar:
            self._scope(body, [np.True_, counter], dict(values), lanes=1)
            return counter + np.int32(self._size)

        def only_iteration() -> list[Scalar]:
            iteration(self._member)
            return [self._registers[array] for array in kept]

        leads = self._writes
        self._writes = np.True_
        if count > self._size:
            thread.while_loop(lambda counter: counter < count, iteration, self._member)
        else:
            has_one = np.True_ if count == self._size else self._member < count
            items = thread.cond(has_one, only_iteration, lambda: [array.dtype.type(0) for array in kept])
            self._registers |= zip(kept, items, strict=True)
        self._writes = leads
        return [np.False_, count]
