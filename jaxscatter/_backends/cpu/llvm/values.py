"""Typed LLVM values with Python's operators, and the instruction for each operation of the scalar code."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxscatter._backends.cpu.llvm.assembly import Assembly, literal, type_name
from jaxscatter._core.dtypes import BOOL, HALF_TYPES, INT64
from jaxscatter._scalarize.ir import Operators

Integer = Any  # An int, or a Value of int64.


@dataclasses.dataclass(frozen=True, eq=False)
class Value(Operators):
    """A scalar, or a vector of several lanes. A scalar operand stands for the same value in every lane.

    A product of floats knows its `factors`.
    """

    code: Assembly
    name: str
    dtype: np.dtype
    lanes: int = 1
    factors: tuple[Value, Value] | None = None

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.name}"

    def apply(self, name: str, *operands: Any) -> Value:
        return apply(self.code, name, *operands)

    def _cast(self, instruction: str, dtype: np.dtype) -> Value:
        return emit(self.code, f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    def bitcast(self, dtype: np.dtype) -> Value:
        return self._cast("bitcast", dtype)

    def convert(self, dtype: np.dtype) -> Value:
        """The same number in another type. Where either may be of half precision, use `halves.convert`."""
        if dtype == self.dtype:
            return self
        assert self.dtype not in HALF_TYPES and dtype not in HALF_TYPES
        if dtype == BOOL:
            return self.ne(0)
        return self._cast(_conversion(self.dtype, dtype), dtype)

    def widen(self, lanes: int) -> Value:
        """A scalar repeated in every lane, or a vector of that many lanes as it is."""
        return self if self.lanes == lanes else self.pick([0] * lanes)

    def _as_vector(self) -> str:
        if self.lanes > 1:
            return str(self)
        vector = f"<1 x {type_name(self.dtype)}>"
        name = self.code.assign(f"insertelement {vector} poison, {self}, i32 0")
        return f"{vector} {name}"

    def pick(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """These lanes, counting on through those of `other`, which has as many."""
        if len(lanes) == 1:
            source = other if other is not None and lanes[0] >= self.lanes else self
            return source.lane(lanes[0] % self.lanes)
        first = self._as_vector()
        second = first if other is None else other._as_vector()
        numbers = ", ".join(f"i32 {lane}" for lane in lanes)
        mask = f"<{len(lanes)} x i32> <{numbers}>"
        return emit(self.code, f"shufflevector {first}, {second}, {mask}", self.dtype, len(lanes))

    def lane(self, number: int) -> Value:
        if self.lanes == 1:
            return self
        return emit(self.code, f"extractelement {self}, i32 {number}", self.dtype)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return _call("vector.reduce.or", [self], BOOL, lanes=1)

    def bits(self) -> Value:
        """A number with a bit for each of 8, 16, 32 or 64 lanes, which is set if that lane is true."""
        return emit(self.code, f"bitcast {self} to i{self.lanes}", np.dtype(f"u{self.lanes // 8}"))

    def count(self) -> Value:
        """How many lanes are true."""
        return self.apply("popcount", self.bits()).convert(INT64)


def emit(code: Assembly, instruction: str, dtype: np.dtype, lanes: int = 1) -> Value:
    """Adds an instruction, and returns its result."""
    return Value(code, code.assign(instruction), dtype, lanes)


def as_value(code: Assembly, x: Any, dtype: np.dtype = INT64) -> Value:
    """A number as a constant, or a value as it is. A NumPy scalar keeps its type; a Python number takes `dtype`."""
    if isinstance(x, Value):
        return x
    dtype = getattr(x, "dtype", dtype)
    return Value(code, literal(x, dtype), dtype)


def join(pieces: Sequence[Value]) -> Value:
    """The lanes of all pieces in one vector."""
    if len(pieces) == 1:
        return pieces[0]
    half = floor_power_of_two(len(pieces) - 1)
    left = join(pieces[:half])
    right = join(pieces[half:])
    lanes = range(left.lanes + right.lanes)
    if right.lanes != left.lanes:  # A shuffle takes two vectors of one length.
        right = right.pick([i % right.lanes for i in range(left.lanes)])
    return left.pick(lanes, right)


def floor_power_of_two(number: int) -> int:
    """The largest power of two that does not exceed a positive number."""
    return 1 << (number.bit_length() - 1)


def _conversion(source: np.dtype, target: np.dtype) -> str:
    """The instruction that converts between two different types."""
    wider = target.itemsize > source.itemsize or source == BOOL
    if source.kind == "f" and target.kind == "f":
        return "fpext" if wider else "fptrunc"
    if source.kind == "f":
        return "fptosi" if target.kind == "i" else "fptoui"
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if wider:
        return "sext" if source.kind == "i" else "zext"
    return "bitcast" if target.itemsize == source.itemsize else "trunc"


def _call(intrinsic: str, args: Sequence[Value], dtype: np.dtype, lanes: int) -> Value:
    """Calls one of LLVM's intrinsics, whose full name ends with the type of its first argument."""
    first = args[0]
    suffix = f"f{8 * first.dtype.itemsize}" if first.dtype.kind == "f" else type_name(first.dtype)
    if first.lanes > 1:
        suffix = f"v{first.lanes}{suffix}"
    function = f"{type_name(dtype, lanes)} @llvm.{intrinsic}.{suffix}"
    types = ", ".join(type_name(x.dtype, x.lanes) for x in args)
    first.code.declare(f"{function}({types})")
    operands = ", ".join(str(x) for x in args)
    return emit(first.code, f"call {function}({operands})", dtype, lanes)


