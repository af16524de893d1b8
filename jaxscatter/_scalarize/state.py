"""The arrays that leave a branch or go round a loop. Small ones travel as scalars, and large ones stay in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxscatter._scalarize import arrays, loops, storage
from jaxscatter._scalarize.arrays import AnyValue, Edited, Stream, Table, Value
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder, Node
from jaxscatter._scalarize.storage import Scratch


class Collected:
    """An array that is filled from inside a scope, whole or a row at a time. Sums stay sums, and need no memory."""

    def __init__(self, builder: Builder, aval: Any, var: Any = None) -> None:
        self._builder = builder
        self._home = storage.home_of(builder, var, is_read=False)
        self._scratch = self._home or Scratch(builder, aval.shape, aval.dtype)
        self._needs_zeros = False

    def _placed(self, stream: Stream, leading: Sequence[Index]) -> Stream:
        return arrays.mapped(stream, lambda item: item._replace(position=(*leading, *item.position)))

    def put(self, x: Value, *leading: Index) -> None:
        """Stores the part of the array at these leading indices."""
        self._placed(loops.stream(self._builder, x), leading)(self._scratch.put)

    def receive(self, x: AnyValue, *leading: Index) -> None:
        """Like `put`, for a part that may be a sum."""
        scratch = self._scratch
        x = storage.settled(self._builder, x)
        edited = arrays.as_edited(x, scratch.dtype)
        is_sum = edited.only_adds and (edited.base is None or bool(edited.edits))
        if self._home or not is_sum or arrays.is_small(scratch.shape):
            self.put(storage.resolved(self._builder, x), *leading)
            return
        self._needs_zeros = True
        if not leading:
            storage.add_to(self._builder, scratch, edited)
            return
        dense = [] if edited.base is None else [loops.adding(self._builder, edited.base)]
        for edit in (*dense, *edited.edits):
            self._placed(edit.stream, leading)(scratch.add)

    def initialise(self) -> None:
        """Builds what must come before the scope, once that is built."""
        if self._needs_zeros:
            self._scratch.clear()

    def value(self) -> AnyValue:
        scratch = self._scratch
        if scratch.was_put or not self._needs_zeros:
            return scratch.table()
        return Edited(shape=scratch.shape, dtype=scratch.dtype, base=None, edits=(scratch.as_edit(),))


class State:
    """The state of a loop.

    A large array is changed in place where an iteration only edits it. If the loop only adds to it, what the loop added
    leaves as one more edit, which can still be sent to an output.

    Args:
        results: the loop's variables for the final state.
        fixed: for each array, whether the loop is known to hand it on unchanged.
        tested: for each array, whether the loop's test reads it.
    """

    def __init__(
        self,
        builder: Builder,
        initial: Sequence[AnyValue],
        avals: Sequence[Any],
        results: Sequence[Any],
        *,
        fixed: Sequence[bool],
        tested: Sequence[bool],
    ) -> None:
        self._builder = builder
        self._avals = avals
        initial = list(map(self._rounded, initial))
        self.initial = list(initial)
        self._small = [number for number, aval in enumerate(avals) if not arrays.is_large(aval.shape)]
        self._memory: dict[int, Scratch] = {}
        self._entered: dict[int, Table] = {}
        for number, aval in enumerate(avals):
            if number in self._small:
                self.initial[number] = arrays.held(storage.resolved(builder, initial[number]))
            elif fixed[number] or tested[number]:
                self.initial[number] = storage.for_loop(builder, initial[number])
            if number not in self._small and not fixed[number]:
                home = storage.home_of(builder, results[number], is_read=True)
                self._memory[number] = home or Scratch(builder, aval.shape, aval.dtype)
                self._memory[number].was_read = tested[number] or arrays.is_small(aval.shape)

    def _rounded(self, x: AnyValue) -> AnyValue:
        """A small sum of half precision is rounded in every iteration, as it is where it is held."""
        is_sum_of_half = isinstance(x, Edited) and x.half is not None and any(edit.adds for edit in x.edits)
        return storage.resolved(self._builder, x) if is_sum_of_half and arrays.is_small(x.shape) else x

    def scalars(self, values: Sequence[AnyValue]) -> list[Node]:
        """What the loop carries of a state."""
        return arrays.flatten(storage.resolved(self._builder, values[number]) for number in self._small)

    def _with_scalars(self, carry: Sequence[Node]) -> list[AnyValue]:
        values = list(self.initial)
        small = arrays.unflatten(carry, [self._avals[number] for number in self._small])
        for number, x in zip(self._small, small, strict=True):
            values[number] = x
        return values

    def enter(self, carry: Sequence[Node]) -> list[AnyValue]:
        """The state at the start of an iteration, or at its end once `advance` has stored it."""
        values = self._with_scalars(carry)
        for number, scratch in self._memory.items():
            self._entered[number] = scratch.table(is_state=True)
            values[number] = Edited(shape=scratch.shape, dtype=scratch.dtype, base=self._entered[number])
        return values

    def advance(self, values: Sequence[AnyValue]) -> list[Node]:
        """Stores the state at the end of an iteration, and gives what the loop carries of it."""
        builder = self._builder
        values = list(map(self._rounded, values))
        carry = self.scalars(values)
        new = {number: arrays.as_edited(values[number], scratch.dtype) for number, scratch in self._memory.items()}
        edited = [number for number in new if new[number].base is self._entered[number]]
        changing = {self._memory[number] for number in edited if new[number].edits}
        in_place = [number for number in edited if all(changing.isdisjoint(x.states) for x in new[number].edits)]
        # The others may read any of the old state, so each is computed before any is overwritten.
        copies = {number: self._apart(x) for number, x in new.items() if number not in in_place}
        for number in in_place:
            self._memory[number].edit(new[number].edits)
        for number, x in copies.items():
            self._memory[number].assign(x)
        arrays.check_operations(builder.count)
        return carry

    def _apart(self, x: Edited) -> AnyValue:
        """An array in a form that does not read the state."""
        reads_state = x.base is not None and not arrays.states_of(x.base).isdisjoint(self._memory.values())
        return storage.copied(self._builder, x, x.dtype) if reads_state or x.edits else x

    def _only_adds(self, number: int) -> bool:
        return not (self._memory[number].was_read or self._memory[number].was_put)

    def initialise(self) -> None:
        """Builds what must come before the loop, once its iteration is built."""
        for number, scratch in self._memory.items():
            if self._only_adds(number):
                scratch.clear()
            else:
                scratch.assign(self.initial[number])

    def final(self, carry: Sequence[Node]) -> list[AnyValue]:
        """The state after the loop."""
        values = self._with_scalars(carry)
        for number, scratch in self._memory.items():
            if not self._only_adds(number):
                values[number] = scratch.table()
            elif scratch.was_added_to:
                values[number] = arrays.as_edited(self.initial[number], scratch.dtype).then(scratch.as_edit())
        return values
