"""The primitives of Equinox and lineax, which diffrax and optimistix are built on. Neither package is imported.

Most are plain JAX under another name. Two kinds tie the elements of a `vmap` together:

- An `unvmap_*` reduces over the whole batch, so that a loop or a branch keeps one test. The solver libraries promise
  that an element's results do not depend on the rest of its batch, so each of theirs becomes a *vote* of one element.
  Anyone else's may be meant as a true reduction, and stays one.
- `error_if` is a callback under a `cond`. It becomes a *check*, which `_primitives/passes/checks.py` turns into a flag.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.interpreters import batching, mlir

from jaxscatter._analysis.graph import Graph, Inlined
from jaxscatter._analysis.table import Kind, callee, is_a, traits
from jaxscatter._core import compat, jaxprs

# Each of these is lowered by tracing its own implementation. One with any other parameter is left alone.
_PARAMETERS = {
    "linear_solve": {"treedef", "static", "flatten"},
    "maybe_set": {"i_static", "i_treedef", "kwargs", "makes_false_steps"},
    "nonbatchable": {"msg", "allow_constant_across_batch"},
    "nondifferentiable_backward": {"msg", "symbolic"},
    "nontraceable": {"name"},
    "select_if_vmap": set(),
    "vprim": {"prim", "__axis_size", "__axis_name", "__batch_axes", "params"},
}
_REDUCTIONS: dict[str, Callable[[Array], Array]] = {"unvmap_any": jnp.any, "unvmap_all": jnp.all, "unvmap_max": jnp.max}
_UNVMAP = "/equinox/_unvmap.py"
# The modules whose votes only choose between ways to the same result.
_SOLVERS = ("/equinox/internal/_loop/", "/diffrax/_", "/lineax/_", "/optimistix/_")


def _vote(x: Array, *, reduction: str, steers: bool) -> list[Array]:
    return [_REDUCTIONS[reduction](x)]


def _batch_vote(_: Any, args: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[list[Array], Any]:
    if axes[0] is None:
        return vote_p.bind(*args, **params), [None]
    return jax.vmap(functools.partial(_vote, **params), tuple(axes))(*args), [0]


# `steers` says that more than a check depends on it.
vote_p = jaxprs.Defined("jaxscatter_vote", _vote)
vote_p.def_abstract_eval(lambda x, **_: [jax.core.ShapedArray((), x.dtype)])
batching.fancy_primitive_batchers[vote_p] = _batch_vote
mlir.register_lowering(vote_p, mlir.lower_fun(_vote))


def raise_if(failed: Array, raises: Callable[..., Any], index: Array, arrays: Sequence[Array]) -> list[Array]:
    """Hands some arrays on, or calls the function that raises the error with this index."""
    types = [compat.plain_type(x).update(weak_type=False) for x in arrays]
    return lax.cond(failed, lambda: jax.pure_callback(raises, types, index), lambda: list(arrays))


def _check(x: Array, failed: Array, index: Array, *, raises: Callable[..., Any]) -> list[Array]:
    return raise_if(failed, raises, index, [x])


check_p = jaxprs.Defined("jaxscatter_check", _check)
check_p.def_abstract_eval(lambda x, *_, raises: [x])


def _is_equinoxs(eqn: JaxprEqn) -> bool:
    return getattr(eqn.primitive.impl, "__module__", "").startswith("equinox.")


def is_defined(eqn: JaxprEqn) -> bool:
    """Whether an equation is one that `definition` knows."""
    name = eqn.primitive.name
    return name in _PARAMETERS and _is_equinoxs(eqn) and eqn.params.keys() <= _PARAMETERS[name]


def definition(eqn: JaxprEqn) -> ClosedJaxpr:
    with eqn.ctx.manager, compat.own_source_lines():
        return jax.make_jaxpr(functools.partial(eqn.primitive.impl, **eqn.params))(*(x.aval for x in eqn.invars))


def _is_unvmap(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _REDUCTIONS and _is_equinoxs(eqn) and not eqn.params


def _raising_callback(eqn: JaxprEqn) -> JaxprEqn | None:
    """The callback of a `cond` that `error_if` made."""
    if not is_a(eqn, Kind.BRANCH) or len(eqn.params["branches"]) != 2:
        return None
    for step in eqn.params["branches"][1].eqns:
        if step.primitive.name == "pure_callback":
            function = step.params["callback"].callback_func
            name = getattr(function, "__module__", None), getattr(function, "__name__", None)
            return step if name == ("equinox._errors", "raises") and len(step.invars) == 1 else None
    return None


def _as_checks(eqn: JaxprEqn, callback: JaxprEqn) -> ClosedJaxpr:
    passes, fails = eqn.params["branches"]
    index_of = ClosedJaxpr(fails.jaxpr.replace(outvars=callback.invars), fails.consts)
    raises = callback.params["callback"].callback_func

    def checked(which: Array, *operands: Array) -> list[Array]:
        (index,) = jaxprs.run_part(index_of, [True], *operands)
        failed = lax.convert_element_type(which, bool)
        return [check_p.bind(x, failed, index, raises=raises)[0] for x in jaxprs.run(passes, *operands)]

    return jaxprs.trace(checked, [atom.aval for atom in eqn.invars])


@jaxprs.per_body
def occurs_in(jaxpr: Any) -> bool:
    """Whether a jaxpr holds anything that `for_one_element` changes."""
    return any(map(_occurs_in_equation, jaxpr.eqns))


def _occurs_in_equation(eqn: JaxprEqn) -> bool:
    is_one = is_defined(eqn) or _is_unvmap(eqn) or _raising_callback(eqn) is not None
    return is_one or any(map(occurs_in, core.jaxprs_in_params(eqn.params)))


def for_one_element(jaxpr: Any, is_in_solver: bool = False) -> Any:
    """A jaxpr with votes and checks, and with plain JAX for the rest. No derivative may be taken of it."""
    return _for_one_element(jaxpr, is_in_solver) if occurs_in(jaxpr) else jaxpr


@jaxprs.per_body
def _for_one_element(jaxpr: Any, is_in_solver: bool) -> ClosedJaxpr:
    graph = Graph(jaxpr, _inlined)

    def rewritten(eqn: JaxprEqn) -> JaxprEqn:
        if is_a(eqn, Kind.CONTROL):
            return with_bodies_for_one_element(eqn, is_in_solver)
        if _is_unvmap(eqn):
            steers = not _only_checks(graph, eqn.outvars[0])
            if not steers or _is_a_solvers(eqn, is_in_solver):
                return eqn.replace(primitive=vote_p, params={"reduction": eqn.primitive.name, "steers": steers})
        return eqn

    graph.reset(list(map(rewritten, graph.eqns)))
    return graph.jaxpr()


def with_bodies_for_one_element(control: JaxprEqn, is_in_solver: bool = False) -> JaxprEqn:
    """A loop or a branch, with `for_one_element` applied to its jaxprs."""
    rewrite = functools.partial(for_one_element, is_in_solver=is_in_solver or _is_solvers_loop(control))
    inner = {name: control.params[name] for name in traits(control).jaxprs}
    return control.replace(params=control.params | jax.tree.map(rewrite, inner))


def _is_solvers_loop(eqn: JaxprEqn) -> bool:
    """Whether an equation is Equinox's `while_loop`, which names itself in an assertion on its test."""
    tests = jaxprs.equations(eqn.params["cond_jaxpr"]) if is_a(eqn, Kind.WHILE) else ()
    return any(is_defined(step) and "equinox.internal.while_loop" in step.params.get("msg", "") for step in tests)


