"""Check 2: compiles a function to machine code for a described card, and collects what Mosaic and XLA dump."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

from pallas_kernels.launch import Kernel, Target, intercept, run
from tests.gpu_checks.placement import check_placement

ARCHITECTURE_VARIABLE = "GPU_CHECKS_SM"

# An H100, apart from the compute capability and the shared memory that goes with it.
_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "described sm_{sm}"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  l2_cache_size: 52428800
  memory_bandwidth: 3352320000000
  device_memory_size: 84978434048
}}
"""
_SHARED_KIB = {75: 64, 80: 163, 90: 227, 100: 227}
_OTHER_SHARED_KIB = 99
_TOOLS = ("ptxas", "nvdisasm")


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    """One launch in machine code. `host` is the LLVM IR that starts it, and `source` what `launch` was given."""

    name: str
    registers: int
    spill_bytes: int
    stack_bytes: int
    ptx: str = dataclasses.field(repr=False)
    host: str = dataclasses.field(repr=False)
    source: Kernel = dataclasses.field(repr=False)

    @functools.cached_property
    def sass(self):
        """The machine code, as text. To disassemble takes longer than to compile, so it is done on request."""
        tools = toolkit_folder() / "bin"
        target = re.search(r"^\.target (\w+)", self.ptx, re.MULTILINE)[1]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(self.ptx)
            subprocess.run(
                [tools / "ptxas", f"-arch={target}", "kernel.ptx", "-o", "kernel.bin"], cwd=folder, check=True
            )
            return subprocess.check_output([tools / "nvdisasm", "--print-code", "kernel.bin"], cwd=folder, text=True)


@dataclasses.dataclass(frozen=True)
class Report:
    """A compiled program.

    Attributes:
        kernels: In the order that they were traced.
        calls: How many places in the module start a kernel. Check 4 has seen each.
        temp_bytes: The scratch memory that XLA plans.
        module: Its text.
        thunks: XLA's list of what it runs, with the grid of each of its own kernels.
        xla_ptx: The PTX of those kernels.
        results: The shapes of what it returns.
    """

    kernels: list[CompiledKernel]
    calls: int
    temp_bytes: int
    module: str = dataclasses.field(repr=False)
    thunks: str = dataclasses.field(repr=False)
    xla_ptx: list[str] = dataclasses.field(repr=False)
    results: object = dataclasses.field(repr=False)


def _installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def require_cuda_plugin():
    """Skips the calling test without JAX's CUDA plugin, except in CI, where a skip would hide the loss of a check."""
    if not any(_installed(f"jax_cuda{version}_plugin") for version in (12, 13)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("JAX's CUDA plugin is not installed")


def card():
    """The first real GPU, or None."""
    return jax.devices()[0] if jax.default_backend() == "gpu" else None


@functools.cache
def _process_architecture():
    if ARCHITECTURE_VARIABLE in os.environ:
        return int(os.environ[ARCHITECTURE_VARIABLE])
    return int(card().compute_capability.replace(".", "")) if card() else 90


def architecture(sm=None):
    """The one architecture that this process compiles for: that of `in_subprocess`, else the card's, else sm_90."""
    if sm not in (None, _process_architecture()):
        raise ValueError(f"this process compiles for sm_{_process_architecture()}; use in_subprocess(..., sm={sm})")
    return _process_architecture()


@functools.cache
def _described_device(sm):
    jax.devices()  # Loads the plugins.
    description = _DESCRIPTION.format(
        sm=sm,
        major=sm // 10,
        minor=sm % 10,
        features="feature_extension: ACCELERATED_FEATURES" if sm >= 90 else "",
        shared=1024 * _SHARED_KIB.get(sm, _OTHER_SHARED_KIB),
    )
    try:
        return topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=description).devices[0]
    except NotImplementedError as error:
        raise RuntimeError("JAX's CUDA plugin did not load; without a GPU it needs JAX_PLATFORMS=cpu") from error


def toolkit_folder():
    """The folder that holds `bin/ptxas` and `bin/nvdisasm`: the one that JAX found, or else that of the PATH.

    Mosaic looks only in the first. JAX names it once, as Mosaic is imported, and may then name one that lacks them.
    """
    importlib.import_module("jax.experimental.mosaic.gpu")
    roots = [Path(os.environ.get("MOSAIC_GPU_CUDA_ROOT", ""))]
    for tool in filter(None, map(shutil.which, _TOOLS)):
        roots += [Path(tool).resolve().parents[1], Path(tool).parents[1]]
    for root in roots:
        if all((root / "bin" / tool).exists() for tool in _TOOLS):
            return root
    raise RuntimeError("the checks need ptxas and nvdisasm: install the test extra, or put a CUDA toolkit on PATH")


