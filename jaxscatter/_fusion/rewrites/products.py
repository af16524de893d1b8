"""Takes a product once for each node, and not for each edge.

It passes only through what leaves a row as it is, or scales it. A difference of rows stays, since its terms may be far
larger than it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jaxscatter._core.dtypes import widened
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._fusion.rewrites import edges
from jaxscatter._fusion.rewrites.edges import Edges, Gathered, Scaling
from jaxscatter._fusion.rewrites.editing import Editor, Substitution, array

_SUMS = ("add", "add_any")
# Past this many equations between a product and its sums, it stays. That keeps the search short.
_DEEPEST = 8


class _Product(NamedTuple):
    """A product of floats with no batch, seen from one of its operands: the `rows`."""

    eqn: JaxprEqn
    side: int

    @classmethod
    def sides(cls, eqn: JaxprEqn | None) -> list[_Product]:
        if eqn is None or eqn.primitive.name != "dot_general":
            return []
        _, (batch, _) = eqn.params["dimension_numbers"]
        dtypes = {widened(aval_of(atom).dtype) for atom in (*eqn.invars, *eqn.outvars)}
        # An algorithm names the types of these very operands.
        has_algorithm = isinstance(eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
        is_plain = not (batch or has_algorithm or eqn.params.get("reduction_order")) and len(dtypes) == 1
        is_empty = any(0 in shape_of(atom) for atom in eqn.invars)
        return [cls(eqn, 0), cls(eqn, 1)] if is_plain and not is_empty and dtypes.pop().kind == "f" else []

    @property
    def rows(self) -> Any:
        return self.eqn.invars[self.side]

    @property
    def summed(self) -> list[int]:
        return list(self.eqn.params["dimension_numbers"][0][self.side])

    @property
    def is_along_rows(self) -> bool:
        return self.summed == [len(shape_of(self.rows)) - 1]

    @property
    def is_over_rows(self) -> bool:
        return sorted(self.summed) == list(range(len(shape_of(self.rows)) - 1))

    @property
    def columns(self) -> int:
        """How many results each item of the rows goes into."""
        terms = math.prod(shape_of(self.rows)[axis] for axis in self.summed)
        return aval_of(self.eqn.invars[1 - self.side]).size // terms

    def other(self) -> Array:
        """The other operand, with its summed axes first and in the order of the rows', and the rest as one."""
        x = array(self.eqn.invars[1 - self.side])
        pairs = sorted(zip(self.summed, self.eqn.params["dimension_numbers"][0][1 - self.side], strict=True))
        x = jnp.moveaxis(x, [axis for _, axis in pairs], range(len(pairs)))
        return x.reshape(*x.shape[: len(pairs)], self.columns)

    def contract(self, rows: Array, other: Array, axes: Any = 1) -> Array:
        """Like `tensordot`, with this product's precision. Half precision is not rounded."""
        dtype = widened(aval_of(self.eqn.outvars[0]).dtype)
        precision = self.eqn.params["precision"]
        precision = precision and precision[:: -1 if self.side else 1]
        return jnp.tensordot(rows, other, axes, precision=precision, preferred_element_type=dtype)

    def placed(self, result: Array) -> list[Array]:
        """A result with the columns last, in the order of the equation's."""
        return [jnp.moveaxis(result, -1, 0) if self.side else result]


class _Piece(NamedTuple):
    """Some neighbouring columns of rows that are joined. If they are `gathered`, it pays to take them by node."""

    atom: Any
    dtypes: tuple[Any, ...]
    gathered: Gathered | None = None

    @property
    def width(self) -> int:
        return shape_of(self.atom)[-1]

    def value(self) -> Array:
        return functools.reduce(lambda x, dtype: x.astype(dtype), self.dtypes, array(self.atom))


def _joined(editor: Editor, atom: Any, dtypes: tuple[Any, ...] = ()) -> Iterator[_Piece]:
    eqn = editor.made_by(atom, "concatenate", "convert_element_type")
    if eqn is not None and eqn.params.get("dimension") == len(shape_of(atom)) - 1:
        for operand in eqn.invars:
            yield from _joined(editor, operand, dtypes)
    elif eqn is not None and editor.made_by(eqn.invars[0], "concatenate") and "new_dtype" in eqn.params:
        yield from _joined(editor, eqn.invars[0], (aval_of(atom).dtype, *dtypes))
    else:
        yield _Piece(atom, dtypes)


