"""Loads kernels, and calls them from XLA through the handler."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import hashlib
import importlib.metadata
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jaxscatter._backends.cpu import machine
from jaxscatter._backends.cpu.llvm.builder import CpuKernel
from jaxscatter._backends.cpu.runtime import cache, compiler
from jaxscatter._core import compat, debugging

# A kernel on an array of more items than this may take a tenth of a second.
_MANY_ITEMS = 1 << 24
# XLA runs a program of under 1,000 operations on the caller's thread.
_COUNTED_OPERATIONS = 1024

_lock = threading.RLock()
_libraries = itertools.count()


@functools.cache
def handler() -> ctypes.CDLL:
    """Loads the compiled handler, and registers its targets with XLA.

    It is found through the installed distribution, because Python started in a checkout imports the source folder.
    """
    try:
        path = importlib.metadata.distribution("jaxscatter").locate_file("jaxscatter/_backends/cpu/libhandler.so")
        library = ctypes.CDLL(str(path))
    except (importlib.metadata.PackageNotFoundError, OSError) as error:
        raise RuntimeError(
            "jaxscatter's CPU kernels need its compiled handler, which is not installed. Run `pip install .` in the "
            'checkout, or use js.options(implementation="xla").'
        ) from error
    address = ctypes.c_void_p
    library.jaxscatter_register.argtypes = ctypes.c_int64, address, address, address
    library.jaxscatter_hold.argtypes = (ctypes.c_int64,)
    library.jaxscatter_release.argtypes = (address,)
    for name in ("register", "hold", "hold_type_id", "hold_type_info"):
        getattr(library, f"jaxscatter_{name}").restype = address
    compat.register_cpu_type("jaxscatter_hold", library.jaxscatter_hold_type_id(), library.jaxscatter_hold_type_info())
    for name in ("jaxscatter_serial", "jaxscatter_parallel"):
        stages = {"instantiate": library.jaxscatter_instantiate, "execute": getattr(library, name)}
        jax.ffi.register_ffi_target(name, {stage: jax.ffi.pycapsule(x) for stage, x in stages.items()}, platform="cpu")
    return library


def load_handler() -> bool:
    """Loads the handler if it can, and says whether it could. It starts no back end."""
    try:
        handler()
    except RuntimeError:  # The first kernel that needs the handler raises this again.
        return False
    return True


@functools.cache
def _engine() -> Any:
    """The one linker. Each kernel is a library of its own there, which the handler unloads when nothing needs it."""
    from llvmlite import binding

    compiler.initialise()
    engine = binding.create_lljit_compiler()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # Never freed: a kernel may still run while Python exits.
    return engine


def _symbol(key: int) -> str:
    return f"jaxscatter_{key:x}"


def digest_of(kernel: CpuKernel) -> str:
    """A hash of all that decides a kernel's machine code."""
    from llvmlite import binding

    identity = f"{kernel.machine}{binding.llvm_version_info}{kernel.source('kernel')}"
    return hashlib.sha256(identity.encode()).hexdigest()


def _key(digest: str) -> int:
    """The number by which the handler knows a kernel. It must fit in a signed 64-bit attribute."""
    return int(digest[:16], 16) >> 1


