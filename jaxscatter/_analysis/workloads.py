"""The work for each element of an axis, in one form for a region and for a body, so that one model can price both."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import ShapeDtypeStruct
from jax.extend.core import JaxprEqn, Literal, Var

from jaxscatter._analysis import counts
from jaxscatter._analysis.graph import dependents
from jaxscatter._analysis.table import Kind, Traits, callee, is_a, traits_of
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.layout import Access, Layout
from jaxscatter._core.program import Along, Dims, Operands, Program, Shape, id_slots

# The iterations of a loop whose end is found only as it runs.
_GUESSED_ITERATIONS = 8
_KEY_BYTES = 8


@dataclasses.dataclass(eq=False, slots=True)
class Part:
    """What one element has of an array.

    Attributes:
        is_own: whether the elements have different parts. Otherwise each has all of the array.
        is_last: whether the elements lie along the array's last axis, so that neighbours lie side by side.
        density: the share of its items that may not be zero.
        sharers: how many elements have the same own part, as along an axis of the grid that the array lacks.
        is_known: whether it follows from constants alone.
    """

    shape: Shape
    itemsize: int
    is_own: bool
    is_last: bool = False
    density: float = 1
    sharers: int = 1
    is_known: bool = False

    @classmethod
    def of(cls, aval: Any, is_own: bool, shape: Shape | None = None, is_last: bool = False) -> Part:
        shape = getattr(aval, "shape", ()) if shape is None else shape
        itemsize = getattr(getattr(aval, "dtype", None), "itemsize", _KEY_BYTES)
        return cls(shape, itemsize, is_own, is_last=is_own and (is_last or math.prod(shape) == 1))

    @property
    def items(self) -> int:
        return math.prod(self.shape)


class WorkStep(NamedTuple):
    """An equation on parts. Each of its `blocks` runs so many `times`."""

    name: str
    params: Mapping[str, Any]
    operands: Sequence[Part]
    results: Sequence[Part]
    blocks: Sequence[WorkBlock] = ()
    times: float = 1

    @property
    def is_open_ended(self) -> bool:
        is_counted = self.name == "while" and counted_iterations(self.params["cond_jaxpr"])
        return self.is_a(Kind.UNBOUNDED) and not is_counted

    @property
    def traits(self) -> Traits:
        return traits_of(self.name)

    def is_a(self, kind: Kind) -> bool:
        return self.traits.kind in kind

    @property
    def subject(self) -> Part:
        """Its largest array, among the element's own if it has any."""
        parts = (*self.operands, *self.results)
        return max(parts, key=lambda part: (part.is_own, part.items), default=Part((), itemsize=4, is_own=False))

    @property
    def operations(self) -> float:
        """The simple operations of one element in a step that has no blocks, apart from its accesses at indices."""
        if not self.traits.cost or not self.results or self.is_a(Kind.LOOKUP):
            return 0
        if self.is_a(Kind.PRODUCT):
            return counts.multiplications(self.name, self.params, *(x.shape for x in (*self.operands, *self.results)))
        if self.is_a(Kind.PROGRAM):
            return self._points()
        if self.is_a(Kind.MATRIX):
            return self.subject.items * self.operands[0].shape[-1]
        return self.updates.items if self.is_a(Kind.WRITE) else self.subject.items

    def _points(self) -> int:
        """One element's points in the grid of a program, whose own lengths may be those of all elements."""
        program = self.params["program"]
        arrays = program.operands(self.operands)
        lengths = dict(enumerate(program.grid))
        specs = (*program.ids, *program.inputs, *program.outputs)
        for spec, part in zip(specs, (*arrays.ids, *arrays.inputs, *self.results), strict=True):
            pairs = zip(spec.dims, part.shape, strict=False)
            lengths |= {dim.axis: side for dim, side in pairs if isinstance(dim, Along)}
        return math.prod(lengths.values())

    @property
    def updates(self) -> Part:
        return self.operands[2 if self.is_a(Kind.SCATTER) else 1]

    @property
    def indices(self) -> tuple[int, bool]:
        """How many indices one element has in a look-up or a write, and whether they are its own."""
        if self.name in ("dynamic_slice", "dynamic_update_slice"):
            return 1, any(part.is_own for part in self.operands[1 if self.is_a(Kind.LOOKUP) else 2 :])
        return math.prod(self.operands[1].shape[:-1]), self.operands[1].is_own

    @property
    def line(self) -> int:
        """The length of the axis along which it sorts."""
        return self.operands[0].shape[self.params["dimension" if self.name == "sort" else "axis"]]


