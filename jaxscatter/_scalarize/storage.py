"""An element's own memory, and when an array is put there."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxscatter._core.dtypes import INT32, part_count, part_type, widened
from jaxscatter._core.program import Shape, row_major
from jaxscatter._scalarize import arrays, indices, loops, scalars
from jaxscatter._scalarize.arrays import AnyValue, Edit, Edited, Item, Table, Value
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder, Node, Spots
from jaxscatter._scalarize.scalars import Scalar, Unsupported

# All that an element keeps in memory at once. Times the lanes, this should stay in a core's own cache.
MAX_SCRATCH_BYTES = 256 << 10
# An array that could be computed again is kept only up to this size.
OPTIONAL_BYTES = 32 << 10
# A core runs one element of spread code, and not one in each lane, so both limits are this many times as high there.
_SPREAD_ROOM = 16
# Computing an item again beats storing and fetching it, up to this cost.
_CHEAP = 3
# A table that all elements share is often only looked up in, so it is computed whole only if its items are this dear.
_CHEAP_IF_SHARED = 64
# A table this many operations away from memory is stored, before Python's own stack runs out.
_DEEPEST = 24
# A team's array of more bytes takes the shared memory of other teams, so it is kept only if its items are this dear.
_TEAM_BYTES = 4 << 10
_CHEAP_FOR_A_TEAM = 16
# From this length, rows of an even pitch put a column's items in too few banks of shared memory.
_PADDED_ROW = 8
_PADDED_BYTES = 128 << 10


def _room(builder: Builder, nbytes: int) -> int:
    return _SPREAD_ROOM * nbytes if builder.spreads and not builder.team else nbytes


def check_bytes(builder: Builder, count: int) -> None:
    limit = _room(builder, MAX_SCRATCH_BYTES)
    if count > limit:
        raise Unsupported(f"it needs {count} bytes for one element's arrays, past the limit of {limit} bytes")


class Accumulator(Protocol):
    """Memory that an array can be added to."""

    def add(self, items: list[Item]) -> None: ...

    def absorb(self, source: Scratch) -> bool:
        """Takes over all that was ever added to `source`, as if it had been added here, if that can be done."""


class Write(NamedTuple):
    """One scalar on its way to the offset `base + constant`."""

    where: indices.Split
    value: Node
    enabled: Node


def write(builder: Builder, op: str, memory: Node, writes: Sequence[Write]) -> None:
    """Builds writes in their order. Those in a row that share a base become one operation."""
    run: dict[int, Write] = {}

    def flush() -> None:
        first = next(iter(run.values()))
        spots = Spots(offsets=tuple(run), alignment=first.where.alignment)
        builder.write(op, memory, first.where.base, first.enabled, spots, [x.value for x in run.values()])
        run.clear()

    for each in writes:
        if run:
            first = next(iter(run.values()))
            joins = first.where.base is each.where.base and first.enabled is each.enabled
            if not joins or each.where.constant in run:
                flush()
        run[each.where.constant] = each
    if run:
        flush()


def _padded(shape: Shape, dtype: np.dtype) -> Shape:
    """A team's array with rows of an odd pitch. One that is too large to exist can only be sent to an output."""
    has_columns = math.prod(shape[:-1]) > 1 and shape[-1] >= _PADDED_ROW
    return (*shape[:-1], shape[-1] | 1) if has_columns and math.prod(shape) * dtype.itemsize <= _PADDED_BYTES else shape