def _dump_variables(folder):
    """Has Mosaic dump into this folder. It is shown a toolkit without nvdisasm, which it would run on every kernel."""
    toolkit = toolkit_folder()
    shown = Path(folder, "toolkit")
    (shown / "bin").mkdir(parents=True)
    for part in ("bin/ptxas", "nvvm"):
        (shown / part).symlink_to(toolkit / part)
    return {"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_DUMP_HOST_LLVM": "1", "MOSAIC_GPU_CUDA_ROOT": str(shown)}


def _marked(body, mark):
    """`body` with a comment in its PTX, which tells its dump from others.

    The comment also makes the kernel new to Mosaic, which dumps nothing for one that it has compiled before.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    @plgpu.inline_mgpu()
    def comment(_):
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], f"// {mark}", "", has_side_effects=True)

    def marked(*buffers):
        comment()
        body(*buffers)

    return marked


def _read_dump(ptx_path, source):
    def read(extension):
        paths = list(ptx_path.parent.glob(f"{ptx_path.stem}.{extension}"))
        assert paths, f"Mosaic dumped no .{extension} file for {source.name}; is ptxas installed?"
        return paths[0].read_text()

    def reported(pattern):
        return int(re.search(pattern, read("ptxas"))[1])

    return CompiledKernel(
        name=source.name,
        registers=reported(r"Used (\d+) registers"),
        spill_bytes=reported(r"(\d+) bytes spill stores"),
        stack_bytes=reported(r"(\d+) bytes stack frame"),
        ptx=read("ptx"),
        host=read("ll"),
        source=source,
    )


def compile_for_gpu(fn, *shapes, sm=None, compiled=contextlib.nullcontext, allow_spills=False, donate=(), options=None):
    """Compiles `fn` for a described card, with no data, and runs check 4 on the result.

    While `fn` is traced and lowered, `jax.config.jax_default_device` is that card.

    Args:
        fn: A function that `jax.jit` accepts.
        *shapes: Its arguments: pytrees of arrays or `ShapeDtypeStruct`s.
        sm: The architecture, by default that of the process.
        compiled: Makes a context in which `fn` is traced and lowered.
        allow_spills: Whether a kernel may spill registers.
        donate: The positions of the arguments that are donated.
        options: XLA's options for the compilation.
    """
    require_cuda_plugin()
    sm = architecture(sm)
    device = _described_device(sm)
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("card",)), jax.P())
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), jax.eval_shape(lambda *xs: xs, *shapes)
    )
    launches = {}

    def build(kernel, operands):
        mark = f"launch {uuid.uuid4().hex}"
        launches[mark] = kernel
        return run(dataclasses.replace(kernel, body=_marked(kernel.body, mark), target=Target(sm=sm)), operands)

    with compiled(), jax.default_device(device), intercept(build):
        # A function that ignored all its arguments would otherwise be compiled for the default back end.
        jitted = jax.jit(lambda *xs: fn(*xs), out_shardings=sharding, donate_argnums=donate, keep_unused=True)
        lowered = jitted.lower(*arguments)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, _dump_variables(folder)):
        executable = lowered.compile(
            {"xla_dump_to": f"{folder}/xla", "xla_dump_emitter_re": "^ptx$", **(options or {})}
        )
        thunks = "\n".join(path.read_text() for path in Path(folder).glob("xla/*thunk_sequence.txt"))
        xla_ptx = [path.read_text() for path in Path(folder).glob("xla/*.ptx")]
        assignment = "\n".join(path.read_text() for path in Path(folder).glob("xla/*buffer-assignment*.txt"))
        dumps = {mark: path for path in Path(folder).glob("*.ptx") for mark in launches if mark in path.read_text()}
        kernels = [_read_dump(dumps[mark], kernel) for mark, kernel in launches.items() if mark in dumps]
    module = executable.as_text()
    calls = check_placement(module, assignment)
    # XLA drops a launch whose results are unused, but every one that it keeps must have been dumped.
    assert kernels or not calls, "Mosaic dumped no PTX"
    for kernel in kernels:
        assert allow_spills or not kernel.spill_bytes, f"kernel {kernel.name} spills {kernel.spill_bytes} bytes"
    return Report(
        kernels=kernels,
        calls=calls,
        temp_bytes=executable.memory_analysis().temp_size_in_bytes,
        module=module,
        thunks=thunks,
        xla_ptx=xla_ptx,
        results=lowered.out_info,
    )
