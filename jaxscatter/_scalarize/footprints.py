"""The items of an array that each iteration of a loop touches, found by computing its indices for all iterations."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxscatter._scalarize.ir import OPERATIONS, Node


class _Values(NamedTuple):
    """A node's value in each iteration: `numbers`, plus multiples of some nodes that are the same in all."""

    numbers: np.ndarray
    terms: frozenset[tuple[Node, int]] = frozenset()


def offsets(access: Node) -> Sequence[int]:
    return [access.detail] if access.op == "fetch" else access.detail.offsets


def are_apart(accesses: Sequence[Node], counter: Node, count: int, varies: Callable[[Node], bool]) -> bool:
    """Whether no two iterations meet at an item in these fetches and writes. False if that is not known."""
    if count > accesses[0].args[0].detail.length:  # This also bounds the time that the proof takes.
        return False

    @functools.cache
    def values(node: Node) -> _Values | None:
        if node is counter:
            return _Values(np.arange(count, dtype=node.dtype))
        if node.known:
            return _Values(np.full(count, node.detail))
        if not varies(node):
            return _Values(np.zeros(count, node.dtype), frozenset([(node, 1)]))
        if node.op == "item" and node.args[0].op == "load":
            return _looked_up(node, values(node.args[0].args[0]))
        operands = [x for x in map(values, node.args) if x is not None]
        return _applied(node, operands) if len(operands) == len(node.args) else None

    bases = [values(access.args[1]) for access in accesses]
    touched = []
    for access, base in zip(accesses, bases, strict=True):
        if base is None or bases[0] is None or base.terms != bases[0].terms:
            return False
        enabled = None if access.op == "fetch" else values(access.args[2])
        iterations = np.arange(count) if enabled is None or enabled.terms else np.flatnonzero(enabled.numbers)
        items = base.numbers[iterations, None].astype(np.int64) + offsets(access)
        touched.append((items * count + iterations[:, None]).ravel())
    pairs = np.unique(np.concatenate(touched))
    return len(np.unique(pairs // count)) == len(pairs)


def _looked_up(item: Node, base: _Values | None) -> _Values | None:
    """An item of a table of constants."""
    block = item.args[0].detail
    if block.buffer >= 0 or base is None or base.terms:
        return None
    return _Values(item.builder.tables[-1 - block.buffer][base.numbers + block.offsets[item.detail]])


def _applied(node: Node, operands: Sequence[_Values]) -> _Values | None:
    numbers = [x.numbers for x in operands]
    if any(x.terms for x in operands):
        if node.op not in ("add", "sub") or node.dtype.kind != "i":
            return None
        factors = collections.Counter(dict(operands[0].terms))
        (factors.update if node.op == "add" else factors.subtract)(dict(operands[1].terms))
        return _Values(
            numbers[0] + numbers[1] if node.op == "add" else numbers[0] - numbers[1], frozenset(factors.items())
        )
    if any(x.dtype.kind not in "biu" for x in (node, *node.args)):
        return None
    if node.op == "convert":
        return _Values(numbers[0].astype(node.dtype))
    fold = np.where if node.op == "select" else node.op in OPERATIONS and OPERATIONS[node.op].fold
    return _Values(fold(*numbers)) if fold else None
