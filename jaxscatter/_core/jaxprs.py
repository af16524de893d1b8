"""Tracing, walking and pruning the jaxprs of bodies."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.interpreters import partial_eval as pe
from jax.interpreters import xla

from jaxscatter._core import compat, prng
from jaxscatter._core.program import Program, Shape, abstract

T = TypeVar("T")

# Bounded, so that a process which traces new functions for ever does not grow.
cached = functools.lru_cache(maxsize=512)

# For a function whose first argument is a body: its entries go when the body does, and with them what it closed over.
per_body = compat.weak_cache

# `functools.partial`, but equal arguments give the same function, so that caches which go by its identity find it.
partial: Callable[..., Callable[..., Any]] = cached(functools.partial)

# Starts the name of a scope round work that is left to JAX. The rest of the name is a `Declined`.
_STOCK_SCOPE = "jaxscatter."


class Declined(NamedTuple):
    """A call of `vmap` or `fuse` that is plain JAX throughout."""

    name: str
    reason: str

    def scope(self) -> Any:
        """A context that marks its operations, so that `explain` finds this record in any jaxpr that has them."""
        return jax.named_scope(_STOCK_SCOPE + json.dumps(self))

    @classmethod
    def of_scope(cls, scope: str) -> Declined | None:
        return cls(*json.loads(scope.removeprefix(_STOCK_SCOPE))) if scope.startswith(f'{_STOCK_SCOPE}["') else None


class Defined(core.Primitive):
    """A primitive of ours. It carries its meaning in plain JAX, so whoever meets it in a body need not know it.

    `definition` takes the operands and the parameters, and returns a list.
    """

    multiple_results = True

    def __init__(self, name: str, definition: Callable[..., Sequence[jax.Array]]) -> None:
        super().__init__(name)
        self.definition = definition
        self.def_impl(functools.partial(xla.apply_primitive, self))


def pick(items: Iterable[T], keep: Iterable[bool]) -> tuple[T, ...]:
    return tuple(itertools.compress(items, keep))


def omit(items: Iterable[T], drop: Iterable[bool]) -> tuple[T, ...]:
    return pick(items, (not flag for flag in drop))


def merge(which: Iterable[bool], chosen: Iterable[Any], others: Iterable[Any]) -> tuple[Any, ...]:
    """The inverse of `pick` and `omit`."""
    first = iter(chosen)
    second = iter(others)
    return tuple(next(first if flag else second) for flag in which)


def split(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Consecutive groups of these lengths, and then the rest."""
    stream = iter(items)
    groups = [list(itertools.islice(stream, count)) for count in counts]
    return [*groups, list(stream)]


def trace(function: Callable[..., Any], types: Iterable[Any]) -> ClosedJaxpr:
    """The jaxpr of one element's work, for arguments with these shapes and dtypes."""
    with compat.one_device():
        return jax.make_jaxpr(function)(*map(abstract, types))


@contextlib.contextmanager
def explicit_types() -> Iterator[None]:
    """For tracing equations again. Their types are settled, whatever the settings were that they were traced under."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@cached
def trace_scalars(function: Callable[..., Any], *dtypes: Any) -> ClosedJaxpr:
    """Traces one of our own scalar functions, once. The user's settings of JAX do not apply to it."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return trace(function, [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes])


def run(body: ClosedJaxpr, *args: Any) -> list[Any]:
    return core.jaxpr_as_fun(body)(*args)


@per_body
def prune(body: ClosedJaxpr, wanted: tuple[bool, ...]) -> tuple[ClosedJaxpr, tuple[bool, ...]]:
    """The body that gives only the wanted results, and which of the arguments it still takes."""
    jaxpr, constants, used = pe.dce_jaxpr_consts(body.jaxpr, list(wanted))
    if all(wanted) and all(used) and jaxpr.eqns == body.jaxpr.eqns:
        return body, tuple(used)
    return ClosedJaxpr(jaxpr, pick(body.consts, constants)), tuple(used)


