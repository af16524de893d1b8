"""Moves blocks between memory, where each lane has its own, and vectors, which hold one scalar of every lane."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxscatter._backends.cpu.llvm import half_precision
from jaxscatter._backends.cpu.llvm.pointers import Pointer
from jaxscatter._backends.cpu.llvm.values import Integer, Value, as_value, join
from jaxscatter._core.dtypes import INT64

# Blocks are transposed four scalars and four lanes at a time, which every processor does within a 128-bit register.
_SQUARE = 4
# Up to this step, lanes are picked out of one wide access.
_DENSE_STEP = 4
# One call moves up to this many neighbouring scalars of each lane.
_OUTLINED_RUN = 16


def load(pointer: Pointer, base: Integer, step: Integer, offsets: Sequence[int], lanes: int) -> list[Value]:
    """For each offset, the vector of `pointer[base + lane * step + offset]`. Only the base may differ by lane."""
    base_is_shared = getattr(base, "lanes", 1) == 1
    step_is_known = isinstance(step, int)
    if base_is_shared and (lanes == 1 or (step_is_known and step == 0)):
        start = pointer + base
        return [start[offset] for offset in offsets]
    if base_is_shared and step_is_known and max(offsets) - min(offsets) < abs(step) <= _DENSE_STEP:
        return _load_dense(pointer + base, step, offsets, lanes)
    if pointer.code.outlines:
        return _load_by_calls(pointer, base, step, offsets, lanes)
    return _load_by_lane(_starts(pointer, base, step, lanes), offsets)


def _load_dense(start: Pointer, step: int, offsets: Sequence[int], lanes: int) -> list[Value]:
    """Loads the blocks of all lanes at once, and picks each vector out of that."""
    places = [[lane * step + offset for lane in range(lanes)] for offset in offsets]
    low = min(min(row) for row in places)
    high = max(max(row) for row in places)
    span = (start + low).load(high - low + 1)
    return [span.pick([place - low for place in row]) for row in places]


def _load_by_lane(starts: Sequence[Pointer], offsets: Sequence[int]) -> list[Value]:
    """Loads a few neighbouring scalars of each lane at a time, and transposes them."""
    vectors = {}
    for first, count in _runs(offsets, _SQUARE if len(starts) % _SQUARE == 0 else 1):
        if count == 1:
            vectors[first] = join([start[first] for start in starts])
            continue
        padded = [(start + first).load_first(count, _SQUARE) for start in starts]
        squares = [join(padded[i::_SQUARE]) for i in range(_SQUARE)]
        for i, vector in enumerate(_transposed(squares)[:count]):
            vectors[first + i] = vector
    return [vectors[offset] for offset in offsets]


def store(
    pointer: Pointer, base: Integer, step: Integer, offsets: Sequence[int], values: Sequence[Value], lanes: int
) -> None:
    """The inverse of `load`."""
    values = [half_precision.convert(value, pointer.dtype).widen(lanes) for value in values]
    step_is_short = isinstance(step, int) and abs(step) <= _DENSE_STEP
    if lanes > 1 and getattr(base, "lanes", 1) == 1 and step_is_short and list(offsets) == list(range(abs(step))):
        _store_dense(pointer + base, step, values, lanes)
    elif pointer.code.outlines and lanes > 1:
        _store_by_calls(pointer, base, step, dict(zip(offsets, values, strict=True)), lanes)
    else:
        _store_by_lane(_starts(pointer, base, step, lanes), offsets, values)


def _store_dense(start: Pointer, step: int, values: Sequence[Value], lanes: int) -> None:
    """Weaves blocks that have no gaps between them into one vector, and stores that."""
    order = range(lanes) if step > 0 else reversed(range(lanes))
    places = [offset * lanes + lane for lane in order for offset in range(len(values))]
    woven = join(values).pick(places)
    lowest = min(0, (lanes - 1) * step)
    (start + lowest).store(woven)


def _store_by_lane(starts: Sequence[Pointer], offsets: Sequence[int], values: Sequence[Value]) -> None:
    """Transposes the vectors of a few neighbouring offsets at a time, and stores the scalars of each lane."""
    vectors = dict(zip(offsets, values, strict=True))
    for first, count in _runs(offsets, _SQUARE if len(starts) % _SQUARE == 0 else 1):
        if count == 1:
            for lane, start in enumerate(starts):
                start[first] = vectors[first].lane(lane)
            continue
        squares = _transposed([vectors[first + i] for i in _padded(count)])
        for lane, start in enumerate(starts):
            row = lane % _SQUARE
            left = lane - row
            start[first] = squares[row].pick(range(left, left + count))


def load_strided(pointer: Pointer, base: Integer, step: int, offsets: Sequence[int], lanes: int) -> list[Value]:
    """`load` with one base, for offsets that may reach past the step, as those of a stencil do."""
    vectors: dict[int, Value] = {}
    for window in _windows(offsets, step):
        vectors |= zip(window, load(pointer, base, step, window, lanes), strict=True)
    return [vectors[offset] for offset in offsets]


def store_strided(
    pointer: Pointer, base: Integer, step: int, offsets: Sequence[int], values: Sequence[Value], lanes: int
) -> None:
    """The inverse of `load_strided`."""
    vectors = dict(zip(offsets, values, strict=True))
    for window in _windows(offsets, step):
        within = [offset - window[0] for offset in window]
        store(pointer + window[0], base, step, within, [vectors[offset] for offset in window], lanes)


def _windows(offsets: Iterable[int], step: int) -> list[list[int]]:
    """The offsets in order, in groups that each lie within one step."""
    windows: list[list[int]] = []
    for offset in sorted(set(offsets)):
        if not windows or offset - windows[-1][0] >= abs(step):
            windows.append([])
        windows[-1].append(offset)
    return windows


def _load_by_calls(pointer: Pointer, base: Integer, step: Integer, offsets: Sequence[int], lanes: int) -> list[Value]:
    vectors: dict[int, Value] = {}
    staging = _staging(pointer, lanes)
    for first, count in _runs(offsets, _OUTLINED_RUN):
        _call(pointer + first, base, step, staging, count=count, lanes=lanes, stores=False)
        vectors |= {first + i: (staging + i * lanes).load(lanes) for i in range(count)}
    return [vectors[offset] for offset in offsets]


def _store_by_calls(pointer: Pointer, base: Integer, step: Integer, vectors: Mapping[int, Value], lanes: int) -> None:
    staging = _staging(pointer, lanes)
    for first, count in _runs(vectors, _OUTLINED_RUN):
        for i in range(count):
            staging[i * lanes] = vectors[first + i]
        _call(pointer + first, base, step, staging, count=count, lanes=lanes, stores=True)


def _staging(pointer: Pointer, lanes: int) -> Pointer:
    """Where the vectors of a run lie before or after a call."""
    code = pointer.code
    nbytes = _OUTLINED_RUN * lanes * pointer.dtype.itemsize
    if nbytes not in code.outlined:
        code.outlined[nbytes] = code.at_entry(f"alloca [{nbytes} x i8], align 64")
    return Pointer(code, code.outlined[nbytes], pointer.dtype)


def _call(
    pointer: Pointer, base: Integer, step: Integer, staging: Pointer, *, count: int, lanes: int, stores: bool
) -> None:
    """Moves a run between each lane's block and the staging, by a subroutine that is compiled once."""
    code = pointer.code
    numbers = [as_value(code, x).convert(INT64) for x in (base, step)]
    key = (pointer.dtype, numbers[0].lanes, count, lanes, stores)
    if key not in code.outlined:
        blocks, staged = (Pointer(code, code.new_name(), pointer.dtype) for _ in range(2))
        own = [Value(code, code.new_name(), INT64, x.lanes) for x in numbers]
        with code.subroutine([f"ptr {blocks.name}", f"ptr noalias {staged.name}", *map(str, own)]) as name:
            starts = _starts(blocks, own[0], own[1], lanes)
            if stores:
                _store_by_lane(starts, range(count), [(staged + i * lanes).load(lanes) for i in range(count)])
            else:
                for i, vector in enumerate(_load_by_lane(starts, range(count))):
                    staged[i * lanes] = vector
        code.outlined[key] = name
    code.line(f"call void {code.outlined[key]}(ptr {pointer.name}, ptr {staging.name}, {', '.join(map(str, numbers))})")


