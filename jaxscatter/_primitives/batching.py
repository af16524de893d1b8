"""vmap adds an axis to the grid. No operand is repeated, and the batch axis of none is moved."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching

from jaxscatter._core.program import Along, Dims, Input, Operands, Output, Program, Window
from jaxscatter._primitives.primitive import bind, program_p


def _dims(dims: Dims, place: int | None) -> Dims:
    shifted = tuple(Along(dim.axis + 1) if isinstance(dim, Along) else dim for dim in dims)
    return shifted if place is None else (*shifted[:place], Along(0), *shifted[place:])


def _window(window: Window, size: int, shape: Sequence[int], place: int = 0) -> Window | None:
    """The same view of each of `size` arrays of this shape, stacked along the axis `place`.

    None if it has no strides then, which takes a reshape that merged axes from both sides of that place.
    """
    inner = math.prod(shape[place:])
    start = window.offset % inner
    steps = [(start + stride) % inner - start for stride in window.strides]
    reaches = [(length - 1) * step for length, step in zip(window.shape, steps, strict=True)]
    if start + sum(min(x, 0) for x in reaches) < 0 or start + sum(max(x, 0) for x in reaches) >= inner:
        return None
    strides = ((stride - step) * size + step for stride, step in zip(window.strides, steps, strict=True))
    return Window((window.offset - start) * size + start, (size, *window.shape), (inner, *strides))


def _input(spec: Input, x: Array, place: int | None) -> tuple[Input, Array]:
    if spec.window is None or place is None:
        return dataclasses.replace(spec, dims=_dims(spec.dims, place)), x
    if window := _window(spec.window, x.shape[place], (*x.shape[:place], *x.shape[place + 1 :]), place):
        return dataclasses.replace(spec, dims=_dims(spec.dims, 0), window=window), x
    return _input(spec, jnp.moveaxis(x, place, 0), 0)


def _output(output: Output, axis: Any) -> Output:
    window = output.window and _window(output.window, axis.size, output.shape)
    spec = None if output.spec is None else jax.P(axis.explicit_mesh_axis, *output.spec)
    return dataclasses.replace(
        output, dims=_dims(output.dims, 0), shape=(axis.size, *output.shape), window=window, spec=spec
    )


def _batch(
    axis: Any, args: Sequence[Array], places: Sequence[int | None], *, program: Program
) -> tuple[list[Array], list[int | None]]:
    operands = program.operands(args)
    if all(place is None for place in places):
        return bind(program, operands), [None] * len(program.outputs)
    # -1 stands for an operand with no batch axis, because None stands for no operand.
    marks = program.operands([-1 if place is None else place for place in places])
    ids_at, inputs_at = ([None if mark < 0 else mark for mark in group] for group in (marks.ids, marks.inputs))
    # A grouping is for one array of ids. Where they are batched, the kernels sort them again if they need to.
    groupings = tuple(
        grouping if grouping and max(mark, *grouping_marks or ()) < 0 else None
        for grouping, mark, grouping_marks in zip(operands.groupings, marks.ids, marks.groupings, strict=True)
    )
    inputs = [_input(*each) for each in zip(program.inputs, operands.inputs, inputs_at, strict=True)]
    initials = tuple(
        None if x is None else batching.bdim_at_front(x, None if mark < 0 else mark, axis.size, axis.explicit_mesh_axis)
        for x, mark in zip(operands.initials, marks.initials, strict=True)
    )
    batched = program.replace(
        grid=(axis.size, *program.grid),
        ids=tuple(
            dataclasses.replace(spec, dims=_dims(spec.dims, place), grouped=grouping is not None)
            for spec, place, grouping in zip(program.ids, ids_at, groupings, strict=True)
        ),
        inputs=tuple(spec for spec, _ in inputs),
        outputs=tuple(_output(spec, axis) for spec in program.outputs),
    )
    return bind(batched, Operands(operands.ids, groupings, tuple(x for _, x in inputs), initials)), [0] * len(
        program.outputs
    )


batching.fancy_primitive_batchers[program_p] = _batch
