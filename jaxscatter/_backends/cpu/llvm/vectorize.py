"""Translates scalar code to LLVM, for several lanes at once.

A value that is the same in every lane stays a scalar. Where lanes disagree on a branch or a loop, the code runs for as
long as any of them needs it, and a mask keeps the others' values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxscatter._backends.cpu.llvm import half_precision, memory
from jaxscatter._backends.cpu.llvm.builder import CpuKernel
from jaxscatter._backends.cpu.llvm.pointers import Pointer, Variable
from jaxscatter._backends.cpu.llvm.values import Integer, Value
from jaxscatter._core.dtypes import INT64
from jaxscatter._scalarize.ir import Node, Scope, Slot
from jaxscatter._scalarize.passes import WRITES

# A branch of fewer operations runs without a test of whether any lane takes it, which would often be mispredicted.
_SHORT_BRANCH = 24


class LaneWrite(NamedTuple):
    """Values for an output, of which lane `l` writes its own to `base + l * step + offset` unless it is masked."""

    output: int
    combines: bool
    base: Value
    step: Integer
    offsets: tuple[int, ...]
    values: Sequence[Value]
    mask: Value | None


class _Array(NamedTuple):
    """An array of each lane's own, with the lanes of an item side by side, and the mask under which it was made."""

    pointer: Pointer
    mask: Value | None


