"""The MLIR of scalar arithmetic and conversions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels._trace import BOOL, FLOAT32, FLOATS, HALVES

Value: TypeAlias = Any

# The inline-assembly constraint for a register of each width. PTX has no 8-bit operands.
REGISTER = {1: "b", 16: "h", 32: "r", 64: "l"}


class Site(NamedTuple):
    """What is known of an operation when it is traced. `constants` has None for each traced operand."""

    op: str
    dtypes: Sequence[np.dtype]
    constants: Sequence[Any]
    results: Sequence[np.dtype]
    sm: int


def width(dtype: np.dtype) -> int:
    return 1 if dtype == BOOL else 8 * dtype.itemsize


def is_float(dtype: np.dtype) -> bool:
    return dtype in FLOATS or dtype in HALVES


def integer_type(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def type_of(dtype: np.dtype) -> ir.Type:
    if not is_float(dtype):
        return integer_type(width(dtype))
    types = {"float16": ir.F16Type, "bfloat16": ir.BF16Type, "float32": ir.F32Type, "float64": ir.F64Type}
    return types[dtype.type.__name__].get()


def integer(number: int, like: Value) -> Value:
    """`number` in the type of the integer `like`."""
    return arith.constant(like.type, number)


def constant(value: np.generic) -> Value:
    """Goes by the bits, which keeps a NaN's payload and an unsigned integer's top bit."""
    bits = arith.constant(integer_type(width(value.dtype)), int(value.view(f"i{value.dtype.itemsize}")))
    return arith.bitcast(type_of(value.dtype), bits) if is_float(value.dtype) else bits


def resize(value: Value, bits: int, *, signed: bool = False) -> Value:
    """Truncates or extends an integer."""
    if value.type.width == bits:
        return value
    cast = arith.trunci if value.type.width > bits else arith.extsi if signed else arith.extui
    return cast(integer_type(bits), value)


def to_bits(value: Value, dtype: np.dtype) -> Value:
    """The integer that stands for `value` in memory, where a bool is a byte."""
    return arith.bitcast(integer_type(width(dtype)), value) if is_float(dtype) else resize(value, 8 * dtype.itemsize)


def from_bits(bits: Value, dtype: np.dtype) -> Value:
    """The inverse of `to_bits`; it ignores any higher bits."""
    bits = resize(bits, 8 * dtype.itemsize)
    if dtype == BOOL:
        return arith.cmpi(arith.CmpIPredicate.ne, bits, integer(0, bits))
    return arith.bitcast(type_of(dtype), bits) if is_float(dtype) else bits


def _instruction(opcode: str, values: Sequence[Value], dtype: np.dtype, result: np.dtype) -> Value:
    """One PTX instruction that LLVM cannot look into."""
    operands = [resize(to_bits(value, dtype), max(16, width(dtype))) for value in values]
    bits = max(16, width(result))
    text = f"{opcode} {', '.join(f'${k}' for k in range(len(operands) + 1))};"
    constraints = ",".join([f"={REGISTER[bits]}", *(REGISTER[x.type.width] for x in operands)])
    return from_bits(llvm.inline_asm(integer_type(bits), operands, text, constraints), result)


# LLVM's division and square root follow process-wide precision flags, which XLA sets to approximate.
_FLOAT_OPCODES = {
    "div": "div.rn.{0}",
    "sqrt": "sqrt.rn.{0}",
    "floor": "cvt.rmi.{0}.{0}",
    "ceil": "cvt.rpi.{0}.{0}",
    "trunc": "cvt.rzi.{0}.{0}",
    "rint": "cvt.rni.{0}.{0}",
}
_CONTRACTED = {"add": arith.addf, "sub": arith.subf, "mul": arith.mulf}
_FLOAT_COMPARISONS = {"eq": "OEQ", "ne": "UNE", "lt": "OLT", "le": "OLE", "gt": "OGT", "ge": "OGE"}


def _float_op(op: str, dtype: np.dtype, values: Sequence[Value]) -> Value:
    if op in _CONTRACTED:
        return _CONTRACTED[op](*values, fastmath=arith.FastMathFlags.contract)
    if op in _FLOAT_COMPARISONS:
        return arith.cmpf(arith.CmpFPredicate[_FLOAT_COMPARISONS[op]], *values)
    if op in _FLOAT_OPCODES:
        return _instruction(_FLOAT_OPCODES[op].format(f"f{width(dtype)}"), values, dtype, dtype)
    if op == "neg":
        return arith.negf(*values)
    # Mosaic's pipeline rejects the `fabs` intrinsic, but LLVM recognises a cleared sign bit as one.
    bits = to_bits(values[0], dtype)
    return from_bits(arith.andi(bits, integer(2 ** (width(dtype) - 1) - 1, bits)), dtype)


def _negate(x: Value) -> Value:
    return arith.subi(integer(0, x), x)


_INTEGER_OPS: dict[str, Callable[..., Value]] = {
    "add": arith.addi,
    "sub": arith.subi,
    "mul": arith.muli,
    "neg": _negate,
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "not": lambda x: arith.xori(x, integer(-1, x)),
    "shl": arith.shli,
    "clz": lambda x: llvm.intr_ctlz(x, False),
    "popcount": llvm.intr_ctpop,
}
_SIGNED_OPS = _INTEGER_OPS | {
    "div": arith.divsi,
    "rem": arith.remsi,
    "shr": arith.shrsi,
    "abs": lambda x: arith.maxsi(x, _negate(x)),
}
_UNSIGNED_OPS = _INTEGER_OPS | {"div": arith.divui, "rem": arith.remui, "shr": arith.shrui, "abs": lambda x: x}


def _integer_op(op: str, dtype: np.dtype, values: Sequence[Value]) -> Value:
    signed = dtype.kind == "i"
    if op in ("eq", "ne"):
        return arith.cmpi(arith.CmpIPredicate[op], *values)
    if op in ("lt", "le", "gt", "ge"):
        return arith.cmpi(arith.CmpIPredicate[("s" if signed else "u") + op], *values)
    return (_SIGNED_OPS if signed else _UNSIGNED_OPS)[op](*values)


def _round_to_bfloat16(value: Value, result: np.dtype, sm: int) -> Value:
    if sm >= 80:
        return _instruction("cvt.rn.bf16.f32", [value], FLOAT32, result)
    bits = to_bits(value, FLOAT32)
    # Adding just under half a unit, and one more to an odd result, rounds ties to even.
    odd = arith.andi(arith.shrui(bits, integer(16, bits)), integer(1, bits))
    rounded = arith.shrui(arith.addi(arith.addi(bits, integer(0x7FFF, bits)), odd), integer(16, bits))
    is_nan = arith.cmpf(arith.CmpFPredicate.UNO, value, value)
    return from_bits(arith.select(is_nan, integer(0x7FFF, bits), rounded), result)


def _convert(value: Value, dtype: np.dtype, result: np.dtype, sm: int) -> Value:
    if dtype == result:
        return value
    if result == BOOL:
        return (_float_op if is_float(dtype) else _integer_op)("ne", dtype, [value, constant(dtype.type(0))])
    if dtype.name == "bfloat16":
        bits = resize(to_bits(value, dtype), 32)
        return from_bits(arith.shli(bits, integer(16, bits)), result)
    if result.name == "bfloat16":
        return _round_to_bfloat16(_convert(value, dtype, FLOAT32, sm), result, sm)
    if is_float(dtype) and is_float(result):
        return (arith.extf if dtype.itemsize < result.itemsize else arith.truncf)(type_of(result), value)
    if is_float(dtype):
        return (arith.fptosi if result.kind == "i" else arith.fptoui)(type_of(result), value)
    if is_float(result):
        return (arith.sitofp if dtype.kind == "i" else arith.uitofp)(type_of(result), value)
    return resize(value, width(result), signed=dtype.kind == "i")


def build(site: Site, *values: Value) -> list[Value]:
    """The result of an operation that only computes."""
    dtype, (result,) = site.dtypes[-1], site.results
    match site.op:
        case "copy":
            return [values[0]]
        case "select":
            return [arith.select(*values)]
        case "bitcast":
            return [from_bits(to_bits(values[0], dtype), result)]
        case "convert":
            return [_convert(values[0], dtype, result, site.sm)]
        case "opaque" if dtype in FLOATS:
            # ptxas fuses across a move, but never into or across an addition that names its rounding.
            return [_instruction(f"add.rn.f{width(dtype)}", [*values, constant(dtype.type(-0.0))], dtype, dtype)]
        case "opaque":
            return [_instruction(f"mov.b{max(16, width(dtype))}", values, dtype, dtype)]
        case op:
            return [(_float_op if is_float(dtype) else _integer_op)(op, dtype, values)]
