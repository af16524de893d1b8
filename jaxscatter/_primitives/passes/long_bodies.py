"""Cuts a body that is too long for one kernel into several over the same elements.

Each piece stores the values that later ones need, with the elements last, so that neighbours lie side by side.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxscatter._analysis.graph import Graph, Inlined, dependents
from jaxscatter._analysis.table import Kind, callee, is_a
from jaxscatter._backends import choose
from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import HALF_TYPES
from jaxscatter._core.jaxprs import aval_of, pick, variables
from jaxscatter._core.program import Input, Operands, Output, Program, along
from jaxscatter._primitives.rewrites import restrict
from jaxscatter._scalarize import unrolling

# A body of more than so many times the longest would compile for minutes. It stays whole, and is refused at once.
_MOST_LENGTHS = 12
# No cut stores more than this for one element. A sparse update of a table would be stored as the whole table.
_MOST_STORED_BYTES = 256 << 10


class BodyPiece(NamedTuple):
    """A body that takes a program's arguments and all that earlier pieces stored.

    It gives those of the program's results that it `finishes`, and then what it stores.
    """

    body: ClosedJaxpr
    finishes: tuple[bool, ...]


def pieces(program: Program, platform: str) -> Sequence[BodyPiece]:
    """Nothing, unless a body is too long and can be cut."""
    if program.row_axes is not None or program.obstacle or not program.grid:
        return ()
    longest = choose.longest_body(platform)
    if not all(isinstance(count, int) for count in program.grid):
        return ()
    if not longest < unrolling.code_length(program.body) <= _MOST_LENGTHS * longest:
        return ()
    are_own = tuple(any(spec.dims) or spec.window is not None for spec in program.inputs)
    return _pieces(program.body, are_own, program.rounds_as_jax, longest // 2)


def _inlined(eqn: JaxprEqn) -> Inlined | None:
    return (callee(eqn), eqn.invars) if is_a(eqn, Kind.ANY_CALL) else None


@jaxprs.per_body
def _pieces(body: ClosedJaxpr, are_own: tuple[bool, ...], rounds_as_jax: bool, length: int) -> Sequence[BodyPiece]:
    graph = Graph(body, _inlined)
    own = dependents(graph.eqns, pick(graph.inputs, are_own))
    # Each piece repeats the work that the elements share, and the moves of its arguments.
    repeated = set(graph.inputs)
    eqns = []
    for eqn in graph.eqns:
        if is_a(eqn, Kind.MOVE) and all(var in repeated or var not in own for var in variables(eqn.invars)):
            repeated.update(eqn.outvars)
        elif not own.isdisjoint(eqn.outvars):
            eqns.append(eqn)
    number_of = {var: number for number, eqn in enumerate(eqns) for var in eqn.outvars}
    last_use = {var: number for number, eqn in enumerate(eqns) for var in variables(eqn.invars) if var in number_of}
    lives = [(number_of[var], last, _stored_bytes(var, rounds_as_jax)) for var, last in last_use.items()]
    cuts = _cuts(unrolling.lengths_within(body, eqns), lives, length)
    if not cuts:
        return ()

    found = []
    stored: list[Var] = []
    finished_at = [number_of.get(atom, 0) if isinstance(atom, Var) else 0 for atom in graph.outputs]
    for start, end in itertools.pairwise([0, *cuts, len(eqns)]):
        finishes = tuple(start <= number < end for number in finished_at)
        handed = [var for eqn in eqns[start:end] for var in eqn.outvars if last_use.get(var, 0) >= end]
        found.append(
            BodyPiece(graph.jaxpr([*graph.inputs, *stored], [*pick(graph.outputs, finishes), *handed]), finishes)
        )
        stored += handed
    return found


def _stored_bytes(var: Var, rounds_as_jax: bool) -> int:
    """To store half precision that is carried in f32 would round it, so that counts as too much."""
    aval = aval_of(var)
    return _MOST_STORED_BYTES + 1 if aval.dtype in HALF_TYPES and not rounds_as_jax else aval.size * aval.dtype.itemsize


def _cuts(lengths: Sequence[int], lives: Sequence[tuple[int, int, int]], length: int) -> list[int]:
    """The equations that start a piece, given the first and the last equation of each value, and its bytes.

    A cut is made where the least is live, among the places that leave a piece of half this `length` or up to all of it.
    """
    changes = np.zeros(len(lengths) + 1, np.int64)
    for first, last, nbytes in lives:
        changes[first + 1] += nbytes
        changes[last + 1] -= nbytes
    live = np.cumsum(changes)[:-1]
    before = np.cumsum([0, *lengths])
    cuts = [0]
    while before[-1] - before[cuts[-1]] > length:
        piece = before[:-1] - before[cuts[-1]]
        possible = np.flatnonzero((piece >= length // 2) & (live <= _MOST_STORED_BYTES))
        if not possible.size:
            break
        near = possible[piece[possible] <= max(length, piece[possible[0]])]
        cuts.append(int(near[np.argmin(live[near])]))
    return cuts[1:]


def execute(
    program: Program, operands: Operands, platform: str, run: Callable[[Program, Operands], list[Array]]
) -> list[Array]:
    """Runs a program, in pieces if it has any."""
    if not (found := pieces(program, platform)):
        return run(program, operands)
    results: list[Any] = [None] * len(program.outputs)
    specs: list[Input] = list(program.inputs)
    inputs = list(operands.inputs)
    for body, finishes in found:
        finished = pick(program.outputs, finishes)
        handed = [_stored(program, aval) for aval in body.out_avals[len(finished) :]]
        piece = program.replace(body=body, inputs=tuple(specs), outputs=(*finished, *handed), is_judged=True)
        initials = (*pick(operands.initials, finishes), *[None] * len(handed))
        arrays = operands._replace(inputs=tuple(inputs), initials=initials)
        done, stored = jaxprs.split(run(*restrict(piece, arrays, [True] * len(initials))), len(finished))
        results = list(jaxprs.merge(finishes, done, jaxprs.omit(results, finishes)))
        specs += [output.as_input() for output in handed]
        inputs += stored
    return results


def _stored(program: Program, aval: Any) -> Output:
    dims = (*[None] * aval.ndim, *along(range(len(program.grid))))
    return Output(dims=dims, shape=(*aval.shape, *program.grid), dtype=aval.dtype)
