"""How much memory outside its registers a GPU thread needs for a body."""

from __future__ import annotations

from jaxscatter._scalarize import passes
from jaxscatter._scalarize.ir import Node, Scope

_REGISTER_BYTES = 4
_REGISTERS = 255
# ptxas orders the work its own way, and may hold a loop's old and new state at once.
_SLACK = 2


def local_bytes(function: Scope) -> int:
    """Estimates a thread's local memory: its spills, and its arrays unless it shares them with a team."""
    is_of_team = any(node.builder.team for node in function.nodes[:1])
    return spilled_bytes(function) + (0 if is_of_team else passes.scratch_bytes(function))


def spilled_bytes(function: Scope) -> int:
    """Estimates the scalars that a thread holds at once beyond its registers."""
    return max(_SLACK * _most_held(function, set()) - _REGISTERS * _REGISTER_BYTES, 0)


def _bytes(node: Node) -> int:
    """The bytes of registers that a node's value takes. A constant takes none."""
    return 0 if node.known else max(node.dtype.itemsize, _REGISTER_BYTES)


def _most_held(scope: Scope, live: set[Node]) -> int:
    """The most bytes of scalars that are live at one point of a scope.

    `live` holds those that are needed after the scope, and is changed to those that are needed before it.
    """
    live.update(scope.results)
    held = sum(map(_bytes, live))
    most = held
    for node in reversed(scope.nodes):
        if node in live:
            live.remove(node)
            held -= _bytes(node)
        needed = set(node.args)
        for inner in node.scopes:
            inside = set(live)
            most = max(most, _most_held(inner, inside))
            needed |= inside
        held += sum(map(_bytes, needed - live))
        live.update(needed)
        most = max(most, held)
    live.difference_update(scope.parameters)
    return most
