"""Schedules for rows: a thread takes one *column*, a vector of up to 16 bytes, so a warp reads contiguous memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from pallas_kernels import thread
from pallas_kernels.kernels import blocks, combining
from pallas_kernels.kernels.combining import NOWHERE, Destination, HotSegments
from pallas_kernels.launch import Target, launch
from pallas_kernels.thread import WARP, Buffer, Scalar

BLOCK = 256
# How many columns a thread loads before it uses any, and how many terms of theirs.
# More would cost registers, and so resident threads.
_IN_FLIGHT = 4
_TERMS_IN_FLIGHT = 12
# A sum along the row of up to this many terms is unrolled.
_UNROLLED = 8
# Rows of fewer columns are combined across the lanes of a warp; wider ones in the registers of one thread.
NARROW = 8
# A wider row is cut into tiles, so that a block's table of hot segments keeps enough slots.
_TILE = 64


class RowWork(Protocol):
    """What one element does. Every number that a schedule passes is in range."""

    def locate(self, element: Scalar) -> Any:
        """Reads the element's ids. The result is for the other methods."""

    def target(self, site: Any) -> tuple[Scalar, Scalar]:
        """The offset of the element's row in the output, and whether it is written."""

    def shift(self, column: Scalar) -> Scalar:
        """The offset of a column within a row of the output."""

    def values(self, site: Any, column: Scalar, term: Scalar) -> list[Scalar]:
        """One of the terms whose combination the element gives to a column."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """A job for the schedules of this module.

    Attributes:
        work: makes the element's work from the buffers of `inputs`.
        terms: how many values are combined within the element for each column.
        contiguous_terms: how many consecutive terms lie next to each other in memory.
        index: the type of offsets and of the numbers of elements.
    """

    name: str
    work: Callable[[Sequence[Buffer]], RowWork]
    inputs: Sequence[jax.Array]
    destination: Destination
    elements: int
    columns: int
    terms: int
    contiguous_terms: int
    index: np.dtype
    target: Target

    def total(self, work: RowWork, site: Any, column: Scalar, first: Scalar = 0, step: int = 1) -> list[Scalar]:
        """Combines every `step`-th term from `first` on."""
        reduction, number = self.destination.reduction, self.index.type

        def term(turn: Scalar) -> list[Scalar]:
            which, exists = first + turn * number(step), True
            if self.terms % step:
                which, exists = blocks.clamp(which, self.terms)
            values = work.values(site, column, which)
            return blocks.select(exists, values, reduction.identities(len(values))) if self.terms % step else values

        turns = -(-self.terms // step)
        if turns <= _UNROLLED:
            totals, *others = [term(number(turn)) for turn in range(turns)]
            for values in others:
                totals = reduction.combine(totals, values)
            return totals
        start = reduction.identities(len(self.destination.offsets))
        # Given the count, the compiler would unroll all of it and hold every load in a register.
        count = thread.apply("opaque", number(turns))
        return thread.fori_loop(number(0), count, lambda turn, xs: reduction.combine(xs, term(turn)), start)

    def number(self, x: Scalar) -> Scalar:
        return thread.convert(x, self.index)


def store_rows(job: Rows, output: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    """For elements that each have a row of their own. Several lanes share a column whose terms are contiguous."""
    sharing = min(1 << job.contiguous_terms.bit_length() - 1, WARP) if job.contiguous_terms > _IN_FLIGHT else 1
    threads = job.elements * job.columns * sharing
    turns = max(min(_IN_FLIGHT, _TERMS_IN_FLIGHT * sharing // job.terms, threads // (BLOCK * combining.MIN_BLOCKS)), 1)

    def body(inputs: list[Buffer], outputs: list[Buffer], *_: list[Buffer]) -> None:
        work, number = job.work(inputs), job.index.type
        first = job.number(thread.block_id()) * number(turns * BLOCK) + job.number(thread.thread_in_block())
        pending = []
        for turn in range(turns):
            me, exists = blocks.clamp(blocks.shifted(first, turn * BLOCK), threads)
            place, part = blocks.divide(me, sharing)
            element, column = blocks.divide(place, job.columns)
            site = work.locate(element)
            values = job.total(work, site, column, part, sharing)
            offset, written = work.target(site)
            pending.append((offset + work.shift(column), values, exists & written & (part == number(0))))
        for base, values, mask in pending:
            for distance in (1 << level for level in range(sharing.bit_length() - 1)):
                partner = thread.thread_in_block() ^ np.int32(distance)
                values = job.destination.reduction.combine(values, [thread.shuffle(x, partner) for x in values])
            job.destination.store(outputs[0], base, values, mask)

    count = -(-threads // (turns * BLOCK))
    return launch(
        body, name=job.name, blocks=count, block_size=BLOCK, inputs=job.inputs, outputs=[output], target=job.target
    )[0]


def accumulate_rows(job: Rows, output: jax.Array, order: jax.Array | None = None) -> jax.Array:
    """Combines rows into `output` by atomics, one for each run of neighbours that share a segment.

    A *group* of threads takes a row. With `order`, the elements are visited in that order, to make the runs long.
    """
    tiles = -(-job.columns // _TILE)
    width = -(-job.columns // tiles)
    narrow = width < NARROW
    groups = BLOCK // WARP * (WARP // width) if narrow else BLOCK // width
    strip = max(
        min(_IN_FLIGHT // job.terms, job.elements // (groups * combining.MIN_BLOCKS) if narrow else _IN_FLIGHT), 1
    )
    rounds = combining.rounds_per_block(job.elements, groups * strip, tiles)
    span, number, reduction = rounds * groups * strip, job.index.type, job.destination.reduction

    def body(inputs: list[Buffer], outputs: list[Buffer], shared: list[Buffer], _: list[Buffer]) -> None:
        work, hot = job.work(inputs[: len(job.inputs)]), HotSegments(job.destination, width, outputs[0], *shared)
        stretch, tile = blocks.divide(job.number(thread.block_id()), tiles)
        group, lane, has_row = _place_in_block(width, groups, narrow)
        column, has_column = blocks.clamp(tile * number(width) + job.number(lane), job.columns)
        first, shift = stretch * number(span), work.shift(column)

        def visit(rank: Scalar, wanted: Scalar) -> tuple[Any, Scalar]:
            element, exists = blocks.clamp(rank, job.elements)
            if order is not None:
                element = blocks.clamp(job.number(thread.load(inputs[-1], element)), job.elements)[0]
            site = work.locate(element)
            offset, written = work.target(site)
            return site, thread.apply("select", wanted & exists & written, offset, number(NOWHERE))

        def one_round(turn: Scalar, _: tuple[()]) -> tuple[()]:
            # Narrow rows of neighbouring elements go to neighbouring groups; wide ones to the same group in turn.
            start = first + turn * number(groups * strip) + job.number(group) * number(1 if narrow else strip)
            visits = [
                visit(blocks.shifted(start, i * (groups if narrow else 1)), has_row & has_column) for i in range(strip)
            ]
            keys = [key for _, key in visits]
            rows = [job.total(work, site, column) for site, _ in visits]
            for i, key in enumerate(keys):
                if narrow:
                    values, ends_run = combining.combine_runs(reduction, key, rows[i], width)
                else:
                    if i:
                        rows[i] = blocks.select(key == keys[i - 1], reduction.combine(rows[i - 1], rows[i]), rows[i])
                    values, ends_run = rows[i], (key != number(NOWHERE)) & (i + 1 == strip or key != keys[i + 1])
                hot.add(key, lane, shift, values, ends_run)
            return ()

        hot.open(visit(combining.sample(first, span, BLOCK), np.True_)[1], BLOCK)
        thread.fori_loop(number(0), number(rounds), one_round, ())
        hot.close(group, groups, lane, shift, has_row & has_column)

    return launch(
        body,
        name=job.name,
        blocks=-(-job.elements // span) * tiles,
        block_size=BLOCK,
        inputs=[*job.inputs, *([] if order is None else [order])],
        outputs=[output],
        shared=HotSegments.shapes(job.destination, width, job.index, output.dtype),
        target=job.target,
    )[0]


def _place_in_block(width: int, groups: int, within_warp: bool) -> tuple[Scalar, Scalar, Scalar]:
    """This thread's group, its place in the group, and whether it has a group at all."""
    if not within_warp:
        group, lane = blocks.divide(thread.thread_in_block(), width)
        return group, lane, group < np.int32(groups)
    warp, lane_of_warp = blocks.divide(thread.thread_in_block(), WARP)
    group, lane = blocks.divide(lane_of_warp, width)
    return warp * np.int32(WARP // width) + group, lane, group < np.int32(WARP // width)
