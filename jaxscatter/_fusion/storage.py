"""Whether a value that two kernels need is stored by the first, or computed again by the second."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxscatter._backends.choose import fusion
from jaxscatter._core.dtypes import is_inexact
from jaxscatter._core.jaxprs import aval_of, variables
from jaxscatter._fusion import axes
from jaxscatter._fusion.graph import Graph
from jaxscatter._primitives.primitive import program_p
from jaxscatter._scalarize.unrolling import MOVES

# Each item of their results is an item of their operands, or one that has been rounded to a whole number.
_EXACT = (*MOVES, *axes.IDENTITIES, "rev", "pad", "gather", "select_n", "neg", "abs", "floor", "ceil", "round")
# Their results are some of their operands' items, which a program may then look for among the operands.
_PICKS = ("reduce_max", "reduce_min", "scatter-max", "scatter-min", "cummax", "cummin", "sort", "top_k")
_COMPARISONS = {"max": lax.ge_p, "min": lax.le_p}


def nbytes(atom: Any) -> int:
    return int(atom.aval.size * atom.aval.dtype.itemsize)


class Storage:
    """Prices each variable of a graph at the cheaper way to have it in a later kernel.

    The price of computing it is that of its equation and of its operands. Each user bears a share of an operand, so
    that work which many values have in common counts once.

    Attributes:
        pinned: floats that must be computed in one place. Two compilers may round them differently, and their exact
            bits decide something: which element ties with a maximum, or which cell a point is in.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._recomputed: set[Var] = set()
        self.pinned = self._sources(atom for eqn in graph.eqns for atom in self._decisive(eqn))
        prices: dict[Var, float] = {}

        def share(var: Var, user: JaxprEqn) -> float:
            price = prices[var] if var in prices else fusion.cost_of_reading(nbytes(var))
            if user.primitive.name == "slice":
                return price * nbytes(user.outvars[0]) / max(nbytes(var), 1)
            return price / len(graph.users(var))

        for eqn in graph.eqns:
            own = fusion.cost_of_computing(eqn)
            if own is None:
                continue
            operands = eqn.invars[1:] if eqn.primitive.name == "gather" else eqn.invars
            of_all = own + sum(share(var, eqn) for var in variables(operands))
            for var in eqn.outvars:
                computing = of_all * nbytes(var) / max(sum(map(nbytes, eqn.outvars)), 1)
                storing = fusion.cost_of_storing(nbytes(var))
                if var not in self.pinned and (computing <= storing or eqn.primitive.name in axes.VIEWS):
                    self._recomputed.add(var)
                prices[var] = computing if var in self._recomputed else storing

    def is_recomputed(self, var: Var) -> bool:
        return var in self._recomputed

    def _decisive(self, eqn: JaxprEqn) -> Iterable[Any]:
        """The operands whose last bit may change the result by more than a rounding."""
        name = eqn.primitive.name
        if name in ("eq", "ne") and all(self._graph.filling(atom) is None for atom in eqn.invars):
            return eqn.invars if eqn.invars[0] is not eqn.invars[1] else ()
        if name == "convert_element_type" and aval_of(eqn.outvars[0]).dtype.kind in "iu":
            return eqn.invars
        is_program = eqn.primitive is program_p
        picks = is_program and any(output.reduction.picks for output in eqn.params["program"].outputs)
        return eqn.invars if picks or name in _PICKS else ()

    def _sources(self, atoms: Iterable[Any]) -> set[Var]:
        """The rounded floats that some arrays are made of."""
        pending = list(atoms)
        seen: set[Var] = set()
        sources: set[Var] = set()
        while pending:
            atom = pending.pop()
            eqn = self._graph.producer(atom)
            if isinstance(atom, Literal) or atom in seen or eqn is None or not is_inexact(atom.aval.dtype):
                continue
            seen.add(atom)
            if eqn.primitive.name in (*_EXACT, "max", "min", "clamp"):
                pending += eqn.invars
            else:
                sources.add(atom)
        return sources


def without_needless_ties(graph: Graph) -> None:
    """Rewrites `x == max(x, y)`, as JAX's derivative has it, as `x >= y`. That is the same, and pins nothing."""

    def change(eqn: JaxprEqn) -> JaxprEqn:
        extreme = graph.producer(eqn.invars[1]) if eqn.primitive.name == "eq" else None
        if extreme is None or extreme.primitive.name not in _COMPARISONS or aval_of(eqn.invars[0]).dtype.kind == "c":
            return eqn
        x = eqn.invars[0]
        others = [atom for atom in extreme.invars if atom is not x]
        if len(others) != 1:
            return eqn
        return eqn.replace(primitive=_COMPARISONS[extreme.primitive.name], invars=[x, *others])

    graph.rewrite(change)
