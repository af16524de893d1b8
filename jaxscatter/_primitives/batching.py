"""vmap adds an axis to the grid. No operand is repeated, and the batch axis of none is moved."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import batching

from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import is_inexact
from jaxscatter._core.program import Along, By, Dims, Grouping, Input, Output, Program, Window
from jaxscatter._primitives.primitive import bind, program_p


def _dims(dims: Dims, place: int | None) -> Dims:
    """The dims of an array once the batch is the grid's first axis. The array has it at `place`, if at all."""
    shifted = tuple(Along(dim.axis + 1) if isinstance(dim, Along) else dim for dim in dims)
    return shifted if place is None else (*shifted[:place], Along(0), *shifted[place:])


def _window(window: Window, size: int, shape: Sequence[int], place: int = 0) -> Window | None:
    """The same view of each of `size` arrays of this shape, stacked along the axis `place`.

    None if it has no strides then, which takes a reshape that merged axes from both sides of that place.
    """
    # Each offset and stride is a multiple of `inner`, which the stacking stretches, plus a rest, which it does not.
    inner = math.prod(shape[place:])
    start = window.offset % inner
    steps = [(start + stride) % inner - start for stride in window.strides]
    reaches = [(length - 1) * step for length, step in zip(window.shape, steps, strict=True)]
    lowest = start + sum(min(reach, 0) for reach in reaches)
    highest = start + sum(max(reach, 0) for reach in reaches)
    if lowest < 0 or highest >= inner:
        return None
    strides = ((stride - step) * size + step for stride, step in zip(window.strides, steps, strict=True))
    return Window(offset=(window.offset - start) * size + start, shape=(size, *window.shape), strides=(inner, *strides))


def _input(spec: Input, x: Array, place: int | None) -> tuple[Input, Array]:
    if spec.window is None or place is None:
        return spec.replace(dims=_dims(spec.dims, place)), x
    window = _window(spec.window, x.shape[place], (*x.shape[:place], *x.shape[place + 1 :]), place)
    if window is None:
        return _input(spec, jnp.moveaxis(x, place, 0), 0)
    return spec.replace(dims=_dims(spec.dims, 0), window=window), x


def _output(output: Output, axis: Any) -> Output:
    window = None if output.window is None else _window(output.window, axis.size, output.shape)
    spec = None if output.spec is None else jax.P(axis.explicit_mesh_axis, *output.spec)
    return output.replace(dims=_dims(output.dims, 0), shape=(axis.size, *output.shape), window=window, spec=spec)


def _initial(x: Array | None, place: int | None, axis: Any) -> Array | None:
    return None if x is None else batching.bdim_at_front(x, place, axis.size, axis.explicit_mesh_axis)


def _grouping(grouping: Grouping | None, places: Grouping | None, place_of_ids: int | None) -> Grouping | None:
    """A grouping is for one array of ids. Where they are batched, the kernels sort them again if they need to."""
    is_shared = place_of_ids is None and places == (None, None)
    return grouping if is_shared else None


def _batch(
    axis: Any, args: Sequence[Array], places: Sequence[int | None], *, program: Program
) -> tuple[list[Array], list[int | None]]:
    operands = program.operands(args)
    if all(place is None for place in places):
        return bind(program, operands), [None] * len(program.outputs)
    at = program.operands(places)
    groupings = tuple(map(_grouping, operands.groupings, at.groupings, at.ids))
    ids = tuple(
        spec.replace(dims=_dims(spec.dims, place), grouped=grouping is not None)
        for spec, place, grouping in zip(program.ids, at.ids, groupings, strict=True)
    )
    inputs = list(map(_input, program.inputs, operands.inputs, at.inputs))
    initials = tuple(_initial(x, place, axis) for x, place in zip(operands.initials, at.initials, strict=True))
    batched = program.replace(
        grid=(axis.size, *program.grid),
        ids=ids,
        inputs=tuple(spec for spec, _ in inputs),
        outputs=tuple(_output(output, axis) for output in program.outputs),
    )
    arrays = operands._replace(groupings=groupings, inputs=tuple(x for _, x in inputs), initials=initials)
    are_mapped = tuple(place is not None for place in at.inputs)
    if all(place is None for place in at.ids) and shared_backward_rule(program.body, are_mapped):
        batched = _with_batch_in_body(batched, program.body)
    return bind(batched, arrays), [0] * len(program.outputs)


@jaxprs.per_body
def shared_backward_rule(body: ClosedJaxpr, are_mapped: tuple[bool, ...]) -> JaxprEqn | None:
    """Finds a `custom_vjp` with a result that is shared when some of a body's arguments are mapped.

    `jax.vmap` gives such a rule the sum of the cotangents, and an axis of the grid gives it each one. That differs
    unless the rule is linear, and one that clips is not.
    """
    if not _backward_rules(body):
        return None
    # No result has an axis of this size, so that axis shows which of them `jax.vmap` maps.
    sides = [side for eqn in _backward_rules(body) for shape in _result_shapes(eqn) for side in shape]
    size = 1 + max(sides, default=1)
    places = tuple(0 if is_mapped else None for is_mapped in are_mapped)
    rules = _backward_rules(_mapped(body, places, (0,) * len(body.out_avals), size))
    return next((eqn for eqn in rules if any(size not in shape for shape in _result_shapes(eqn))), None)


def _backward_rules(body: ClosedJaxpr) -> list[JaxprEqn]:
    return [eqn for eqn in jaxprs.equations(body) if eqn.primitive.name == "custom_vjp_call"]


def _result_shapes(eqn: JaxprEqn) -> list[tuple[int, ...]]:
    """Those of the results that can have a cotangent."""
    return [jaxprs.shape_of(var) for var in eqn.outvars if is_inexact(jaxprs.aval_of(var).dtype)]


@jaxprs.per_body
def _mapped(body: ClosedJaxpr, in_axes: Sequence[int | None], out_axes: Sequence[int | None], size: int) -> ClosedJaxpr:
    """`jax.vmap` of a body."""
    blocks = []
    for aval, axis in zip(body.in_avals, in_axes, strict=True):
        shape = aval.shape if axis is None else (*aval.shape[:axis], size, *aval.shape[axis:])
        blocks.append(jax.ShapeDtypeStruct(shape, aval.dtype))
    return jaxprs.trace(jax.vmap(functools.partial(jaxprs.run, body), in_axes, list(out_axes), axis_size=size), blocks)


def _with_batch_in_body(program: Program, body: ClosedJaxpr) -> Program:
    """Makes the first axis of the grid, along which no ids vary, an axis of the blocks."""

    def place(spec: Input | Output, block: Any) -> int | None:
        if Along(0) not in spec.dims:
            return None
        return int(block.ndim - spec.dims[spec.dims.index(Along(0)) :].count(None))

    def whole(dim: Along | By | None) -> Along | By | None:
        if isinstance(dim, Along):
            return Along(dim.axis - 1) if dim.axis else None
        return dim

    def moved(specs: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(spec.replace(dims=tuple(map(whole, spec.dims))) for spec in specs)

    in_axes = tuple(map(place, program.inputs, body.in_avals))
    out_axes = tuple(map(place, program.outputs, body.out_avals))
    size, *grid = program.grid
    return program.replace(
        grid=tuple(grid),
        ids=moved(program.ids),
        inputs=moved(program.inputs),
        outputs=moved(program.outputs),
        body=_mapped(body, in_axes, out_axes, size),
    )


batching.fancy_primitive_batchers[program_p] = _batch
