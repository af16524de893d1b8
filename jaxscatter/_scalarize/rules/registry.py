"""Enters in each primitive's record the rule that builds its scalar code, and applies it.

A rule accounts for every parameter of its primitive: it takes it as a keyword, or lists it as ignored, or lists it
with a test of the values that are harmless. Any other parameter is refused, since a newer JAX may have added it to
change the result.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxscatter._analysis.table import TABLE, Kind, Lacks, is_a, traits
from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import HALF_TYPES
from jaxscatter._scalarize import arrays, multiply_adds, random_keys, storage
from jaxscatter._scalarize.arrays import AnyValue, Edited, Value
from jaxscatter._scalarize.ir import Builder
from jaxscatter._scalarize.scalars import Scalar, Unsupported

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(slots=True)
class Context:
    """What a rule gets besides its operands and parameters.

    Attributes:
        builder: takes the scalar code.
        eqn: the equation that is being built.
        translate: (builder, jaxpr, operands) -> results. It is handed in because it calls the rules in turn.
    """

    builder: Builder
    eqn: JaxprEqn
    translate: Callable[[Builder, Any, Sequence[AnyValue]], list[AnyValue]]

    @property
    def in_avals(self) -> list[Any]:
        return [random_keys.scalar_type(var.aval) for var in self.eqn.invars]

    @property
    def out_avals(self) -> list[Any]:
        return [random_keys.scalar_type(var.aval) for var in self.eqn.outvars]

    @property
    def out_aval(self) -> Any:
        """The type of the only result."""
        (var,) = self.eqn.outvars
        return random_keys.scalar_type(var.aval)

    def inline(self, body: Any, operands: Sequence[AnyValue]) -> list[AnyValue]:
        """Builds a jaxpr."""
        return self.translate(self.builder, body, operands)

    def inline_scalars(self, body: Any, operands: Sequence[Scalar]) -> list[Scalar]:
        """Builds a jaxpr that takes and gives scalars."""
        results = self.inline(body, [arrays.array([x]) for x in operands])
        return [arrays.only_item(storage.resolved(self.builder, result)) for result in results]

    def call(self, function: Callable[..., Array], dtypes: Sequence[np.dtype], *operands: Scalar) -> Scalar:
        """Builds a scalar JAX function of scalars with these types."""
        body = multiply_adds.fused(jaxprs.trace_scalars(function, *dtypes))
        return self.builder.once((body, *operands), lambda: self.inline_scalars(body, operands)[0])

    def expand(self, definition: Callable[..., Sequence[Array]], operands: Sequence[AnyValue]) -> list[AnyValue]:
        """Builds the equation from a JAX function of its operands and of all its parameters."""
        return self.inline(jaxprs.expand(self.eqn, definition), operands)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScalarRule:
    """How to build one primitive.

    Attributes:
        build: (context, *operands, **parameters) -> a value, or a sequence of values.
        takes: the parameters that `build` gets.
        ignores: the parameters that cannot change the result, or that the types of the results already express. A
            kernel in the persistent cache may be reused though they differ.
        checks: for a parameter that is harmless only at some values, whether a value is one of them.
        takes_edited: whether `build` takes edited arrays as they are. Otherwise their edits are made first.
        on_edits: like `build`, for operands of which some are edited. It returns None if it has no shorter way.
    """

    build: Callable[..., AnyValue | Sequence[AnyValue]]
    takes: frozenset[str]
    ignores: frozenset[str]
    checks: Mapping[str, Callable[[Any], bool]]
    takes_edited: bool
    on_edits: Callable[..., AnyValue | None] | None = None

    def keywords(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters that `build` takes. Raises `Unsupported` unless all the others are harmless."""
        taken = {}
        for name, value in params.items():
            if name in self.checks and not self.checks[name](value):
                raise Unsupported(f"the kernels do not take {name}={value}")
            if name in self.takes:
                taken[name] = value
            elif name not in self.ignores and name not in self.checks:
                raise Unsupported(f"the kernels do not know its parameter `{name}`")
        return taken


