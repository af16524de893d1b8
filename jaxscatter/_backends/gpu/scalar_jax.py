"""Replays scalar code as scalar JAX, for one GPU thread."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxscatter._scalarize.ir import Node, Scope, Slot
from pallas_kernels import thread
from pallas_kernels.kernels import blocks
from pallas_kernels.kernels._staging import Staged
from pallas_kernels.kernels.combining import Destination
from pallas_kernels.thread import Buffer, Scalar


class Stream(NamedTuple):
    """An output that an element's code writes itself."""

    buffer: Buffer
    destination: Destination


class Replay:
    """Runs the functions of an element on the buffers of one kernel.

    A thread may take several lanes of a row. A value that differs between them is a list, and each lane runs a branch
    or a loop by itself.
    A spare thread, whose element never `exists`, writes to no stream. The buffers whose numbers are in `staged` are
    read from the element's copy.
    """

    def __init__(
        self,
        buffers: Sequence[Buffer] = (),
        scratch: Mapping[Slot, Buffer] | None = None,
        streams: Mapping[int, Stream] | None = None,
        exists: Scalar = True,
        staged: Mapping[int, Staged] | None = None,
    ) -> None:
        self._staged = staged or {}
        self._streams = streams or {}
        self._exists = exists
        self._buffers = buffers
        self._scratch = scratch or {}

    def __call__(self, function: Scope, args: Sequence[Any], lanes: int = 1) -> list[Any]:
        return self._scope(function, args, {}, lanes)

    def _scope(self, scope: Scope, args: Sequence[Any], values: dict[Node, Any], lanes: int) -> list[Any]:
        def get(node: Node) -> Any:
            return node.detail if node.known else values[node]

        values.update(zip(scope.parameters, args, strict=True))
        for node in scope.nodes:
            values[node] = self._step(node, [get(arg) for arg in node.args], values, lanes)
        return [get(node) for node in scope.results]

    def _step(self, node: Node, operands: list[Any], values: dict[Node, Any], lanes: int) -> Any:
        if not node.scopes:
            return self._node(node, operands, lanes)
        if lanes == 1:
            return self._control(node, operands, values)
        of_lanes = [self._control(node, *_in_lane(lane, operands, values)) for lane in range(lanes)]
        return [list(results) for results in zip(*of_lanes, strict=True)]

    def _control(self, node: Node, operands: list[Any], values: dict[Node, Any]) -> list[Any]:
        """Runs a branch or a loop for one lane."""

        def as_function(inner: Scope) -> Callable[..., list[Any]]:
            return lambda carry=(): self._scope(inner, carry, dict(values), lanes=1)

        if node.op == "if":
            return thread.cond(operands[0], *map(as_function, node.scopes))
        return thread.while_loop(lambda carry: carry[0], as_function(node.scopes[0]), operands)

    def _node(self, node: Node, args: list[Any], lanes: int) -> Any:
        match node.op:
            case "size":
                return node.dtype.type(node.detail)
            case "item":
                return args[0][node.detail]
            case "load":
                return self._load(node, base=args[0], step=int(args[1]), lanes=lanes)
            case "scratch":
                return self._scratch[node.detail]
            case "output":
                return args[0]
            case "put" | "deposit":
                return self._write(node, *args)
            case "fetch":
                return thread.load(args[0], blocks.shifted(args[1], node.detail))
            case "convert":
                return _per_lane(lambda x: thread.convert(x, node.dtype), args, lanes)
            case "bitcast":
                return _per_lane(lambda x: thread.bitcast(x, node.dtype), args, lanes)
        return _per_lane(lambda *xs: thread.apply(node.op, *xs), args, lanes)

    def _write(self, node: Node, target: Any, base: Scalar, enabled: Scalar, *values: Scalar) -> None:
        place = node.args[0]
        offsets, alignment = node.detail
        if place.op == "scratch":
            blocks.store(target, base, offsets, math.gcd(alignment, blocks.ACCESS_BYTES), values, enabled)
            return
        buffer, destination = self._streams[place.detail.buffer]
        alignment = math.gcd(alignment, place.detail.alignment)
        destination = dataclasses.replace(destination, offsets=offsets, alignment=alignment)
        write = destination.atomic if node.op == "deposit" else destination.store
        start = thread.apply("add", target, thread.convert(base, target.dtype))
        write(buffer, start, values, thread.apply("and", enabled, self._exists))

    def _load(self, node: Node, base: Any, step: int, lanes: int) -> list[Any]:
        """Reads a node's offsets for each lane. The bases of neighbouring lanes lie `step` apart."""
        number, offsets, alignment = node.detail
        if number in self._staged:
            return self._staged[number].load(base, offsets, alignment)
        buffer = self._buffers[number]
        if isinstance(base, list):  # Each lane looks up its own place in a table of constants.
            return [list(x) for x in zip(*(blocks.load(buffer, own, offsets, alignment) for own in base), strict=True)]
        if lanes == 1 or not step:
            return blocks.load(buffer, base, offsets, alignment)
        every = [lane * step + offset for offset in offsets for lane in range(lanes)]
        loaded = blocks.load(buffer, base, every, math.gcd(alignment, step * lanes))
        return [loaded[i : i + lanes] for i in range(0, len(loaded), lanes)]


def _in_lane(lane: int, operands: Sequence[Any], values: Mapping[Node, Any]) -> tuple[list[Any], dict[Node, Any]]:
    """What one lane has of some operands, and of all values so far. A node with several results has a list of them."""
    own = {}
    for node, value in values.items():
        has_items = node.op == "load" or bool(node.scopes)
        own[node] = [lane_of(x, lane) for x in value] if has_items else lane_of(value, lane)
    return [lane_of(x, lane) for x in operands], own


def _per_lane(function: Callable[..., Any], args: Sequence[Any], lanes: int) -> Any:
    """Calls `function` for each lane, or just once if no argument differs between them."""
    if not any(isinstance(x, list) for x in args):
        return function(*args)
    results = []
    for lane in range(lanes):
        operands = [lane_of(x, lane) for x in args]
        results.append(function(*operands))
    return results


def lane_of(value: Any, lane: int) -> Any:
    return value[lane] if isinstance(value, list) else value
