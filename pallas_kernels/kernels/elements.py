"""The schedule for any body: one thread runs one element, in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from pallas_kernels import thread
from pallas_kernels.kernels import blocks, combining
from pallas_kernels.kernels.combining import NOWHERE, Destination, HotSegments
from pallas_kernels.launch import Target, launch
from pallas_kernels.thread import Buffer, Scalar

# The smallest block, because a body may need many registers.
BLOCK = 128


class ElementWork(Protocol):
    """What one element does. Every number that the schedule passes is in range."""

    def locate(self, element: Scalar) -> Any:
        """Reads the element's ids. The result is for the other methods."""

    def targets(self, site: Any, output: int) -> list[tuple[Scalar, Scalar]]:
        """For each of the element's positions in an output: its offset, and whether it is written."""

    def values(self, site: Any) -> list[list[Scalar]]:
        """For each output, the scalars of all positions."""


class Result(NamedTuple):
    """An output, which either `accumulates` or has a place of its own for each element."""

    array: jax.Array | jax.ShapeDtypeStruct
    destination: Destination
    accumulates: bool


def map_elements(
    work: Callable[[Sequence[Buffer], Sequence[Buffer]], ElementWork],
    *,
    name: str,
    elements: int,
    inputs: Sequence[jax.Array],
    results: Sequence[Result],
    local: Sequence[jax.ShapeDtypeStruct],
    index: np.dtype,
    target: Target,
) -> list[jax.Array]:
    """`work` makes the element's work from the buffers of `inputs` and of `local`."""
    summed = [number for number, result in enumerate(results) if result.accumulates]
    rounds = combining.rounds_per_block(elements, BLOCK) if summed else 1
    zero, nowhere = index.type(0), index.type(NOWHERE)

    def body(inputs: list[Buffer], outputs: list[Buffer], shared: list[Buffer], scratch: list[Buffer]) -> None:
        element_work, me = work(inputs, scratch), thread.thread_in_block()
        first = thread.convert(thread.block_id(), index) * index.type(rounds * BLOCK)
        tables = {
            n: HotSegments(results[n].destination, 1, outputs[n], *shared[2 * i : 2 * i + 2])
            for i, n in enumerate(summed)
        }

        def visit(element: Scalar) -> tuple[Any, Callable[[int], list[Scalar]], Scalar]:
            """A spare thread repeats the last element, so that the warp stays whole, and writes nothing."""
            element, exists = blocks.clamp(element, elements)
            site = element_work.locate(element)

            def keys(number: int) -> list[Scalar]:
                targets = element_work.targets(site, number)
                return [thread.apply("select", exists & written, offset, nowhere) for offset, written in targets]

            return site, keys, exists

        def one_round(turn: Scalar, _: tuple[()]) -> tuple[()]:
            site, keys, exists = visit(first + turn * index.type(BLOCK) + thread.convert(me, index))
            for number, (result, values) in enumerate(zip(results, element_work.values(site), strict=True)):
                if not result.accumulates:
                    result.destination.store(outputs[number], element_work.targets(site, number)[0][0], values, exists)
                    continue
                size = len(result.destination.offsets)
                for position, key in enumerate(keys(number)):
                    block = values[position * size : (position + 1) * size]
                    totals, ends_run = combining.combine_runs(result.destination.reduction, key, block, 1)
                    tables[number].add(key, np.int32(0), zero, totals, ends_run)
            return ()

        if summed:
            sampled = visit(combining.sample(first, rounds * BLOCK, BLOCK))[1]
            for number, table in tables.items():
                table.open(sampled(number)[0], BLOCK)
        if rounds == 1:
            one_round(zero, ())
        else:
            thread.fori_loop(zero, thread.apply("opaque", index.type(rounds)), one_round, ())
        for table in tables.values():
            table.close(me, BLOCK, np.int32(0), zero, np.True_)

    tables = (HotSegments.shapes(results[n].destination, 1, index, results[n].array.dtype, len(summed)) for n in summed)
    return launch(
        body,
        name=name,
        blocks=-(-elements // (rounds * BLOCK)),
        block_size=BLOCK,
        inputs=inputs,
        outputs=[result.array for result in results],
        shared=[shape for shapes in tables for shape in shapes],
        local=local,
        target=target,
    )