def with_own_constants(value: Any) -> Any:
    """A jaxpr with copies of the NumPy arrays that it and its inner jaxprs hold, which their owner may yet change."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Program):
        return value.replace(body=with_own_constants(value.body))
    if type(value) is tuple:
        return tuple(map(with_own_constants, value))
    if not isinstance(value, core.Jaxpr | ClosedJaxpr):
        return value
    body = compat.closed(value)

    def own(atom: Any) -> Any:
        return core.Literal(with_own_constants(atom.val), atom.aval) if isinstance(atom, core.Literal) else atom

    eqns = []
    for eqn in body.eqns:
        params = {name: with_own_constants(x) for name, x in eqn.params.items()}
        eqns.append(eqn.replace(invars=list(map(own, eqn.invars)), params=params))
    jaxpr = body.jaxpr.replace(eqns=eqns, outvars=list(map(own, body.jaxpr.outvars)))
    return ClosedJaxpr(jaxpr, list(map(with_own_constants, body.consts))) if body is value else jaxpr


def run_part(body: ClosedJaxpr, wanted: Iterable[bool], *args: Any) -> list[Any]:
    """Computes only the wanted results. An argument that they do not need may be None."""
    part, reads = prune(body, tuple(wanted))
    return run(part, *pick(args, reads))


def aval_of(atom: Any) -> Any:
    """The type of a variable or a literal that is known to be an array."""
    return atom.aval


def shape_of(atom: Any) -> Shape:
    """The shape of a variable or a literal. What is no array has that of a scalar."""
    return getattr(atom.aval, "shape", ())


def variables(atoms: Iterable[Any]) -> dict[Var, None]:
    """The variables among some atoms, as a set that keeps its order."""
    return dict.fromkeys(atom for atom in atoms if not isinstance(atom, core.Literal))


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Every equation, those of nested jaxprs included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from equations(inner)


def inner_jaxprs(eqn: JaxprEqn) -> list[Any]:
    """The jaxprs that an equation runs, also those that are not plainly among its parameters."""
    inner = list(core.jaxprs_in_params(eqn.params))
    inner += [value.body for value in eqn.params.values() if isinstance(value, Program)]
    if function := compat.expansion(eqn):
        inner.append(expand(eqn, function))
    if eqn.primitive.name == "custom_linear_solve":
        inner.append(eqn.params["jaxprs"].solve)
    return inner


def definition(eqn: JaxprEqn) -> Callable[..., Sequence[jax.Array]] | None:
    """A function of an equation's operands and parameters that computes it by plainer primitives."""
    name = eqn.primitive.name
    if name == "while" and eqn.params["cond_jaxpr"].out_avals[0].shape:
        return _loop_with_many_tests
    if name == "cond" and eqn.params.get("branches_platforms"):
        return _portable_branch
    if name == "custom_linear_solve":
        return _linear_solve
    if isinstance(eqn.primitive, Defined):
        return eqn.primitive.definition
    return compat.expansion(eqn)


def _loop_with_many_tests(
    *args: jax.Array, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[jax.Array]:
    """Runs what vmap makes of a loop: it goes on while any test holds, and the leading axes have a test each."""
    of_test, of_body, initial = split(args, cond_nconsts, body_nconsts)
    return while_any(
        lambda state: run(cond_jaxpr, *of_test, *state)[0], lambda state: run(body_jaxpr, *of_body, *state), initial
    )


def while_any(test: Callable[..., Any], body: Callable[..., Any], initial: list[jax.Array]) -> list[jax.Array]:
    """`lax.while_loop` on a list of arrays, whose leading axes may have a test each."""
    if jax.eval_shape(test, initial).size == 1:
        return jax.lax.while_loop(lambda state: jnp.reshape(test(state), ()), body, initial)

    def tested(state: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        return test(state), state

    def step(carry: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
        tests, state = carry

        def where_going_on(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(tests, range(tests.ndim, old.ndim)), new, old)

        return tested(list(map(where_going_on, body(state), state)))

    _, final = jax.lax.while_loop(lambda carry: carry[0].any(), step, tested(initial))
    return final


def _portable_branch(index: jax.Array, *args: jax.Array, branches: Any, branches_platforms: Any) -> list[jax.Array]:
    """Runs one branch of `platform_dependent`. They mean the same, and the default seldom calls a library."""
    defaults = [names is None for names in branches_platforms]
    ours = [names is not None and not {"cpu", "cuda"}.isdisjoint(names) for names in branches_platforms]
    preferred = [*pick(branches, defaults), *pick(branches, ours), *branches]
    return run(preferred[0], *args)


def _linear_solve(*args: jax.Array, const_lengths: Any, jaxprs: Any) -> list[jax.Array]:
    _, _, constants, _, right_side = split(args, *const_lengths)
    return run(jaxprs.solve, *constants, *right_side)


def expand(eqn: JaxprEqn, function: Callable[..., Any]) -> ClosedJaxpr:
    """The jaxpr of a function that defines an equation."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return trace(lambda *args: function(*args, **eqn.params), [var.aval for var in eqn.invars])


def interpret(body: Any, args: Sequence[Any], constant: Callable[..., Any], apply: Callable[..., Any]) -> list[Any]:
    """Runs a jaxpr on values of any kind: `constant(value, aval)` makes one, `apply(eqn, values)` gives a list."""
    body = compat.closed(body)
    jaxpr = body.jaxpr
    values = dict(zip(jaxpr.invars, args, strict=True))
    values |= {var: constant(value, var.aval) for var, value in zip(jaxpr.constvars, body.consts, strict=True)}

    def read(atom: Any) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, [read(atom) for atom in eqn.invars]), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def has_foreign(eqn: JaxprEqn) -> bool:
    """Whether an equation is or calls another library's high-level primitive, which only JAX can differentiate."""
    return compat.is_foreign(eqn) or any(map(_holds_foreign, core.jaxprs_in_params(eqn.params)))


@per_body
def _holds_foreign(jaxpr: Any) -> bool:
    return any(map(has_foreign, jaxpr.eqns))


def takes_keys(eqn: JaxprEqn) -> bool:
    return any(prng.is_key(getattr(var.aval, "dtype", None)) for var in eqn.invars)


def rebind(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    """Applies an equation to other operands."""
    with jax.threefry_partitionable(compat.is_partitionable(eqn)) if takes_keys(eqn) else contextlib.nullcontext():
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]
