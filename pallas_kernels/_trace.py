"""Records one thread's operation in the jaxpr being traced, and gives constants their types."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_kernels._kernel import Scalar, Target

BOOL, INT32, INT64, UINT32, FLOAT32 = map(np.dtype, ("bool", "int32", "int64", "uint32", "float32"))
HALVES = frozenset({np.dtype(jnp.float16), np.dtype(jnp.bfloat16)})
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
FLOATS = frozenset({FLOAT32, np.dtype("float64")})
DTYPES = HALVES | INTEGERS | FLOATS | {BOOL}

# Part of the key of JAX's tracing caches, so that a helper traced for one target is not reused for another.
_target = jax.make_user_context(None)

thread_op_p = core.Primitive("thread_op")
thread_op_p.multiple_results = True
thread_op_p.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray((), dtype) for dtype in results])


def tracing_for(target: Target) -> contextlib.AbstractContextManager[None]:
    return _target(target)


def current_target() -> Target:
    if _target.value is None:
        raise RuntimeError("a thread's operation was used outside a kernel; call it from the body given to launch()")
    return _target.value


def emit(op: str, operands: Sequence[Scalar], results: Sequence[np.dtype], **params: Any) -> list[Scalar]:
    """Adds `op` to the kernel. Each operand is a tracer or a NumPy scalar."""
    if current_target().interpret:
        return thread_op_p.bind(*operands, op=op, results=tuple(results), **params)
    from pallas_kernels import _mosaic

    return _mosaic.emit(op, operands, results, params)


def is_traced(value: Scalar) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_weak(value: Scalar) -> bool:
    """Whether `value` is a Python number, or stems from Python numbers alone, and so takes the dtype it meets."""
    if is_traced(value):
        return value.aval.weak_type
    return not isinstance(value, np.generic | bool) and getattr(value, "weak_type", isinstance(value, int | float))


def typed(value: Scalar, dtype: np.dtype | None = None) -> Scalar:
    """`value` as a tracer or NumPy scalar. Only a weak value takes `dtype`, by default int32 or float32."""
    if np.shape(value):
        raise TypeError(f"a kernel body is scalar code, but it used an array of shape {np.shape(value)}")
    if is_traced(value):
        if is_weak(value):
            return emit("convert", [value], [value.dtype if dtype is None else dtype])[0]
    elif not is_weak(value):
        value = np.asarray(value)[()]
    else:
        number = np.asarray(value).item()
        if dtype is None:
            dtype = FLOAT32 if isinstance(number, float) else INT32 if -(2**31) <= number < 2**31 else INT64
        value = dtype.type(number)
    if value.dtype not in DTYPES:
        raise TypeError(f"a kernel cannot hold a value of dtype {value.dtype}")
    return value


def alike(what: str, values: Sequence[Scalar], default: np.dtype | None = None) -> list[Scalar]:
    """`values` in their one dtype, which is `default` if they are all weak."""
    dtype = next((typed(value).dtype for value in values if not is_weak(value)), default)
    values = [typed(value, dtype) for value in values]
    if any(value.dtype != values[0].dtype for value in values):
        raise TypeError(f"{what} needs values of one dtype, but got {', '.join(str(x.dtype) for x in values)}")
    return values


def predicate(what: str, value: Scalar) -> Scalar:
    value = typed(value)
    if value.dtype != BOOL:
        raise TypeError(f"{what} has dtype {value.dtype}, but must be a bool")
    return value
