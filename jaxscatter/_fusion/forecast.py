"""Whether a loop will be in a kernel. A derivative is laid out by that, before any region is looked for."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxscatter._analysis.table import Kind, is_a, traits
from jaxscatter._backends.choose import fusion
from jaxscatter._backends.choose.compile_time import Budget
from jaxscatter._backends.choose.ladder import KERNELS
from jaxscatter._backends.environment import Environment
from jaxscatter._core import jaxprs
from jaxscatter._core.program import Options
from jaxscatter._frontend.tracing.call import Request
from jaxscatter._fusion import selection
from jaxscatter._fusion.context import FuseContext
from jaxscatter._fusion.control import AxisMaps
from jaxscatter._fusion.inlining import lowered_graph
from jaxscatter._fusion.records import Cause, Ground


def platform() -> str:
    return jax.default_backend().replace("gpu", "cuda")


def elements_of_loops(eqn: JaxprEqn, wanted: tuple[bool, ...], options: Options) -> int:
    """The elements of the kernels that run the loops for some of an equation's results. 0 if XLA would keep one."""
    avals = tuple(atom.aval for atom in eqn.invars)
    verdicts = _verdicts(eqn.params[traits(eqn).jaxprs[-1]])
    key = (avals, eqn.params.get("length"), wanted, options)
    if key not in verdicts:
        jaxpr = jax.make_jaxpr(lambda *args: jaxprs.rebind(eqn, args))(*avals)
        verdicts[key] = elements_of_all_loops(jaxprs.prune(jaxpr, wanted)[0], options)
    return verdicts[key]


@jaxprs.per_body
def _verdicts(body: Any) -> dict[Hashable, int]:
    """What is known of the equations with this body."""
    return {}


def elements_of_all_loops(jaxpr: Any, options: Options) -> int:
    """The same for all loops of a jaxpr."""
    environment = Environment(platform=platform())
    if environment.platform not in KERNELS or fusion.has_symbolic_shapes(jaxprs.equations(jaxpr)):
        return 0
    context = FuseContext(
        graph=lowered_graph(jaxpr, environment.platform),
        request=Request(name="", options=options),
        rule=fusion.CostRule(options, environment),
        axis_maps=AxisMaps(environment.platform),
        budget=Budget(jaxpr),
        build=lambda _: Cause(Ground.LIMIT, "a forecast builds nothing"),
    )
    loops = [eqn for eqn in context.graph.eqns if is_a(eqn, Kind.LOOP)]
    return min((selection.most_elements(context, eqn) for eqn in loops), default=0)
