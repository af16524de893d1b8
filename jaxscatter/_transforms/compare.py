"""`compare`: races and checks a function with and without `fuse`, and finds the regions that lose or disagree."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import numbers
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._backends import environment
from jaxscatter._core import prng
from jaxscatter._core.dtypes import is_inexact
from jaxscatter._frontend.tracing.call import RegionKey
from jaxscatter._fusion.records import Fused, Rewritten
from jaxscatter._primitives import notes
from jaxscatter._transforms.explanation import Explanation, bytes_text, counted, grouped, source_lines
from jaxscatter._transforms.fuse import fuse, fuse_only, name_of

# A race ends after this long, once each side has had the fewest turns.
_RACE_SECONDS = 1.0
_FEWEST_TURNS = 3
# A turn repeats a call for this long, so that the clock and the dispatch to a GPU count for little.
_TURN_SECONDS = 0.01
_MOST_PRINTED = 20


class Outcome(enum.Enum):
    KEPT = "kept"
    SLOWER = "left out, as it is no faster"
    DISAGREES = "left out, as it disagrees"
    UNTRIED = "left out, as there was no time to try it"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What `compare` measured. Print it for the rest: times, memory, the machine, and each region.

    Attributes:
        speedup: the time of `jax.jit(f)` over that of `jax.jit(js.fuse(f))`.
        error: the largest difference in any result, as a share of that result's largest value.
        fastest: `f`, fused in only those regions that agreed and won. On other shapes it is `js.fuse(f)`.
    """

    speedup: float
    error: float
    fastest: Callable[..., Any]
    _verdicts: Sequence[tuple[Fused, Outcome]]
    _rewrites: Sequence[tuple[Rewritten, Outcome]]
    _lines: Sequence[str]

    def __repr__(self) -> str:
        groups = grouped(self._verdicts, lambda pair: (source_lines(pair[0]), pair[0].elements, pair[1]))
        groups.sort(key=lambda group: group[0][1] is Outcome.KEPT)
        lines = [
            f"{counted(len(group), 'region')} of {counted(region.elements, 'element')} at {source_lines(region)}: "
            + verdict.value
            for group in groups
            for region, verdict in group[:1]
        ]
        lines[:0] = dict.fromkeys(f"rewrite at {x.place}, {x.text}: {verdict.value}" for x, verdict in self._rewrites)
        if len(lines) > _MOST_PRINTED + 1:
            lines[_MOST_PRINTED:] = [f"... and {len(lines) - _MOST_PRINTED} more"]
        return "\n".join([*self._lines, *lines, *environment.description()])


def compare(f: Callable[..., Any], *, tolerance: float | None = None, seconds: float = 120) -> Callable[..., Report]:
    """Gives a function that races `jax.jit(f)` against `jax.jit(js.fuse(f))` on its arguments, and checks the results.

    If the whole is slower or disagrees, it finds the regions at fault by leaving regions out, and shows its progress
    on standard error. `f` is run many times, with any side effects that it has.

    Args:
        f: a function that `jax.jit` takes as it is. Bind static arguments with `functools.partial`.
        tolerance: the largest `error` that counts as agreement. By default, the square root of each result's machine
            epsilon, which is 3.5e-4 for f32, and 0 for integers.
        seconds: no trial of the search starts that would end later than this. The first race always runs.

    Example:
        >>> report = js.compare(jnp.linalg.inv)(jnp.eye(3) + jnp.ones((5000, 3, 3)))
        >>> report.error < 1e-5
        True
        >>> inverse = jax.jit(report.fastest)
    """
    if not callable(f):
        raise TypeError(f"js.compare takes a function, but got {type(f).__name__}; write js.compare(f)(*args)")
    _check_amount("seconds", seconds)
    if tolerance is not None:
        _check_amount("tolerance", tolerance)

    def run(*args: Any, **kwargs: Any) -> Report:
        if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves((args, kwargs))):
            raise TypeError("js.compare runs the function, so it needs real arrays; call it outside jit, vmap and grad")
        return _Comparison(f, (args, kwargs), tolerance, deadline=time.perf_counter() + seconds).report()

    return run


