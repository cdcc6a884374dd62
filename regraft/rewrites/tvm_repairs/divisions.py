"""TVM divides integers with the machine's instruction, which kills the process in two cases.

A division by zero gives 0 instead, and the least integer over -1 wraps round, both as in NumPy.
The importers add the error that their frameworks raise for a zero.
"""

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from regraft.graph.build import build
from regraft.graph.value import Value
from regraft.tvm_helpers.modules import module_pass

_DIVISIONS = ("divide", "floor_divide", "mod", "floor_mod")
_ON_SIZES = ("shape_func", "regraft_check_sizes")


def with_division_guarded(value: Value) -> Value | None:
    """A replacement for an integer division that may kill the process."""
    return _guarded(value.op, *value.operands) if _may_trap(value) else None


def _may_trap(value: Value) -> bool:
    if value.op not in _DIVISIONS or not value.dtype.startswith(("int", "uint")):
        return False
    divisors = value.operands[1].array
    return divisors is None or bool(((divisors == 0) | (divisors == -1)).any())


def _guarded(division: str, x: Value, y: Value) -> Value:
    zero, one = build.const(0, x.dtype), build.const(1, x.dtype)
    traps = is_zero = build.equal(y, zero)
    if x.dtype.startswith("int"):
        least, minus_one = build.const(np.iinfo(x.dtype).min, x.dtype), build.const(-1, x.dtype)
        overflows = build.logical_and(build.equal(x, least), build.equal(y, minus_one))
        traps = build.logical_or(is_zero, overflows)
    quotient = getattr(build, division)(x, build.where(traps, one, y))
    return build.where(is_zero, zero, quotient)


def GuardSizeDivisions() -> tvm.transform.Pass:
    """Makes a zero divisor of a size harmless. TVM divides before the importer's check runs."""

    def guarded(division: tirx.Expr) -> tirx.Expr:
        if isinstance(divisor := division.b, tirx.IntImm) or "int" not in str(divisor.ty.dtype):
            return division
        one = tirx.IntImm(divisor.ty, 1)
        return type(division)(division.a, tirx.Select(tirx.EQ(divisor, one - one), one, divisor))

    def repair(mod: tvm.IRModule) -> tvm.IRModule:
        changes = [(kind, guarded) for kind in (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)]
        mod = mod.clone()
        for name, function in mod.functions_items():
            if isinstance(function, tirx.PrimFunc) and name.name_hint.startswith(_ON_SIZES):
                mod[name] = tvm_ffi.structural_map(function, changes)
        return mod

    return module_pass("regraft.GuardSizeDivisions", repair)
