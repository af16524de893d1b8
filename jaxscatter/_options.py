"""Options, which are set for a block of code or for one call."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, TypedDict, Unpack

import jax

from jaxscatter._core.program import Options

Implementation = Literal["native", "pallas", "interpret", "xla"]
_IMPLEMENTATIONS = (None, "native", "pallas", "interpret", "xla")

# Part of the cache key of every jit, so a function that was traced under other options is traced again.
_current = jax.make_user_context(Options())


class OptionKeywords(TypedDict, total=False):
    """The keywords of `options`, which every operation takes too."""

    implementation: Implementation | None


def _changed(options: Options, changes: dict[str, Any]) -> Options:
    if unknown := changes.keys() - OptionKeywords.__annotations__.keys():
        raise TypeError(
            f"unexpected keyword argument {min(unknown)!r}; the options are {', '.join(OptionKeywords.__annotations__)}"
        )
    if changes.get("implementation") not in _IMPLEMENTATIONS:
        raise ValueError(f"implementation is {changes['implementation']!r}; use one of {_IMPLEMENTATIONS}")
    return dataclasses.replace(options, **changes)


def resolve(keywords: OptionKeywords) -> Options:
    """The options of one call. A keyword that is None leaves the option as it stands."""
    current = _current.value
    _changed(current, dict(keywords))
    return _changed(current, {name: value for name, value in keywords.items() if value is not None})


def exactly(resolved: Options) -> contextlib.AbstractContextManager[None]:
    return _current(resolved)


@contextlib.contextmanager
def options(**changes: Unpack[OptionKeywords]) -> Iterator[None]:
    """Sets options for every operation that is traced inside the block. Those not named keep their values.

    Args:
        implementation: None chooses. "native" is the CPU kernels, "pallas" the GPU kernels, "interpret" the GPU
            kernels run on the CPU, and "xla" plain `lax`. One that is named and cannot serve raises an error.

    Example:
        >>> with js.options(implementation="xla"):
        ...     print(js.segment_sum(jnp.ones(3), jnp.array([0, 1, 1]), 2))
        [1. 2.]
    """
    with _current(_changed(_current.value, dict(changes))):
        yield
