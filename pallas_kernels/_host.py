"""Runs a NumPy stand-in for a kernel from inside a JAX program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_kernels._kernel import Buffer, Kernel, KernelError
from pallas_kernels._memory import poison


@functools.cache
def _worker() -> ThreadPoolExecutor:
    """A thread that keeps subnormals. XLA's threads flush them, and so would any thread that they started."""
    executor = ThreadPoolExecutor(1, "pallas_kernels")
    executor.submit(lambda: None).result()
    return executor


def _transport_type(buffer: Buffer) -> jax.ShapeDtypeStruct:
    """A callback narrows 64-bit arrays when x64 is off, so they travel as pairs of words."""
    if buffer.dtype.itemsize == 8:
        return jax.ShapeDtypeStruct((buffer.size, 2), np.uint32)
    return jax.ShapeDtypeStruct((buffer.size,), buffer.dtype)


def call(
    simulate: Callable[[dict[Buffer, np.ndarray]], None], kernel: Kernel, operands: list[jax.Array]
) -> list[jax.Array]:
    """The outputs of `kernel` after `simulate` has updated, in place, an array for each of its global buffers."""
    worker = _worker()
    types = [_transport_type(buffer) for buffer in kernel.outputs]

    def callback(*arrays: Any) -> list[np.ndarray]:
        data = {}
        for buffer, array in zip(kernel.operands, arrays, strict=True):
            data[buffer] = np.array(array, copy=buffer.space == "output" or None).reshape(-1).view(buffer.dtype)
        data |= {buffer: poison(buffer.size, buffer.dtype) for buffer in kernel.outputs if buffer not in data}
        try:
            worker.submit(np.errstate(all="ignore")(simulate), data).result()
        except KernelError as error:
            raise KernelError(f"kernel {kernel.name}: {error}") from None
        results = [
            data[buffer].view(np.uint8) != 0 if buffer.dtype == bool else data[buffer] for buffer in kernel.outputs
        ]
        return [x.view(like.dtype).reshape(like.shape) for x, like in zip(results, types, strict=True)]

    packed = [lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x for x in operands]
    results = jax.pure_callback(callback, types, *packed)
    return [
        lax.bitcast_convert_type(x, buffer.dtype) if buffer.dtype.itemsize == 8 else x
        for x, buffer in zip(results, kernel.outputs, strict=True)
    ]
