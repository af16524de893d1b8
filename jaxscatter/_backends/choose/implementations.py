"""Which implementation runs a program."""

from __future__ import annotations

from jaxscatter._backends import cpu
from jaxscatter._backends.choose import cpu_schedules, ladder, teams
from jaxscatter._backends.choose.cost import why_xla_is_faster
from jaxscatter._backends.choose.few_rows import takes_xla_two_launches
from jaxscatter._backends.choose.ladder import KERNELS, Candidate, Choice, Refusal
from jaxscatter._backends.choose.writing import kernel_layout
from jaxscatter._backends.environment import Environment
from jaxscatter._core.program import Operands, Program
from jaxscatter._scalarize.ir import Scope


def _climb(program: Program, operands: Operands, environment: Environment) -> Choice:
    def why_slower(kernels: str) -> str | None:
        if takes_xla_two_launches(program, operands, environment):
            return "it adds to a few rows of a table that it may read, which takes XLA fewer launches than a kernel"
        # A region was judged with its neighbours, and a `vmap` for its derivatives too, so that they round alike.
        return None if program.is_judged else why_xla_is_faster(program, operands, environment.platform)

    def code(kernels: str) -> Scope | None:
        """The scalar code is cached, so the kernel does not build it again."""
        if program.row_axes is not None:
            return None
        layout = kernel_layout(program, operands)
        if kernels != "native":
            return teams.best(layout, environment.cards.sm).code
        return cpu.uncached_code(layout, cpu_schedules.schedule(layout).name)

    def why_code_is_slower() -> str | None:
        is_free = program.row_axes is None and not program.options.is_reproducible
        return teams.why_xla_is_faster(kernel_layout(program, operands), environment.cards.sm) if is_free else None

    arrays = (*operands.ids, *operands.inputs, *program.outputs)
    is_empty = 0 in program.grid or any(0 in x.shape for x in arrays)
    job = Candidate(
        program.options,
        obstacle=program.obstacle,
        is_empty=is_empty,
        why_slower=why_slower,
        code=code,
        why_slower_on_card=why_code_is_slower,
    )
    return ladder.climb(job, environment)


def implementation(program: Program, operands: Operands, environment: Environment) -> Choice:
    """The implementation that runs a program. Raises if one was named that cannot serve."""
    choice = _climb(program, operands, environment)
    return ladder.enforce(choice, program.name, program.options, function="the body", warns=not program.from_vmap)


def why_no_kernel(program: Program, operands: Operands, environment: Environment) -> Choice | None:
    """Why a program that stands for some of JAX's own operations would only run as such operations again."""
    keeps_order = program.row_axes is not None and program.options.is_reproducible
    if keeps_order or ladder.wanted(program.options, environment) == "xla" or program.obstacle:
        return None
    choice = _climb(program, operands, environment)
    # For a named implementation an obstacle is an error, which lowering the program raises.
    raises = choice.refusal is Refusal.OBSTACLE and program.options.implementation
    return choice if choice.name == "xla" and not raises else None


def may_be_a_kernel(program: Program, environment: Environment) -> bool:
    """Whether anything but XLA could run a program, as far as is known before its operands are divided."""
    if program.options.implementation == "xla" or environment.platform not in KERNELS:
        return False
    return not (environment.is_exported or environment.is_partitioned)
