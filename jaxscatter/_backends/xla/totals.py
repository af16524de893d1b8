"""Holds a body's arrays already summed over the elements, where only their sum is wanted.

The gradient of a shared array is, for each element, as large as that array: an outer product for a dense layer, and
zeros with a few updates for a look-up. `jax.vmap` never makes these, since it is transposed after it is batched. Here
the operation that would make one takes all elements at once, and the linear operations after it work on the sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxscatter._analysis.table import Kind, Linearity, is_a, traits
from jaxscatter._backends.xla import flow
from jaxscatter._backends.xla.adding import Updates
from jaxscatter._backends.xla.flow import Axes, LoopFlow, Variation
from jaxscatter._backends.xla.grids import GridMaps
from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import widened
from jaxscatter._core.program import abstract

# An array of up to this many items is summed where the body gives it. To sum its terms one by one would save nothing.
FEW_ITEMS = 16


class Total(NamedTuple):
    """The sum of a variable over the active elements, in its widened type."""

    array: Array


def is_float(atom: Any) -> bool:
    """Whether a variable is real or complex."""
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


class TotalsPlan:
    """Which variables of a flat jaxpr are held as totals.

    Args:
        arguments: the axes along which each argument differs.
        given: which arguments come as totals.
        wanted: of which results only the total is wanted.
    """

    def __init__(
        self,
        grid: GridMaps,
        body: ClosedJaxpr,
        arguments: Sequence[Axes],
        given: Sequence[bool],
        wanted: Sequence[bool],
    ) -> None:
        self.grid = grid
        self.variation = Variation(body, arguments, grid.axes)
        self.cases = flow.Cases()  # The values that branches have given so far.
        self._zeros = flow.zeros(body)
        self._needed: set[Any] = set()  # The variables of which a total would not do.
        self._need(jaxprs.omit(body.jaxpr.outvars, wanted))
        for eqn in reversed(body.jaxpr.eqns):
            passed = self._passed(eqn)
            self._need([atom for place, atom in enumerate(eqn.invars) if place not in passed])
        self._totals = set(jaxprs.pick(body.jaxpr.invars, given))
        for eqn in body.jaxpr.eqns:
            if self._is_worth_summing(eqn):
                self._totals.update(jaxprs.pick(eqn.outvars, self._summable(eqn)))

    def is_total(self, atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in self._totals

    def _varies(self, atom: Any) -> bool:
        return bool(self.variation.of(atom) & self.grid.summed)

    def _need(self, atoms: Sequence[Any]) -> None:
        self._needed.update(atom for atom in atoms if not isinstance(atom, Literal))

    def _summable(self, eqn: JaxprEqn) -> list[bool]:
        """Which results of an equation could be totals, going by what reads them and by how they are made."""
        free = [var not in self._needed and self._varies(var) and is_float(var) for var in eqn.outvars]
        if eqn.effects or not any(free):
            return [False] * len(free)
        if not flow.is_control(eqn):
            has_rule = bool(self._linear_places(eqn)) or self._spreads(eqn)
            return [all(free) and has_rule] * len(free)
        large = [flow.exceeds(flow.size_of(var), FEW_ITEMS) for var in eqn.outvars]
        free = [is_free and is_large for is_free, is_large in zip(free, large, strict=True)]
        if eqn.primitive.name == "cond":
            return free
        loop = LoopFlow.of(eqn)
        return [is_free and (part >= loop.carried or loop.only_adds_to(part)) for part, is_free in enumerate(free)]

    def _passed(self, eqn: JaxprEqn) -> Sequence[int]:
        """The places of the operands whose totals are enough for an equation."""
        summable = self._summable(eqn)
        name = eqn.primitive.name
        if not any(summable) or name == "cond":
            return ()
        if flow.is_control(eqn):
            loop = LoopFlow.of(eqn)
            return [loop.skipped + loop.first + part for part in range(loop.carried) if summable[part]]
        if places := self._linear_places(eqn):
            return places
        return (0,) if name == "scatter-add" else ()

    def _linear_places(self, eqn: JaxprEqn) -> Sequence[int]:
        """The operands in which an equation is linear, if the elements share all the others."""
        linearity = traits(eqn).linearity
        places = [place for place, atom in enumerate(eqn.invars) if is_float(atom)]
        varying = [place for place, atom in enumerate(eqn.invars) if self._varies(atom)]
        if not set(varying) <= set(places):
            return ()
        if linearity is Linearity.LINEAR:
            return places
        is_one_factor = linearity is Linearity.BILINEAR and len(varying) == 1
        return varying if is_one_factor or (linearity is Linearity.IN_FIRST and varying == [0]) else ()

    def _spreads(self, eqn: JaxprEqn) -> bool:
        """Whether an `Adder` can take an equation for all elements at once, though it is not linear."""
        name = eqn.primitive.name
        if name == "dynamic_update_slice":
            return flow.is_zero(eqn.invars[0], self._zeros)
        return name == "scatter-add" or (is_a(eqn, Kind.PRODUCT) and all(map(is_float, eqn.invars)))

    def _is_worth_summing(self, eqn: JaxprEqn) -> bool:
        """Whether an equation reads a total, or makes a large array. Other terms may cancel, so they are left alone."""
        if not any(self._summable(eqn)):
            return False
        if flow.is_control(eqn) or any(map(self.is_total, eqn.invars)):
            return True
        size = sum(flow.size_of(var) for var in eqn.outvars)
        read = sum(flow.size_of(atom) for atom in eqn.invars if self._varies(atom))
        return flow.exceeds(size, FEW_ITEMS) and (flow.exceeds(size, read) or not self._linear_places(eqn))

    def total(self, atom: Any, value: Any, active: Array) -> Total:
        """The total of a value, which may be one already."""
        if isinstance(value, Total):
            return value
        dtype = widened(atom.aval.dtype)
        if flow.is_zero(atom, self._zeros):
            return Total(jnp.zeros(atom.aval.shape, dtype))
        if self._varies(atom):
            return Total(self.grid.adder.total(self._addends(value, active)))
        count = self.grid.addends(active).sum()
        return Total(jnp.where(count > 0, count.astype(dtype) * jnp.asarray(value, dtype), 0))

    def _addends(self, value: Any, active: Array) -> Array:
        """The values of all elements. That of one which is not active may be NaN, and becomes zero."""
        return self.grid.addends(jnp.where(active, value, 0))

    def apply(self, eqn: JaxprEqn, args: Sequence[Any], active: Array) -> list[Total]:
        """The totals of an equation's results. It is no loop or branch."""
        if places := self._linear_places(eqn):
            return self._linear(eqn, args, places, active)
        if is_a(eqn, Kind.PRODUCT):
            return [Total(self._contraction(eqn, args, active))]
        table = self.total(eqn.invars[0], args[0], active).array
        indices, values, numbers, mode = as_updates(eqn, args)
        numbers = numbers._replace(
            update_window_dims=_shifted(numbers.update_window_dims),
            scatter_indices_batching_dims=_shifted(numbers.scatter_indices_batching_dims),
        )
        updates = Updates(
            indices=self.grid.addends(indices),
            values=self._addends(values, active),
            numbers=numbers,
            mode=mode,
        )
        return [Total(self.grid.adder.scatter(table, updates))]

    def _linear(self, eqn: JaxprEqn, args: Sequence[Any], places: Sequence[int], active: Array) -> list[Total]:
        operands = list(args)
        for place, atom in enumerate(eqn.invars):
            if place in places:
                operands[place] = self.total(atom, args[place], active).array
            elif is_float(atom):
                operands[place] = jnp.asarray(args[place], widened(abstract(atom.aval).dtype))
        results = jaxprs.rebind(_widened(eqn), operands)
        if traits(eqn).linearity is not Linearity.LINEAR:  # A factor of NaN must not show if no element came this way.
            is_reached = self.grid.addends(active).any()
            results = [jnp.where(is_reached, x, 0) for x in results]
        return list(map(Total, results))

    def _contraction(self, eqn: JaxprEqn, args: Sequence[Any], active: Array) -> Array:
        dtype = widened(abstract(eqn.outvars[0].aval).dtype)
        left, right = (self._addends(x, active).astype(dtype) for x in args)
        if eqn.primitive.name != "dot_general":
            return self.grid.adder.bilinear(lambda *pair: jaxprs.rebind(_widened(eqn), pair)[0], left, right)
        (left_sums, right_sums), (left_batch, right_batch) = eqn.params["dimension_numbers"]
        contracted = ((0, *_shifted(left_sums)), (0, *_shifted(right_sums)))
        batch = (_shifted(left_batch), _shifted(right_batch))
        return self.grid.adder.contract(left, right, (contracted, batch), eqn.params["precision"])


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _widened(eqn: JaxprEqn) -> JaxprEqn:
    """The equation with a result of the type that totals have."""
    names = [name for name in ("new_dtype", "out_dtype", "preferred_element_type") if eqn.params.get(name) is not None]
    return eqn.replace(params={**eqn.params, **{name: widened(eqn.params[name]) for name in names}})


def as_updates(eqn: JaxprEqn, args: Sequence[Any]) -> Updates:
    """What one element adds by a `scatter-add`, or by a `dynamic_update_slice` of zeros."""
    if eqn.primitive.name == "scatter-add":
        _, indices, values = args
        return Updates(indices=indices, values=values, numbers=eqn.params["dimension_numbers"], mode=eqn.params["mode"])
    _, values, *starts = args
    axes = tuple(range(len(starts)))
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=axes, inserted_window_dims=(), scatter_dims_to_operand_dims=axes
    )
    return Updates(indices=jnp.stack(starts), values=values, numbers=numbers, mode=lax.GatherScatterMode.CLIP)