def _check_amount(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ValueError(f"js.compare: {name} must be a number that is not negative, but got {value!r}")


class _Build(NamedTuple):
    """A compiled function, with its arguments bound."""

    run: Callable[[], Any]
    compile_seconds: float
    temporary_bytes: int
    regions: list[Fused]
    rewrites: list[Rewritten]


class _Race(NamedTuple):
    """The median time of a call on each side, in seconds."""

    before: float
    after: float

    @property
    def speedup(self) -> float:
        return self.before / self.after


class _Comparison:
    def __init__(self, f: Callable[..., Any], arguments: Any, tolerance: float | None, deadline: float) -> None:
        self._f = f
        self._arguments = jax.device_put(arguments)
        self._tolerance = tolerance
        self._deadline = deadline
        self._stock = self._build(f)
        self._expected = jax.tree.leaves(self._stock.run())

    def report(self) -> Report:
        started = time.perf_counter()
        whole = self._build(fuse(self._f))
        error, agrees = self._check(whole)
        race = _race(self._stock, whole)
        # The other regions only keep XLA from rounding what these do, and come and go with them.
        regions = [region for region in whole.regions if region.saved is not None]
        # Rewrites are tried first, since regions are found in what they give.
        keys = list(dict.fromkeys([*(x.key for x in whole.rewrites), *(region.key for region in regions)]))
        lines = [
            f"{name_of(self._f)}: {race.speedup:.2f} times the speed of stock JAX, with an error of {error:.2g}"
            + ("" if agrees else ", which is over the tolerance"),
            _build_line("stock", self._stock, race.before),
            _build_line("fused", whole, race.after),
        ]
        # With no region the two programs are the same, and a race only shows the noise.
        if agrees and (race.speedup >= 1 or not (whole.regions or whole.rewrites)):
            verdicts = dict.fromkeys(keys, Outcome.KEPT)
            fastest = fuse(self._f)
        else:
            _progress(f"{lines[0]}. Searching {counted(len(keys), 'region')}.")
            verdicts, best = self._search(keys, Outcome.SLOWER if agrees else Outcome.DISAGREES, started)
            kept = frozenset(key for key in keys if verdicts[key] is Outcome.KEPT)
            fastest = _on_these_shapes(self._f, kept, _types(self._arguments))
            if kept:
                final = _race(self._stock, best)
                lines.append(f"{_build_line('fastest', best, final.after)}; {final.speedup:.2f} times stock's speed")
            else:
                lines.append("fastest: stock")
        pairs = [(region, verdicts[region.key]) for region in regions]
        rewrites = [(rewrite, verdicts[rewrite.key]) for rewrite in whole.rewrites]
        return Report(
            speedup=race.speedup, error=error, fastest=fastest, _verdicts=pairs, _rewrites=rewrites, _lines=lines
        )

    def _search(
        self, keys: list[RegionKey], of_whole: Outcome, started: float
    ) -> tuple[dict[RegionKey, Outcome], _Build]:
        """Bisects. A group of regions joins those that are kept if the result agrees, and beats the best so far."""
        verdicts = dict.fromkeys(keys, of_whole if len(keys) == 1 else Outcome.UNTRIED)
        best = self._stock
        kept: list[RegionKey] = []
        pending = _halves(keys)
        while pending:
            # A trial is taken to last as long as the one before.
            now = time.perf_counter()
            if now + (now - started) > self._deadline:
                break
            started = now
            group = pending.pop(0)
            trial = self._build(fuse_only(self._f, frozenset([*kept, *group])))
            verdict = self._judge(trial, best)
            _progress(f"{counted(len(group), 'region')} beside {len(kept)} kept: {verdict.value}")
            if verdict is Outcome.KEPT:
                best = trial
                kept += group
            if verdict is Outcome.KEPT or len(group) == 1:
                verdicts |= dict.fromkeys(group, verdict)
            else:
                pending[:0] = _halves(group)
        return verdicts, best

    def _judge(self, trial: _Build, best: _Build) -> Outcome:
        _, agrees = self._check(trial)
        if not agrees:
            return Outcome.DISAGREES
        return Outcome.KEPT if _race(best, trial).speedup > 1 else Outcome.SLOWER

    def _build(self, function: Callable[..., Any]) -> _Build:
        args, kwargs = self._arguments
        start = time.perf_counter()
        with notes.recording() as noted:
            # A new function is in none of JAX's caches, so it is lowered, and its compilation is timed.
            compiled = jax.jit(lambda args, kwargs: function(*args, **kwargs)).lower(args, kwargs).compile()
        return _Build(
            run=functools.partial(compiled, args, kwargs),
            compile_seconds=time.perf_counter() - start,
            temporary_bytes=getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0),
            regions=Explanation.of(noted).regions,
            rewrites=Explanation.of(noted).rewrites,
        )

    def _check(self, build: _Build) -> tuple[float, bool]:
        """The largest error of any result, and whether each is within its tolerance."""
        errors = list(map(_error, jax.tree.leaves(build.run()), self._expected))
        tolerances = [_default_tolerance(x) if self._tolerance is None else self._tolerance for x in self._expected]
        return max(errors, default=0.0), all(a <= b for a, b in zip(errors, tolerances, strict=True))


