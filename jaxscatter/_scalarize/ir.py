"""Scalar code: the small language that both the CPU and the GPU translate.

A node is one scalar of a boolean, integer, f32 or f64 type. f16 and bf16 are only loaded, converted and stored. Every
operation is total, so that it is safe in a lane that is switched off. A node's `op` is one of the arithmetic
`OPERATIONS`, or:

    convert bitcast             to the node's type
    constant parameter size     `size` is an integer that may change between calls
    load item                   a block of a buffer, and one scalar of it
    if while                    with scopes; `item` picks their results too. A `while` is marked with its `Order`
    scratch fetch               an array of the element's own, and one item of it, or in spread code of an output
    output                      the element's block in an output that the code writes itself
    put deposit                 store to either of those, and combine into an output

Each float operation is rounded by itself, as IEEE 754 says, and no target may fuse or reorder any. So the same code
gives the same bits wherever it stands.

Nodes are folded and shared as they are built. Building them takes a few microseconds each, against more than a
hundred for tracing scalar JAX, which decides the compile time of a body with thousands of operations.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxscatter._core import debugging
from jaxscatter._core.dtypes import BOOL
from pallas_kernels import exact

# The iterations of a loop whose end is found only as it runs. It errs high: to wake a thread in vain takes
# microseconds, and to leave one idle can double the time.
_GUESSED_ITERATIONS = 1000
# Scalars at up to this distance from each other are loaded together.
_NEIGHBOURS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation:
    """An arithmetic operation, on operands of one type.

    Attributes:
        arity: the number of operands.
        kinds: the kinds of type that it takes, as NumPy's letters.
        fold: its value on NumPy scalars, if constants are folded.
        commutative: whether the first two operands may swap.
    """

    arity: int
    kinds: str
    fold: Callable[..., Any] | None = None
    commutative: bool = False


def _divide(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return x / y
    return (x - np.fmod(x, y)) // y


# Every target serves exactly these.
OPERATIONS = {
    "add": Operation(arity=2, kinds="iuf", fold=operator.add, commutative=True),
    "sub": Operation(arity=2, kinds="iuf", fold=operator.sub),
    "mul": Operation(arity=2, kinds="iuf", fold=operator.mul, commutative=True),
    # `x * y + z`, rounded once.
    "fma": Operation(arity=3, kinds="f", fold=exact.fma, commutative=True),
    # Integers divide towards zero. Their divisor is never 0, and the quotient never overflows.
    "div": Operation(arity=2, kinds="iuf", fold=_divide),
    "rem": Operation(arity=2, kinds="iu", fold=np.fmod),
    "neg": Operation(arity=1, kinds="iuf", fold=operator.neg),
    "abs": Operation(arity=1, kinds="if", fold=operator.abs),
    "sqrt": Operation(arity=1, kinds="f", fold=np.sqrt),
    "floor": Operation(arity=1, kinds="f", fold=np.floor),
    "ceil": Operation(arity=1, kinds="f", fold=np.ceil),
    "trunc": Operation(arity=1, kinds="f", fold=np.trunc),
    "rint": Operation(arity=1, kinds="f", fold=np.rint),
    "and": Operation(arity=2, kinds="biu", fold=operator.and_, commutative=True),
    "or": Operation(arity=2, kinds="biu", fold=operator.or_, commutative=True),
    "xor": Operation(arity=2, kinds="biu", fold=operator.xor, commutative=True),
    "not": Operation(arity=1, kinds="biu", fold=operator.invert),
    # A shift count is less than the width.
    "shl": Operation(arity=2, kinds="iu", fold=operator.lshift),
    "shr": Operation(arity=2, kinds="iu", fold=operator.rshift),
    "clz": Operation(arity=1, kinds="iu"),
    "popcount": Operation(arity=1, kinds="iu"),
    "eq": Operation(arity=2, kinds="biuf", fold=operator.eq, commutative=True),
    "ne": Operation(arity=2, kinds="biuf", fold=operator.ne, commutative=True),
    "lt": Operation(arity=2, kinds="iuf", fold=operator.lt),
    "le": Operation(arity=2, kinds="iuf", fold=operator.le),
    "gt": Operation(arity=2, kinds="iuf", fold=operator.gt),
    "ge": Operation(arity=2, kinds="iuf", fold=operator.ge),
    # The first operand is a boolean, whatever the type of the others.
    "select": Operation(arity=3, kinds="biuf"),
}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
WRITES = ("put", "deposit")
_COMMUTATIVE = frozenset(name for name, operation in OPERATIONS.items() if operation.commutative)


def _binary(name: str) -> Callable[..., Any]:
    return lambda self, other: self.apply(name, self, other)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: self.apply(name, other, self)


class Operators:
    """Python's operators for a class of values with an `apply`. Division of integers truncates."""

    __slots__ = ()
    __array_ufunc__ = None

    def apply(self, name: str, *operands: Any) -> Self:
        raise NotImplementedError

    __add__ = _binary("add")
    __radd__ = _reflected("add")
    __sub__ = _binary("sub")
    __rsub__ = _reflected("sub")
    __mul__ = _binary("mul")
    __rmul__ = _reflected("mul")
    __truediv__ = _binary("div")
    __rtruediv__ = _reflected("div")
    __floordiv__ = _binary("div")
    __mod__ = _binary("rem")
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("shr")
    __lt__ = _binary("lt")
    __le__ = _binary("le")
    __gt__ = _binary("gt")
    __ge__ = _binary("ge")
    eq = _binary("eq")
    ne = _binary("ne")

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