class WorkBlock(NamedTuple):
    steps: list[WorkStep]
    results: Sequence[Part]

    def all_steps(self) -> Iterator[WorkStep]:
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.all_steps()


class Workload(NamedTuple):
    """A block for each of some elements.

    Attributes:
        inputs: the parts that a kernel would load, or look up in.
        unstored: those of the inputs and results that XLA would not have in memory at all, as it fuses their
            neighbours.
    """

    elements: int
    block: WorkBlock
    inputs: Sequence[Part]
    unstored: Sequence[Part] = ()

    @property
    def is_open_ended(self) -> bool:
        """Whether it has a loop that may run for any time."""
        return any(step.is_open_ended for step in self.block.all_steps())


def iterations(eqn: JaxprEqn) -> float:
    """How often an equation runs each of its jaxprs."""
    if is_a(eqn, Kind.SCAN):
        return eqn.params["length"]
    if is_a(eqn, Kind.WHILE):
        return counted_iterations(eqn.params["cond_jaxpr"]) or _GUESSED_ITERATIONS
    return _GUESSED_ITERATIONS if is_a(eqn, Kind.UNBOUNDED) else 1


def counted_iterations(test: Any) -> int | None:
    """For a loop that only counts up to a literal, half of that: where it starts is not known."""
    if [eqn.primitive.name for eqn in test.eqns] not in (["lt"], ["le"]):
        return None
    bound = test.eqns[0].invars[1]
    is_count = isinstance(bound, Literal) and jaxprs.aval_of(bound).dtype.kind in "iu"
    return max(int(np.max(bound.val)) // 2, 1) if is_count else None


def density(numbers: Any) -> float:
    return float(np.count_nonzero(numbers) / max(np.size(numbers), 1))


def constants_of(eqn: JaxprEqn, operands: Sequence[Part], jaxpr_number: int) -> Sequence[Part]:
    """The operands of a loop or a branch that one of its jaxprs takes first, as they are."""
    if is_a(eqn, Kind.SCAN):
        return operands[: compat.scan_counts(eqn)[0]]
    if is_a(eqn, Kind.WHILE):
        return jaxprs.split(operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])[jaxpr_number]
    return operands[1:] if is_a(eqn, Kind.BRANCH) else ()


def of_program(program: Program, operands: Operands) -> Workload:
    """The work of a program that is no row program. Its ids become gathers and scatters."""
    steps: list[WorkStep] = []
    inputs = []
    arguments = []

    def block(dims: Dims, aval: Any) -> Part:
        return Part.of(aval, is_own=any(dims), is_last=bool(dims) and isinstance(dims[-1], Along))

    def indices(dims: Dims) -> Part:
        slots = id_slots(dims)
        pairs = zip(program.ids[slots[0]].dims, operands.ids[slots[0]].shape, strict=True)
        positions = math.prod(length for dim, length in pairs if dim is None)
        inputs.append(Part((positions, len(slots)), itemsize=4, is_own=True, is_last=positions == 1))
        return inputs[-1]

    for spec, x, aval in zip(program.inputs, operands.inputs, program.body.in_avals, strict=True):
        arguments.append(block(spec.dims, aval))
        if id_slots(spec.dims):
            steps.append(WorkStep("gather", {}, [Part.of(x, is_own=False), indices(spec.dims)], arguments[-1:]))
        else:
            inputs.append(arguments[-1])
    results = add_jaxpr(steps, program.body, arguments)
    for number, (output, part) in enumerate(zip(program.outputs, results, strict=True)):
        table = Part.of(output, is_own=False)
        if id_slots(output.dims):
            steps.append(WorkStep("scatter-add", {}, [table, indices(output.dims), part], [table]))
            results[number] = table
        elif program.accumulates(output) and not any(output.dims):
            steps.append(WorkStep("reduce_sum", {"axes": ()}, [part], [table]))
            results[number] = table
    return Workload(math.prod(program.grid), WorkBlock(steps, results), inputs)


def of_layout(layout: Layout) -> Workload:
    """`of_program`, for a layout. Of the operands, only the positions of the ids and the sizes of the tables count."""
    program = layout.program

    def ids(dims: Dims, access: Access) -> ShapeDtypeStruct:
        positions = iter(access.block_shape)
        return ShapeDtypeStruct([1 if dim else next(positions) for dim in dims], access.dtype)

    operands = Operands(
        ids=tuple(ids(spec.dims, access) for spec, access in zip(program.ids, layout.ids, strict=True)),
        inputs=tuple(ShapeDtypeStruct((access.size,), access.dtype) for access in layout.inputs),
    )
    return of_program(program, operands)


