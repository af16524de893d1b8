"""Named rewrites of a graph, which run before regions are looked for.

A rewrite may reorder sums, as kernels do. It loses no digits and makes no NaN, it keeps a row that no id reads out of
every value, and it keeps what happens to bad indices, `precision`, and the types of results.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence

from jax.extend.core import JaxprEqn

from jaxscatter._analysis.graph import Graph
from jaxscatter._backends.choose.rewriting import RewriteRule
from jaxscatter._core import compat
from jaxscatter._core.jaxprs import aval_of
from jaxscatter._frontend.tracing.call import Request, is_recomputed
from jaxscatter._fusion.rewrites import compaction, orders, products, sparse_rows
from jaxscatter._fusion.rewrites.editing import Editor, Substitution

Rewrite = Callable[[Editor, JaxprEqn], Sequence[Substitution]]

# By what `explain` says of them. Each list has gone over the whole graph before the next starts.
REWRITES: list[dict[str, Rewrite]] = [
    {
        "a product of gathered rows is taken before the gather": products.before_the_gather,
        "a product over gathered rows is taken over their table": products.over_the_table,
        "a product that is cut into columns is taken in pieces": products.in_pieces,
        "a product of rows that are summed is taken after the sum": products.after_the_sum,
    },
    {
        "a scatter at the running sum of a mask is a compaction": compaction.of_scatter,
        "a search for what is not zero is a compaction": compaction.of_nonzero,
        "an update by a sparse gradient takes only the rows that change": sparse_rows.update,
    },
    {
        "a long sort runs on our kernels": orders.sort,
        "a long top_k runs on our kernels": orders.top_k,
        "a long cumulative operation runs on our kernels": orders.cumulative,
    },
]


def apply(graph: Graph, rule: RewriteRule, request: Request) -> Iterator[tuple[str, JaxprEqn]]:
    """Changes a graph in place. Gives the name of each rewrite that it makes, and the equation that led to it."""
    editor = Editor(graph, rule, request)
    for rewrites in REWRITES:
        pending = collections.deque(graph.eqns)
        while pending:
            eqn = pending.popleft()
            for name, rewrite in rewrites.items():
                if eqn in graph.position and (found := rewrite(editor, eqn)) and _may_change(eqn):
                    pending += editor.substitute(found, like=eqn)
                    yield name, eqn


def _may_change(eqn: JaxprEqn) -> bool:
    """Not if it is sharded, tells XLA how to run it, or must have the bits that it has in another call."""
    is_sharded = any(aval_of(atom).sharding.mesh.explicit_axes for atom in (*eqn.invars, *eqn.outvars))
    return not (is_sharded or compat.is_annotated(eqn) or is_recomputed(eqn))
