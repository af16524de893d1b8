"""The schedule that repeats to the bit: sorted elements are combined in a fixed order, with no atomics.

A thread walks a *strip* of consecutive items, in one column. It combines every run that starts inside the strip into
the output, where no other thread of the launch has business. The strip's first run may have started earlier, so it
becomes an item of the next launch, until one strip is left. Every strip is as long as any other, whatever the ids.
"""

from __future__ import annotations

import functools

import jax
import numpy as np

from pallas_kernels import thread
from pallas_kernels.kernels import blocks
from pallas_kernels.kernels.rows import BLOCK, NARROW, Rows
from pallas_kernels.launch import launch
from pallas_kernels.thread import Buffer, Scalar

# Items in a strip. A longer one leaves less for the next launch, but also fewer threads for this one.
_STRIP = 32
# For many wide rows, which give threads enough, and whose first runs would take much memory.
_LONG_STRIP = 128
_THREADS_ENOUGH = 1 << 18


def reduce_sorted(job: Rows, output: jax.Array, keys: jax.Array, padding: int, order: jax.Array | None) -> jax.Array:
    """`order` lists the elements so that equal `keys`, which are in that order, are neighbours. None is as they are."""
    scalars, dtype = len(job.destination.offsets), job.destination.reduction.identity[0].dtype
    firsts: list[jax.Array] = []
    pitch = 1
    while True:
        items = -(-job.elements // pitch)
        long = pitch == 1 and job.columns >= NARROW and items * job.columns >= _LONG_STRIP * _THREADS_ENOUGH
        length = _LONG_STRIP if long else _STRIP
        strips = -(-items // length)
        output, *firsts = launch(
            functools.partial(_walk, job, padding, order is not None, pitch, length),
            name=job.name,
            blocks=-(-strips * job.columns // BLOCK),
            block_size=BLOCK,
            inputs=[*job.inputs, keys, *([] if order is None else [order]), *firsts],
            outputs=[output, *[jax.ShapeDtypeStruct((strips, job.columns, scalars), dtype)] * (strips > 1)],
            target=job.target,
        )
        if strips == 1:
            return output
        pitch *= length


def _walk(
    job: Rows,
    padding: int,
    has_order: bool,
    pitch: int,
    length: int,
    inputs: list[Buffer],
    outputs: list[Buffer],
    *_: list[Buffer],
) -> None:
    """Item `i` has the key of the element at `i * pitch` in the sorted order."""
    work, (keys, *others) = job.work(inputs[: len(job.inputs)]), inputs[len(job.inputs) :]
    number, reduction, scalars = job.index.type, job.destination.reduction, range(len(job.destination.offsets))
    items, identity = -(-job.elements // pitch), reduction.identities(len(scalars))
    strips = -(-items // length)
    me, exists = blocks.clamp(
        job.number(thread.block_id()) * number(BLOCK) + job.number(thread.thread_in_block()), strips * job.columns
    )
    strip, column = blocks.divide(me, job.columns)
    start = strip * number(length)
    stop = thread.apply("select", start < number(items - length), start + number(length), number(items))

    def key(item: Scalar) -> Scalar:
        return thread.load(keys, item * number(pitch))

    def site(item: Scalar) -> object:
        rank = item * number(pitch)
        return work.locate(
            blocks.clamp(job.number(thread.load(others[0], rank)), job.elements)[0] if has_order else rank
        )

    def values(item: Scalar) -> list[Scalar]:
        if pitch > 1:
            return blocks.load(
                others[-1], (item * number(job.columns) + column) * number(len(scalars)), scalars, len(scalars)
            )
        found = site(item)
        return blocks.select(work.target(found)[1], job.total(work, found, column), identity)

    def step(item: Scalar, state: tuple[Scalar, list[Scalar]]) -> tuple[Scalar, list[Scalar]]:
        is_first, totals = state[0], reduction.combine(state[1], values(item))
        ends = (item + number(1) == stop) | (key(blocks.clamp(item + number(1), items)[0]) != key(item))

        def write() -> None:
            if strips > 1:
                blocks.store(outputs[1], me * number(len(scalars)), scalars, len(scalars), totals, is_first)
            wanted = ~is_first & (key(item) != keys.dtype.type(padding))
            job.destination.update(outputs[0], work.target(site(item))[0] + work.shift(column), totals, wanted)

        thread.when(exists & ends, write)
        return is_first & ~ends, blocks.select(ends, identity, totals)

    thread.fori_loop(start, stop, step, (np.bool_(strips > 1), identity))
