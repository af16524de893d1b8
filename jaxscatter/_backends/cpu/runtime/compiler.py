"""Compiles LLVM's text to machine code. Several threads may do so at once."""

from __future__ import annotations

import functools
from typing import Any

from jaxscatter._backends.cpu.machine import Machine
from jaxscatter._core import compat

# Past this many lines, LLVM's usual passes take twice as long as all else. A long kernel gets only a few.
_LONG_KERNEL = 8000


@functools.cache
def initialise() -> None:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def target_of(machine: Machine) -> Any:
    """A new one each time, since two threads must not share it."""
    from llvmlite import binding

    initialise()
    target = binding.Target.from_triple(machine.triple)
    return target.create_target_machine(cpu=machine.cpu, features=machine.features, opt=2, jit=True)


def _light_passes() -> Any:
    """The few passes that a long kernel gets. Its scalar code is folded and shared already."""
    from llvmlite import binding

    manager = binding.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_simplify_cfg_pass()
    manager.add_aggressive_dce_pass()
    manager.add_instruction_combine_pass()
    return manager


def object_code(source: str, machine: Machine) -> bytes:
    from llvmlite import binding

    with (
        target_of(machine) as target,
        binding.create_context() as context,
        binding.parse_assembly(source, context) as module,
    ):
        module.triple = machine.triple
        module.data_layout = str(target.target_data)
        module.verify()
        # The schedules vectorise by hand, so LLVM's own attempts would only take time.
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = False
        tuning.slp_vectorization = False
        tuning.loop_interleaving = False
        with binding.create_pass_builder(target, tuning) as passes:
            is_long = source.count("\n") > _LONG_KERNEL
            manager = _light_passes() if is_long else passes.getModulePassManager()
            compat.run_passes(manager, module, passes)
        return compat.emit_object(target, module)
