"""Finds a long body's kernel in the persistent cache by its layout, so that not even its scalar code is built."""

from __future__ import annotations

import io
import json
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxscatter._backends.cpu import machine
from jaxscatter._backends.cpu.runtime import cache, jit
from jaxscatter._backends.cpu.schedules.frame import Frame
from jaxscatter._core.layout import Layout
from jaxscatter._core.program import Operands
from jaxscatter._scalarize.fingerprint import fingerprint

# Shorter scalar code is built in a few hundredths of a second, which is not worth an entry for each count of elements.
_LONG_BODY = 500


class CachedCall(NamedTuple):
    """How to call a kernel that is loaded, and the constant tables that it takes."""

    launch: jit.Launch
    tables: list[np.ndarray]

    def call(self, operands: Operands) -> list[Array]:
        """Does what `Frame.call` did."""
        initials = [x for x in operands.initials if x is not None]
        results = self.launch.run([*operands.ids, *operands.inputs, *reversed(self.tables), *initials])
        return list(results[: len(operands.initials)])


def _identity(layout: Layout, spreads: bool) -> str | None:
    """All that decides a layout's kernel and its tasks, apart from the versions. None if it is not to be kept."""
    if layout.program.row_axes is not None or not cache.is_on():
        return None
    work = fingerprint(layout)
    if work is None:
        return None
    # The rules trace JAX functions, on which any of JAX's settings may bear.
    settings = sorted(item for item in jax.config.values.items() if "cache" not in item[0])
    return f"{work}{spreads}{machine.host()}{machine.caches()}{machine.threads()}{settings}"


def keep(frame: Frame) -> None:
    """Notes in the cache how to call the kernel of a finished frame."""
    identity = _identity(frame.layout, frame.element.spreads) if frame.element.values.size() >= _LONG_BODY else None
    if identity is None:
        return
    kernel = frame.kernel
    header = {
        "digest": jit.digest_of(kernel),
        "results": [(x.shape, x.dtype.name) for x in kernel.results],
        "sizes": kernel.sizes,
        "tasks": kernel.tasks,
        "may_be_long": frame.may_be_long(),
        "aliases": list(frame.aliases.items()),
        "tables": len(frame.element.tables),
    }
    file = io.BytesIO()
    file.write(json.dumps(header, default=int).encode() + b"\n")
    for table in frame.element.tables:
        np.save(file, table, allow_pickle=False)
    cache.write("call", identity, file.getvalue())


def find(layout: Layout, spreads: bool) -> CachedCall | None:
    """Loads the kernel that was kept for this layout, if there is one."""
    identity = _identity(layout, spreads)
    content = None if identity is None else cache.read("call", identity)
    if content is None:
        return None
    file = io.BytesIO(content)
    header = json.loads(file.readline())
    loaded = jit.load(header["digest"])
    if loaded is None:
        return None
    launch = jit.Launch(
        loaded=loaded,
        results=[jax.ShapeDtypeStruct(shape, np.dtype(name)) for shape, name in header["results"]],
        sizes=header["sizes"],
        tasks=header["tasks"],
        aliases=dict(header["aliases"]),
        may_be_long=header["may_be_long"],
    )
    return CachedCall(launch=launch, tables=[np.load(file, allow_pickle=False) for _ in range(header["tables"])])
