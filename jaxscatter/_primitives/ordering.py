"""Routines that have no derivative: grouping elements by their ids, sorting within the groups, and the like."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct, lax
from jax.interpreters import batching

from jaxscatter._backends.choose import ordering as choose
from jaxscatter._backends.cpu.routines import prefixes, runs, selecting, sort
from jaxscatter._backends.xla import ordering as portable
from jaxscatter._core import id_order, jaxprs
from jaxscatter._core.program import Grouping, Options
from jaxscatter._core.reductions import Reduction
from jaxscatter._primitives import lowering, notes, sharding
from jaxscatter._primitives.primitive import result_type, varying_together

Function = Callable[..., Sequence[Array]]


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Routine:
    """A function of arrays and then of the `static` arguments. It is traced with 64-bit types on.

    Attributes:
        native: the same as a CPU kernel, if there is one.
        batch_axes: how many leading axes every operand and result has besides its own.
    """

    name: str
    portable: Function
    native: Function | None
    static: tuple[Any, ...] = ()
    results: tuple[ShapeDtypeStruct, ...]
    options: Options
    batch_axes: int = 0

    def __call__(self, *args: Array) -> list[Array]:
        return routine_p.bind(*varying_together(args), routine=self)

    def __repr__(self) -> str:
        return self.name


def group(name: str, ids: Array, bound: int, options: Options) -> Grouping:
    """The elements by segment, each segment in the order of storage. The ids may have any shape."""
    dtype = id_order.index_type(ids.size)
    results = (ShapeDtypeStruct((ids.size,), dtype), ShapeDtypeStruct((bound + 1,), dtype))
    routine = Routine(
        name=name, portable=_group, native=_group_natively, static=(bound,), results=results, options=options
    )
    return Grouping(*routine(ids))


def _group(ids: Array, bound: int) -> Grouping:
    return id_order.group(ids.reshape(-1), bound)


def _group_natively(ids: Array, bound: int) -> Grouping:
    return sort.group(id_order.narrowed(ids.reshape(-1), bound), bound)


def sort_within(name: str, sort_keys: Array, grouping: Grouping, options: Options) -> Array:
    """For each column of unsigned keys, the grouping's order with each segment sorted by them. It is stable."""
    results = (ShapeDtypeStruct(sort_keys.shape, grouping.order.dtype),)
    routine = Routine(
        name=name, portable=portable.sort_within, native=runs.sort_within, results=results, options=options
    )
    (order,) = routine(sort_keys, *grouping)
    return order


def smallest(name: str, sort_keys: Array, ids: Array, bound: int, size: int, options: Options) -> Array:
    """The first few of each segment in the order of `sort_within`, as `[bound, size, columns]`."""
    results = (ShapeDtypeStruct((bound, size, sort_keys.shape[1]), id_order.index_type(ids.size)),)
    static = (bound, size)
    routine = Routine(
        name=name,
        portable=portable.smallest,
        native=selecting.smallest,
        static=static,
        results=results,
        options=options,
    )
    (elements,) = routine(sort_keys, ids)
    return elements


def spread(name: str, offsets: Array, count: int, options: Options) -> list[Array]:
    """The id of each element of runs that start at offsets within `[0, count]`, and those offsets made to ascend."""
    results = (ShapeDtypeStruct((count,), offsets.dtype), ShapeDtypeStruct(offsets.shape, offsets.dtype))
    routine = Routine(
        name=name, portable=portable.spread, native=runs.spread, static=(count,), results=results, options=options
    )
    return routine(offsets)


def select(name: str, keep: Array, size: int, options: Options) -> list[Array]:
    """The numbers of the first `size` elements that are kept, then `keep.size` in each place left; and their count."""
    elements, count = select_in_lines(name, keep[None], size, options)
    return [elements[0], count[0]]


def select_in_lines(name: str, keep: Array, size: int, options: Options) -> list[Array]:
    """`select` for each item of the first axis."""
    lines = keep.shape[0]
    dtype = id_order.index_type(keep.size)
    results = (ShapeDtypeStruct((lines, size), dtype), ShapeDtypeStruct((lines,), dtype))
    routine = Routine(
        name=name, portable=portable.select, native=selecting.select, static=(size,), results=results, options=options
    )
    return routine(keep)


def running(name: str, reduction: Reduction, lines: Array, options: Options) -> Array:
    """For each item of `[lines, length]`, the reduction of its line up to it."""
    results = (ShapeDtypeStruct(lines.shape, lines.dtype),)
    routine = Routine(
        name=name,
        portable=portable.running,
        native=prefixes.running,
        static=(reduction,),
        results=results,
        options=options,
    )
    (result,) = routine(lines)
    return result


def _over_batches(routine: Routine, function: Function, mapping: Callable[..., Any], *args: Array) -> list[Array]:
    """Applies one of a routine's functions to each batch. `mapping` is like `lax.map`."""
    batch = args[0].shape[: routine.batch_axes]
    if not batch:
        return list(function(*args, *routine.static))
    flat = [x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in args]
    results = mapping(lambda own: list(function(*own, *routine.static)), flat)
    return [x.reshape(*batch, *x.shape[1:]) for x in results]


def _evaluate(*args: Array, routine: Routine) -> list[Array]:
    with jax.enable_x64(True):
        return _over_batches(routine, routine.portable, lambda function, xs: jax.vmap(function)(xs), *args)


routine_p = jaxprs.Defined("jaxscatter_routine", _evaluate)


def _batch_spec(avals: Sequence[Any], routine: Routine) -> tuple[Any, ...]:
    """How the batch axes are divided among devices. Every device has all of the other axes."""
    specs = [tuple(aval.sharding.spec)[: routine.batch_axes] for aval in avals]
    return next((spec for spec in specs if any(spec)), (None,) * routine.batch_axes)


@routine_p.def_abstract_eval
def _abstract_eval(*avals: Any, routine: Routine) -> list[Any]:
    batch = avals[0].shape[: routine.batch_axes]
    spec = _batch_spec(avals, routine)
    return [result_type(avals, (*batch, *x.shape), x.dtype, jax.P(*spec, *[None] * x.ndim)) for x in routine.results]


def _batch(
    axis: Any, args: Sequence[Array], places: Sequence[Any], *, routine: Routine
) -> tuple[list[Array], list[Any]]:
    if all(place is None for place in places):
        return routine(*args), [None] * len(routine.results)
    pairs = zip(args, places, strict=True)
    batched = [batching.bdim_at_front(x, place, axis.size, axis.explicit_mesh_axis) for x, place in pairs]
    return dataclasses.replace(routine, batch_axes=routine.batch_axes + 1)(*batched), [0] * len(routine.results)


def _lower(ctx: Any, *args: Any, routine: Routine) -> Sequence[Any]:
    mesh = sharding.mesh_of([*ctx.avals_in, *ctx.avals_out])
    environment = lowering.environment_of(ctx, mesh)
    function = functools.partial(_evaluate, routine=routine)
    specs = [jax.P(*_batch_spec(ctx.avals_in, routine))] * len(args)
    if routine.native is not None:
        choice = choose.of_routine(routine.options, [*ctx.avals_in, *ctx.avals_out], environment)
        notes.add_step(routine.name, ctx.avals_out, choice, None, sharding.moved(ctx.avals_in, specs))
        if choice.name == "native":
            function = functools.partial(_over_batches, routine, routine.native, lax.map)
    return lowering.lower_by_parts(function, ctx, args, environment, specs, specs[0])


batching.fancy_primitive_batchers[routine_p] = _batch
lowering.register(routine_p, _lower)
