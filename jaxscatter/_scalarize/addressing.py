"""Where one element's blocks lie in their buffers: its ids, the inputs that it reads and the outputs that it writes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxscatter._core.dtypes import part_count, part_type, unsigned, widened
from jaxscatter._core.layout import Access, Layout
from jaxscatter._core.program import row_major
from jaxscatter._scalarize import arrays, indices, loops, scalars, storage
from jaxscatter._scalarize.arrays import Item, Table
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Block, Builder, Node
from jaxscatter._scalarize.scalars import Scalar

# The cost of an item that each lane loads for itself, in the terms of `Table.cost`.
_OWN_LOAD = 2
# Alignment beyond this many items is of no use to any access.
_WIDEST_ACCESS = 16


class Addressing(NamedTuple):
    """How a target addresses buffers: with offsets of type `index`, for `lanes` consecutive points of `lane_axis`."""

    layout: Layout
    offset_type: np.dtype
    lane_axis: int | None
    lanes: int

    def listed_slots(self) -> list[int]:
        """The slots whose ids are few, and are looked up before the work. The others are read as they are needed."""
        # All of an element's functions must agree on these, however much each unrolls.
        return [slot for slot, access in enumerate(self.layout.ids) if arrays.is_small(access.block_shape)]


class Blocks:
    """An element's blocks in one buffer, one for each position."""

    def __init__(self, builder: Builder, addressing: Addressing, access: Access, point: Sequence[Node]) -> None:
        def stride(value: int) -> Node:
            """A constant, or a size if it may change between calls."""
            make = builder.constant if addressing.layout.is_fixed(access, value) else builder.size
            return make(value, addressing.offset_type)

        self.access = access
        self._builder = builder
        self._type = addressing.offset_type
        terms = [i * stride(value) for i, value in zip(point, access.strides, strict=True)]
        self.start = sum(terms, stride(access.offset))
        self.id_strides = [stride(value) for _, value in access.lookups]
        strides = list(access.strides)
        lane_stride = 0
        if addressing.lane_axis is not None:
            lane_stride = strides[addressing.lane_axis]
            strides[addressing.lane_axis] *= addressing.lanes
        self.step = stride(lane_stride)
        self.alignment = math.gcd(access.offset, *strides, *(value for _, value in access.lookups), _WIDEST_ACCESS)

    def load_block(self, buffer: int, base: Node) -> list[Node]:
        """Every scalar of the block at a base."""
        block = Block(buffer=buffer, offsets=self.access.block_offsets, alignment=self.alignment)
        loaded = self._builder.load(block, self.access.dtype, base, self.step)
        return [x.convert(widened(self.access.dtype)) for x in loaded]

    def within(self, base: Node, index: Sequence[Index]) -> indices.Split:
        """The offset of one item of the block at a base."""
        offset = indices.split(self._builder, indices.offset(index, self.access.block_strides), self._type)
        return indices.Split(base + offset.base, offset.constant, math.gcd(self.alignment, offset.alignment))

    def load_item(self, buffer: int, base: Node, index: Sequence[Index]) -> list[Node]:
        """The parts of one item of the block at a base."""
        base, constant, alignment = self.within(base, index)
        dtype = self.access.dtype
        load = functools.partial(self._builder.load_near, buffer, dtype, base, self.step, alignment=alignment)
        return [load(offset=constant + part).convert(widened(dtype)) for part in range(self.access.parts)]