def add_jaxpr(steps: list[WorkStep], jaxpr: Any, arguments: Sequence[Part]) -> list[Part]:
    """Adds the steps of one element's jaxpr, with its calls inlined, and gives its results."""

    def constant(value: Any, aval: Any) -> Part:
        part = Part.of(aval, is_own=False)
        part.is_known = True
        if isinstance(value, np.ndarray) and value.ndim:
            part.density = density(value)
        return part

    return jaxprs.interpret(jaxpr, arguments, constant, lambda eqn, operands: add_equation(steps, eqn, operands))


def add_equation(steps: list[WorkStep], eqn: JaxprEqn, operands: Sequence[Part]) -> list[Part]:
    if is_a(eqn, Kind.ANY_CALL) and len(compat.closed(callee(eqn)).in_avals) == len(operands):
        return add_jaxpr(steps, callee(eqn), operands)
    if eqn.primitive.name == "custom_linear_solve":
        _, _, constants, _, right_side = jaxprs.split(operands, *eqn.params["const_lengths"])
        return add_jaxpr(steps, eqn.params["jaxprs"].solve, [*constants, *right_side])
    is_own = any(part.is_own for part in operands)
    blocks: list[WorkBlock] = []
    own_results: Sequence[bool] = [is_own] * len(eqn.outvars)
    if is_a(eqn, Kind.LOOP):
        blocks, own_results = _loop(eqn, operands)
    elif not is_a(eqn, Kind.SCATTER | Kind.PROGRAM) and not eqn.primitive.name.startswith("reduce"):
        inner = jaxprs.inner_jaxprs(eqn)
        blocks = [_block(jaxpr, constants_of(eqn, operands, 0), lambda _: is_own) for jaxpr in inner]
    # `vmap` leaves the axis of the elements where it finds it.
    places = {part.is_last for part in operands if part.is_own and part.items > 1}
    pairs = zip(eqn.outvars, own_results, strict=True)
    results = [Part.of(var.aval, flag, is_last=places == {True} and not blocks) for var, flag in pairs]
    add_step(steps, eqn, operands, results, blocks)
    return results


def add_step(
    steps: list[WorkStep],
    eqn: JaxprEqn,
    operands: Sequence[Part],
    results: Sequence[Part],
    blocks: Sequence[WorkBlock] = (),
) -> None:
    if is_a(eqn, Kind.REARRANGE) or eqn.primitive.name == "convert_element_type":
        results[0].density = operands[0].density
    for part in results:
        part.is_known = not blocks and not part.is_own and all(operand.is_known for operand in operands)
    steps.append(WorkStep(eqn.primitive.name, eqn.params, operands, results, blocks, iterations(eqn)))


def _block(jaxpr: Any, constants: Sequence[Part], is_own: Callable[[int], bool]) -> WorkBlock:
    """The block of a jaxpr that takes some `constants` first. `is_own` tells of each later argument."""
    others = compat.closed(jaxpr).in_avals[len(constants) :]
    arguments = [*constants, *(Part.of(aval, is_own(number)) for number, aval in enumerate(others))]
    steps: list[WorkStep] = []
    return WorkBlock(steps, add_jaxpr(steps, jaxpr, arguments))


def _loop(eqn: JaxprEqn, operands: Sequence[Part]) -> tuple[list[WorkBlock], list[bool]]:
    """The blocks of a loop, and for each of its results whether the elements have their own."""
    is_scan = is_a(eqn, Kind.SCAN)
    body = compat.closed(eqn.params["jaxpr" if is_scan else "body_jaxpr"]).jaxpr
    constants = constants_of(eqn, operands, 1)
    carried = compat.scan_counts(eqn)[1] if is_scan else len(eqn.outvars)
    flags = [part.is_own for part in operands[len(operands) - len(body.invars) + len(constants) :]]
    while True:
        own = dependents(body.eqns, jaxprs.pick(body.invars, [*(part.is_own for part in constants), *flags]))
        results = [isinstance(atom, Var) and atom in own for atom in body.outvars]
        grown = [flag or (number < carried and results[number]) for number, flag in enumerate(flags)]
        if grown == flags:
            break
        flags = grown
    if is_scan:
        return [_block(body, constants, flags.__getitem__)], [*flags[:carried], *results[carried:]]
    test = _block(eqn.params["cond_jaxpr"], constants_of(eqn, operands, 0), flags.__getitem__)
    if test.results[0].is_own:  # Each element leaves the loop with a state of its own.
        flags = [True] * carried
    return [test, _block(body, constants, flags.__getitem__)], flags