Operation = Callable[..., Value]


def _binary(floating: str | None, signed: str, unsigned: str, result: np.dtype | None = None) -> Operation:
    """An instruction of two operands, by their kind. Booleans count as unsigned."""
    instructions = {"f": floating, "i": signed, "u": unsigned, "b": unsigned}

    def operation(x: Value, y: Value) -> Value:
        instruction = instructions[x.dtype.kind]
        assert instruction is not None
        return emit(x.code, f"{instruction} {x}, {y.name}", x.dtype if result is None else result, x.lanes)

    return operation


def _intrinsic(name: str) -> Operation:
    return lambda x: _call(name, [x], x.dtype, x.lanes)


def _total_intrinsic(name: str, x: Value) -> Value:
    """Calls an intrinsic whose second argument would let it give poison for one value of the first."""
    return _call(name, [x, as_value(x.code, False, BOOL)], x.dtype, x.lanes)


def _neg(x: Value) -> Value:
    if x.dtype.kind == "f":
        return emit(x.code, f"fneg {x}", x.dtype, x.lanes)
    return 0 - x


def _abs(x: Value) -> Value:
    if x.dtype.kind == "f":
        return _call("fabs", [x], x.dtype, x.lanes)
    return _total_intrinsic("abs", x)


def _mul(x: Value, y: Value) -> Value:
    product = _binary("fmul", "mul", "mul")(x, y)
    return dataclasses.replace(product, factors=(x, y)) if x.dtype.kind == "f" else product


def _fma(x: Value, y: Value, z: Value) -> Value:
    if not x.code.machine.has_fma:
        return x * y + z
    return _call("fma", [x, y, z], x.dtype, x.lanes)


def _select(test: Value, if_true: Value, if_false: Value) -> Value:
    chosen = emit(test.code, f"select {test}, {if_true}, {if_false}", if_true.dtype, if_true.lanes)
    # LLVM would merge two selects of single floats, as in a maximum. Without AVX-512 it then needs a branch.
    is_one_float = chosen.lanes == 1 and chosen.dtype.kind == "f" and chosen.dtype not in HALF_TYPES
    return _call("arithmetic.fence", [chosen], chosen.dtype, lanes=1) if is_one_float else chosen


# The arithmetic of the scalar code. No instruction has a fast-math flag, so LLVM keeps every rounding.
OPERATIONS: dict[str, Operation] = {
    "add": _binary("fadd", "add", "add"),
    "sub": _binary("fsub", "sub", "sub"),
    "mul": _mul,
    "fma": _fma,
    "div": _binary("fdiv", "sdiv", "udiv"),
    "rem": _binary(None, "srem", "urem"),
    "and": _binary(None, "and", "and"),
    "or": _binary(None, "or", "or"),
    "xor": _binary(None, "xor", "xor"),
    "shl": _binary(None, "shl", "shl"),
    "shr": _binary(None, "ashr", "lshr"),
    "eq": _binary("fcmp oeq", "icmp eq", "icmp eq", result=BOOL),
    "ne": _binary("fcmp une", "icmp ne", "icmp ne", result=BOOL),
    "lt": _binary("fcmp olt", "icmp slt", "icmp ult", result=BOOL),
    "le": _binary("fcmp ole", "icmp sle", "icmp ule", result=BOOL),
    "gt": _binary("fcmp ogt", "icmp sgt", "icmp ugt", result=BOOL),
    "ge": _binary("fcmp oge", "icmp sge", "icmp uge", result=BOOL),
    "sqrt": _intrinsic("sqrt"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "trunc": _intrinsic("trunc"),
    "rint": _intrinsic("rint"),
    "popcount": _intrinsic("ctpop"),
    "clz": lambda x: _total_intrinsic("ctlz", x),
    "not": lambda x: x ^ ~x.dtype.type(0),
    "neg": _neg,
    "abs": _abs,
    "select": _select,
}


def apply(code: Assembly, op: str, *operands: Any) -> Value:
    """Emits one of the `OPERATIONS`. Python numbers take the type of the other operands, and scalars their lanes."""
    tests = []
    if op == "select":
        # A test that all lanes share stays a scalar: as a branch it is cheaper than as a mask.
        tests.append(as_value(code, operands[0], BOOL))
        operands = operands[1:]
    dtype = next((x.dtype for x in operands if hasattr(x, "dtype")), INT64)
    args = [as_value(code, x, dtype) for x in operands]
    lanes = max(x.lanes for x in (*tests, *args))
    widened = [x.widen(lanes) for x in args]
    if op in ("div", "rem") and lanes > 1 and dtype.kind in "iu" and dtype.itemsize <= 4 and args[1].name[0] == "%":
        return _divided_as_floats(op, *widened)
    return OPERATIONS[op](*tests, *widened)


def _divided_as_floats(op: str, x: Value, y: Value) -> Value:
    """No processor divides vectors of integers, unless by a constant. In f64 the quotient of 32 bits is exact."""
    wide = np.dtype("float64")
    quotient = (x.convert(wide) / y.convert(wide)).convert(x.dtype)
    return quotient if op == "div" else x - quotient * y
