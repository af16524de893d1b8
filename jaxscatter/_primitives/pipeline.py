"""The passes that a program goes through while it is lowered, in order.

The first pass that applies rewrites the program as simpler ones, and each of those starts again from the top. The last
pass of each list applies to any program.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxscatter._analysis import equinox, in_place
from jaxscatter._backends import choose, cpu, gpu, xla
from jaxscatter._backends.choose import Choice
from jaxscatter._backends.environment import Environment
from jaxscatter._core import debugging, jaxprs, program_tools
from jaxscatter._core.layout import Layout
from jaxscatter._core.program import Operands, Program
from jaxscatter._primitives import notes, sharding
from jaxscatter._primitives.passes import checks, empty, exact, large_sums, long_bodies, small_tables
from jaxscatter._primitives.primitive import bind
from jaxscatter._primitives.rewrites import hits, in_two_steps, only, without_xla_twins
from jaxscatter._scalarize import support
from pallas_kernels.launch import Target


@dataclasses.dataclass(frozen=True)
class Call:
    """A program where it is lowered.

    Attributes:
        types: the shape, the dtype and the sharding of each operand.
        is_divided: whether it is on Explicit mesh axes, among whose devices we have yet to divide it.
    """

    program: Program
    types: Operands
    environment: Environment
    is_divided: bool = False

    @functools.cached_property
    def implementation(self) -> Choice:
        return choose.implementation(self.program, self.types, self.environment)

    @functools.cached_property
    def changes(self) -> in_place.Changes | None:
        return None if self.program.options.implementation == "xla" else in_place.split(self.program)

    @functools.cached_property
    def without_equinox(self) -> Program | None:
        """The program with votes and checks for Equinox's primitives, if kernels then have all that it needs."""
        program = self.program
        if not equinox.occurs_in(program.body):
            return None
        body = equinox.for_one_element(program.body)
        return None if support.refusal(body) else program.replace(body=body)

    def run(self, program: Program, operands: Operands) -> list[Array]:
        """Runs a simpler program on the same device."""
        return execute(program, operands, self.environment)

    def note(self, implementation: Choice, schedule: Choice | None = None) -> None:
        program = self.program
        notes.add_step(program.name, program.outputs, implementation, schedule, self.environment.moved)


class Pass(NamedTuple):
    """One rewrite.

    Attributes:
        selects: for each output or input, or for the program as a whole, whether the pass is for it.
        run: takes the call, its operands and what was selected, and gives the results.
        is_local: whether `run` sees the operands with no mesh.
    """

    name: str
    selects: Callable[[Call], Sequence[bool]]
    run: Callable[[Call, Operands, Sequence[bool]], Sequence[Array]]
    is_local: bool = False


def first_pass(passes: Sequence[Pass], call: Call) -> tuple[Pass, Sequence[bool]]:
    """The first pass that applies, and what it selects."""
    if debugging.VERIFIES:
        program_tools.verify(call.program, call.types)
    selections = ((step, step.selects(call)) for step in passes)
    step, which = next((step, which) for step, which in selections if any(which))
    debugging.dump("program", lambda: f"Next pass: {step.name}\n{program_tools.text(call.program, call.types)}")
    return step, which


def execute(program: Program, operands: Operands, environment: Environment) -> list[Array]:
    """Runs a program on one device."""
    call = Call(program, operands, environment)
    step, which = first_pass(ON_ONE_DEVICE, call)
    return list(step.run(call, operands, which))


def _always(call: Call) -> list[bool]:
    return [True]


# On one device.


def _small_tables(call: Call) -> list[bool]:
    return [choose.needs_small_table(call.program, call.types, x, call.environment) for x in call.program.outputs]


def _ordered(call: Call) -> list[bool]:
    name = call.implementation.name
    return [choose.needs_order(call.program, x, name, call.environment.platform) for x in call.program.outputs]


