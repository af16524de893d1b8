"""`map`: a function of one element becomes one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from jaxscatter import _bodies, _options
from jaxscatter._core import jaxprs
from jaxscatter._core.program import Along, Operands, Options, Program, Shape
from jaxscatter._markers import each
from jaxscatter._options import OptionKeywords
from jaxscatter._wiring import Mask, Wiring


def map(function: Callable[..., Any], out: Any = each, **options: Unpack[OptionKeywords]) -> Callable[..., Any]:
    """Runs a function of one element for every element, in one kernel, with control flow of its own in each.

    Args:
        function: ordinary `jax.numpy` and `lax` code on small arrays. It may close over arrays, also traced ones. Like
            a jitted function, it is traced once for each set of shapes.
        out: where the results go: `each`, `total` or `into`, or a pytree of them that is a prefix of the results.
        **options: see `options`.

    Returns:
        A function of the operands. Each is a pytree of arrays with one row for each element, a `rows`, or a `whole`.

    Example:
        >>> points, edges = jnp.array([[0.0, 0], [3, 4], [3, 0]]), jnp.array([[0, 1], [1, 2]])
        >>> print(js.map(lambda ends: jnp.linalg.norm(ends[0] - ends[1]), out=js.total)(js.rows(points, edges)))
        9.0
    """
    if not callable(function):
        raise TypeError(f"map takes a function of one element, but got {type(function).__name__}")
    _options.resolve(options)

    def mapped(*operands: Any) -> Any:
        return _call(function, operands, out, _options.resolve(options))

    return mapped


def _call(function: Callable[..., Any], operands: Sequence[Any], out: Any, options: Options) -> Any:
    wiring = Wiring()
    blocks = [wiring.operand(operand, f"operand {number}") for number, operand in enumerate(operands)]
    body, shapes = _bodies.trace(function, blocks, options)
    outputs, initials, result_shapes = wiring.results(out, shapes)
    placed = [index.placed((Along(0), *[None] * (index.ids.ndim - 1))) for index in wiring.indices]
    program = Program(
        name=f"map({getattr(function, '__name__', type(function).__name__)})",
        grid=(wiring.elements(),),
        row_axes=None,
        ids=tuple(index.spec for index in placed),
        inputs=tuple(x.spec for x in wiring.inputs),
        outputs=outputs,
        guards=tuple(wiring.guards),
        body=_adapted(body, tuple(x.block for x in wiring.inputs), tuple(wiring.masks), result_shapes),
        options=options,
    )
    ids, groupings = tuple(index.ids for index in placed), tuple(index.grouping for index in placed)
    results = _bodies.bind(program, Operands(ids, groupings, tuple(x.array for x in wiring.inputs), initials))
    return jax.tree.structure(shapes).unflatten(results)


@jaxprs.per_body
def _adapted(
    body: ClosedJaxpr, blocks: Sequence[Any], masks: Sequence[Mask | None], shapes: Sequence[Shape]
) -> ClosedJaxpr:
    """The body with its masks computed from ids, and its results broadcast to one for each position."""

    def function(*args: Array) -> list[Array]:
        inputs = iter(args)

        def valid(mask: Mask) -> Array:
            pairs = [(next(inputs), next(inputs)) for _ in range(mask.axes)]
            tests = [(ids >= ids.dtype.type(0)) & (ids <= last) for ids, last in pairs]
            return functools.reduce(jnp.logical_and, tests) & mask.possible

        results = jaxprs.run(body, *[next(inputs) if mask is None else valid(mask) for mask in masks])
        return [jnp.broadcast_to(x, shape) for x, shape in zip(results, shapes, strict=True)]

    return jaxprs.trace(function, blocks)