class Spots(NamedTuple):
    """Where a `put` or a `deposit` writes its values: these offsets from its base, a multiple of `alignment`."""

    offsets: tuple[int, ...]
    alignment: int


class Order(enum.Enum):
    """What the iterations of a loop need of each other. All but `SERIAL` count from 0, in their second parameter."""

    SERIAL = enum.auto()
    # Each takes some items of an array, and they meet only through memory.
    ITEMS = enum.auto()
    # The same, and they carry running totals.
    REDUCTION = enum.auto()
    # They carry nothing, and none reads or writes a place that another writes. `spreading.py` proves that.
    INDEPENDENT = enum.auto()
    # Each changes one item, at the index that its first node fetches. Those with different indices are independent.
    INDIRECT = enum.auto()


class Loop(NamedTuple):
    """The detail of a `while`.

    Attributes:
        iterations: exact unless it is serial, and None if they are not known.
        most: for a loop that tests its own state, a bound on its iterations, which may be infinite.
    """

    iterations: int | None
    order: Order = Order.SERIAL
    most: float | None = None

    def __str__(self) -> str:
        order = self.order.name.lower()
        return order if self.iterations is None else f"{order}, {self.iterations} times"


@dataclasses.dataclass(eq=False)
class Slot:
    """The memory behind a `scratch`. Arrays that are never needed at the same time come to share one."""

    length: int
    dtype: np.dtype


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node(Operators):
    """One operation and its result. `detail` is what it needs besides its operands, such as a constant's value."""

    builder: Builder
    op: str
    dtype: np.dtype
    args: tuple[Node, ...] = ()
    detail: Any = None
    scopes: tuple[Scope, ...] = ()

    def apply(self, name: str, *operands: Any) -> Node:
        return self.builder.apply(name, *operands)

    def __repr__(self) -> str:
        operands = str(self.detail) if self.known else ", ".join(f"{x.dtype} {x.op}" for x in self.args)
        return f"{self.dtype} {self.op}({operands})"

    @property
    def known(self) -> bool:
        """Whether this is a constant, whose value is `detail`."""
        return self.op == "constant"

    def unsimplified(self) -> Node:
        """This constant, as a node that is really added even if it is zero."""
        return self.builder.unsimplified(self)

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
class Scope:
    """Nodes in order of execution. A nested scope may use the nodes of those around it."""

    parameters: list[Node]
    nodes: list[Node]
    results: list[Node]

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested scopes included."""
        for node in self.nodes:
            yield node
            for scope in node.scopes:
                yield from scope.walk()

    def size(self) -> int:
        return sum(1 for _ in self.walk())

    def operations(self) -> int:
        """Roughly how many nodes one run executes."""
        total = len(self.nodes)
        for node in self.nodes:
            iterations = (node.detail.iterations or _GUESSED_ITERATIONS) if node.op == "while" else 1
            total += iterations * sum(scope.operations() for scope in node.scopes)
        return total

    def most_operations(self) -> float:
        """The same, if every loop runs for as long as it can."""
        total: float = len(self.nodes)
        for node in self.nodes:
            iterations = (node.detail.most or node.detail.iterations or 1) if node.op == "while" else 1
            total += sum(iterations * (1 + scope.most_operations()) for scope in node.scopes)
        return total


class Team(NamedTuple):
    """Says that code is for some GPU threads which share an element's memory. It keeps arrays of up to `kept_bytes`."""

    kept_bytes: int


