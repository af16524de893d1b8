"""The three forms of an element's arrays.

A small array is *held*: a NumPy array of scalars, all built, which end up in registers. A large one is a `Table`,
whose items are built inside the loop that needs them. An `Edited` is an array and some changes to it that are still to
be made, so that the gradient of a look-up can go straight to its output.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxscatter._core.dtypes import part_count, widened
from jaxscatter._core.program import Shape
from jaxscatter._scalarize import scalars
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder, Node
from jaxscatter._scalarize.scalars import Scalar, Unsupported

# An array is small if it has at most this many items, and no axis is longer. Unrolling more only lengthens the code.
SMALL = 256
SHORT_AXIS = 64
# The documented limits of a body, which bound compile time: the items of an array under an operation that has no
# loop, such as a sort, and the scalar operations of all.
MAX_ITEMS = 2048
MAX_OPERATIONS = 100_000


class Item(NamedTuple):
    """A value, and the place in an array that it is meant for if it is `enabled`. The index is in range regardless."""

    position: Sequence[Index]
    value: Scalar
    enabled: Node


# A stream builds a loop nest, and in each loop calls its argument with the few items of one iteration.
Visit = Callable[[list[Item]], None]
Stream = Callable[[Visit], None]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Table:
    """An array whose items are read or computed when they are asked for, also by run-time indices.

    Attributes:
        dtype: the type in which its items are computed.
        everything: a faster way to hold all items than one at a time, if there is one.
        stream: a faster way to visit each item once than by `at`, if there is one.
        cost: roughly the operations for one item, beyond reading the element's own memory.
        depth: how many operations lie between it and memory.
        reads_shared: whether a large array that all elements share lies behind it.
        reads_own: whether a large array of the element's own does.
        is_zero: whether every item is the constant 0.
        numbers: its items, if they are all constants.
        states: the arrays behind it that a loop overwrites at the end of its iteration.
    """

    shape: Shape
    dtype: np.dtype
    at: Callable[[Sequence[Index]], Scalar]
    everything: Callable[[], np.ndarray] | None = None
    stream: Stream | None = None
    cost: int = 0
    depth: int = 0
    reads_shared: bool = False
    reads_own: bool = False
    is_zero: bool = False
    numbers: np.ndarray | None = None
    states: frozenset[Any] = frozenset()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_shared(self) -> bool:
        return self.reads_shared and not self.reads_own


Value = np.ndarray | Table


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Edit:
    """Changes to some items of an array.

    Attributes:
        adds: whether the values are added.
        combine: otherwise (old, new) -> the item. With None, they replace it.
        states: as for a `Table`.
        source: a `Scratch` of the array's size, if the edit just adds all of it.
    """

    stream: Stream
    adds: bool
    combine: Callable[[Scalar, Scalar], Scalar] | None = None
    states: frozenset[Any] = frozenset()
    source: Any = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Edited:
    """What `base` becomes under some edits, in order. A base of None is zeros. The edits are made once at most.

    Its sums are carried in `dtype`. With a `half` type, its items are rounded to that when they are read.
    """

    shape: Shape
    dtype: np.dtype
    base: Value | None
    edits: tuple[Edit, ...] = ()
    half: np.dtype | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def only_adds(self) -> bool:
        return all(edit.adds for edit in self.edits)

    def then(self, *edits: Edit) -> Edited:
        return dataclasses.replace(self, edits=self.edits + edits)


AnyValue = Value | Edited


class Unrolled(NamedTuple):
    """An array is large if it has more `items` than this, or a longer last axis, or any axis that is not short."""

    items: int = SMALL
    row: int = SHORT_AXIS

    def is_large(self, shape: Sequence[int]) -> bool:
        sides = [side for side in shape if side != 1]
        if not sides or 0 in sides:
            return False
        return math.prod(sides) > self.items or sides[-1] > self.row or max(sides) > SHORT_AXIS


# In spread code a loop along a row fills vectors. One across short rows would spend its gain on transposes.
SPREAD = Unrolled(items=128, row=7)
# Every thread of a team computes all of a held array, so only the likes of a 3×4 matrix are held.
TEAM = Unrolled(items=12, row=7)
# A mathematical function of this many items is worth a loop there, even if they are held.
SPREAD_FUNCTIONS = 6
_unrolled = contextvars.ContextVar("unrolled", default=Unrolled())  # noqa: B039


@contextlib.contextmanager
def unrolling(unrolled: Unrolled) -> Iterator[None]:
    token = _unrolled.set(unrolled)
    try:
        yield
    finally:
        _unrolled.reset(token)


def is_large(shape: Sequence[int]) -> bool:
    return _unrolled.get().is_large(shape)


def is_small(shape: Sequence[int]) -> bool:
    """Whether an array is small, even if this code loops over it.

    Regrouping a sum changes its bits, so it may be decided by this, which is the same in every kernel and schedule,
    and never by `is_large`.
    """
    return not Unrolled().is_large(shape)


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ITEMS:
        raise Unsupported(f"it holds an array of shape {tuple(shape)}, and the limit is {MAX_ITEMS} items")


def check_operations(count: int) -> None:
    if count > MAX_OPERATIONS:
        raise Unsupported(f"it takes the body past the limit of {MAX_OPERATIONS} scalar operations")


# Held arrays.


def array(items: Iterable[Scalar], shape: Sequence[int] = ()) -> np.ndarray:
    """A held array of the first items, as many as the shape needs."""
    return np.fromiter(items, object, math.prod(shape)).reshape(shape)


def held(x: Value) -> np.ndarray:
    """`x` with every item built."""
    if isinstance(x, np.ndarray):
        return x
    check_size(x.shape)
    if x.everything:
        return x.everything()
    return array(map(x.at, np.ndindex(x.shape)), x.shape)


def static_item(x: np.ndarray, index: Sequence[Any]) -> Scalar:
    return x.item(tuple(index))


def only_item(x: Value) -> Scalar:
    return held(x).item()


def elementwise(function: Callable[..., Scalar], *xs: np.ndarray) -> np.ndarray:
    """Applies a function to the items of arrays that broadcast."""
    shape = xs[0].shape
    if any(x.shape != shape for x in xs):
        shape = np.broadcast_shapes(*(x.shape for x in xs))
        xs = tuple(np.broadcast_to(x, shape) for x in xs)
    return array(map(function, *(x.flat for x in xs)), shape)


def grouped(x: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """`x` with one axis for each group of its axes."""
    order = [axis for group in groups for axis in group]
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose(order).reshape(sizes)


def other_axes(x: AnyValue, *axes: int) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis not in axes]


def flatten(values: Iterable[Value]) -> list[Node]:
    """Every part of every item of these arrays."""
    return [node for value in values for scalar in held(value).flat for node in scalars.parts(scalar)]


def unflatten(nodes: Iterable[Node], avals: Iterable[Any]) -> list[np.ndarray]:
    """The inverse of `flatten`, for arrays of these types."""
    stream = iter(nodes)

    def items(dtype: np.dtype) -> Iterator[Scalar]:
        while True:
            yield scalars.from_parts([next(stream) for _ in range(part_count(dtype))])

    return [array(items(aval.dtype), aval.shape) for aval in avals]


# Tables.


def settle(x: Table) -> Value:
    """`x`, held if it is small."""
    return x if is_large(x.shape) else held(x)


def static_table(x: np.ndarray, dtype: np.dtype) -> Table:
    """A held array as a table that takes only static indices."""
    return Table(shape=x.shape, dtype=widened(dtype), at=functools.partial(static_item, x))


def filled(shape: Shape, value: Scalar) -> Table:
    """An array that has one value everywhere."""
    is_zero = scalars.is_zero(value)
    return Table(shape=shape, dtype=scalars.type_of(value), at=lambda index: value, is_zero=is_zero)


def zeros(builder: Builder, shape: Shape, dtype: np.dtype) -> Table:
    return filled(shape, scalars.constant(builder, 0, dtype))


def is_zero(x: AnyValue) -> bool:
    """Whether an array is known to hold only zeros."""
    if isinstance(x, Edited):
        return x.base is None and not x.edits
    return x.is_zero if isinstance(x, Table) else all(map(scalars.is_zero, x.flat))


def broadcast_index(index: Sequence[Index], shape: Shape) -> list[Index]:
    """The index into an array of this shape, which has as many axes or none, that stands for one into a larger."""
    return [i if size > 1 else 0 for i, size in zip(index, shape, strict=False)]


def states_of(*values: Value) -> frozenset[Any]:
    return frozenset().union(*(x.states for x in values if isinstance(x, Table)))


def derived(
    builder: Builder,
    aval: Any,
    at: Callable[[Sequence[Index]], Scalar],
    sources: Sequence[Table],
    *,
    cost: int,
    stream: Stream | None = None,
) -> Value:
    """An array whose items are computed from those of tables, at this further cost. A small one is held at once."""

    def at_once(index: Sequence[Index]) -> Scalar:
        return builder.once((at, *index), lambda: at(index))

    table = Table(
        shape=aval.shape,
        dtype=widened(aval.dtype),
        at=at_once,
        stream=stream,
        cost=cost + sum(x.cost for x in set(sources)),
        depth=1 + max((x.depth for x in sources), default=0),
        reads_shared=any(x.reads_shared and is_large(x.shape) for x in sources),
        reads_own=any(x.reads_own and is_large(x.shape) for x in sources),
        states=states_of(*sources),
    )
    return settle(table)


def recast(x: Value, rounding: Callable[[Scalar], Scalar]) -> Value:
    """A held array or a table, with each item at another precision."""
    if isinstance(x, np.ndarray):
        return elementwise(rounding, x)
    table = x

    def in_stream(item: Item) -> Item:
        return item._replace(value=rounding(item.value))

    return dataclasses.replace(
        table,
        at=lambda index: rounding(table.at(index)),
        everything=table.everything and (lambda: elementwise(rounding, held(table))),
        stream=table.stream and mapped(table.stream, in_stream),
    )


# Edited arrays.


def as_edited(x: AnyValue, dtype: np.dtype) -> Edited:
    if isinstance(x, Edited):
        return x
    return Edited(shape=x.shape, dtype=widened(dtype), base=None if is_zero(x) else x)


def with_rounded_addends(x: AnyValue) -> AnyValue:
    """Rounds the addends of a sum that has a `half` type, in place of the sum. What a loop added up stays in f32."""
    if not isinstance(x, Edited) or x.half is None:
        return x
    half = x.half

    def rounded(item: Item) -> Item:
        return item._replace(value=scalars.convert(item.value, half))

    edits = (
        edit if edit.source else dataclasses.replace(edit, stream=mapped(edit.stream, rounded)) for edit in x.edits
    )
    return dataclasses.replace(x, edits=tuple(edits), half=None)


def mapped(stream: Stream, change: Callable[[Item], Item]) -> Stream:
    """The stream of another's items, each changed."""
    return lambda visit: stream(lambda items: visit([change(item) for item in items]))