class Site:
    """A point and its ids, as the nodes of the function that is being built.

    `found` holds the ids of the listed slots, with 0 in place of a bad one, and then whether each is good.
    """

    def __init__(self, builder: Builder, addressing: Addressing, point: Sequence[Node], found: Sequence[Node]) -> None:
        self.builder = builder
        self.layout = addressing.layout
        self._addressing = addressing
        self._point = point
        self._id_blocks = [self.blocks(access) for access in self.layout.ids]
        self._bounds = [builder.size(spec.bound, addressing.offset_type) for spec in self.layout.program.ids]
        nodes = iter(found)
        listed = addressing.listed_slots() if found else []
        self._ids = {slot: arrays.array(nodes, self.layout.ids[slot].block_shape) for slot in listed}
        self._good = {slot: arrays.array(nodes, self.layout.ids[slot].block_shape) for slot in listed}

    def blocks(self, access: Access) -> Blocks:
        return Blocks(self.builder, self._addressing, access, self._point)

    def look_up(self) -> list[Node]:
        """Reads the ids of the listed slots, and gives what `found` holds."""
        checked = []
        for slot in self._addressing.listed_slots():
            blocks = self._id_blocks[slot]
            checked += [self._checked(slot, loaded) for loaded in blocks.load_block(slot, blocks.start)]
        return [safe for safe, _ in checked] + [is_good for _, is_good in checked]

    def _checked(self, slot: int, loaded: Node) -> tuple[Node, Node]:
        """An id, or 0 in place of a bad one, and whether it is good."""
        offset_type = self._addressing.offset_type
        # Compared as unsigned in a type that holds both, a negative id is large and no id is truncated.
        wide = unsigned(max(loaded.dtype, offset_type, key=lambda dtype: dtype.itemsize))
        is_good = loaded.convert(wide) < self._bounds[slot].convert(wide)
        return is_good.select(loaded.convert(offset_type), 0), is_good

    def _id(self, slot: int, position: Sequence[Any]) -> tuple[Node, Node]:
        if slot in self._ids and indices.is_static(position):
            return self._ids[slot][tuple(position)], self._good[slot][tuple(position)]
        blocks = self._id_blocks[slot]
        (loaded,) = blocks.load_item(slot, blocks.start, position)
        return self._checked(slot, loaded)

    def _all_good(self, slots: Sequence[int], position: Sequence[Index]) -> Node:
        return functools.reduce(operator.and_, (self._id(slot, position)[1] for slot in slots), self.builder.true)

    def locate(self, blocks: Blocks, position: Sequence[Index], start: Node | None = None) -> tuple[Node, Node]:
        """The offset of the block at a position, counted from `start`, and whether all its ids are good."""
        slots = [slot for slot, _ in blocks.access.lookups]
        base = blocks.start if start is None else start
        for slot, stride in zip(slots, blocks.id_strides, strict=True):
            base += self._id(slot, position)[0] * stride
        return base, self._all_good(slots, position)

    def live(self) -> Node:
        """Whether each guard has a position whose ids are all good."""
        passes = map(self._passes, self.layout.program.guards)
        return functools.reduce(operator.and_, passes, self.builder.true)

    def _passes(self, guard: Sequence[int]) -> Node:
        def step(tile: loops.Tile, carry: list[Node]) -> list[Node]:
            return [functools.reduce(operator.or_, (self._all_good(guard, position) for position in tile), *carry)]

        shape = self.layout.ids[guard[0]].block_shape
        most = loops.tile_size(_OWN_LOAD) if arrays.is_large(shape) else math.prod(shape)
        (passes,) = loops.fold(self.builder, shape, [~self.builder.true], step, most=most)
        return passes