def _pieces(editor: Editor, product: _Product) -> list[_Piece]:
    """The pieces of a product's rows, if any is worth taking by node."""
    pieces = []
    for piece in _joined(editor, product.rows):
        gathered = Gathered.of(editor, piece.atom)
        for dtype in piece.dtypes:
            gathered = gathered and gathered.converted(dtype)
        pays = gathered and _pays(editor, gathered.edges, piece.width, product.columns)
        pieces.append(piece._replace(gathered=gathered) if pays else piece)
    return pieces if any(piece.gathered for piece in pieces) else []


def _pays(editor: Editor, rows: Edges, at_nodes: int, at_edges: int, sharers: int = 1) -> bool:
    """For a product that has `at_nodes` columns on the side of the gather or the sum, and `at_edges` on the other."""
    return editor.rule.pays_by_node(rows.size, rows.nodes, at_nodes, at_edges, sharers)


def before_the_gather(editor: Editor, eqn: JaxprEqn) -> list[Substitution]:
    """`concat(e, x[ids]) @ w` is `e @ w0 + (x @ w1)[ids]`."""
    for product in _Product.sides(eqn):
        if product.is_along_rows and (pieces := _pieces(editor, product)):
            return [Substitution(eqn.outvars, functools.partial(_gather_products, product, pieces))]
    return []


def _gather_products(product: _Product, pieces: Sequence[_Piece]) -> list[Array]:
    weights = lax.split(product.other(), [piece.width for piece in pieces])
    terms = []
    if rest := [(piece.value(), w) for piece, w in zip(pieces, weights, strict=True) if not piece.gathered]:
        rows, of_rest = zip(*rest, strict=True)
        terms.append(product.contract(jnp.concatenate(rows, -1), jnp.concatenate(of_rest)))
    for (_, _, gathered), w in zip(pieces, weights, strict=True):
        if gathered:
            at = product.contract(gathered.table(), w).at[gathered.edges.ids()]
            terms.append(gathered.scaled(at.get(mode="promise_in_bounds", wrap_negative_indices=False)))
    return product.placed(functools.reduce(jnp.add, terms))


def over_the_table(editor: Editor, eqn: JaxprEqn) -> list[Substitution]:
    """`x[ids].T @ g`, the gradient of the weights, is `x.T @ segment_sum(g, ids)`."""
    for product in _Product.sides(eqn):
        if product.summed and product.is_over_rows and (pieces := _pieces(editor, product)):
            return [Substitution(eqn.outvars, functools.partial(_table_products, product, pieces))]
    return []


def _table_products(product: _Product, pieces: Sequence[_Piece]) -> list[Array]:
    other = product.other()
    leading = list(range(other.ndim - 1))

    def block(piece: _Piece) -> Array:
        gathered = piece.gathered
        if gathered is None:
            return product.contract(piece.value(), other, (leading, leading))
        table = jnp.where(gathered.is_read(), gathered.table(), 0)
        return product.contract(
            table, gathered.edges.total(gathered.scaled(other.astype(widened(other.dtype)))), (0, 0)
        )

    return product.placed(jnp.concatenate(list(map(block, pieces))))


def _layer(eqn: JaxprEqn | None) -> _Product | None:
    """For a product of rows with one matrix."""
    product = next(iter(_Product.sides(eqn)), None)
    return product if product and product.is_along_rows and len(shape_of(product.eqn.invars[1])) == 2 else None


def _terms_of(editor: Editor, atom: Any) -> Sequence[Any]:
    """The operands that a sum of this array's rows can be taken of in its place."""
    if scaling := Scaling.of(editor, atom):
        return [scaling.operand]
    eqn = editor.made_by(atom, "convert_element_type", *_SUMS)
    if eqn is None:
        return []
    if eqn.primitive.name == "add":  # The user's own terms may cancel, so only a bias is taken apart.
        return eqn.invars if any(_bias(editor, operand) for operand in eqn.invars) else []
    return eqn.invars if widened(aval_of(eqn.invars[0]).dtype) == widened(aval_of(atom).dtype) else []


def _bias(editor: Editor, atom: Any) -> bool:
    """Whether all the rows of an array are the same."""
    if all(length == 1 for length in shape_of(atom)[:-1]):
        return True
    eqn = editor.made_by(atom, "broadcast_in_dim")
    if eqn is None:
        return False
    places = eqn.params["broadcast_dimensions"]
    keeps_row = not places or places[-1] == len(shape_of(atom)) - 1 or aval_of(eqn.invars[0]).size == 1
    return keeps_row and _bias(editor, eqn.invars[0])