def _halves(keys: list[RegionKey]) -> list[list[RegionKey]]:
    middle = len(keys) // 2
    return [keys[:middle], keys[middle:]] if middle else []


def _progress(line: str) -> None:
    print(f"js.compare: {line}", file=sys.stderr, flush=True)


def _build_line(name: str, build: _Build, seconds: float) -> str:
    memory = bytes_text(build.temporary_bytes)
    return f"{name}: {1e3 * seconds:,.3f} ms a call, {build.compile_seconds:.1f} s to compile, {memory} of temporaries"


def _types(arguments: Any) -> Any:
    leaves, tree = jax.tree.flatten(arguments)
    return tree, [(jax.typeof(x).shape, jax.typeof(x).dtype) for x in leaves]


def _on_these_shapes(f: Callable[..., Any], kept: frozenset[RegionKey], types: Any) -> Callable[..., Any]:
    tried = fuse_only(f, kept) if kept else f
    whole = fuse(f)

    @functools.wraps(f, updated=())
    def fastest(*args: Any, **kwargs: Any) -> Any:
        return (tried if _types((args, kwargs)) == types else whole)(*args, **kwargs)

    return fastest


def _default_tolerance(x: jax.Array) -> float:
    return 0.0 if prng.is_key(x.dtype) or not is_inexact(x.dtype) else math.sqrt(jnp.finfo(x.dtype).eps)


def _error(got: jax.Array, expected: jax.Array) -> float:
    """Infinite where only one side has a NaN or an infinity, or where `expected` is all zeros and `got` is not."""
    if prng.is_key(expected.dtype):
        return _error(jax.random.key_data(got), jax.random.key_data(expected))
    a, b = np.asarray(got), np.asarray(expected)
    with np.errstate(all="ignore"):
        differs = (a != b) & ((a == a) | (b == b))
        if not differs.any():
            return 0.0
        if is_inexact(b.dtype):
            wide = np.result_type(np.float64, b.dtype if b.dtype.kind == "c" else np.float64)
            a, b = a.astype(wide), b.astype(wide)
            gaps = np.abs(a[differs] - b[differs])
        else:  # Python's integers neither round nor overflow.
            gaps = np.abs(a[differs].astype(object) - b[differs].astype(object)).astype(float)
            b = b.astype(float)
        error = gaps.max() / np.abs(b[np.isfinite(b)]).max(initial=0)
    return math.inf if math.isnan(error) else float(error)


def _turn(build: _Build, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(build.run())
    return (time.perf_counter() - start) / calls


def _race(before: _Build, after: _Build) -> _Race:
    """The two take turns, so that a change in the machine's load falls on both."""
    end = time.perf_counter() + _RACE_SECONDS
    calls = [math.ceil(_TURN_SECONDS / _turn(build, calls=1)) for build in (before, after)]
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_TURNS or time.perf_counter() < end:
        rounds.append(list(map(_turn, (before, after), calls)))
    return _Race(*map(statistics.median, zip(*rounds, strict=True)))
