"""Programs with any body on the GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array, ShapeDtypeStruct

from jaxscatter._backends.gpu import buffers, planning, team
from jaxscatter._backends.gpu.scalar_jax import Replay, Stream
from jaxscatter._core.dtypes import FLOAT64
from jaxscatter._core.jaxprs import merge, omit, pick, split
from jaxscatter._core.layout import Layout
from jaxscatter._core.program import Operands
from jaxscatter._scalarize import passes
from jaxscatter._scalarize.element import Element, build
from pallas_kernels.kernels._staging import Staged
from pallas_kernels.kernels.elements import Result, map_elements
from pallas_kernels.launch import Target
from pallas_kernels.thread import Buffer, Scalar


def element_of(layout: Layout, size: int = 1, sm: int = 90) -> Element:
    """An element's work, for one thread or for a team of this size. Raises `Unsupported`."""
    return build(layout, layout.offset_type, None) if size == 1 else team.element_of(layout, size, sm)


class _Work:
    """The `ElementWork` of a program. A site is the element's coordinates, then what its ids were found to be.

    The schedule counts only the outputs that are not streamed.
    """

    def __init__(self, element: Element, inputs: Sequence[Buffer], own: Sequence[Buffer], size: int) -> None:
        self._element = element
        self._size = size
        self._inputs = inputs
        self._memory, outputs = split(own, len(own) - sum(element.streamed))
        numbers = range(len(element.streamed))
        self._handed = omit(numbers, element.streamed)
        self._streams = {
            number: Stream(buffer, buffers.destination(element, number, offsets=(), strides=()))
            for number, buffer in zip(pick(numbers, element.streamed), outputs, strict=True)
        }

    def locate(self, element: Scalar) -> Any:
        point = buffers.coordinates(element, self._element.layout.grid)
        found = Replay(self._inputs)(self._element.lookup, point)
        return [*point, *found]

    def targets(self, site: Any, output: int) -> list[tuple[Scalar, Scalar]]:
        return self._element.pair(Replay(self._inputs)(self._element.targets[self._handed[output]], site))

    def values(
        self, site: Any, exists: Scalar = True, staged: Mapping[int, Staged] | None = None
    ) -> list[list[Scalar]]:
        function = self._element.values
        if self._size == 1:
            scratch = dict(zip(passes.slots(function), self._memory, strict=True))
            values = Replay(self._inputs, scratch, self._streams, exists, staged)(function, site)
        else:
            values = team.TeamReplay(function, self._size, self._inputs, self._memory, self._streams, exists).run(site)
        results = self._element.split(values)
        return [results[number] for number in self._handed]


def threads(layout: Layout, operands: Operands, target: Target, size: int = 1) -> list[Array]:
    """Runs a program with one element in each thread, or in each team of so many."""
    element = element_of(layout, size, target.sm)
    numbers = range(len(layout.outputs))
    arrays = [buffers.output(element, operands, number) for number in numbers]
    plan = planning.plan(element, size)
    results = []
    for result, number in enumerate(omit(numbers, element.streamed)):
        access = layout.outputs[number]
        destination = buffers.destination(element, number, access.block_offsets, access.strides)
        array, destination = buffers.without_drift(element, number, arrays[number], destination)
        if result in plan.totals and destination.drains:
            # A block adds to a total once, which is seldom enough to do it in f64 outright.
            array = array.astype(FLOAT64)
            destination = dataclasses.replace(destination, drains=False)
        results.append(Result(array=array, destination=destination, accumulates=layout.accumulates(number)))
    local = [ShapeDtypeStruct((slot.length,), slot.dtype) for slot in passes.slots(element.values)]
    written = map_elements(
        lambda inputs, own: _Work(element, inputs, own, size),
        name=layout.program.name,
        elements=layout.elements,
        inputs=buffers.inputs(element, operands),
        results=results,
        local=local if size == 1 else team.arrays(element.values, size),
        index=layout.offset_type,
        target=target,
        streams=pick(arrays, element.streamed),
        _plan=plan,
    )
    handed, streamed = split(written, len(results))
    return [buffers.result(element, *each) for each in enumerate(merge(element.streamed, streamed, handed))]
