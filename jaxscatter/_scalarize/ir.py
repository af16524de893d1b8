"""Scalar code: the small language that both the CPU and the GPU translate.

A node is one scalar of a boolean, integer, f32 or f64 type. f16 and bf16 are only loaded, converted and stored. Every
operation is total, so that it is safe in a lane that is switched off:

    add sub mul div rem neg abs sqrt floor ceil trunc rint      an integer divisor is never 0 and never overflows
    and or xor not shl shr clz popcount                         a shift count is less than the width
    eq ne lt le gt ge select convert bitcast opaque             `opaque` keeps a product out of a fused multiply-add
    constant parameter size                                     `size` is an integer that may change between calls
    load item                                                   a block of a buffer, and one scalar of it
    if while                                                    with regions; `item` picks their results too
    scratch fetch put                                           an array of the element's own

Nodes are folded and shared as they are built. Building them takes a few microseconds each, against more than a
hundred for tracing scalar JAX, which decides the compile time of a body with thousands of operations.
"""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxscatter._core.dtypes import BOOL

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "eq", "ne"))
_FOLD: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", *COMPARISONS)},
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "rem": np.fmod,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "opaque": lambda a: a,
}


def _binary(name: str, swap: bool = False) -> Callable[..., Any]:
    return lambda self, other: self.apply(name, other, self) if swap else self.apply(name, self, other)