class Builder:
    """Builds one function.

    Attributes:
        tables: the constant arrays that it loads from, as buffers -1, -2 and so on.
        rounds_half_types: whether each operation on half precision is rounded to that, and not carried in f32.
        unrounded: for a sum that was so rounded, its value before. A sum over the elements goes on from that.
        spreads: whether the target runs one element, and spreads its loops over lanes or threads.
        may_spread: the same, but false inside a loop that is to be spread.
        team: for spread code whose target is a GPU.
        coalesces: whether a team's loops take one item in each thread, as those that write an output do.
        homes: for a variable that a loop fills and that is a result of the body, the output to fill in its place.
    """

    def __init__(self, rounds_half_types: bool = False, spreads: bool = False, team: Team | None = None) -> None:
        self.rounds_half_types = rounds_half_types
        self.team = team
        self.coalesces = False
        self.spreads = spreads
        self.may_spread = spreads
        self.homes: dict[Any, Any] = {}
        self.unrounded: dict[Any, Node] = {}
        self.tables: list[np.ndarray] = []
        self.count = 0
        self._nodes: list[Node] = []
        self._constants: dict[Any, Node] = {}
        self._unsimplified: dict[Node, Node] = {}
        self._shared: collections.ChainMap[Any, Any] = collections.ChainMap()
        self.true = self.constant(True, BOOL)

    @property
    def current(self) -> object:
        """Stands for the scope that is being built."""
        return self._nodes

    def scope(self, build: Callable[..., Sequence[Node]], dtypes: Sequence[np.dtype] = ()) -> Scope:
        """The scope that `build(*parameters)` makes."""
        outer_nodes = self._nodes
        outer_shared = self._shared
        self._nodes = []
        self._shared = outer_shared.new_child()
        parameters = [Node(self, op="parameter", dtype=dtype) for dtype in dtypes]
        results = list(build(*parameters))
        scope = Scope(parameters=parameters, nodes=self._nodes, results=results)
        self._nodes = outer_nodes
        self._shared = outer_shared
        return scope

    def _append(self, node: Node) -> Node:
        self.count += 1
        self._nodes.append(node)
        return node

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """`make()`, or what it gave for this key earlier in this scope or one around it."""
        for scope in self._shared.maps:
            if key in scope:
                return scope[key]
        made = make()
        self._shared[key] = made
        return made

    def node(self, op: str, dtype: np.dtype, args: tuple[Node, ...], detail: Any = None) -> Node:
        """A node with no side effect: an equal one that is in reach, or else a new one."""
        operands = (frozenset(args[:2]), *args[2:]) if op in _COMMUTATIVE else args
        key = (op, dtype, operands, detail)
        return self.once(key, lambda: self._append(Node(self, op=op, dtype=dtype, args=args, detail=detail)))

    def constant(self, value: Any, dtype: np.dtype) -> Node:
        scalar = dtype.type(value)
        key = (dtype, scalar.tobytes())
        if key not in self._constants:
            self._constants[key] = Node(self, op="constant", dtype=dtype, detail=scalar)
        return self._constants[key]

    def unsimplified(self, constant: Node) -> Node:
        return self._unsimplified.setdefault(constant, dataclasses.replace(constant))

    def is_plain_zero(self, x: Node) -> bool:
        """Whether a node is a constant zero that a sum may leave out."""
        return x.known and x.detail == 0 and x not in self._unsimplified.values()

    def size(self, value: int, dtype: np.dtype) -> Node:
        """An integer that a target may pass at run time. Equal ones are not shared, so no code depends on it."""
        return self._append(Node(self, op="size", dtype=dtype, detail=value))

    def apply(self, op: str, *operands: Any) -> Node:
        """One of `OPERATIONS`. Python numbers take the type of the other operands."""
        fold = OPERATIONS[op].fold
        alike = operands[1:] if op == "select" else operands
        dtype = next(x.dtype for x in alike if isinstance(x, Node))
        args = tuple(x if isinstance(x, Node) else self.constant(x, dtype) for x in operands)
        if debugging.VERIFIES:  # Folding would hide a wrong operand from the verifier.
            verify_operands(op, args)
        result_dtype = BOOL if op in COMPARISONS else dtype
        if fold and all(x.known for x in args):
            with np.errstate(all="ignore"):
                return self.constant(fold(*(x.detail for x in args)), result_dtype)
        return _simplified(op, args) or self.node(op, result_dtype, args)

    def _items(self, node: Node, dtypes: Sequence[np.dtype]) -> list[Node]:
        """The results of a node that has several."""
        return [self.node("item", dtype, (node,), index) for index, dtype in enumerate(dtypes)]

    def load(self, block: Block, dtype: np.dtype, base: Node, step: Node) -> list[Node]:
        """A block of a buffer. Where a target runs several lanes, lane `l` reads it from `base + l * step`."""
        node = self.node("load", dtype, (base, step), block)
        return self._items(node, [dtype] * len(block.offsets))

    def load_near(self, buffer: int, dtype: np.dtype, base: Node, step: Node, *, offset: int, alignment: int) -> Node:
        """One scalar of a buffer. It joins the load of its neighbours, if this scope has one."""
        key = ("load", buffer, base, step, offset // _NEIGHBOURS)
        near = self._shared.maps[0]
        if key not in near:
            block = Block(buffer=buffer, offsets=(), alignment=alignment)
            near[key] = self._append(Node(self, op="load", dtype=dtype, args=(base, step), detail=block))
        node = near[key]
        if offset not in node.detail.offsets:
            node.detail = node.detail._replace(offsets=(*node.detail.offsets, offset))
        return self.node("item", dtype, (node,), node.detail.offsets.index(offset))

    def table(self, values: np.ndarray, base: Node, offset: int) -> Node:
        """`values[base + offset]`, for a constant vector."""
        if values.dtype.kind in "iu" and np.array_equal(values, np.arange(len(values))):
            # On a GPU, XLA would fill such a table by a launch in every call.
            return (base + offset).convert(values.dtype)
        buffer = -1 - self._table_number(values)
        return self.load_near(buffer, values.dtype, base, self.constant(0, base.dtype), offset=offset, alignment=1)

    def _table_number(self, values: np.ndarray) -> int:
        """The place of these values in `tables`, to which they are added if they are new."""
        for number, table in enumerate(self.tables):
            if table.dtype == values.dtype and table.tobytes() == values.tobytes():
                return number
        self.tables.append(values)
        return len(self.tables) - 1

    def cond(self, test: Node, then: Callable[[], Sequence[Node]], other: Callable[[], Sequence[Node]]) -> list[Node]:
        """`then()` if the test holds, and else `other()`."""
        if test.known:
            return list(then() if test.detail else other())
        return self.branch(test, self.scope(then), self.scope(other))

    def branch(self, test: Node, if_true: Scope, if_false: Scope) -> list[Node]:
        """The results of one of two scopes."""
        node = self._append(Node(self, op="if", dtype=BOOL, args=(test,), scopes=(if_true, if_false)))
        items = self._items(node, [result.dtype for result in if_true.results])
        # A node that both scopes give comes from outside them.
        return [a if a is b else item for a, b, item in zip(if_true.results, if_false.results, items, strict=True)]

    def loop(self, carry: Sequence[Node], body: Scope, detail: Loop) -> list[Node]:
        """Replaces `carry` by the body's results while its first scalar is true."""
        node = self._append(Node(self, op="while", dtype=BOOL, args=tuple(carry), detail=detail, scopes=(body,)))
        return self._items(node, [x.dtype for x in carry])

    def scratch(self, length: int, dtype: np.dtype) -> Node:
        """A new array, with no values yet."""
        return self._append(Node(self, op="scratch", dtype=dtype, detail=Slot(length, dtype)))

    def output(self, block: Block, dtype: np.dtype, base: Node, step: Node) -> Node:
        """A place in the output that the block names, with a base and a step as for `load`. It takes this type."""
        return self._append(Node(self, op="output", dtype=dtype, args=(base, step), detail=block))

    def alias(self, scratch: Node, memory: Node) -> None:
        """Sends every deposit into an array, past or future, to other memory, and drops what is put there."""
        scratch.op = "alias"
        scratch.args = (memory,)

    def write(self, op: str, memory: Node, base: Node, enabled: Node, spots: Spots, values: Sequence[Node]) -> None:
        """A `put` or a `deposit`, which does nothing unless it is `enabled`."""
        if not enabled.known or enabled.detail:
            self._append(Node(self, op=op, dtype=memory.dtype, args=(memory, base, enabled, *values), detail=spots))

    def fetch(self, array: Node, base: Node, offset: int, version: object) -> Node:
        """`array[base + offset]`. Fetches of one `version` are shared, so the item must not change between them."""
        key = ("fetch", array, base, offset, version)
        fetch = Node(self, op="fetch", dtype=array.dtype, args=(array, base), detail=offset)
        return self.once(key, lambda: self._append(fetch))


def verify_operands(op: str, args: Sequence[Node]) -> None:
    """Raises `VerificationError` unless one of `OPERATIONS` takes these operands."""
    operation = OPERATIONS[op]
    dtype = args[-1].dtype
    expected = [BOOL, dtype, dtype] if op == "select" else [dtype] * operation.arity
    fits = [x.dtype for x in args] == expected and dtype.kind in operation.kinds
    debugging.require(fits, "an operation has operands of one type that it takes", op, args)


def _simplified(op: str, args: tuple[Node, ...]) -> Node | None:
    """A simpler node that has this operation's value, up to the sign of a zero."""
    if op == "fma":
        return _simplified_multiply_add(*args)
    if op == "select":
        test, if_true, if_false = args
        if test.known:
            return if_true if test.detail else if_false
        return if_true if if_true is if_false else None
    if op in ("neg", "not") and args[0].op == op:
        return args[0].args[0]
    if len(args) != 2:
        return None
    left, right = args
    if left.known and op in _COMMUTATIVE:
        return _simplified_by_constant(op, right, left)
    if right.known:
        return _simplified_by_constant(op, left, right)
    return None


def _simplified_multiply_add(x: Node, y: Node, z: Node) -> Node | None:
    if z.builder.is_plain_zero(z):
        return x * y
    for factor, other in ((x, y), (y, x)):
        if factor.known and abs(factor.detail) == 1:
            return z + other if factor.detail == 1 else z - other
    return None


def _simplified_by_constant(op: str, x: Node, constant: Node) -> Node | None:
    """`x` if the constant on its right changes nothing, or the constant if it alone decides the result."""
    if constant.detail == 0:
        if op in ("add", "sub", "or", "xor", "shl", "shr") and x.builder.is_plain_zero(constant):
            return x
        # A float times 0 can be NaN.
        if op == "and" or (op == "mul" and x.dtype.kind != "f"):
            return constant
    elif x.dtype == BOOL:
        if op == "and":
            return x
        if op == "or":
            return constant
    elif constant.detail == 1 and op in ("mul", "div"):
        return x
    return None