class Scratch:
    """An array in the element's own memory.

    One that starts as zeros and is only added to need not exist, if in the end all of it is added to something else.
    So its size counts only once it is read.
    """

    def __init__(self, builder: Builder, shape: Shape, dtype: np.dtype) -> None:
        if math.prod(shape) > np.iinfo(INT32).max:
            raise Unsupported("it changes an array of 2**31 items or more")
        self.shape = shape
        self.dtype = widened(dtype)
        self.was_read = False
        self.was_put = False
        self.was_added_to = False
        self._builder = builder
        stored = _padded(shape, self.dtype) if builder.team else shape
        self._strides = row_major(stored)
        self._is_padded = stored != shape
        self._parts = [builder.scratch(math.prod(stored), part_type(self.dtype)) for _ in range(part_count(dtype))]
        self._birth = builder.count
        self._scope = builder.current

    def _where(self, index: Sequence[Index]) -> indices.Split:
        return indices.split(self._builder, indices.offset(index, self._strides))

    def _write(self, op: str, items: list[Item]) -> None:
        places = [self._where(item.position) for item in items]
        for number, memory in enumerate(self._parts):
            pairs = zip(places, items, strict=True)
            writes = [Write(where, scalars.parts(item.value)[number], item.enabled) for where, item in pairs]
            write(self._builder, op, memory, writes)

    def put(self, items: list[Item]) -> None:
        self.was_put = True
        self._write("put", items)

    def add(self, items: list[Item]) -> None:
        self.was_added_to = True
        self._write("deposit", [item for item in items if not scalars.is_zero(item.value)])

    def clear(self) -> None:
        zeros = arrays.zeros(self._builder, self.shape, self.dtype)
        loops.stream(self._builder, zeros)(lambda items: self._write("put", items))

    def _at(self, index: Sequence[Index], version: object) -> Scalar:
        check_bytes(self._builder, math.prod(self.shape) * self.dtype.itemsize)
        assert self._parts[0].op == "scratch", "an array that was absorbed is read"
        self.was_read = True
        base, constant, _ = self._where(index)
        return scalars.from_parts([self._builder.fetch(x, base, constant, version) for x in self._parts])

    def table(self, is_state: bool = False) -> Table:
        """What it holds now. `is_state` says that a loop will overwrite that."""
        at = functools.partial(self._at, version=object())
        return Table(
            shape=self.shape, dtype=self.dtype, at=at, reads_own=True, states=frozenset([self] if is_state else [])
        )

    def edit(self, edits: Sequence[Edit]) -> None:
        if all(edit.adds for edit in edits):
            add_edits(self, edits)
            return
        for edit in edits:
            if edit.adds:
                edit.stream(self.add)
            elif edit.combine is None:
                edit.stream(self.put)
            else:
                self._combine(edit)

    def _combine(self, edit: Edit) -> None:
        def visit(items: list[Item]) -> None:
            assert edit.combine is not None
            for item in items:
                old = self.table().at(item.position)
                self.put([item._replace(value=edit.combine(old, item.value))])

        edit.stream(visit)

    def assign(self, x: AnyValue) -> None:
        """Makes it hold an array of its shape."""
        edited = arrays.as_edited(x, self.dtype)
        if edited.base is None:
            self.clear()
        else:
            loops.stream(self._builder, edited.base)(self.put)
        self.was_put = True
        self.edit(edited.edits)

    def as_edit(self) -> Edit:
        """The edit that adds all of it to another array. It must have been cleared, and only added to since."""
        return Edit(stream=lambda visit: loops.stream(self._builder, self.table())(visit), adds=True, source=self)

    def redirect(self, memory: Node) -> bool:
        """Sends all that was added to it to other memory, if the code that is being built runs just as often."""
        if (
            self.was_read
            or self._is_padded
            or self._scope is not self._builder.current
            or [memory.dtype] != [x.dtype for x in self._parts]
        ):
            return False
        self._builder.alias(self._parts[0], memory)
        return True

    def absorb(self, source: Scratch) -> bool:
        is_unfit = self.was_read or self.was_put or self._is_padded or self._birth > source._birth
        if is_unfit or not source.redirect(self._parts[0]):
            return False
        self.was_added_to = True
        return True


def home_of(builder: Builder, var: Any, is_read: bool) -> Scratch | None:
    """The output that a loop fills in place of one of its results, if there is one. It must then fill all of it."""
    home = builder.homes.get(var)
    if home is None or (is_read and not home.is_readable):
        return None
    home.was_put = True
    return builder.homes.pop(var)


def add_edits(place: Accumulator, edits: Sequence[Edit]) -> None:
    """Makes edits that all add."""
    for edit in edits:
        if edit.source is None or not place.absorb(edit.source):
            edit.stream(place.add)


def add_to(builder: Builder, place: Accumulator, x: Edited) -> None:
    """Adds an array whose edits all add."""
    if x.base is not None:
        loops.stream(builder, x.base)(place.add)
    add_edits(place, x.edits)


def copied(builder: Builder, x: AnyValue, dtype: np.dtype) -> Table:
    """A copy of an array, in memory of its own."""
    scratch = Scratch(builder, x.shape, dtype)
    check_bytes(builder, x.size * scratch.dtype.itemsize)
    scratch.assign(x)
    return scratch.table()


def resolved(builder: Builder, x: AnyValue) -> Value:
    """An array with its edits made."""
    if not isinstance(x, Edited):
        return x
    made = _with_edits_made(builder, x)
    return made if x.half is None else arrays.recast(made, functools.partial(scalars.convert, dtype=x.half))


def settled(builder: Builder, x: AnyValue) -> AnyValue:
    """Makes the edits of a small array that has a base. Some schedules hold it, so none may regroup its sums."""
    has_both = isinstance(x, Edited) and x.base is not None and x.edits
    return resolved(builder, x) if has_both and arrays.is_small(x.shape) else x


def _with_edits_made(builder: Builder, x: Edited) -> Value:
    if not x.edits:
        return arrays.settle(arrays.zeros(builder, x.shape, x.dtype)) if x.base is None else x.base
    source = x.edits[0].source
    if x.base is None and len(x.edits) == 1 and source is not None and source.shape == x.shape:
        return arrays.settle(source.table())
    return builder.once(x, lambda: arrays.settle(copied(builder, x, x.dtype)))


def can_keep(builder: Builder, x: Table) -> bool:
    return x.size * x.dtype.itemsize <= (builder.team.kept_bytes if builder.team else _room(builder, OPTIONAL_BYTES))