class Operators:
    """Python's operators for a class of values with an `apply`. Division of integers truncates."""

    __slots__ = ()
    __array_ufunc__ = None

    def apply(self, name: str, *operands: Any) -> Self:
        raise NotImplementedError

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __floordiv__, __mod__ = _binary("div"), _binary("rem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Self:
        return self.apply("neg", self)

    def __invert__(self) -> Self:
        return self.apply("not", self)

    def __abs__(self) -> Self:
        return self.apply("abs", self)

    def select(self, if_true: Any, if_false: Any) -> Self:
        return self.apply("select", self, if_true, if_false)


class Block(NamedTuple):
    """What a `load` reads: these offsets from its base, which is a multiple of `alignment`."""

    buffer: int
    offsets: tuple[int, ...]
    alignment: int


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node(Operators):
    builder: Builder
    op: str
    dtype: np.dtype
    args: tuple[Node, ...] = ()
    detail: Any = None
    regions: tuple[Region, ...] = ()

    def apply(self, name: str, *operands: Any) -> Node:
        return self.builder.apply(name, *operands)

    @property
    def known(self) -> bool:
        """Whether this is a constant, whose value is `detail`."""
        return self.op == "constant"

    def convert(self, dtype: np.dtype) -> Node:
        if dtype == self.dtype:
            return self
        if self.known:
            with np.errstate(all="ignore"):
                return self.builder.constant(self.detail.astype(dtype), dtype)
        return self.builder.node("convert", dtype, (self,))

    def bitcast(self, dtype: np.dtype) -> Node:
        if dtype == self.dtype:
            return self
        if self.known:
            return self.builder.constant(self.detail.view(dtype), dtype)
        return self.builder.node("bitcast", dtype, (self,))


@dataclasses.dataclass(eq=False)
class Region:
    """Nodes in order of execution. A nested region may use the nodes of those around it."""

    parameters: list[Node]
    nodes: list[Node]
    results: list[Node]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def size(self) -> int:
        return sum(1 for _ in self.walk())


class Builder:
    """Builds one function. `tables` collects the constant arrays that it loads from, as buffers -1, -2 and so on."""

    def __init__(self) -> None:
        self.tables: list[np.ndarray] = []
        self.count = self.scratch_bytes = 0
        self._nodes: list[Node] = []
        self._constants: dict[Any, Node] = {}
        self._shared: collections.ChainMap[Any, Any] = collections.ChainMap()

    def function(self, build: Callable[..., Sequence[Node]], dtypes: Sequence[np.dtype]) -> Region:
        """The region that `build(*parameters)` makes, without the nodes that its results do not need."""
        region = self._region(build, dtypes)
        _prune(region, set())
        return region

    def _region(self, build: Callable[..., Sequence[Node]], dtypes: Sequence[np.dtype] = ()) -> Region:
        outer = self._nodes, self._shared
        self._nodes, self._shared = [], self._shared.new_child()
        parameters = [Node(self, "parameter", dtype) for dtype in dtypes]
        results = list(build(*parameters))
        region = Region(parameters, self._nodes, results)
        self._nodes, self._shared = outer
        return region

    def _append(self, node: Node) -> Node:
        self.count += 1
        self._nodes.append(node)
        return node

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """`make()`, or what it gave for this key earlier in this region or one around it."""
        for scope in self._shared.maps:
            if key in scope:
                return scope[key]
        made = self._shared[key] = make()
        return made

    def node(self, op: str, dtype: np.dtype, args: tuple[Node, ...], detail: Any = None) -> Node:
        key = (op, dtype, frozenset(args) if op in _COMMUTATIVE else args, detail)
        return self.once(key, lambda: self._append(Node(self, op, dtype, args, detail)))

    def constant(self, value: Any, dtype: np.dtype) -> Node:
        scalar = dtype.type(value)
        return self._constants.setdefault((dtype, scalar.tobytes()), Node(self, "constant", dtype, (), scalar))

    def size(self, value: int, dtype: np.dtype) -> Node:
        """An integer that a target may pass at run time. Equal ones are not shared, so no code depends on it."""
        return self._append(Node(self, "size", dtype, (), value))

    def apply(self, op: str, *operands: Any) -> Node:
        """An arithmetic operation. Python numbers take the type of the other operands."""
        dtype = next(x.dtype for x in operands[op == "select" :] if isinstance(x, Node))
        args = tuple(x if isinstance(x, Node) else self.constant(x, dtype) for x in operands)
        dtype = BOOL if op in COMPARISONS else dtype
        if op in _FOLD and all(x.known for x in args):
            with np.errstate(all="ignore"):
                return self.constant(_FOLD[op](*(x.detail for x in args)), dtype)
        return _simplified(op, args) or self.node(op, dtype, args)

    def _items(self, node: Node, dtypes: Sequence[np.dtype]) -> list[Node]:
        return [self.node("item", dtype, (node,), index) for index, dtype in enumerate(dtypes)]

    def load(self, block: Block, dtype: np.dtype, base: Node, step: Node) -> list[Node]:
        """A block of a buffer. Where a target runs several lanes, lane `l` reads it from `base + l * step`."""
        return self._items(self.node("load", dtype, (base, step), block), [dtype] * len(block.offsets))

    def table(self, values: np.ndarray, index: Node) -> Node:
        """`values[index]`, for a constant vector."""
        same = [table.dtype == values.dtype and table.tobytes() == values.tobytes() for table in self.tables]
        if not any(same):
            self.tables.append(values)
        buffer = -1 - [*same, True].index(True)
        return self.load(Block(buffer, (0,), 1), values.dtype, index, self.constant(0, index.dtype))[0]

    def cond(self, test: Node, then: Callable[[], Sequence[Node]], other: Callable[[], Sequence[Node]]) -> list[Node]:
        if test.known:
            return list(then() if test.detail else other())
        regions = self._region(then), self._region(other)
        node = self._append(Node(self, "if", BOOL, (test,), None, regions))
        pairs = zip(regions[0].results, regions[1].results, strict=True)
        items = self._items(node, [result.dtype for result in regions[0].results])
        return [a if a is b else item for (a, b), item in zip(pairs, items, strict=True)]

    def loop(self, carry: Sequence[Node], step: Callable[..., Sequence[Node]]) -> list[Node]:
        """Replaces `carry` by `step(*carry)` for as long as its first scalar is true."""
        dtypes = [x.dtype for x in carry]
        node = self._append(Node(self, "while", BOOL, tuple(carry), None, (self._region(step, dtypes),)))
        return self._items(node, dtypes)

    def scratch(self, length: int, dtype: np.dtype) -> Node:
        """A new array. Every item is `put` once, at an index that all lanes share, before any is fetched."""
        self.scratch_bytes += length * dtype.itemsize
        return self._append(Node(self, "scratch", dtype, (), length))

    def put(self, array: Node, index: Node, value: Node) -> None:
        self._append(Node(self, "put", array.dtype, (array, index, value)))

    def fetch(self, array: Node, index: Node) -> Node:
        return self.node("fetch", array.dtype, (array, index))


def _simplified(op: str, args: tuple[Node, ...]) -> Node | None:
    """An existing node that has this operation's value, up to the sign of a zero."""
    if op == "select":
        test, if_true, if_false = args
        return (if_true if test.detail else if_false) if test.known else if_true if if_true is if_false else None
    if op in ("neg", "not") and args[0].op == op:
        return args[0].args[0]
    if len(args) != 2:
        return None
    x, constant = args[::-1] if op in _COMMUTATIVE and args[0].known else args
    if not constant.known:
        return None
    if constant.detail == 0:
        if op in ("add", "sub", "or", "xor", "shl", "shr"):
            return x
        return constant if op == "and" or (op == "mul" and x.dtype.kind != "f") else None
    if x.dtype == BOOL:
        return {"and": x, "or": constant}.get(op)
    return x if op in ("mul", "div") and constant.detail == 1 else None


def _prune(region: Region, needed: set[Node]) -> None:
    needed.update(region.results)
    kept = []
    for node in reversed(region.nodes):
        fills = (inner for inner in Region([], [node], []).walk() if inner.op == "put")
        if node in needed or any(put.args[0] in needed for put in fills):
            kept.append(node)
            needed.update(node.args)
            for inner in node.regions:
                _prune(inner, needed)
    region.nodes = kept[::-1]
