"""Where the threads of a team must wait for each other.

They share out the iterations of each independent loop. All of them run the other code alike, and there the first alone
writes. So control flow is uniform wherever a barrier stands.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator

from jaxscatter._scalarize.ir import Node, Order, Scope, Slot


class _Kind(enum.Enum):
    READ = enum.auto()
    WRITE_OF_THE_FIRST = enum.auto()
    WRITE_OF_ANY = enum.auto()


_Accesses = set[tuple[Slot, _Kind]]


def is_spread(node: Node) -> bool:
    return node.op == "while" and node.detail.order is Order.INDEPENDENT


def _accesses(node: Node, is_uniform: bool = True) -> Iterator[tuple[Slot, _Kind]]:
    """Those of a node, and of its scopes, to the element's own memory."""
    if node.op in ("fetch", "put") and node.args[0].op == "scratch":
        write = _Kind.WRITE_OF_THE_FIRST if is_uniform else _Kind.WRITE_OF_ANY
        yield node.args[0].detail, _Kind.READ if node.op == "fetch" else write
    for scope in node.scopes:
        for inner in scope.nodes:
            yield from _accesses(inner, is_uniform and not is_spread(node))


def _conflict(earlier: _Accesses, later: _Accesses) -> bool:
    return any(
        (slot, other) in earlier and (other is not kind or kind is _Kind.WRITE_OF_ANY)
        for slot, kind in later
        for other in _Kind
    )


def find(function: Scope) -> set[Node]:
    """The nodes that need a barrier before them. A team that runs the function again needs one more at its end."""
    found: set[Node] = set()
    _place(function, set(), found)
    return found


def _place(scope: Scope, pending: _Accesses, found: set[Node]) -> _Accesses:
    """Takes the accesses that may have no barrier after them at the start of a scope, and gives those at its end."""
    pending = set(pending)
    for node in scope.nodes:
        accesses = set(_accesses(node))
        if _conflict(pending, accesses):
            found.add(node)
            pending = set()
        if is_spread(node) or not node.scopes:
            pending |= accesses
        else:
            # An iteration starts after any access of the one before.
            before = pending | accesses if node.op == "while" else pending
            pending = pending.union(*(_place(inner, before, found) for inner in node.scopes))
    return pending