def _overwrite_by_adding(call: Call, operands: Operands, _: Any) -> list[Array]:
    added = call.program.replace(outputs=(call.program.outputs[0].replace(overwrites=False, initial=False),))
    alone = operands._replace(initials=(None,))
    is_written = hits(added, alone, call.run)
    (values,) = call.run(added, alone)
    return [jnp.where(is_written, values, operands.initials[0])]


def _change_in_place(call: Call, operands: Operands, _: Any) -> list[Array]:
    assert call.changes is not None
    kernel, writer, tables, are_in_place = call.changes
    kept = jaxprs.omit(operands.initials, are_in_place)
    initials = (*kept, *[None] * (len(kernel.outputs) - len(kept)))
    others, changes = jaxprs.split(call.run(kernel, operands._replace(initials=initials)), len(kept))
    inputs = (*(operands.inputs[number] for number in tables), *changes)
    written = call.run(writer, Operands(inputs=inputs, initials=(None,) * len(tables)))
    return list(jaxprs.merge(are_in_place, written, others))


def _as_xla(call: Call, operands: Operands, _: Any) -> list[Array]:
    call.note(call.implementation)
    return xla.execute(call.program, operands, _ordered(call))


def _one_by_one(call: Call, operands: Operands, _: Any) -> list[Array]:
    """Each output of a row program wants its own order of elements and its own loop nest."""
    return [call.run(*only(call.program, operands, number))[0] for number in range(len(call.program.outputs))]


def _as_kernel(call: Call, operands: Operands, _: Any) -> list[Array]:
    program = call.program
    name = call.implementation.name
    layout = choose.kernel_layout(program, operands)
    schedule = choose.schedule(layout, name, call.environment.cards.sm)
    call.note(call.implementation, schedule)
    operands = without_xla_twins(program, operands)
    if name == "native":
        # A call of a CPU kernel is cheap to lower, so each is lowered by itself, with the label of its own line.
        traced = _cpu_kernel.trace(layout, schedule.name, operands)
        results = jaxprs.run(traced.jaxpr, *jax.tree.leaves(operands))
    else:
        target = Target(call.environment.cards.sm, interpret=name == "interpret")
        results = _gpu_kernel(layout, schedule.name, target, operands)
    return [x.astype(output.dtype) for x, output in zip(results, program.outputs, strict=True)]


# These are jitted so that the layers of a network, which repeat one operation, share one kernel.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _cpu_kernel(layout: Layout, schedule: str, operands: Operands) -> list[Array]:
    return cpu.SCHEDULES[schedule](layout, _with_converted_initials(layout, operands))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _gpu_kernel(layout: Layout, schedule: str, target: Target, operands: Operands) -> list[Array]:
    run = functools.partial(gpu.SCHEDULES[schedule], layout, _with_converted_initials(layout, operands), target)
    debugging.dump("mosaic", jax.make_jaxpr(run))
    return run()


def _with_converted_initials(layout: Layout, operands: Operands) -> Operands:
    pairs = zip(operands.initials, layout.program.outputs, strict=True)
    return operands._replace(initials=tuple(x if x is None else x.astype(output.dtype) for x, output in pairs))


ON_ONE_DEVICE = (
    Pass(
        name="drop empty arrays",
        selects=lambda call: [empty.has_some(call.program, call.types)],
        run=lambda call, operands, _: empty.execute(call.program, operands, call.run),
    ),
    Pass(name="change large blocks in place", selects=lambda call: [bool(call.changes)], run=_change_in_place),
    Pass(
        name="use small tables",
        selects=_small_tables,
        run=lambda call, operands, which: small_tables.execute(
            call.program, operands, which, call.environment, call.run
        ),
    ),
    Pass(
        name="gather first",
        selects=lambda call: choose.gathers_first(call.program, call.types, call.environment),
        run=lambda call, operands, which: call.run(*small_tables.with_gathered_inputs(call.program, operands, which)),
    ),
    Pass(
        name="store, then combine in order",
        selects=lambda call: [needs and call.program.row_axes is None for needs in _ordered(call)],
        run=lambda call, operands, which: in_two_steps(call.program, operands, which, call.run),
    ),
    Pass(
        name="overwrite by adding",
        selects=lambda call: [choose.overwrites_by_adding(call.program, call.types, call.environment)],
        run=_overwrite_by_adding,
    ),
    Pass(name="plain XLA", selects=lambda call: [call.implementation.name == "xla"], run=_as_xla),
    Pass(
        name="split outputs",
        selects=lambda call: [call.program.row_axes is not None and len(call.program.outputs) > 1],
        run=_one_by_one,
    ),
    Pass(name="kernel", selects=_always, run=_as_kernel),
)