def _starts(pointer: Pointer, base: Integer, step: Integer, lanes: int) -> list[Pointer]:
    """The address of each lane's block."""
    base = as_value(pointer.code, base)
    return [pointer + base.lane(lane) + step * lane for lane in range(lanes)]


def _padded(count: int) -> list[int]:
    """The numbers below `count`, with the last repeated to fill a square's side."""
    return [min(i, count - 1) for i in range(_SQUARE)]


def _runs(offsets: Iterable[int], longest: int) -> Iterator[tuple[int, int]]:
    """The offsets as (first, count) runs of neighbours."""
    left = set(offsets)
    for first in sorted(left):
        if first not in left:
            continue
        count = 1
        while count < longest and first + count in left:
            count += 1
        left.difference_update(range(first, first + count))
        yield first, count


def _transposed(rows: Sequence[Value]) -> list[Value]:
    """Four vectors as squares side by side, each transposed."""
    a, b, c, d = rows
    ab_low = _mixed(a, b, (0, 4, 1, 5))
    cd_low = _mixed(c, d, (0, 4, 1, 5))
    ab_high = _mixed(a, b, (2, 6, 3, 7))
    cd_high = _mixed(c, d, (2, 6, 3, 7))
    return [
        _mixed(ab_low, cd_low, (0, 1, 4, 5)),
        _mixed(ab_low, cd_low, (2, 3, 6, 7)),
        _mixed(ab_high, cd_high, (0, 1, 4, 5)),
        _mixed(ab_high, cd_high, (2, 3, 6, 7)),
    ]


def _mixed(x: Value, y: Value, pattern: Sequence[int]) -> Value:
    """Applies one pattern to every four lanes. In it, 0 to 3 are those of `x`, and 4 to 7 those of `y`."""
    lanes = []
    for start in range(0, x.lanes, _SQUARE):
        for place in pattern:
            source, lane = divmod(place, _SQUARE)
            lanes.append(source * x.lanes + start + lane)
    return x.pick(lanes, y)