def _sums_of(editor: Editor, var: Var, depth: int = 0) -> list[Edges]:
    """The sums that an array's rows go into. None if they have any other use."""
    if editor.graph.is_returned(var) or depth > _DEEPEST:
        return []
    found: list[Edges] = []
    for user in editor.graph.users(var):
        result = next(iter(user.outvars), None)
        if (rows := edges.summed(editor, user)) and rows.draft.inputs[0] is var and rows.draft.initials[0] is not var:
            found.append(rows)
        elif result and var in _terms_of(editor, result) and (further := _sums_of(editor, result, depth + 1)):
            found += further
        else:
            return []
    return found


def _pays_after(editor: Editor, product: _Product, var: Var) -> bool:
    """Whether some columns of a product are only summed, by sums that each gain from taking it."""
    sums = _sums_of(editor, var)
    columns = shape_of(var)[-1]
    width = shape_of(product.rows)[-1]
    has_the_rows = all(rows.draft.program.grid == shape_of(var) for rows in sums)
    return bool(sums) and has_the_rows and all(_pays(editor, rows, columns, width, len(sums)) for rows in sums)


def in_pieces(editor: Editor, eqn: JaxprEqn) -> list[Substitution]:
    """`split(g @ w)`, the gradient of joined rows, is a product for each piece. Some of them can then follow a sum."""
    if eqn.primitive.name != "split" or eqn.params["axis"] != len(shape_of(eqn.invars[0])) - 1:
        return []
    (whole,) = eqn.invars
    if cast := editor.made_by(whole, "convert_element_type"):
        (whole,) = cast.invars
    product = _layer(editor.made_by(whole, "dot_general"))
    if product is None or not (editor.has_one_use(whole) and editor.has_one_use(eqn.invars[0])):
        return []
    if not any(_pays_after(editor, product, var) for var in eqn.outvars):
        return []

    def pieces() -> list[Array]:
        weights = lax.split(product.other(), eqn.params["sizes"], axis=1)
        return [product.contract(array(product.rows), w).astype(aval_of(whole).dtype) for w in weights]

    return [Substitution(eqn.outvars, pieces)]


def after_the_sum(editor: Editor, eqn: JaxprEqn) -> list[Substitution]:
    """`segment_sum(h @ w + b)` is `segment_sum(h) @ w + counts * b`."""
    product = _layer(eqn)
    if product is None or not _pays_after(editor, product, eqn.outvars[0]):
        return []
    sums = {user: rows for user in _reached(editor, eqn.outvars[0]) if (rows := edges.summed(editor, user))}
    return [
        Substitution(user.outvars, functools.partial(_sum_first, editor, product, rows)) for user, rows in sums.items()
    ]


def _reached(editor: Editor, var: Var) -> Iterator[JaxprEqn]:
    for user in editor.graph.users(var):
        yield from [user] if edges.summed(editor, user) else _reached(editor, user.outvars[0])


def _sum_first(editor: Editor, product: _Product, rows: Edges) -> list[Array]:
    grid = rows.draft.program.grid

    def total(x: Array, scalings: Sequence[Scaling]) -> Array:
        x = x.astype(widened(x.dtype))
        return rows.total(functools.reduce(lambda x, scaling: scaling(x), scalings, x), clips=True)

    def leads_to_product(atom: Any, depth: int = 0) -> bool:
        terms = _terms_of(editor, atom) if depth <= _DEEPEST else ()
        return atom is product.eqn.outvars[0] or any(leads_to_product(term, depth + 1) for term in terms)

    def summed(atom: Any, scalings: Sequence[Scaling]) -> Array:
        # An empty segment stays zero, also beside an infinite weight.
        if atom is product.eqn.outvars[0]:
            sums = total(array(product.rows), scalings)
            return jnp.where((sums != 0).any(-1, keepdims=True), product.contract(sums, product.other()), 0)
        if leads_to_product(atom):
            inner = [*filter(None, [Scaling.of(editor, atom)]), *scalings]
            return functools.reduce(jnp.add, [summed(term, inner) for term in _terms_of(editor, atom)])
        x = array(atom)
        if _bias(editor, atom):
            counts = total(jnp.ones((*grid[:-1], 1), x.dtype), scalings)
            return jnp.where(counts != 0, counts * x[(0,) * (x.ndim - 1)], 0)
        return total(jnp.broadcast_to(x, grid), scalings)

    result = rows.unpadded(summed(rows.draft.inputs[0], []))
    (initial,) = rows.draft.initials
    return [result if initial is None else result + array(initial)]