def argument(site: Site, number: int) -> Table:
    """An argument of the body, as a table over its buffer. A position with a bad id reads as the fill value."""
    layout = site.layout
    spec = layout.program.inputs[number]
    aval = layout.program.body.in_avals[number]
    access = layout.inputs[number]
    blocks = site.blocks(access)
    buffer = len(layout.ids) + number
    positions = layout.positions(access)
    # If the element is skipped whenever this id is bad, nothing sees what is read there.
    slots = tuple(slot for slot, _ in access.lookups)
    is_guarded = math.prod(positions) == 1 and slots in layout.program.guards
    fill = scalars.constant(site.builder, 0 if spec.fill is None else spec.fill.value, aval.dtype)
    same_part_type = part_type(aval.dtype) in (access.dtype, widened(access.dtype))
    same_type = same_part_type and part_count(aval.dtype) == access.parts

    def value(parts: Sequence[Node], is_good: Node) -> Scalar:
        loaded = scalars.from_parts(parts)
        if not same_type:
            loaded = scalars.convert(loaded, aval.dtype)
        return loaded if is_guarded else scalars.select(is_good, loaded, fill)

    def at(index: Sequence[Index]) -> Scalar:
        base, is_good = site.locate(blocks, index[: len(positions)])
        return value(blocks.load_item(buffer, base, index[len(positions) :]), is_good)

    def everything() -> np.ndarray:
        values = []
        for position in np.ndindex(positions):
            base, is_good = site.locate(blocks, position)
            parts = blocks.load_block(buffer, base)
            values += [value(parts[i : i + access.parts], is_good) for i in range(0, len(parts), access.parts)]
        return arrays.array(values, aval.shape)

    is_shared = not access.lookups and not any(spec.dims if layout.elements == 1 else access.strides)
    cost = 0 if is_shared or (site.builder.spreads and not site.builder.team) else _OWN_LOAD
    return Table(
        shape=aval.shape,
        dtype=widened(aval.dtype),
        at=at,
        everything=everything,
        cost=cost,
        reads_shared=is_shared,
        reads_own=not is_shared,
    )


class StreamedOutput:
    """An output whose block is too large to hand to the schedule, so that the element's code writes it item by item."""

    def __init__(self, site: Site, number: int) -> None:
        self._site = site
        self._access = site.layout.outputs[number]
        self._dtype = site.layout.program.outputs[number].accumulator
        given = widened(site.layout.program.body.out_avals[number].dtype)
        if given.kind == self._dtype.kind == "f" and given.itemsize < self._dtype.itemsize:
            self._dtype = given  # The target widens each value as it writes it.
        self._blocks = site.blocks(self._access)
        self._positions = len(site.layout.positions(self._access))
        block = Block(buffer=number, offsets=(), alignment=self._blocks.alignment)
        self._memory = site.builder.output(block, part_type(self._dtype), self._blocks.start, self._blocks.step)

    def _write(self, op: str, items: list[Item]) -> None:
        zero = self._site.builder.constant(0, self._blocks.start.dtype)
        writes = []
        for item in items:
            base, is_good = self._site.locate(self._blocks, item.position[: self._positions], start=zero)
            where = self._blocks.within(base, item.position[self._positions :])
            for number, part in enumerate(scalars.parts(scalars.convert(item.value, self._dtype))):
                spot = where._replace(constant=where.constant + number)
                writes.append(storage.Write(spot, part, item.enabled & is_good))
        storage.write(self._site.builder, op, self._memory, writes)

    def put(self, items: list[Item]) -> None:
        self._write("put", items)

    def add(self, items: list[Item]) -> None:
        """Combines items into it, by its reduction."""
        self._write("deposit", items)

    def absorb(self, source: storage.Scratch) -> bool:
        access = self._access
        is_plain = not access.lookups and access.block_strides == row_major(access.block_shape)
        return is_plain and source.redirect(self._memory)

    def fetch(self, index: Sequence[Index], version: object) -> Scalar:
        """An item that was put there. Only a CPU's spread code can read one."""
        base, constant, _ = self._blocks.within(self._site.builder.constant(0, self._blocks.start.dtype), index)
        fetch = functools.partial(self._site.builder.fetch, self._memory, base, version=version)
        return scalars.from_parts([fetch(constant + part) for part in range(self._access.parts)])


class Home(storage.Scratch):
    """An array of a loop that lies in an output, and so takes none of the element's memory.

    Attributes:
        is_readable: whether it can be the state of a loop, and not only its stacked results.
    """

    def __init__(self, builder: Builder, output: StreamedOutput, aval: Any, stored: np.dtype) -> None:
        super().__init__(builder, aval.shape, aval.dtype)
        self.is_readable = builder.spreads and not builder.team and stored == self.dtype
        self._output = output

    def _write(self, op: str, items: list[Item]) -> None:
        if op == "put":
            self._output.put(items)
            return
        for item in items:
            self._output.put([item._replace(value=scalars.add(self._at(item.position, object()), item.value))])

    def _at(self, index: Sequence[Index], version: object) -> Scalar:
        return self._output.fetch(index, version)
