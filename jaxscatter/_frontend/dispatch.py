"""Eager calls. To check arguments and build a program takes longer than a small kernel runs, so `jit` caches both."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array

from jaxscatter._core import compat, jaxprs

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_STATIC = (int, float, bool, str, type(None))


def jitted_when_eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A decorator for an operation that reads no values from its arrays while it is traced.

    It applies where every argument is a JAX array or a plain Python value, and no transform is under way.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        values = (*args, *kwargs.values())
        if not compat.is_eager() or not all(isinstance(x, (*_STATIC, Array)) for x in values):
            return function(*args, **kwargs)
        # 0, 0.0, -0.0 and False are equal, but their texts are not.
        static = tuple(... if isinstance(x, Array) else (x, repr(x)) for x in values)
        return _jitted(function, static, tuple(kwargs))(*(x for x in values if isinstance(x, Array)))

    return call


@jaxprs.cached
def _jitted(function: Callable[..., Any], static: tuple[Any, ...], keywords: tuple[str, ...]) -> Callable[..., Any]:
    def of_arrays(*arrays: Array) -> Any:
        stream = iter(arrays)
        values = [next(stream) if x is ... else x[0] for x in static]
        args, named = jaxprs.split(values, len(values) - len(keywords))
        return function(*args, **dict(zip(keywords, named, strict=True)))

    of_arrays.__name__ = function.__name__
    return jax.jit(of_arrays)