def _cheap(builder: Builder, x: Table) -> int:
    """Up to which cost an array's items are better computed again than stored."""
    if x.is_shared:
        return _CHEAP_IF_SHARED
    return _CHEAP_FOR_A_TEAM if builder.team and x.size * x.dtype.itemsize > _TEAM_BYTES else _CHEAP


def _kept(builder: Builder, x: Table) -> Table:
    return builder.once(x, lambda: copied(builder, x, x.dtype))


def for_uses(builder: Builder, x: AnyValue, uses: int) -> AnyValue:
    """An array in the form that suits this many uses. Edits are made only once, and dear items computed only once."""
    if isinstance(x, Edited):
        return resolved(builder, x) if uses > 1 and x.edits else x
    if isinstance(x, np.ndarray) or not uses:
        return x
    if x.depth > _DEEPEST:
        return _kept(builder, x)
    if uses == 1 or not x.cost or not can_keep(builder, x):
        return x
    if x.cost > _cheap(builder, x):
        return _kept(builder, x)
    is_input = x.depth == 0 and arrays.is_large(x.shape)
    return builder.once((x, "swept"), lambda: _kept_if_swept(builder, x)) if is_input else x


def _kept_if_swept(builder: Builder, x: Table) -> Table:
    """An input that loops read from a copy, in which the lanes lie side by side. With no loop there is no copy."""
    copy = _kept(builder, x)
    return dataclasses.replace(copy, at=lambda index: (copy if indices.is_swept(index) else x).at(index))


def held_by_loops(builder: Builder, x: AnyValue) -> np.ndarray:
    """`x` held. The dear items of a large one are first computed in loops, so that their code is not repeated."""
    return arrays.held(for_loop(builder, x))


def held_by_one_loop(builder: Builder, x: Table) -> np.ndarray:
    """A small array, held. Its items are computed in a loop all the same."""
    with arrays.unrolling(arrays.Unrolled(items=1)):
        kept = copied(builder, x, x.dtype)
    return arrays.held(kept)


def for_loop(builder: Builder, x: AnyValue) -> Value:
    """An array in the form that suits a use in every iteration of a loop."""
    return resolved(builder, for_uses(builder, resolved(builder, x), uses=2))


def indexable(builder: Builder, x: Value, *, reread: bool = False) -> Table:
    """An array that a run-time index finds in one access. With `reread`, each item is asked for many times."""
    if isinstance(x, np.ndarray):
        return builder.once(_Identity(x), lambda: _of_held(builder, x))
    if not reread or not x.cost or (x.is_shared and x.cost <= _CHEAP):
        return x
    if not arrays.is_large(x.shape):
        return builder.once(x, lambda: _of_held(builder, arrays.held(x)))
    return _kept(builder, x) if can_keep(builder, x) else x


class _Identity:
    """A key that stands for one NumPy array, and keeps it alive."""

    def __init__(self, x: np.ndarray) -> None:
        self._x = x

    def __hash__(self) -> int:
        return id(self._x)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Identity) and other._x is self._x


def _of_held(builder: Builder, x: np.ndarray) -> Table:
    """A table that reads a copy in memory only for a run-time index. Without one, the copy is dropped."""
    first = x.flat[0]
    if all(item is first for item in x.flat):
        return arrays.filled(x.shape, first)
    if all(isinstance(item, Node) and item.known for item in x.flat):
        return constant_table(builder, np.array([item.detail for item in x.flat]).reshape(x.shape))
    copy = copied(builder, x, scalars.type_of(first))

    def at(index: Sequence[Index]) -> Scalar:
        return arrays.static_item(x, index) if indices.is_static(index) else copy.at(index)

    return dataclasses.replace(copy, at=at, everything=lambda: x)


def constant(builder: Builder, value: Any, aval: Any) -> Value:
    """An array of constants. One with many items is a table in memory."""
    numbers = np.asarray(value, aval.dtype)
    if numbers.size > arrays.SMALL:
        return constant_table(builder, numbers.astype(widened(aval.dtype)))
    return arrays.array((scalars.constant(builder, number, aval.dtype) for number in numbers.flat), aval.shape)


def constant_table(builder: Builder, numbers: np.ndarray) -> Table:
    """A table with a buffer for each part of the numbers."""
    rows = np.ascontiguousarray(numbers).reshape(-1, 1)
    columns = rows.view(part_type(numbers.dtype)).T.copy()
    strides = row_major(numbers.shape)

    def at(index: Sequence[Index]) -> Scalar:
        offset = indices.offset(index, strides)
        if not isinstance(offset, indices.Affine):
            return scalars.constant(builder, numbers.flat[offset], numbers.dtype)
        base, constant, _ = indices.split(builder, offset)
        return scalars.from_parts([builder.table(column, base, constant) for column in columns])

    is_zero = not numbers.any()
    return Table(shape=numbers.shape, dtype=numbers.dtype, at=at, reads_shared=True, is_zero=is_zero, numbers=numbers)
