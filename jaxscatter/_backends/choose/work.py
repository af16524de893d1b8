"""A rough count of what one element does. `cost` draws the conclusions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxscatter._core import jaxprs
from jaxscatter._core.program import Program, Shape
from jaxscatter._scalarize import functions, unrolling

# A product is *dense* if two of its rows, its columns and what it sums have an axis this long.
DENSE_SIDE = 32
_CATALOGUED_OPERATIONS = 10
# Where these take a large table, they touch as many items as their result or their updates have.
_READS = ("gather", "dynamic_slice")
_WRITES = ("scatter", "dynamic_update_slice")
# XLA has no loop for these that simply runs along a row.
_IRREGULAR = ("arg", "cum", "sort", "top_k", "cholesky", "eigh", "lu", "qr", "svd", "triangular", *_READS, *_WRITES)


@dataclasses.dataclass
class Work:
    """One element's work.

    Attributes:
        operations: all of it. A `while` is taken to make one turn.
        dense: the multiplications in dense products.
        widest: the items of the largest array that it computes.
        is_regular: whether it is all copies, elementwise operations, reductions and products.
        inner_points: the points of the largest grid among our own operations in it.
    """

    operations: int = 0
    dense: int = 0
    widest: int = 0
    is_regular: bool = True
    inner_points: int = 0


@jaxprs.per_body
def of(body: ClosedJaxpr) -> Work:
    """Counts the work of a body whose shapes are all known."""
    work = Work()
    pairs = zip(body.jaxpr.constvars, body.consts, strict=True)
    sparse = {var for var, x in pairs if isinstance(x, np.ndarray) and 2 * np.count_nonzero(x) <= x.size}
    _add(work, body.eqns, turns=1, sparse=sparse)
    return work


def of_equations(eqns: Iterable[JaxprEqn]) -> Work:
    work = Work()
    _add(work, eqns, turns=1, sparse=set())
    return work


def _add(work: Work, eqns: Iterable[JaxprEqn], turns: int, sparse: set[Any]) -> None:
    for eqn in eqns:
        name = eqn.primitive.name
        if inner := _run_by(eqn):
            repeats = _repeats(eqn)
            work.is_regular &= name in jaxprs.CALLS
            if isinstance(eqn.params.get("program"), Program):
                work.inner_points = max(work.inner_points, repeats)
            for part in inner:
                _add(work, part.eqns, turns * repeats, sparse)
        elif name not in unrolling.MOVES:
            operations = turns * _operations(eqn)
            work.operations += operations
            work.is_regular &= not name.startswith(_IRREGULAR)
            if not name.startswith(_WRITES):
                work.widest = max([work.widest, *map(_items, eqn.outvars)])
            if _is_dense(eqn) and not any(atom is var for atom in eqn.invars for var in sparse):
                work.dense += operations


def _run_by(eqn: JaxprEqn) -> list[Any]:
    """The jaxprs that an equation calls or repeats, but not one that only combines two items."""
    return [] if eqn.primitive.name.startswith(("reduce", "scatter")) else jaxprs.inner_jaxprs(eqn)


def _repeats(eqn: JaxprEqn) -> int:
    program = eqn.params.get("program")
    if isinstance(program, Program):
        return math.prod(program.grid)
    return eqn.params["length"] if eqn.primitive.name == "scan" else 1


def _shape(atom: Any) -> Shape:
    return getattr(atom.aval, "shape", ())


def _items(atom: Any) -> int:
    return math.prod(_shape(atom))


def _operations(eqn: JaxprEqn) -> int:
    name = eqn.primitive.name
    if name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return _items(eqn.outvars[0]) * math.prod(_shape(eqn.invars[0])[axis] for axis in summed)
    if name == "conv_general_dilated":
        kernel = eqn.invars[1]
        features = _shape(kernel)[eqn.params["dimension_numbers"].rhs_spec[0]]
        return _items(eqn.outvars[0]) * _items(kernel) // max(features, 1)
    if name in _READS:
        return _items(eqn.outvars[0])
    operands = eqn.invars[1:] if name.startswith(_WRITES) else (*eqn.invars, *eqn.outvars)
    items = max(map(_items, operands), default=0)
    return items * _CATALOGUED_OPERATIONS if name in functions.REAL else items


def _is_dense(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "conv_general_dilated":
        return _items(eqn.invars[1]) >= DENSE_SIDE**2
    if eqn.primitive.name != "dot_general":
        return False
    long_roles = [sides for sides in roles(eqn, *map(_shape, eqn.invars)) if max(sides, default=1) >= DENSE_SIDE]
    return len(long_roles) >= 2


def roles(product: JaxprEqn, left: Shape, right: Shape) -> tuple[list[int], list[int], list[int]]:
    """The lengths of the axes of a product's rows, of what it sums, and of its columns, given its operands' shapes."""
    summed, batch = product.params["dimension_numbers"]
    inner = [left[axis] for axis in summed[0]]
    rows = [side for axis, side in enumerate(left) if axis not in (*summed[0], *batch[0])]
    columns = [side for axis, side in enumerate(right) if axis not in (*summed[1], *batch[1])]
    return rows, inner, columns
