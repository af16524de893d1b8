"""`vmap`: `jax.vmap`, as one kernel where that is faster."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr

from jaxscatter._analysis import equinox
from jaxscatter._backends import choose
from jaxscatter._core import compat, jaxprs, repeats
from jaxscatter._core.jaxprs import merge, omit, pick
from jaxscatter._core.program import Along, Dims, Input, Operands, Options, Output, Program
from jaxscatter._frontend.options import OptionKeywords, exactly, resolve
from jaxscatter._frontend.tracing import bodies, obstacles
from jaxscatter._frontend.tracing import call as fuse_call
from jaxscatter._frontend.tracing.call import Request
from jaxscatter._primitives.batching import shared_backward_rule
from jaxscatter._primitives.rewrites import restrict


def vmap(
    f: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    **options: Unpack[OptionKeywords],
) -> Callable[..., Any]:
    """Does what `jax.vmap` does, as one kernel with a thread or a SIMD lane for each element.

    Where no kernel can serve, or XLA would be faster, it is `jax.vmap`, and `explain` says why. If an implementation
    is named, it runs whatever it costs, and it is an error if it cannot.

    Args:
        f: the function of one element. It is traced on every call.
        in_axes: the axis to map in each positional argument, or None for one that all elements share. A pytree prefix
            of the arguments. Keyword arguments are mapped on axis 0.
        out_axes: where each result gets the mapped axis, or None for one that does not depend on the element.
        axis_name: names the mapped axis for collectives. A function that uses one is left to `jax.vmap`.
        axis_size: the count of elements. It is needed only if no argument is mapped.
        **options: see `options`.

    Returns:
        A function of the same arguments and results as `jax.vmap` gives.

    Example:
        >>> points, centre = jnp.array([[4.0, 5], [6, 13]]), jnp.ones(2)
        >>> print(js.vmap(lambda a, b: jnp.linalg.norm(a - b), in_axes=(0, None))(points, centre))
        [ 5. 13.]
    """
    stock = jax.vmap(f, in_axes, out_axes, axis_name, axis_size)
    resolve(options)  # A bad option is reported now, though each call resolves them again.
    function_name = getattr(f, "__name__", type(f).__name__)

    @functools.wraps(stock)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        call = _Call(
            name=f"vmap({function_name})",
            function=f,
            args=args,
            kwargs=kwargs,
            in_axes=tuple(in_axes) if isinstance(in_axes, list) else in_axes,
            out_axes=out_axes,
            axis_name=axis_name,
            axis_size=axis_size,
            options=resolve(options),
        )
        return _run(call)

    return mapped


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Call:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_axes: Any
    out_axes: Any
    axis_name: Hashable | None
    axis_size: int | None
    options: Options

    def stock(self, function: Callable[..., Any], out_axes: Any) -> Any:
        """Applies `jax.vmap` of some function to the arguments."""
        return jax.vmap(function, self.in_axes, out_axes, self.axis_name, self.axis_size)(*self.args, **self.kwargs)


class _Mapped(NamedTuple):
    """The leaves of the arguments that are mapped: `which` of all they are, and their axes, counted from the front."""

    which: tuple[bool, ...]
    arrays: tuple[Array, ...]
    axes: tuple[int, ...]
    blocks: tuple[Any, ...]
    size: Any


class _Traced(NamedTuple):
    """A function of the mapped leaves. `results` makes its pytree of results from those of the body."""

    body: ClosedJaxpr
    results: Callable[[Sequence[Any]], Any]


class _NoKernelError(Exception):
    """Says why a call is left to `jax.vmap`. With `traced`, its function need not be traced again."""

    def __init__(self, reason: str, traced: _Traced | None = None) -> None:
        super().__init__(reason)
        self.traced = traced


def _run(call: _Call) -> Any:
    try:
        if reason := choose.vmap_obstacle(call.options):
            raise _NoKernelError(reason)
        if compat.is_experimental(compat.current_trace()):
            raise _NoKernelError("it is under a transform that knows only JAX's own primitives")
        mapped = _mapped_leaves(call)
        if bodies.inside.value and not choose.is_worth_a_grid(mapped.size):
            raise _NoKernelError("it is a short loop in another body")
        return _as_kernel(call, mapped, _trace(call, mapped))
    except _NoKernelError as error:
        reason = str(error)
        traced = error.traced
    # Outside the handler, so that an error of `jax.vmap`'s own comes by itself, and before ours.
    with jaxprs.Declined(call.name, reason).scope(), exactly(call.options):
        results = call.stock(call.function if traced is None else _replay(mapped, traced), call.out_axes)
    if not bodies.inside.value:
        choose.check_vmap_may_be_stock(call.name, call.options, reason)
    return results


def _replay(mapped: _Mapped, traced: _Traced) -> Callable[..., Any]:
    """Stands for the function of a call, and runs its jaxpr."""

    def function(*args: Any, **kwargs: Any) -> Any:
        blocks = pick(jax.tree.leaves((args, kwargs)), mapped.which)
        return traced.results(jaxprs.run(traced.body, *blocks))

    return function


def _flat_axes(axes: Any, tree: Any) -> list[Any]:
    """The axis of each leaf of a pytree, given a prefix of it."""
    prefix: Any
    flat, prefix = jax.tree.flatten(axes, is_leaf=lambda x: x is None)
    parts = prefix.flatten_up_to(tree)
    return [axis for axis, part in zip(flat, parts, strict=True) for _ in jax.tree.leaves(part)]


def _mapped_leaves(call: _Call) -> _Mapped:
    """Finds the mapped leaves. `jax.vmap` checks them, so that the errors are its own."""
    tree: Any
    leaves, tree = jax.tree.flatten((call.args, call.kwargs))
    if any(map(compat.is_vmappable, jax.tree.leaves((call.args, call.kwargs), is_leaf=compat.is_vmappable))):
        raise _NoKernelError("an argument has a rule of its own for vmap")
    seen: list[Any] = []

    @functools.wraps(call.function)
    def look(*args: Any, **kwargs: Any) -> None:
        blocks, structure = jax.tree.flatten((args, kwargs))
        if tree != structure:
            raise _NoKernelError("an argument changes its structure under vmap")
        seen.extend(jax.typeof(x) if isinstance(x, jax.core.Tracer) else None for x in blocks)

    call.stock(look, out_axes=None)
    axes = _flat_axes((call.in_axes, 0), (call.args, call.kwargs))
    which = tuple(axis is not None for axis in axes)
    blocks = pick(seen, which)
    if not all(isinstance(block, jax.core.ShapedArray) for block in blocks):
        raise _NoKernelError("a mapped argument is no plain array")
    arrays = tuple(map(jnp.asarray, pick(leaves, which)))
    places = tuple(axis % x.ndim for axis, x in zip(pick(axes, which), arrays, strict=True))
    size = arrays[0].shape[places[0]] if arrays else call.axis_size
    return _Mapped(which=which, arrays=arrays, axes=places, blocks=blocks, size=size)


def _trace(call: _Call, mapped: _Mapped) -> _Traced:
    """Traces the function of one element. What is not mapped reaches it as it is, and so do results that are static."""
    leaves, tree = jax.tree.flatten((call.args, call.kwargs))
    found: dict[str, Any] = {}

    def element(*blocks: Array) -> Sequence[Array]:
        found["trace"] = compat.current_trace()
        args, kwargs = jax.tree.unflatten(tree, merge(mapped.which, blocks, omit(leaves, mapped.which)))
        results, structure = jax.tree.flatten(call.function(*args, **kwargs), is_leaf=compat.is_vmappable)
        found["has_vmappable"] = any(map(compat.is_vmappable, results))
        are_traced = [isinstance(x, jax.core.Tracer) for x in results]
        found["results"] = functools.partial(_assembled, structure, are_traced, omit(results, are_traced))
        return pick(results, are_traced)

    def with_axis_name() -> None:
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in mapped.blocks]
        found["body"], _ = bodies.trace_anything(element, types, call.options)

    try:
        jax.vmap(with_axis_name, out_axes=None, axis_name=call.axis_name, axis_size=mapped.size)()
    except Exception as error:
        # `jax.vmap` computes at once what is not mapped, so there Python may branch on it. Other errors come again.
        raise _NoKernelError(f"its function cannot be traced by itself: {type(error).__name__}") from None
    if found["has_vmappable"]:
        raise _NoKernelError("a result has a rule of its own for vmap")
    if reason := obstacles.of_rules(found["body"], found.pop("trace")):
        raise _NoKernelError(reason)
    return _Traced(body=found["body"], results=found["results"])


def _assembled(tree: Any, are_traced: Sequence[bool], static: Sequence[Any], traced: Sequence[Any]) -> Any:
    return jax.tree.unflatten(tree, merge(are_traced, traced, static))


def _as_kernel(call: _Call, mapped: _Mapped, traced: _Traced) -> Any:
    """Binds a program for the results that the elements compute, and has `jax.vmap` put all in their places."""
    if reason := obstacles.of_sharding(mapped.blocks, traced.body):
        raise _NoKernelError(reason)
    # A body is traced without the mesh, so only a program can run it there.
    is_on_mesh = bodies.is_on_mesh([*mapped.arrays, *traced.body.consts])
    again = None if is_on_mesh else traced
    if reason := obstacles.of_body(traced.body, mapped.size):
        raise _NoKernelError(reason, again)

    body = bodies.without_refs(traced.body)
    if bodies.uses_refs(body):
        raise _NoKernelError("it has a Ref under a custom derivative", again)
    if not compat.is_staging():
        body = repeats.with_changing_constants_as_arrays(body)
    request = Request(name=call.name, options=call.options)
    parts = bodies.split(body, shared=(False,) * len(mapped.arrays), elements=mapped.size, request=request)
    each = parts.each
    is_handed_on = [any(atom is var for var in each.jaxpr.invars) for atom in each.jaxpr.outvars]
    computed = [
        is_on_mesh or (varies and not handed_on) for varies, handed_on in zip(parts.varies, is_handed_on, strict=True)
    ]
    places = _result_axes(call.out_axes, traced, computed)
    if places is None:
        raise _NoKernelError("out_axes gives no axis to a result that may depend on the element", again)

    program = _program(call, mapped, each, places)
    numbers = Operands(inputs=tuple(range(len(program.inputs))), initials=(None,) * len(program.outputs))
    program, read = restrict(program, numbers, computed)
    types = [*each.in_avals[: len(each.in_avals) - len(mapped.arrays)], *mapped.arrays]
    as_lowered = program.replace(body=equinox.for_one_element(program.body))
    if reason := choose.leaves_to_vmap(
        as_lowered, read._replace(inputs=tuple(types[number] for number in read.inputs))
    ):
        raise _NoKernelError(reason, again)

    shared = bodies.run_once(parts.once, (), program)
    inputs = tuple((*shared, *mapped.arrays)[number] for number in read.inputs)
    results = _bind(program, read._replace(inputs=inputs))
    results = list(map(compat.weak_like, results, pick(each.out_avals, computed)))

    def finish(blocks: Sequence[Array], values: Sequence[Array]) -> Any:
        others = jaxprs.run_part(each, [not flag for flag in computed], *shared, *blocks) if not all(computed) else []
        return traced.results(merge(computed, values, others))

    axes = (mapped.axes, list(pick(places, computed)))
    return jax.vmap(finish, axes, call.out_axes, axis_size=mapped.size)(mapped.arrays, results)


def _bind(program: Program, operands: Operands) -> list[Array]:
    """Binds a program. If a `custom_vjp` must see the sum of all cotangents, the derivative is that of `jax.vmap`."""
    in_axes = [_axis(spec.dims) for spec in program.inputs]
    if not shared_backward_rule(program.body, tuple(axis is not None for axis in in_axes)):
        return bodies.bind_apart(program, operands)
    out_axes = [_axis(output.dims) for output in program.outputs]
    stock = jax.vmap(functools.partial(jaxprs.run, program.body), tuple(in_axes), out_axes, axis_size=program.grid[0])

    def fused(*inputs: Array) -> list[Array]:
        jaxpr = jax.make_jaxpr(stock)(*inputs)
        return fuse_call.run(jaxpr, inputs, Request(name=program.name, options=program.options))

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Array]]:
        moving = [not isinstance(x, SymbolicZero) for x in tangents]

        def of_moving(*moved: Array) -> list[Array]:
            return fused(*merge(moving, moved, omit(primals, moving)))

        return jax.jvp(of_moving, pick(primals, moving), pick(tangents, moving))

    kernel = jax.custom_jvp(lambda *inputs: bodies.bind_apart(program, operands._replace(inputs=inputs)))
    kernel.defjvp(jvp, symbolic_zeros=True)
    return kernel(*operands.inputs)


def _axis(dims: Dims) -> int | None:
    return dims.index(Along(0)) if Along(0) in dims else None


def _result_axes(out_axes: Any, traced: _Traced, computed: Sequence[bool]) -> list[int] | None:
    """The mapped axis of each result of the body that is `computed`, from the front. None unless all have one."""
    slots = [object() for _ in computed]
    results = traced.results(slots)
    try:
        axes = dict(zip(map(id, jax.tree.leaves(results)), _flat_axes(out_axes, results), strict=True))
    except (TypeError, ValueError):
        return None
    places = []
    for slot, aval, is_computed in zip(slots, traced.body.out_avals, computed, strict=True):
        axis = axes[id(slot)] if is_computed else 0
        rank = aval.ndim + 1
        if axis is None or not -rank <= axis < rank:
            return None
        places.append(axis % rank)
    return places


def _program(call: _Call, mapped: _Mapped, body: ClosedJaxpr, places: Sequence[int]) -> Program:
    """The program of a body that takes some shared arrays, and then the mapped ones."""
    shared = body.in_avals[: len(body.in_avals) - len(mapped.blocks)]
    inputs = [Input((None,) * aval.ndim) for aval in shared]
    inputs += [Input(_dims(block.ndim, axis)) for block, axis in zip(mapped.blocks, mapped.axes, strict=True)]
    outputs = []
    for block, axis in zip(body.out_avals, places, strict=True):
        shape = (*block.shape[:axis], mapped.size, *block.shape[axis:])
        outputs.append(Output(dims=_dims(block.ndim, axis), shape=shape, dtype=block.dtype))
    return Program(
        name=call.name,
        grid=(mapped.size,),
        row_axes=None,
        ids=(),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        guards=(),
        body=body,
        options=call.options,
        from_vmap=True,
        is_judged=True,
        rounds_as_jax=True,
    )


def _dims(rank: int, axis: int) -> Dims:
    """The dims of an array that has a block of this rank for each place along one axis."""
    return (*[None] * axis, Along(0), *[None] * (rank - axis))