def _inlined(eqn: JaxprEqn) -> Inlined | None:
    if is_defined(eqn):
        return compat.without_high_level(definition(eqn)), eqn.invars
    if callback := _raising_callback(eqn):
        return _as_checks(eqn, callback), eqn.invars
    return (callee(eqn), eqn.invars) if is_a(eqn, Kind.ANY_CALL) and _occurs_in_equation(eqn) else None


def _only_checks(graph: Graph, var: Var) -> bool:
    """Whether a value decides nothing but whether an error is raised, and which."""

    def is_a_check(user: JaxprEqn) -> bool:
        if user.primitive.name == "convert_element_type":
            return _only_checks(graph, user.outvars[0])
        return user.primitive is check_p and user.invars[0] is not var

    return not graph.is_returned(var) and all(map(is_a_check, graph.users(var)))


def _is_a_solvers(unvmap: JaxprEqn, is_in_solver: bool) -> bool:
    """Whether a solver library called for a reduction itself.

    In the rule of a custom derivative JAX replaces every traceback. Then only the loop round it tells.
    """
    files = (PurePath(frame.file_name).as_posix() for frame in compat.user_frames(unvmap.source_info.traceback))
    if not next(files, "").endswith(_UNVMAP):
        return is_in_solver
    caller = next((file for file in files if not file.endswith(_UNVMAP)), "")
    return any(module in caller for module in _SOLVERS)
