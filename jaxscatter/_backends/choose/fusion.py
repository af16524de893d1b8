"""Where `fuse` looks for regions, what may join one, and what a row program or a second kernel takes.

Whether a region then becomes a kernel is for the model in `timing.py`. Costs here are counted in operations on one
item.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxscatter._analysis import counts, equinox, in_place
from jaxscatter._analysis.table import Kind, is_a, traits_of
from jaxscatter._analysis.workloads import Workload, WorkStep
from jaxscatter._backends.choose import demands, ladder, timing
from jaxscatter._backends.choose.demands import WIDE_ROW
from jaxscatter._backends.choose.timing import Times
from jaxscatter._backends.environment import Environment
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.drift import RUN
from jaxscatter._core.dtypes import HALF_TYPES, is_inexact
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._core.program import Options, Program, Shape, id_slots
from jaxscatter._scalarize.arrays import MAX_ITEMS, SHORT_AXIS, SMALL

# To read a byte from memory; to write one to fresh memory and read it back; and to read an item at an index.
_READING = 3
_STORING = 12
_LOOKING_UP = 12
# To write and read fewer bytes than this takes about as long as to start a few kernels.
_LEAST_SAVED_BYTES = 256 << 10
# The residuals of a smaller scan stay in the caches.
_LEAST_STACKED_BYTES = 4 << 20
# Half of the memory that a lane or a thread may have.
_MOST_RESIDUAL_BYTES = {"cpu": 128 << 10, "cuda": 4 << 10}
# Fewer items than this take XLA about as long as it takes to start a row program.
_LEAST_ITEMS = 1 << 14
# To keep lowering quick, a region is sought only through a serial operation, or one on this many items.
_LEAST_SEED_ITEMS = 1 << 11
# A smaller gain, in seconds, is within what a kernel may cost the code round it, which the model does not see.
_LEAST_GAIN = 30e-6
_LONG_LOOP = 1000
TOO_LITTLE = "it is too little work for a kernel"
# From this side a product with shared weights is faster as one matrix product for all elements.
_LAYER_SIDE = 16
# A product with two sides this long is blocked for the cache by XLA, and a row this long fills its vectors.
_WIDE_SIDE = 32
# Fewer elements than this leave SIMD lanes or multiprocessors idle, so only a CPU's loops are tried with them.
_FEWEST_ELEMENTS = {"cpu": timing.FEW_ELEMENTS, "cuda": 1024}
# A shorter axis stays within an element if the grid has others.
LONG_AXIS = 8
# A loop whose parts do not meet has axes without number, and no grid is sought among so many.
MOST_GRID_AXES = 5
# A row program is meant to be short. What lies beyond this many operations is stored.
LONGEST_ROW_BODY = 64

# XLA runs these one matrix at a time, or each iteration for all elements.
_SERIAL = Kind.MATRIX | Kind.LOOP | Kind.SAMPLER
_JOINS = Kind.JOIN | Kind.UPDATE


def obstacle(jaxpr: ClosedJaxpr, options: Options, environment: Environment) -> str | None:
    """Why nothing of a function can be a kernel."""
    if has_symbolic_shapes(jaxprs.equations(jaxpr)):
        return "a shape is symbolic"
    if options.implementation is not None or options.is_reproducible:
        return None
    return ladder.obstacle(ladder.wanted(options, environment), environment)


def may_fall_back(options: Options, environment: Environment) -> bool:
    """Whether XLA may take a region that failed. It keeps no reproducible mode's promise, and hides no user's error."""
    named = options.implementation
    cannot_serve = named not in (None, "xla") and ladder.obstacle(str(named), environment)
    return not (options.is_reproducible or cannot_serve)


def has_symbolic_shapes(eqns: Iterable[JaxprEqn]) -> bool:
    shapes = {shape_of(atom) for eqn in eqns for atom in (*eqn.invars, *eqn.outvars)}
    return any(jax.export.is_symbolic_dim(length) for shape in shapes for length in shape)


def may_gain(eqn: JaxprEqn) -> bool:
    """Whether an equation is or holds one that a region or a rewrite may start from."""
    if compat.sparse_definition(eqn) or equinox.is_defined(eqn) or is_a(eqn, Kind.CUMULATIVE):
        return True
    return is_slow_in_xla(eqn) or any(map(_holds_a_gain, jaxprs.inner_jaxprs(eqn)))


@jaxprs.per_body
def _holds_a_gain(jaxpr: Any) -> bool:
    return any(map(may_gain, jaxpr.eqns))


def is_slow_in_xla(eqn: JaxprEqn) -> bool:
    """Whether XLA ends its fusions at an equation, or has no vector code for it."""
    name = eqn.primitive.name
    if name == "gather" or is_a(eqn, Kind.SCATTER | Kind.PROGRAM | Kind.BRANCH | Kind.SORT | _SERIAL):
        return True
    if is_a(eqn, _JOINS):
        return is_inexact(aval_of(eqn.outvars[0]).dtype)
    if name == "dot_general":
        return not _has_long_sides(eqn)
    if name == "conv_general_dilated":
        return all(isinstance(side, int) for side in shape_of(eqn.invars[1])) and _filter_items(eqn) < _LAYER_SIDE**2
    if is_a(eqn, Kind.FOLD):
        return any(isinstance(side, int) and 1 < side < _WIDE_SIDE for side in shape_of(eqn.invars[0]))
    return False


def _filter_items(convolution: JaxprEqn) -> int:
    """The weights of one group of features."""
    return counts.items(convolution.invars[1]) // convolution.params["feature_group_count"]


def is_dense(eqn: JaxprEqn) -> bool:
    """Whether an equation is a product of whole matrices, which no grid of several axes may take item by item."""
    return eqn.primitive.name == "dot_general" and _has_long_sides(eqn, _LAYER_SIDE)


def _has_long_sides(product: JaxprEqn, long: int = _WIDE_SIDE) -> bool:
    """Whether a product's rows, columns and sums are all long, so that no element's part of it is small."""
    if not all(isinstance(side, int) for atom in product.invars for side in shape_of(atom)):
        return True
    roles = counts.roles(product.params, *map(shape_of, product.invars))
    return all(max(sides, default=1) >= long for sides in roles)


def starts_a_kernel(eqn: JaxprEqn) -> bool:
    """Whether an equation is worth a kernel, and is not left to XLA for the sake of the ids that come from it.

    That holds for an index that is rounded from a float, which would otherwise have to be stored for its fraction.
    """
    return _makes_indices(eqn) or is_slow_in_xla(eqn) or is_a(eqn, Kind.PRODUCT | Kind.FOLD)


def _makes_indices(eqn: JaxprEqn) -> bool:
    is_rounding = eqn.primitive.name == "convert_element_type" and is_inexact(aval_of(eqn.invars[0]).dtype)
    return is_rounding and aval_of(eqn.outvars[0]).dtype.kind in "iu"


def stored_by_xla(eqn: JaxprEqn) -> Sequence[Any]:
    """The operands and results of an equation that XLA would have in memory."""
    name = eqn.primitive.name
    if name in ("convert_element_type", "gather", "pad") or not starts_a_kernel(eqn):
        return ()
    return eqn.outvars if is_a(eqn, _JOINS) else [*eqn.invars, *eqn.outvars]


def reads_from_memory(eqn: JaxprEqn) -> bool:
    """Whether XLA stores the operands of an equation, where a row program cannot take it in."""
    return not is_a(eqn, Kind.ELEMENTWISE | Kind.MOVE | Kind.REDUCE | Kind.SCATTER | Kind.PROGRAM)


def one_axis_serves(work: Workload) -> bool:
    """Whether the elements along one axis are small, and none waits in a loop for a part of itself.

    More axes would then only move sums from an element's registers to memory.
    """
    steps = list(work.block.all_steps())
    largest = max((part.items for step in steps for part in step.results if part.is_own), default=0)
    return largest <= MAX_ITEMS and not work.is_open_ended


def fills_lanes(length: int) -> bool:
    """Whether the last axis of a grid is long enough for neighbouring elements to run along it."""
    return length >= _FEWEST_ELEMENTS["cpu"]


def reads_slice_in_place(row: int) -> bool:
    """Whether a kernel reads rows of this many items from where a slice lies. Short ones load faster from a copy."""
    return row >= WIDE_ROW


def gathers_many_narrow_rows(eqn: JaxprEqn, options: Options) -> bool:
    """Whether an equation is a gather that is likely to start a kernel with an element in each lane or thread."""
    if eqn.primitive.name != "gather" or math.prod(eqn.params["slice_sizes"]) >= WIDE_ROW:
        return False
    return any(has_many_items(atom, options) for atom in (*eqn.invars[1:], *eqn.outvars))


def makes_many_indices(eqn: JaxprEqn, options: Options) -> bool:
    return _makes_indices(eqn) and has_many_items(eqn.outvars[0], options)


def has_many_items(atom: Any, options: Options) -> bool:
    return counts.items(atom) >= (_FEWEST_ELEMENTS["cpu"] if options.implementation else _LEAST_ITEMS)


def pays_to_recompute(*, before: int, after: int, is_in_kernels: bool) -> bool:
    """Whether to stack fewer bytes in each iteration of a scan. What is computed again may take kernels of its own."""
    return 2 * after <= before and (is_in_kernels or before - after >= _LEAST_SAVED_BYTES)


def pays_to_repeat(scan: JaxprEqn, nbytes: int) -> bool:
    """Whether a kernel runs an iteration of a scan in less time than it takes to stack this many bytes for it."""
    is_large = nbytes * scan.params["length"] >= _LEAST_STACKED_BYTES
    return is_large and counts.operations(scan.params["jaxpr"].eqns) <= cost_of_storing(nbytes)


def fits_an_element(nbytes: int, platform: str) -> bool:
    """Whether one kernel can run both passes of a gradient, with this many bytes of residuals for each element."""
    return nbytes <= _MOST_RESIDUAL_BYTES[platform]


def can_hold_stacks(nbytes: int, platform: str) -> bool:
    """Whether an element has room for the stacked results of a scan. Otherwise they stream to their arrays."""
    return fits_an_element(nbytes // 2, platform)


def cost_of_reading(nbytes: int) -> float:
    return _READING * nbytes


def cost_of_storing(nbytes: int) -> float:
    return _STORING * nbytes


def cost_of_computing(eqn: JaxprEqn) -> float | None:
    """The cost of an equation in a second kernel. None for one that is never run twice."""
    name = eqn.primitive.name
    if name == "gather":
        return _LOOKING_UP * aval_of(eqn.outvars[0]).size
    if is_a(eqn, Kind.MOVE):
        return 0
    is_simple = is_a(eqn, Kind.ELEMENTWISE | Kind.REDUCE) or name == "custom_jvp_call"
    if is_simple or (name == "dot_general" and not _has_long_sides(eqn)):
        return counts.operations([eqn])
    return None


class Member(NamedTuple):
    """One element's part of an equation.

    Attributes:
        shapes: those of its operands and results.
        is_shared: for each operand, whether all elements have the same.
        ends: whether all the elements meet in its result.
        is_sparse: whether an operand is a constant that is mostly zeros.
        is_on_state: whether its first operand is an argument of the jaxpr, which XLA may change where it lies.
    """

    eqn: JaxprEqn
    shapes: Sequence[Shape]
    is_shared: Sequence[bool]
    ends: bool
    is_sparse: bool
    is_on_state: bool


class CostRule:
    """The rule for one target. A named implementation fuses whatever it can."""

    def __init__(self, options: Options, environment: Environment, is_in_loop: bool = False) -> None:
        self._is_in_loop = is_in_loop
        self._is_named = options.implementation is not None
        self._is_reproducible = options.is_reproducible
        self._is_order_independent = options.order_independent
        self.platform = environment.platform
        self.fewest_elements = _FEWEST_ELEMENTS.get("cpu" if self._is_named else self.platform, math.inf)
        # A GPU gains nothing from a few threads.
        self._takes_few = self.platform == "cpu" and options.implementation in (None, "native")

    def is_seed(self, eqn: JaxprEqn) -> bool:
        """Whether to look for a region through an equation. A program of only small arrays is not searched."""
        is_large = is_a(eqn, _SERIAL) or counts.largest(eqn) >= _LEAST_SEED_ITEMS
        return is_slow_in_xla(eqn) and (self._is_named or is_large)

    def is_too_small_for_rows(self, eqn: JaxprEqn) -> bool:
        is_forced = self._is_named or self._is_reproducible
        return not is_forced and not is_a(eqn, Kind.PROGRAM) and counts.largest(eqn) < _LEAST_ITEMS

    def has_enough(self, elements: int) -> bool:
        """Whether an axis has enough elements to keep the lanes or the multiprocessors busy."""
        return elements >= self.fewest_elements

    def suits_one_element(self, eqn: JaxprEqn) -> bool:
        """Whether an equation may join a region of one element. One that is long work by itself stays XLA's."""
        if not self._takes_few:
            return False
        if is_a(eqn, Kind.CONTROL):
            inner = (step for jaxpr in jaxprs.inner_jaxprs(eqn) for step in jaxprs.equations(jaxpr))
            return all(map(self._keeps_promises, inner))
        return self._keeps_promises(eqn) and counts.largest(eqn) <= MAX_ITEMS

    def _keeps_promises(self, eqn: JaxprEqn) -> bool:
        """Whether the plain code of an equation will do. It adds up in order, in f32 however long the sum."""
        if not is_a(eqn, Kind.PROGRAM):
            return not (self._is_order_independent and is_a(eqn, Kind.SCATTER))
        program = eqn.params["program"]
        if not any(map(program.accumulates, program.outputs)):
            return True
        return not program.options.order_independent and math.prod(program.grid) <= RUN

    def adds_many_in_the_body(self, indices: int) -> bool:
        """Whether an element with this many indices adds at them itself. It would loop over stored ones anyway."""
        return self.platform == "cpu" and indices > SHORT_AXIS

    def suits_a_body(self, part: Member, elements: int) -> bool:
        """Whether an equation may join a region. Large dense products stay XLA's, and tuned programs ours."""
        eqn = part.eqn
        name = eqn.primitive.name
        result_items = math.prod(part.shapes[-1])
        if name == "dot_general":
            rows, summed, columns = (max(sides, default=1) for sides in counts.roles(eqn.params, *part.shapes[:2]))
            if part.ends:
                return result_items < _LAYER_SIDE**2 // 4
            weights = [shape for shape, is_shared in zip(part.shapes, part.is_shared, strict=False) if is_shared]
            is_layer = any(sorted(shape)[-2] >= _LAYER_SIDE for shape in weights if len(shape) > 1)
            is_dense = sorted([rows, summed, columns])[1] >= _WIDE_SIDE
            if self.platform == "cuda" and not weights and 1 in (rows, columns):
                return True  # XLA waits for each matrix to come from memory, and a team may have it at hand.
            return part.is_sparse or not (is_layer or is_dense)
        if name == "conv_general_dilated":
            return math.prod(part.shapes[1]) < _LAYER_SIDE**2
        if is_a(eqn, Kind.WRITE) and part.is_on_state and not part.ends and in_place.changes_little(eqn, part.shapes):
            return False
        if is_a(eqn, Kind.REDUCE) and part.ends:
            return result_items <= SMALL
        if (name == "gather" or is_a(eqn, Kind.SCATTER)) and part.is_shared[1]:
            # With more indices than elements, these would be the columns of a table, and its rows the true elements.
            return math.prod(part.shapes[1][:-1]) <= max(elements // 2, 8)
        if is_a(eqn, Kind.PROGRAM):
            program = eqn.params["program"]
            is_small = math.prod(program.grid) <= elements * SMALL // 4
            return program.obstacle is None and (part.ends or is_small)
        return True

    def iterations(self, step: WorkStep) -> float:
        """How often a loop of few elements is taken to run. An outermost one may lose microseconds, or gain seconds."""
        return _LONG_LOOP if step.is_open_ended and not self._is_in_loop else step.times

    def judge(self, work: Workload, saved: int) -> tuple[Times, str | None]:
        """The two estimates for a stage, and why it is better left to XLA and to row programs, if it is."""
        are_few = not self.has_enough(work.elements)
        if are_few:
            steps = [step._replace(times=self.iterations(step)) for step in work.block.steps]
            work = work._replace(block=work.block._replace(steps=steps))
        times = timing.estimate(work, self.platform, has_row_programs=True, is_in_loop=self._is_in_loop)
        kinds = {traits_of(step.name).kind for step in work.block.steps}
        if Kind.PROGRAM in kinds and not saved:
            return times, "it is one of our kernels already"
        if are_few or not self._is_named:
            reason = times.why_no_kernel(timing.MARGIN_OF_FEW if are_few else timing.MARGIN)
            is_little = (times.xla if reason else times.gain) < _LEAST_GAIN
            return times, TOO_LITTLE if is_little and (are_few or not work.is_open_ended) else reason
        if any(kind in _SERIAL | Kind.SORT | Kind.CUMULATIVE for kind in kinds):
            return times, None
        has_columns = any(part.is_last and part.items > work.elements for part in work.inputs)
        if Kind.PRODUCT not in kinds and (has_columns or any(map(demands.moves_wide_rows, work.block.steps))):
            return times, "it does little to each item of wide rows"
        return times, None if saved else "a kernel would save no memory traffic"

    def why_not_rows(self, program: Program, is_ours: bool, shares_its_array: bool) -> str | None:
        """Why a scatter, or a gather with what follows it, is better left to XLA."""
        output = program.outputs[0]
        scatters = bool(id_slots(output.dims))
        if self._is_named or (self._is_reproducible and scatters and output.depends_on_order):
            return None
        items = math.prod(program.grid)
        width = math.prod(program.grid[len(program.element_axes()) :])
        if items < _LEAST_ITEMS:
            return TOO_LITTLE
        if is_ours:
            return None
        if (output.initial or shares_its_array) and math.prod(output.shape) > 4 * items:
            return "XLA updates a few rows of a large array in place"
        if self.platform != "cpu":
            # The gain is in combining the updates of one place, so a batch with a few ids has wide rows too.
            ids = math.prod(program.grid[axis] for axis in program.indexed_axes(id_slots(output.dims)))
            is_narrow_sum = scatters and output.reduction.is_linear and items < WIDE_ROW * ids and not output.overwrites
            return (
                None if is_narrow_sum or (scatters and output.dtype in HALF_TYPES) else "XLA fuses it as well on a GPU"
            )
        if (output.overwrites or not scatters) and width < WIDE_ROW:
            return "XLA copies narrow rows as fast"
        return None
