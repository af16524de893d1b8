"""One record for each primitive. A pass asks it for a primitive's class, and keeps no list of names."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxscatter._analysis import axis_rules as axes
from jaxscatter._core import jaxprs
from jaxscatter._core.reductions import MAX, MIN, PROD, SUM, Reduction


class Kind(enum.Flag):
    """The class of a primitive. Each has one of those above `OTHER`, and the rest are unions."""

    ELEMENTWISE = enum.auto()
    IDENTITY = enum.auto()
    PLACEMENT = enum.auto()  # An identity that tells XLA where or when to compute, so a region ends there.
    BROADCAST = enum.auto()
    RESHAPE = enum.auto()
    TRANSPOSE = enum.auto()
    SLICE = enum.auto()  # Reads one operand at static places.
    JOIN = enum.auto()
    FILL = enum.auto()  # Makes an array from its shape alone.
    LOOKUP = enum.auto()  # Reads its first operand at run-time indices.
    UPDATE = enum.auto()  # Writes one slice of it.
    SCATTER = enum.auto()
    REDUCE = enum.auto()
    SEARCH = enum.auto()
    CUMULATIVE = enum.auto()
    SORT = enum.auto()
    PRODUCT = enum.auto()
    ELIMINATION = enum.auto()  # A factorisation or a solve that becomes loops past a size.
    FACTORISATION = enum.auto()  # Any other.
    RANDOM = enum.auto()
    SAMPLER = enum.auto()  # Draws random numbers in a loop of its own.
    CALL = enum.auto()  # Means no more than its equations do.
    CUSTOM_DERIVATIVE = enum.auto()  # A call with a JVP or a VJP of the user's.
    CUSTOM_CALL = enum.auto()  # A call with another rule of its own.
    WRAPPER = enum.auto()  # Holds the user's code, and is no plain call of it.
    SHARD_MAP = enum.auto()
    BRANCH = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()
    REVERSIBLE_WHILE = enum.auto()
    PROGRAM = enum.auto()
    VOTE = enum.auto()  # Reduces over whichever elements run together. See `equinox.py`.
    REF = enum.auto()
    OTHER = enum.auto()

    # XLA copies nothing for a view, or fuses it into what follows.
    VIEW = IDENTITY | BROADCAST | RESHAPE
    REARRANGE = BROADCAST | RESHAPE | TRANSPOSE
    MOVE = VIEW | TRANSPOSE | SLICE | JOIN | FILL
    WRITE = UPDATE | SCATTER
    FOLD = REDUCE | SEARCH | CUMULATIVE | SORT
    MATRIX = ELIMINATION | FACTORISATION
    ANY_CALL = CALL | CUSTOM_DERIVATIVE | CUSTOM_CALL
    LOOP = SCAN | WHILE
    CONTROL = LOOP | BRANCH
    UNBOUNDED = WHILE | REVERSIBLE_WHILE


class Cost(enum.IntEnum):
    """Roughly the time of one item, in additions."""

    FREE = 0
    SIMPLE = 1
    FUNCTION = 10
    HASH = 100


class Linearity(enum.Enum):
    NONLINEAR = enum.auto()
    LINEAR = enum.auto()  # In all its inexact operands together.
    BILINEAR = enum.auto()
    IN_FIRST = enum.auto()


class Rounding(enum.Enum):
    """Whether a float result has the same bits from XLA as from a kernel."""

    EXACT = enum.auto()
    BASIC = enum.auto()  # IEEE 754 fixes it, and XLA keeps to that unless it can merge two operations.
    ROUNDS = enum.auto()


class Lacks(NamedTuple):
    """Stands in the place of a rule, and says why there is none."""

    reason: str


@dataclasses.dataclass
class Traits:
    """All that the passes know of one primitive.

    Attributes:
        axis_rule: how an axis of elements passes through it.
        scalar_rule: how it becomes scalar code. `_scalarize/rules` enters these.
        jaxprs: the parameters that hold the jaxprs which it runs as they are.
        reduction: how it combines the values that meet, where a program can do the same.
        has_xla_vectors: whether XLA computes a function in vectors on a CPU, and does not call a library for each item.
    """

    kind: Kind
    cost: Cost
    linearity: Linearity
    rounding: Rounding
    axis_rule: axes.AxisRule | Lacks
    scalar_rule: Any = None
    jaxprs: tuple[str, ...] = ()
    reduction: Reduction | None = None
    has_xla_vectors: bool = False


FREE, SIMPLE, FUNCTION, HASH = Cost
NONLINEAR, LINEAR, BILINEAR, IN_FIRST = Linearity
EXACT, BASIC, ROUNDS = Rounding
_MISSING = Lacks("the kernels do not have this operation")
_INLINED = Lacks("it is a call that XLA must see as one")
_THROUGH_JAXPRS = Lacks("an axis is followed through its jaxprs")
_ONLY_IN_BODIES = Lacks("js.fuse cannot follow an axis through it")
_ACROSS_THE_BATCH = Lacks("it reduces over the whole batch")
_DEFINED = Lacks("it carries its definition in plain JAX")

TABLE: dict[str, Traits] = {}
_UNKNOWN = Traits(Kind.OTHER, SIMPLE, NONLINEAR, ROUNDS, _MISSING, scalar_rule=_MISSING)


def _enter(names: str, *columns: Any, **others: Any) -> None:
    TABLE.update({name: Traits(*columns, **others) for name in names.split()})


def _elementwise(names: str, cost: Cost, linearity: Linearity, rounding: Rounding) -> None:
    _enter(names, Kind.ELEMENTWISE, cost, linearity, rounding, axes.itemwise)


_elementwise("add add_any sub", SIMPLE, LINEAR, BASIC)
_elementwise("mul", SIMPLE, BILINEAR, BASIC)
_elementwise("div", SIMPLE, IN_FIRST, ROUNDS)
_elementwise("convert_element_type", SIMPLE, LINEAR, ROUNDS)
_elementwise("neg real imag conj complex select_n", SIMPLE, LINEAR, EXACT)
_elementwise("max min clamp floor ceil round is_finite eq ne lt le gt ge eq_to le_to lt_to", SIMPLE, NONLINEAR, EXACT)
_elementwise("and or xor not clz population_count mulhi", SIMPLE, NONLINEAR, EXACT)
_elementwise("shift_left shift_right_logical shift_right_arithmetic", SIMPLE, NONLINEAR, EXACT)
_elementwise("abs sign sqrt rsqrt square one_minus_square integer_pow reduce_precision", SIMPLE, NONLINEAR, ROUNDS)
_elementwise("fma fmuladd polynomial jaxscatter_multiply_add", SIMPLE, NONLINEAR, ROUNDS)
_enter(
    "exp exp2 expm1 exp2m1 log log2 log1p log2p1 logistic tanh erf erfc erf_inv",
    *(Kind.ELEMENTWISE, FUNCTION, NONLINEAR, ROUNDS, axes.itemwise),
    has_xla_vectors=True,
)
_elementwise(
    """pow cbrt rem nextafter sinh cosh asinh acosh atanh
    sin cos tan asin acos atan atan2 sinpi cospi tanpi asinpi acospi atanpi atan2pi bessel_i0e
    bessel_i1e lgamma digamma polygamma zeta igamma igammac igamma_grad_a random_gamma_grad regularized_incomplete_beta
    """,
    FUNCTION,
    NONLINEAR,
    ROUNDS,
)
_enter("bitcast_convert_type", Kind.ELEMENTWISE, SIMPLE, NONLINEAR, EXACT, axes.bitcast)

_enter("copy name pvary stop_gradient", Kind.IDENTITY, FREE, LINEAR, EXACT, axes.itemwise)
_enter(
    "device_put reshard sharding_constraint layout_constraint optimization_barrier stage",
    *(Kind.PLACEMENT, SIMPLE, LINEAR, EXACT, Lacks("it tells XLA where or when to compute")),
)
_enter("broadcast_in_dim", Kind.BROADCAST, FREE, LINEAR, EXACT, axes.broadcast)
_enter("reshape", Kind.RESHAPE, FREE, LINEAR, EXACT, axes.reshape)
_enter("squeeze", Kind.RESHAPE, FREE, LINEAR, EXACT, axes.squeeze)
_enter("transpose", Kind.TRANSPOSE, FREE, LINEAR, EXACT, axes.transpose)
_enter("slice tile", Kind.SLICE, FREE, LINEAR, EXACT, axes.whole_axes)
_enter("rev", Kind.SLICE, FREE, LINEAR, EXACT, axes.rev)
_enter("split", Kind.SLICE, FREE, LINEAR, EXACT, axes.but_axis)
_enter("unstack", Kind.SLICE, FREE, LINEAR, EXACT, axes.unstack)
_enter("concatenate", Kind.JOIN, FREE, LINEAR, EXACT, axes.but_dimension)
_enter("stack", Kind.JOIN, FREE, LINEAR, EXACT, axes.stack)
_enter("pad", Kind.JOIN, FREE, LINEAR, EXACT, axes.pad)
_enter("iota", Kind.FILL, FREE, NONLINEAR, EXACT, axes.but_dimension)
_enter("empty empty2", Kind.FILL, FREE, NONLINEAR, EXACT, axes.itemwise)

# A gather may fill in a constant, so it is not linear.
_enter("gather", Kind.LOOKUP, SIMPLE, NONLINEAR, EXACT, axes.gather)
_enter("dynamic_slice", Kind.LOOKUP, SIMPLE, LINEAR, EXACT, axes.whole_axes)
_enter("dynamic_update_slice", Kind.UPDATE, SIMPLE, LINEAR, EXACT, axes.whole_updates)
_enter("scatter", Kind.SCATTER, SIMPLE, NONLINEAR, ROUNDS, axes.scatter, reduction=SUM)
_enter("scatter-add scatter-sub", Kind.SCATTER, SIMPLE, LINEAR, ROUNDS, axes.scatter, reduction=SUM)
_enter("scatter-mul", Kind.SCATTER, SIMPLE, NONLINEAR, ROUNDS, axes.scatter, reduction=PROD)
_enter("scatter-max", Kind.SCATTER, SIMPLE, NONLINEAR, EXACT, axes.scatter, reduction=MAX)
_enter("scatter-min", Kind.SCATTER, SIMPLE, NONLINEAR, EXACT, axes.scatter, reduction=MIN)

# On booleans, `and` is the minimum and `or` the maximum.
_enter("reduce_sum", Kind.REDUCE, SIMPLE, LINEAR, ROUNDS, axes.reduce, reduction=SUM)
_enter("reduce_prod", Kind.REDUCE, SIMPLE, NONLINEAR, ROUNDS, axes.reduce, reduction=PROD)
_enter("reduce_max reduce_or", Kind.REDUCE, SIMPLE, NONLINEAR, EXACT, axes.reduce, reduction=MAX)
_enter("reduce_min reduce_and", Kind.REDUCE, SIMPLE, NONLINEAR, EXACT, axes.reduce, reduction=MIN)
_enter("reduce_xor", Kind.REDUCE, SIMPLE, NONLINEAR, EXACT, axes.but_axes)
_enter("reduce", Kind.WRAPPER, SIMPLE, NONLINEAR, ROUNDS, _ONLY_IN_BODIES)
_enter("argmax argmin", Kind.SEARCH, SIMPLE, NONLINEAR, EXACT, axes.but_axes)
_enter("cumsum", Kind.CUMULATIVE, SIMPLE, LINEAR, ROUNDS, axes.but_axis)
_enter("cumprod cumlogsumexp", Kind.CUMULATIVE, SIMPLE, NONLINEAR, ROUNDS, axes.but_axis)
_enter("cummax cummin", Kind.CUMULATIVE, SIMPLE, NONLINEAR, EXACT, axes.but_axis)
_enter("sort", Kind.SORT, SIMPLE, NONLINEAR, EXACT, axes.but_dimension)
_enter("top_k", Kind.SORT, SIMPLE, NONLINEAR, EXACT, axes.but_axis)

_enter("dot_general", Kind.PRODUCT, SIMPLE, BILINEAR, ROUNDS, axes.dot, reduction=SUM)
_enter("conv_general_dilated", Kind.PRODUCT, SIMPLE, BILINEAR, ROUNDS, axes.convolution)
_enter("cholesky lu triangular_solve", Kind.ELIMINATION, SIMPLE, NONLINEAR, ROUNDS, axes.matrices)
_enter("eigh svd qr geqrf ormqr householder_product", Kind.FACTORISATION, SIMPLE, NONLINEAR, ROUNDS, axes.matrices)
_enter("lu_pivots_to_permutation", Kind.OTHER, SIMPLE, NONLINEAR, EXACT, axes.vectors)
_enter("fft", Kind.OTHER, SIMPLE, LINEAR, ROUNDS, _MISSING, scalar_rule=_MISSING)

_enter("random_seed random_wrap random_clone", Kind.RANDOM, SIMPLE, NONLINEAR, EXACT, axes.itemwise)
_enter("threefry2x32 random_fold_in", Kind.RANDOM, HASH, NONLINEAR, EXACT, axes.itemwise)
_enter("random_unwrap", Kind.RANDOM, SIMPLE, NONLINEAR, EXACT, axes.of_keys)
_enter("random_split random_bits", Kind.RANDOM, HASH, NONLINEAR, EXACT, axes.of_keys)
_enter("iota_2x32_shape", Kind.RANDOM, SIMPLE, NONLINEAR, ROUNDS, _ONLY_IN_BODIES)
_enter("raw_bits", Kind.RANDOM, HASH, NONLINEAR, ROUNDS, _ONLY_IN_BODIES)
_enter("random_gamma", Kind.SAMPLER, HASH, NONLINEAR, ROUNDS, axes.of_keys)
_enter("random_poisson", Kind.SAMPLER, HASH, NONLINEAR, ROUNDS, _ONLY_IN_BODIES)


def _runs(names: str, kind: Kind, *parameters: str, **others: Any) -> None:
    """Enters primitives whose cost, linearity and rounding are those of their jaxprs."""
    axis_rule = _THROUGH_JAXPRS if kind in Kind.CONTROL else _INLINED
    _enter(names, kind, SIMPLE, NONLINEAR, ROUNDS, axis_rule, jaxprs=parameters, **others)


_runs("jit remat2", Kind.CALL, "jaxpr")
_runs("closed_call eval_jaxpr", Kind.CALL, "call_jaxpr")
_runs("custom_jvp_call custom_vjp_call", Kind.CUSTOM_DERIVATIVE, "call_jaxpr")
_runs("custom_vmap_call", Kind.CUSTOM_CALL, "call")
_runs("linear_call", Kind.CUSTOM_CALL, "callee")
_runs("remat_opt", Kind.CUSTOM_CALL, "fwd_jaxpr")
_runs("custom_linear_solve jaxscatter_fuse", Kind.WRAPPER)
_runs("call_hi_primitive", Kind.OTHER)
_runs("shard_map", Kind.SHARD_MAP, "jaxpr", scalar_rule=_MISSING)
_runs("cond", Kind.BRANCH, "branches")
_runs("scan", Kind.SCAN, "jaxpr")
_runs("while", Kind.WHILE, "cond_jaxpr", "body_jaxpr")
_enter("platform_index", Kind.OTHER, SIMPLE, NONLINEAR, EXACT, Lacks("it has no axis"))
_enter("new_ref empty_ref get swap addupdate", Kind.REF, SIMPLE, NONLINEAR, ROUNDS, _MISSING, scalar_rule=_MISSING)

_enter("jaxscatter", Kind.PROGRAM, SIMPLE, NONLINEAR, ROUNDS, axes.program, scalar_rule=_DEFINED)
_enter("jaxscatter_while", Kind.REVERSIBLE_WHILE, SIMPLE, NONLINEAR, ROUNDS, _ONLY_IN_BODIES, scalar_rule=_DEFINED)
_enter(
    "jaxscatter_scan jaxscatter_routine jaxscatter_linear jaxscatter_gate",
    *(Kind.OTHER, SIMPLE, NONLINEAR, ROUNDS, _ONLY_IN_BODIES),
    scalar_rule=_DEFINED,
)
_enter("jaxscatter_vote", Kind.VOTE, SIMPLE, NONLINEAR, EXACT, axes.vote, scalar_rule=_DEFINED)
_enter("jaxscatter_check", Kind.OTHER, FREE, NONLINEAR, EXACT, axes.itemwise, scalar_rule=_DEFINED)
_enter(
    "unvmap_any unvmap_all unvmap_max",
    *(Kind.OTHER, SIMPLE, NONLINEAR, EXACT, _ACROSS_THE_BATCH),
    scalar_rule=_ACROSS_THE_BATCH,
)
_enter("jaxscatter_twin", Kind.OTHER, SIMPLE, NONLINEAR, EXACT, _ONLY_IN_BODIES)


def traits(eqn: JaxprEqn) -> Traits:
    """The record of an equation's primitive. One that is not known has no rule, and is taken to round."""
    return TABLE.get(eqn.primitive.name, _UNKNOWN)


def traits_of(name: str) -> Traits:
    return TABLE.get(name, _UNKNOWN)


def is_a(eqn: JaxprEqn, kind: Kind) -> bool:
    return traits(eqn).kind in kind


def holds(jaxpr: Any, kind: Kind) -> bool:
    """Whether a jaxpr, or one inside it, has an equation of some kind."""
    return any(is_a(eqn, kind) for eqn in jaxprs.equations(jaxpr))


def callee(eqn: JaxprEqn) -> Any:
    """The jaxpr of a call."""
    (parameter,) = traits(eqn).jaxprs
    return eqn.params[parameter]


def adds_updates(eqn: JaxprEqn) -> bool:
    """Whether an equation is one that the transpose of a look-up gives."""
    return eqn.primitive.name == "scatter-add" or is_a(eqn, Kind.UPDATE)


def is_itemwise(eqn: JaxprEqn) -> bool:
    """Whether each item of the result comes from the same item of each operand."""
    if traits(eqn).axis_rule is axes.bitcast:
        return jaxprs.shape_of(eqn.invars[0]) == jaxprs.shape_of(eqn.outvars[0])
    return is_a(eqn, Kind.ELEMENTWISE | Kind.IDENTITY)