def register(
    *names: str,
    takes: Collection[str] | None = None,
    ignores: Collection[str] = (),
    checks: Mapping[str, Callable[[Any], bool]] | None = None,
    takes_edited: bool = False,
) -> Callable[[Function], Function]:
    """A decorator that makes a function the rule of these primitives. `ScalarRule` explains the keywords.

    By default the rule takes the parameters that are keyword-only in its signature.
    """

    def decorate(build: Function) -> Function:
        rule = ScalarRule(
            build=build,
            takes=frozenset(keyword_names(build) if takes is None else takes),
            ignores=frozenset(ignores),
            checks=checks or {},
            takes_edited=takes_edited,
        )
        for name in names:
            if TABLE[name].scalar_rule is not None:
                raise ValueError(f"the primitive {name} has a rule already")
            TABLE[name].scalar_rule = rule
        return build

    return decorate


def define(*names: str, **options: Any) -> Callable[[Function], Function]:
    """Like `register`, for a JAX function of a primitive's operands and parameters that returns a list of arrays."""

    def decorate(definition: Function) -> Function:
        def build(context: Context, *operands: Value, **taken: Any) -> list[AnyValue]:
            return context.expand(lambda *args, **_: definition(*args, **taken), operands)

        options.setdefault("takes", keyword_names(definition))
        register(*names, **options)(build)
        return definition

    return decorate


def on_edits(*names: str) -> Callable[[Function], Function]:
    """A decorator that makes a function the `on_edits` of these primitives' rules."""

    def decorate(function: Function) -> Function:
        for name in names:
            TABLE[name].scalar_rule = dataclasses.replace(TABLE[name].scalar_rule, on_edits=function)
        return function

    return decorate


def keyword_names(function: Callable[..., Any]) -> list[str]:
    """The names of a function's keyword-only parameters."""
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def rule_of(eqn: JaxprEqn) -> ScalarRule:
    """The rule of an equation's primitive. Raises `Unsupported`."""
    rule = traits(eqn).scalar_rule
    if isinstance(rule, Lacks):
        raise Unsupported(rule.reason)
    return rule


def _by_definition(context: Context, primitive: jaxprs.Defined, operands: Sequence[AnyValue]) -> list[AnyValue]:
    """Builds a primitive of ours. A program inside another's body still rounds half precision in its own way."""
    builder = context.builder
    outer = builder.rounds_half_types
    if "program" in context.eqn.params:
        builder.rounds_half_types = context.eqn.params["program"].rounds_as_jax
    results = context.expand(primitive.definition, operands)
    builder.rounds_half_types = outer
    return results


def _after_casts(context: Context, rule: ScalarRule, operands: Sequence[AnyValue]) -> Sequence[AnyValue]:
    """A sum that was cast to half precision is rounded when it is read. What is added to it afterwards must not be."""
    if not (rule.takes_edited or rule.on_edits) or not any(isinstance(x, Edited) and x.half for x in operands):
        return operands
    if is_a(context.eqn, Kind.ANY_CALL) or context.eqn.primitive.name == "convert_element_type":
        return operands
    return [
        x if context.builder.rounds_half_types and aval.dtype in HALF_TYPES else arrays.with_rounded_addends(x)
        for x, aval in zip(operands, context.in_avals, strict=True)
    ]


def apply(context: Context, operands: Sequence[AnyValue]) -> Sequence[AnyValue]:
    """Builds the context's equation by its rule. Raises `Unsupported`."""
    primitive = context.eqn.primitive
    if isinstance(primitive, jaxprs.Defined):
        return _by_definition(context, primitive, operands)
    rule = rule_of(context.eqn)
    keywords = rule.keywords(context.eqn.params)
    if all(0 in aval.shape for aval in context.out_avals):
        return [np.empty(aval.shape, object) for aval in context.out_avals]
    operands = _after_casts(context, rule, operands)
    if not rule.takes_edited and any(isinstance(x, Edited) for x in operands):
        result = rule.on_edits(context, *operands, **keywords) if rule.on_edits else None
        if result is not None:
            return [result]
        operands = [storage.resolved(context.builder, x) for x in operands]
    results = rule.build(context, *operands, **keywords)
    return [results] if isinstance(results, AnyValue) else results