class Vectorizer:
    """Runs the functions of an element on the buffers of one kernel."""

    def __init__(
        self, kernel: CpuKernel, buffers: Sequence[Pointer], write: Callable[[LaneWrite], None] | None = None
    ) -> None:
        self._write = write
        self._slots: dict[tuple[Slot, int], Pointer] = {}
        self._kernel = kernel
        self._buffers = buffers
        self._sizes: dict[Node, Value] = {}
        self._values: dict[Node, Any] = {}
        self._varying: set[Any] = set()
        self._lanes = 1

    def __call__(self, function: Scope, args: Sequence[Any], lanes: int = 1) -> list[Value]:
        args = [self._kernel.value(x, node.dtype) for x, node in zip(args, function.parameters, strict=True)]
        self._values = {}
        self._lanes = lanes
        self._mark_varying(function, [node for node, x in zip(function.parameters, args, strict=True) if x.lanes > 1])
        return self._scope(function, args, None)

    def _mark_varying(self, scope: Scope, parameters: Sequence[Node]) -> None:
        """Finds all that differs between the lanes, if these parameters do."""
        self._varying = set(parameters)
        # A loop carries what varies back to its start, so marking repeats until it finds nothing new.
        while self._lanes > 1:
            marked = len(self._varying)
            self._find_varying(scope)
            if len(self._varying) == marked:
                break

    def _find_varying(self, scope: Scope) -> None:
        """Marks what can differ between lanes. The results of a branch or a loop are marked as (node, number)."""
        for node in scope.nodes:
            for inner in node.scopes:
                self._find_varying(inner)
            if node.op == "if":
                self._mark_branch(node)
            elif node.op == "while":
                self._mark_loop(node)
            elif self._varies(node):
                self._varying.add(node)

    def _mark_branch(self, node: Node) -> None:
        (test,) = node.args
        then, other = node.scopes
        for number, results in enumerate(zip(then.results, other.results, strict=True)):
            if not self._varying.isdisjoint((test, *results)):
                self._varying.add((node, number))

    def _mark_loop(self, node: Node) -> None:
        (body,) = node.scopes
        test = body.parameters[0]
        for number, parameter in enumerate(body.parameters):
            if not self._varying.isdisjoint((test, node.args[number], body.results[number])):
                self._varying.add(parameter)
                self._varying.add((node, number))

    def _varies(self, node: Node) -> bool:
        """Whether a node that has no scopes can differ between lanes."""
        if node.op == "scratch":
            return True
        if node.op == "output":
            return False
        if node.op == "load":
            _, step = node.args
            if not step.known or step.detail != 0:
                return True
        if node.op == "item" and (node.args[0], node.detail) in self._varying:
            return True
        return not self._varying.isdisjoint(node.args)

    def _get(self, node: Node) -> Any:
        return self._kernel.value(node.detail) if node.known else self._values[node]

    def _scope(self, scope: Scope, args: Sequence[Value], mask: Value | None) -> list[Value]:
        self._values.update(zip(scope.parameters, args, strict=True))
        for node in scope.nodes:
            self._values[node] = self._node(node, [self._get(arg) for arg in node.args], mask)
        return [self._get(node) for node in scope.results]

    def _node(self, node: Node, args: list[Any], mask: Value | None) -> Any:
        kernel = self._kernel
        lanes = self._lanes
        match node.op:
            case "size":
                if node not in self._sizes:
                    self._sizes[node] = kernel.size(node.detail)
                return self._sizes[node].convert(node.dtype)
            case "convert":
                return half_precision.convert(args[0], node.dtype)
            case "bitcast":
                return args[0].bitcast(node.dtype)
            case "item":
                return args[0][node.detail]
            case "load":
                base, step = args
                if node.args[1].known:
                    step = int(node.args[1].detail)
                return memory.load(self._buffers[node.detail.buffer], base, step, node.detail.offsets, lanes)
            case "scratch":
                key = (node.detail, lanes)
                if key not in self._slots:
                    self._slots[key] = kernel.stack(node.detail.length * lanes, node.dtype)
                return _Array(self._slots[key], mask)
            case "output":
                return args
            case "put" | "deposit":
                return self._written(node, args, mask)
            case "fetch":
                return self._fetch(args[0], args[1], node.detail)
            case "if":
                return self._branch(node, args[0], mask)
            case "while":
                return self._loop(node, args, mask)
        return kernel.apply(node.op, *args)

    def _fetch(self, array: _Array, base: Value, offset: int) -> Value:
        start = base.convert(INT64) * self._lanes
        return memory.load(array.pointer, start, step=1, offsets=[offset * self._lanes], lanes=self._lanes)[0]

    def _put(
        self, array: _Array, base: Value, offsets: Sequence[int], values: Sequence[Value], mask: Value | None
    ) -> None:
        lanes = self._lanes
        for offset, value in zip(offsets, values, strict=True):
            # A lane that was switched off when the array was made never reads it.
            if mask is not None and mask is not array.mask:
                value = mask.select(value, self._fetch(array, base, offset))
            start = (base.convert(INT64) + offset) * lanes
            if base.lanes == 1:
                array.pointer[start] = value.widen(lanes)
            else:
                memory.store(array.pointer, start, step=1, offsets=[0], values=[value], lanes=lanes)

    def _written(self, node: Node, args: list[Any], mask: Value | None) -> None:
        """Builds a `put` or a `deposit`."""
        place, _, enabled, *_ = node.args
        target, base, is_enabled, *values = args
        if not enabled.known:
            mask = _within(mask, is_enabled)
        if place.op == "scratch":
            self._put(target, base, node.detail.offsets, values, mask)
            return
        assert self._write is not None
        start, step = target
        write = LaneWrite(
            output=place.detail.buffer,
            combines=node.op == "deposit",
            base=start + base.convert(INT64),
            step=int(place.args[1].detail) if place.args[1].known else step,
            offsets=node.detail.offsets,
            values=values,
            mask=mask,
        )
        self._write(write)

    def _variables(self, node: Node, initial: Sequence[Any]) -> list[Variable]:
        """A variable for each result of a branch or a loop."""
        variables = []
        for number, value in enumerate(initial):
            lanes = self._lanes if (node, number) in self._varying else 1
            variables.append(Variable(self._kernel, value, lanes))
        return variables

    def _branch(self, node: Node, test: Value, mask: Value | None) -> list[Value]:
        kernel = self._kernel
        then, other = node.scopes
        if _is_short(then) and _is_short(other):
            if_true = self._scope(then, [], mask)
            if_false = self._scope(other, [], mask)
            return [test.select(x, y) for x, y in zip(if_true, if_false, strict=True)]
        results = self._variables(node, [x.dtype.type(0) for x in then.results])
        for scope, taken in ((then, test), (other, ~test)):
            active = _within(mask, taken)
            runs = kernel.value(np.True_) if _is_short(scope) else active.any()
            with kernel.when(runs):
                values = self._scope(scope, [], active)
                for result, value in zip(results, values, strict=True):
                    if scope is other:
                        value = taken.select(value, result.get())
                    result.set(value)
        return [result.get() for result in results]

    def _loop(self, node: Node, initial: Sequence[Value], mask: Value | None) -> list[Value]:
        (body,) = node.scopes
        carry = self._variables(node, initial)
        diverges = (node, 0) in self._varying

        def unfinished() -> Value:
            test = carry[0].get()
            if diverges:
                test = _within(mask, test)
            return test.any()

        with self._kernel.repeat(unfinished):
            if any(inner.op in ("load", *WRITES) for inner in body.nodes):
                self._kernel.hide_loop()
            old = [variable.get() for variable in carry]
            running = old[0]
            active = _within(mask, running) if diverges else mask
            new = self._scope(body, old, active)
            for variable, x, y in zip(carry, new, old, strict=True):
                variable.set(running.select(x, y) if diverges else x)
        return [variable.get() for variable in carry]


def _within(mask: Value | None, test: Value) -> Value:
    return test if mask is None else mask & test


def _is_short(scope: Scope) -> bool:
    return len(scope.nodes) < _SHORT_BRANCH and not any(node.scopes or node.op in WRITES for node in scope.nodes)