class Loaded:
    """Keeps a kernel in memory. A trace and a lowered module have one, and an executable a hold of the handler's.

    `hold` gives that of this object. It is called by `finish`, as the kernel may still be compiling until then.
    """

    def __init__(self, key: int, hold: Callable[[], int]) -> None:
        self.key = key
        self._hold: Callable[[], int] | None = hold

    def finish(self) -> Loaded:
        with _lock:
            if self._hold is not None:
                weakref.finalize(self, handler().jaxscatter_release, self._hold()).atexit = False
                self._hold = None
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A serialised executable keeps only the key."""
        return int, (self.key,)


def _link(key: int, code: bytes) -> int:
    """Gives a hold on a kernel. Another thread may have linked it meanwhile."""
    from llvmlite import binding

    if hold := handler().jaxscatter_hold(key):
        return hold
    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(_symbol(key))
    library = builder.link(_engine(), f"kernel{next(_libraries)}")
    return handler().jaxscatter_register(key, library[_symbol(key)], *compat.handed_over(library))


def load(digest: str) -> Loaded | None:
    """A kernel that this process has, or can take from the persistent cache."""
    key = _key(digest)
    with _lock:
        if hold := handler().jaxscatter_hold(key):
            return Loaded(key, lambda: hold).finish()
        code = cache.read("kernel", digest)
        return None if code is None else Loaded(key, lambda: _link(key, code)).finish()


class _Batch(NamedTuple):
    """The threads that compile for one function, and its kernels by their keys."""

    pool: ThreadPoolExecutor
    kernels: dict[int, list[Loaded]]


_batch: contextvars.ContextVar[_Batch | None] = contextvars.ContextVar("batch", default=None)


@contextlib.contextmanager
def side_by_side() -> Iterator[None]:
    """Compiles the kernels that are lowered inside it on other threads, and waits for them at its end."""
    if _batch.get() is not None:
        yield
        return
    with ThreadPoolExecutor(machine.threads()) as pool:
        batch = _Batch(pool, kernels={})
        token = _batch.set(batch)
        try:
            yield
        finally:
            _batch.reset(token)
        for loaded in itertools.chain.from_iterable(batch.kernels.values()):
            loaded.finish()


def _register(kernel: CpuKernel) -> Loaded:
    """Compiles a kernel unless it can be loaded."""
    digest = digest_of(kernel)
    key = _key(digest)
    batch = _batch.get()
    if loaded := load(digest):
        return loaded
    if batch and key in batch.kernels:
        return batch.kernels[key][0]
    compiled = functools.partial(compiler.object_code, kernel.source(_symbol(key)), kernel.machine)
    code_of = batch.pool.submit(compiled).result if batch else compiled

    def hold() -> int:
        code = code_of()
        if cache.is_large_enough(len(code)):
            cache.write("kernel", digest, code)
        return _link(key, code)

    return _finished_in_time(Loaded(key, hold))


def _finished_in_time(loaded: Loaded) -> Loaded:
    batch = _batch.get()
    if batch is None:
        return loaded.finish()
    batch.kernels.setdefault(loaded.key, []).append(loaded)
    return loaded


# Gives back the results of a call of a kernel, and labels that call. Its parameter keeps the kernel loaded for as long
# as the jaxpr or its module may be compiled.
_keep_p = core.Primitive("jaxscatter_keep")
_keep_p.multiple_results = True
_keep_p.def_impl(lambda *arrays, loaded: arrays)
_keep_p.def_abstract_eval(lambda *avals, loaded: avals)


def _lower_keep(ctx: Any, *arrays: Any, loaded: Loaded) -> Sequence[Any]:
    ctx.module_context.add_keepalive(_finished_in_time(loaded))
    label = debugging.label()
    compat.relocate(ctx, arrays[0], str(label), label.traceback)
    return arrays


mlir.register_lowering(_keep_p, _lower_keep, cacheable=False)


class Launch(NamedTuple):
    """A call of a loaded kernel.

    Attributes:
        aliases: maps an argument to the result that takes over its memory.
        may_be_long: whether it may run for so long that a user would interrupt it.
    """

    loaded: Loaded
    results: Sequence[jax.ShapeDtypeStruct]
    sizes: Sequence[int]
    tasks: Sequence[int]
    aliases: Mapping[int, int]
    may_be_long: bool

    def run(self, arguments: Sequence[Any]) -> Sequence[jax.Array]:
        target = "jaxscatter_parallel" if max(self.tasks) > 1 else "jaxscatter_serial"
        # XLA counts no work in a custom call, and runs a program with little on the caller's thread, which is then deaf
        # to Ctrl-C. An operand that the kernel ignores gives it enough to count.
        ballast = [lax.neg(lax.iota(np.int8, _COUNTED_OPERATIONS))] if self.may_be_long else []
        results = jax.ffi.ffi_call(target, self.results, input_output_aliases=dict(self.aliases))(
            *arguments,
            *ballast,
            key=np.int64(self.loaded.key),
            sizes=np.array([*self.sizes, len(ballast)], np.int64),
            tasks=np.array(self.tasks, np.int64),
        )
        return _keep_p.bind(*results, loaded=self.loaded)


def call(kernel: CpuKernel, aliases: Mapping[int, int], may_be_long: bool | None = None) -> Sequence[jax.Array]:
    """Runs a kernel on its arguments. By default its time is taken to follow their size."""
    debugging.dump("llvm", lambda: kernel.source("kernel"))
    if may_be_long is None:
        may_be_long = any(x.size > _MANY_ITEMS for x in kernel.arguments)
    launch = Launch(
        loaded=_register(kernel),
        results=kernel.results,
        sizes=kernel.sizes,
        tasks=kernel.tasks,
        aliases=aliases,
        may_be_long=may_be_long,
    )
    return launch.run(kernel.arguments)
