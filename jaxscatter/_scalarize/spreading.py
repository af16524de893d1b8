"""Finds the loops whose iterations are independent, so that a target can spread them over lanes or threads.

A loop over the items of an array is split in two. The first part has all that depends on no other iteration. The second
keeps the order: the running totals of a reduction, and the writes that may meet. So the bits stay as they were.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence, Set

from jaxscatter._scalarize import footprints
from jaxscatter._scalarize.ir import WRITES, Loop, Node, Order, Scope, Slot, Spots

# The values that the first part hands to the second wait in memory, up to this many.
_MOST_HANDED = 1 << 16
# To store a value and fetch it again takes about as long as this many operations.
_HANDING = 2
_ACCESSES = ("fetch", *WRITES)


def stride(node: Node, counter: Node, varies: Callable[[Node], bool]) -> int | None:
    """By how much an index grows from one iteration to the next. None if that is not a constant."""
    if node is counter:
        return 1
    if not varies(node):
        return 0
    if node.dtype.kind != "i" or node.op not in ("add", "sub", "mul", "convert"):
        return None
    first, *others = (stride(x, counter, varies) for x in node.args)
    if node.op == "convert":
        return first if node.dtype.itemsize >= node.args[0].dtype.itemsize else None
    (second,) = others
    if first is None or second is None:
        return None
    if node.op != "mul":
        return first + second if node.op == "add" else first - second
    factor = next((x for x in node.args if x.known), None)
    return None if factor is None else (first + second) * int(factor.detail)


def split_loops(function: Scope) -> None:
    """Splits each loop over items that gains by it, in place."""
    nodes = []
    for node in function.nodes:
        if node.op == "while" and node.detail.order in (Order.ITEMS, Order.REDUCTION):
            nodes += _hoisted(node)
            nodes += _Dependences(node).split()
            continue
        nodes.append(node)
        if node.op == "while" and node.detail.order is Order.INDEPENDENT:  # An algorithm has vouched for it.
            if any(inner.op == "scratch" for inner in _within(node)):
                node.detail = Loop(node.detail.iterations)
            continue
        for inner in node.scopes:
            split_loops(inner)
    function.nodes = nodes


def divert_disabled_writes(function: Scope) -> None:
    """Sends each write that is switched off to spare items after its array, so that only its index waits its turn."""
    ends = {node: node.detail.length for node in function.walk() if node.op == "scratch"}
    for scope in [function, *(inner for node in function.walk() for inner in node.scopes)]:
        nodes = []
        for node in scope.nodes:
            if node.op in WRITES and node.args[0] in ends and not node.args[2].known:
                array, base, enabled, *values = node.args
                offsets = node.detail.offsets
                spare = ends[array] - min(offsets)
                array.detail.length = max(array.detail.length, spare + max(offsets) + 1)
                choice = (enabled, base, node.builder.constant(spare, base.dtype))
                nodes.append(Node(node.builder, "select", base.dtype, choice))
                node.args = (array, nodes[-1], node.builder.true, *values)
                node.detail = node.detail._replace(alignment=1)
            nodes.append(node)
        scope.nodes = nodes


def _within(node: Node) -> Iterator[Node]:
    """A node, and those in its scopes."""
    yield node
    for scope in node.scopes:
        yield from scope.walk()


def _operands(node: Node) -> Iterator[Node]:
    """All that a node uses, also in its scopes."""
    for inner in _within(node):
        yield from inner.args
        for scope in inner.scopes:
            yield from scope.results


def _hoisted(loop: Node) -> list[Node]:
    """Takes out of a loop the arithmetic and the loads that are the same in every iteration."""
    (body,) = loop.scopes
    changing = {*body.parameters, *(node.args[0] for node in body.walk() if node.op in WRITES)}
    for node in body.nodes:
        if node.scopes or node.op == "scratch" or not changing.isdisjoint(node.args):
            changing.add(node)
    hoisted = [node for node in body.nodes if node not in changing]
    body.nodes = [node for node in body.nodes if node in changing]
    return hoisted


class _Dependences:
    """What the iterations of one loop need of each other."""

    def __init__(self, loop: Node) -> None:
        self._loop = loop
        (self._body,) = loop.scopes
        self._count: int = loop.detail.iterations
        _, self._counter, *self._state = self._body.parameters
        self._uses = {node: dict.fromkeys(_operands(node)) for node in self._body.nodes}
        self._written = {node.args[0] for node in self._body.walk() if node.op in WRITES}
        if loop.builder.team:  # It stores each item of an output once, or combines by atomics, and reads none.
            self._written = {memory for memory in self._written if memory.op != "output"}
        self._varying = {self._counter, *self._state}
        # For an array that the loop writes, the nodes that read or write it.
        self._accesses: dict[Node, list[Node]] = collections.defaultdict(list)
        for node, uses in self._uses.items():
            if not self._varying.isdisjoint(uses):
                self._varying.add(node)
            for memory in self._written.intersection(uses):
                self._accesses[memory].append(node)

    def _varies(self, node: Node) -> bool:
        """Whether a node is left in the loop. What is the same in every iteration was hoisted."""
        return node in self._uses or node in self._varying

    def _stride(self, node: Node) -> int | None:
        return stride(node, self._counter, self._varying.__contains__)

    def _are_apart(self, accesses: Sequence[Node]) -> bool:
        """Whether each iteration has places of its own in an array."""
        if any(node.op not in _ACCESSES for node in accesses):
            return False
        if self._loop.builder.team:
            return footprints.are_apart(accesses, self._counter, self._count, self._varies)
        if any(node.args[1] is not accesses[0].args[1] for node in accesses):
            return False
        memory, base, *_ = accesses[0].args
        # A write that is switched off may point anywhere in an output, which other threads write too.
        if memory.op == "output" and not all(node.args[2].known for node in accesses if node.op in WRITES):
            return False
        step = abs(self._stride(base) or 0)
        if not step:
            return False
        last: dict[int, int] = {}
        for offset in sorted({offset for node in accesses for offset in footprints.offsets(node)}):
            if offset % step in last and offset - last[offset % step] < step * self._count:
                return False
            last[offset % step] = offset
        return True

    def _ordered(self) -> set[Node]:
        """The nodes that must run in the order of the iterations."""
        ordered = {*self._state, *(memory for memory, nodes in self._accesses.items() if not self._are_apart(nodes))}
        found = -1
        while len(ordered) > found:
            found = len(ordered)
            for node, uses in self._uses.items():
                if not ordered.isdisjoint(uses):
                    ordered.add(node)
                    ordered |= self._written.intersection(uses)
        return ordered

    def _repeatable(self, ordered: Set[Node]) -> set[Node]:
        """The nodes that the second part makes again: indices and loads."""
        found: set[Node] = set()
        for node, uses in self._uses.items():
            is_cheap = node.op in ("load", "fetch", "item") or self._stride(node) is not None
            is_plain = not node.scopes and node not in ordered and self._written.isdisjoint(uses)
            has_operands = all(x in found or x not in self._uses for x in uses)
            if is_plain and has_operands and (is_cheap or node is self._body.results[0]):
                found.add(node)
        return found

    def split(self) -> list[Node]:
        """The nodes that take the loop's place."""
        loop = self._loop
        if any(node.op == "scratch" for node in self._body.walk()):
            return [loop]
        ordered = self._ordered()
        if not ordered:
            loop.detail = Loop(self._count, Order.INDEPENDENT)
            return [loop]
        repeatable = self._repeatable(ordered)
        first = [node for node in self._body.nodes if node not in ordered]
        needed = {*self._body.results, *(x for node in ordered & self._uses.keys() for x in self._uses[node])}
        handed = [node for node in first if node in needed and node not in repeatable]
        work = Scope([], [node for node in first if node not in repeatable], []).operations()
        if work <= _HANDING * len(handed) or len(handed) * self._count > _MOST_HANDED:
            return [loop]
        arrays = {x: Node(loop.builder, "scratch", x.dtype, detail=Slot(self._count, x.dtype)) for x in handed}
        independent = self._first_part(first, arrays)
        loop.scopes = (self._second_part(ordered, repeatable, arrays),)
        _mark_if_indirect(loop)
        return [*arrays.values(), independent, loop]

    def _first_part(self, nodes: Sequence[Node], arrays: Mapping[Node, Node]) -> Node:
        builder = self._loop.builder
        puts = [
            Node(builder, "put", x.dtype, (array, self._counter, builder.true, x), Spots(offsets=(0,), alignment=1))
            for x, array in arrays.items()
        ]
        scope = Scope(self._body.parameters[:2], [*nodes, *puts], self._body.results[:2])
        detail = Loop(self._count, Order.INDEPENDENT)
        return dataclasses.replace(self._loop, args=self._loop.args[:2], detail=detail, scopes=(scope,))

    def _second_part(self, ordered: Set[Node], repeatable: Set[Node], arrays: Mapping[Node, Node]) -> Scope:
        new = {x: dataclasses.replace(x) for x in self._body.parameters[:2]}
        nodes = []

        def renamed(old: Sequence[Node]) -> list[Node]:
            return [new.get(x, x) for x in old]

        for node in self._body.nodes:
            if node in arrays:
                new[node] = Node(node.builder, "fetch", node.dtype, (arrays[node], new[self._counter]), detail=0)
            elif node in repeatable:
                new[node] = dataclasses.replace(node, args=tuple(renamed(node.args)))
            elif node in ordered:
                for inner in _within(node):
                    inner.args = tuple(renamed(inner.args))
                    for scope in inner.scopes:
                        scope.results = renamed(scope.results)
            else:
                continue
            nodes.append(new.get(node, node))
        return Scope(renamed(self._body.parameters), nodes, renamed(self._body.results))


def _mark_if_indirect(loop: Node) -> None:
    """Marks a second part that changes one item of the element's own arrays, at an index that the first handed it."""
    (body,) = loop.scopes
    written = {node.args[0] for node in body.nodes if node.op in WRITES}
    accesses = [node for node in body.nodes if node.op in _ACCESSES and node.args[0] in written]
    if loop.detail.order is not Order.ITEMS or any(node.scopes for node in body.nodes) or not accesses:
        return
    index = accesses[0].args[1]
    places = {(node.args[1], offset) for node in accesses for offset in footprints.offsets(node)}
    is_handed = index.op == "fetch" and index.args[0] not in written and index.args[1] is body.parameters[1]
    if is_handed and len(places) == 1 and all(array.op == "scratch" for array in written):
        body.nodes = [index, *(node for node in body.nodes if node is not index)]
        loop.detail = loop.detail._replace(order=Order.INDIRECT)
