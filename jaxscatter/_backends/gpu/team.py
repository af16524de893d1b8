"""Replays spread code for a team of threads: a warp or a block, which keeps an element's arrays in shared memory."""

from __future__ import annotations

import collections
import functools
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
# Mosaic's own, and that of the schedule's tables of hot segments. Each table also has two arrays that are padded.
_RESERVED_BYTES = 1 << 10
_TABLE_BYTES = 16 << 10
# An array that could be computed or loaded again is kept up to the first of these sizes with which all fit.
_KEPT_BYTES = (96 << 10, 4 << 10, 0)
_PADDING = 1 << 10
# A thread's iterations of a loop are unrolled up to this length, and this count.
_UNROLLED_NODES = 48
_MOST_UNROLLED = 8


def element_of(layout: Layout, size: int, sm: int) -> Element:
    """An element's work, for a team of this size. Raises `Unsupported`."""
    for kept_bytes in _KEPT_BYTES:
        element = build(layout, layout.offset_type, None, spreads=True, team=Team(kept_bytes))
        tables = sum(layout.accumulates(number) and not flag for number, flag in enumerate(element.streamed))
        reserved = _RESERVED_BYTES + (_TABLE_BYTES + 2 * _PADDING * tables if tables else 0)
        room = (_SHARED_KIB.get(sm, _OTHER_SHARED_KIB) << 10) - reserved
        needed = shared_bytes(element.values, size)
        if needed <= room:
            return element
    raise Unsupported(f"it needs {needed} bytes of shared memory in a block, where the limit is {room}")


def _packed(function: Scope) -> tuple[dict[Slot, int], dict[np.dtype, int]]:
    """Where each slot starts in a team's array of its type, and the lengths of those. Mosaic pads each to 1 KiB."""
    starts = {}
    lengths: dict[np.dtype, int] = collections.defaultdict(int)
    for slot in passes.slots(function):
        vector = blocks.ACCESS_BYTES // slot.dtype.itemsize
        starts[slot] = lengths[slot.dtype]
        lengths[slot.dtype] += ceil_div(slot.length, vector) * vector
    return starts, lengths


def arrays(function: Scope, size: int) -> list[jax.ShapeDtypeStruct]:
    """The shared memory that a block of teams of this size needs."""
    _, lengths = _packed(function)
    return [jax.ShapeDtypeStruct((BLOCK // size * length,), dtype) for dtype, length in lengths.items()]


def shared_bytes(function: Scope, size: int) -> int:
    return sum(ceil_div(x.size * x.dtype.itemsize, _PADDING) * _PADDING for x in arrays(function, size))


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
        shared: Sequence[Buffer],
        streams: Mapping[int, Stream],
        exists: Scalar,
    ) -> None:
        self._starts, lengths = _packed(function)
        of_type = {buffer.dtype: buffer for buffer in shared}
        super().__init__(buffers, {slot: of_type[slot.dtype] for slot in self._starts}, streams, exists)
        self._function = function
        self._size = size
        self._barriers = barriers.find(function)
        self._barrier = thread.warp_barrier if size == WARP else thread.barrier
        self._in_lanes = _in_lanes(function) if size == WARP else set()
        self._registers: dict[Node, Scalar] = {}
        number, self._member = blocks.divide(thread.thread_in_block(), size)
        self._origins = {dtype: number * np.int32(length) for dtype, length in lengths.items()}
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
        if node.op in ("fetch", "put") and node.args[0].op == "scratch":
            slot = node.args[0].detail
            own = thread.apply("add", operands[1], self._origins[slot.dtype])
            operands[1] = blocks.shifted(own, self._starts[slot])
        if node.op in ("put", "deposit"):
            operands[2] = thread.apply("and", operands[2], self._writes)
        return super()._step(node, operands, values, lanes)

    def _share_out(self, loop: Node, values: Mapping[Node, Any]) -> list[Any]:
        """Runs an independent loop, with neighbouring iterations in neighbouring threads."""
        (body,) = loop.scopes
        count = loop.detail.iterations
        kept = [node.args[0] for node in body.nodes if node.op == "put" and node.args[0] in self._in_lanes]

        def iteration(first: Scalar) -> list[Scalar]:
            self._scope(body, [np.True_, thread.apply("add", self._member, first)], dict(values), lanes=1)
            return [self._registers[array] for array in kept]

        def several(number: Scalar, nothing: tuple[()]) -> tuple[()]:
            for step in range(unrolled):
                iteration((number * np.int32(unrolled) + np.int32(step)) * np.int32(self._size))
            return nothing

        leads = self._writes
        self._writes = np.True_
        rounds, rest = divmod(count, self._size)
        # The rounds in one iteration wait for memory together.
        unrolled = min(max(_UNROLLED_NODES // body.size(), 1), _MOST_UNROLLED)
        looped = rounds // unrolled if rounds > unrolled else 0
        if looped:
            thread.fori_loop(np.int32(0), np.int32(looped), several, ())
        for number in range(looped * unrolled, rounds):
            iteration(np.int32(number * self._size))
        if rest:
            last = functools.partial(iteration, np.int32(rounds * self._size))
            items = thread.cond(self._member < np.int32(rest), last, lambda: [x.dtype.type(0) for x in kept])
            self._registers |= zip(kept, items, strict=True)
        self._writes = leads
        return [np.False_, np.int32(count)]
