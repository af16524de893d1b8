"""Whether a value that two kernels need is stored by the first, or computed again by the second."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._backends.choose import fusion
from jaxscatter._core.jaxprs import variables


def nbytes(atom: Any) -> int:
    return int(atom.aval.size * atom.aval.dtype.itemsize)


class Storage:
    """Prices each variable of a graph at the cheaper way to have it in a later kernel.

    The price of computing it is that of its equation and of its operands. Each user bears a share of an operand, so
    that work which many values have in common counts once. Only what it `may_repeat` is computed again. The graph's
    inputs are in memory, but for the `unstored`.
    """

    def __init__(
        self, graph: Graph, may_repeat: Callable[[JaxprEqn], bool] = lambda eqn: True, unstored: Iterable[Var] = ()
    ) -> None:
        self._recomputed: set[Var] = set()
        prices = {var: fusion.cost_of_storing(nbytes(var)) for var in unstored}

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
                if (computing <= storing or is_a(eqn, Kind.VIEW)) and may_repeat(eqn):
                    self._recomputed.add(var)
                prices[var] = computing if var in self._recomputed else storing

    def is_recomputed(self, var: Var) -> bool:
        return var in self._recomputed
