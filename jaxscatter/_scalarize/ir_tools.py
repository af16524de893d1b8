"""Prints scalar code, and verifies it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxscatter._core.debugging import require
from jaxscatter._core.dtypes import BOOL
from jaxscatter._scalarize.ir import COMPARISONS, OPERATIONS, WRITES, Node, Scope, verify_operands

_MEMORIES = ("scratch", "output", "alias")


def text(function: Scope) -> str:
    """One line for each node, as in `%3: float32 = add %1, 2.0`."""
    numbers = itertools.count()
    names: dict[Node, str] = collections.defaultdict(lambda: f"%{next(numbers)}")
    return "\n".join(_lines(function, names))


def _lines(scope: Scope, names: Mapping[Node, str]) -> Iterator[str]:
    def listed(nodes: Sequence[Node]) -> str:
        return ", ".join(str(node.detail) if node.known else names[node] for node in nodes)

    yield "(" + ", ".join(f"{names[node]}: {node.dtype}" for node in scope.parameters) + ") {"
    for node in scope.nodes:
        words = [node.op, listed(node.args), "" if node.detail is None else f"<{node.detail}>"]
        has_one_type = not node.scopes
        result = f"{names[node]}: {node.dtype} = " if has_one_type else f"{names[node]} = "
        yield "  " + ("" if node.op in WRITES else result) + " ".join(filter(None, words))
        for inner in node.scopes:
            yield from (f"  {line}" for line in _lines(inner, names))
    yield f"  yield {listed(scope.results)}".rstrip()
    yield "}"


def verify(scope: Scope, outer: frozenset[Node] | set[Node] = frozenset()) -> None:
    """Raises `VerificationError` unless each node has operands of the right types, which are defined before it."""
    defined = {*outer, *scope.parameters}
    for node in scope.nodes:
        require(node not in defined, "a node is defined once", node)
        require(all(x.known or x in defined for x in node.args), "an operand is defined before its use", node)
        _verify_types(node)
        for inner in node.scopes:
            verify(inner, defined)
        defined.add(node)
    require(all(x.known or x in defined for x in scope.results), "a result is defined in its scope", scope.results)


def _types(nodes: Sequence[Node]) -> list[np.dtype]:
    return [node.dtype for node in nodes]


def _result_types(node: Node) -> list[np.dtype]:
    """The types of a node that has several results."""
    if node.op == "load":
        return [node.dtype] * len(node.detail.offsets)
    return _types(node.scopes[0].results) if node.scopes else []


def _are_integers(nodes: Sequence[Node]) -> bool:
    return all(node.dtype.kind in "iu" for node in nodes)


def _verify_types(node: Node) -> None:
    args = node.args
    is_right: Any
    match node.op:
        case op if op in OPERATIONS:
            verify_operands(op, args)
            is_right = node.dtype == (BOOL if op in COMPARISONS else args[-1].dtype)
        case "convert":
            is_right = len(args) == 1
        case "bitcast":
            is_right = [x.dtype.itemsize for x in args] == [node.dtype.itemsize]
        case "size" | "scratch":
            is_right = not args
        case "load" | "output":
            is_right = len(args) == 2 and _are_integers(args)
        case "item":
            is_right = _result_types(args[0])[node.detail : node.detail + 1] == [node.dtype]
        case "if":
            then, other = node.scopes
            is_right = _types(args) == [BOOL] and _types(then.results) == _types(other.results)
        case "while":
            (body,) = node.scopes
            is_right = args[0].dtype == BOOL and _types(args) == _types(body.parameters) == _types(body.results)
        case "fetch":
            is_right = args[0].op in _MEMORIES and args[0].dtype == node.dtype and _are_integers(args[1:])
        case "put" | "deposit":
            memory, base, enabled, *values = args
            has_place = memory.op in _MEMORIES and _are_integers([base]) and enabled.dtype == BOOL
            is_right = has_place and _types(values) == [memory.dtype] * len(node.detail.offsets)
        case _:
            is_right = node.op == "alias" and args[0].op in _MEMORIES
    require(is_right, "an operation has operands and a result of its own types", node)