# On the whole mesh. The simpler programs are bound again, so each is divided among the devices by itself.


def _small_tables_for_all_devices(call: Call) -> list[bool]:
    if call.program.options.order_independent:
        return _small_tables(call)
    if not call.is_divided:
        return []
    # Where devices write to the same places, each would fill a whole table for the collective.
    plan = sharding.Partition(call.program, call.types)
    return [plan.is_reduced(x) and choose.has_few_updates(call.program, call.types, x) for x in call.program.outputs]


def _large_sums(call: Call) -> list[bool]:
    """Which outputs row programs sum. Raises if another would need a huge table for each element."""
    large = choose.sums_by_row_programs(call.program, call.environment)
    for number, output in enumerate(call.program.outputs):
        if not large[number] and choose.sums_by_whole_blocks(call.program, output, call.environment):
            large_sums.refuse_huge(call.program, number)
    return large


def _sum_terms(call: Call, operands: Operands, _: Any) -> list[Array]:
    call.note(Choice("xla", "a large sum must be reproducible, so row programs take it from each element's terms"))
    return large_sums.sum_terms(call.program, operands)


def _on_each_device(call: Call, operands: Operands, _: Any) -> list[Array]:
    plan = sharding.Partition(call.program, call.types)
    local = dataclasses.replace(call.environment, moved=tuple(plan.moved()))
    return plan.run(operands, functools.partial(execute, environment=local))


def _is_too_long(call: Call) -> list[bool]:
    program = call.program
    if not choose.may_be_a_kernel(program, call.environment):
        return []
    return [bool(long_bodies.pieces(program, call.environment.platform)) and not support.refusal(program.body)]


def _flag_errors(call: Call, operands: Operands, _: Any) -> list[Array]:
    assert call.without_equinox is not None
    return checks.execute(call.without_equinox, operands, bind)


ON_THE_MESH = (
    Pass(name="replace Equinox's primitives", selects=lambda call: [bool(call.without_equinox)], run=_flag_errors),
    Pass(
        name="cut a long body",
        selects=_is_too_long,
        run=lambda call, operands, _: long_bodies.execute(call.program, operands, call.environment.platform, bind),
    ),
    Pass(
        name="use small tables on all devices",
        selects=_small_tables_for_all_devices,
        run=lambda call, operands, which: small_tables.execute(call.program, operands, which, call.environment, bind),
    ),
    Pass(
        name="sum terms by row programs",
        selects=lambda call: [large_sums.is_only_sums(call.program, _large_sums(call))],
        run=_sum_terms,
        is_local=True,
    ),
    Pass(
        name="store the terms of large sums",
        selects=_large_sums,
        run=lambda call, operands, which: large_sums.store_terms(call.program, operands, which),
    ),
    Pass(
        name="sum exactly",
        selects=lambda call: [call.program.options.order_independent],
        run=lambda call, operands, _: exact.execute(call.program, operands),
    ),
    Pass(name="divide among devices", selects=lambda call: [call.is_divided], run=_on_each_device),
    Pass(
        name="one device",
        selects=_always,
        run=lambda call, operands, _: call.run(call.program, operands),
        is_local=True,
    ),
)
