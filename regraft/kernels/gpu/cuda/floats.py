"""IEEE arithmetic in CUDA source, whatever its compiler is told.

TVM compiles CUDA with `--use_fast_math`, also when it loads a library where regraft is not
installed. That flushes subnormals, divides roughly, and makes `pow` of a negative base NaN. The
flag leaves inline PTX and float64 alone, so every float32 operation is written in those.
"""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import ir, tirx

from regraft.kernels.code import Expr
from regraft.kernels.gpu.cuda.lanes import with_simple_vectors
from regraft.kernels.gpu.cuda.ptx import device_call, dtype_of, instruction
from regraft.kernels.gpu.passes.threads import map_launches, with_blocks_lowered
from regraft.kernels.recipe import Recipe

# Without a rounding mode, the assembler may still fuse a product with a sum.
_ARITHMETIC = {
    tirx.Add: "add.f32",
    tirx.Sub: "sub.f32",
    tirx.Mul: "mul.f32",
    tirx.Div: "div.rn.f32",
    tirx.Min: "min.f32",
    tirx.Max: "max.f32",
}
_COMPARISONS = {tirx.EQ: "eq", tirx.NE: "neu", tirx.LT: "lt", tirx.LE: "le"}
_COMPARISONS |= {tirx.GT: "gt", tirx.GE: "ge"}
_INSTRUCTIONS = {
    "fabs": "abs.f32",
    "sqrt": "sqrt.rn.f32",
    "fma": "fma.rn.f32",
    "floor": "cvt.rmi.f32.f32",
    "ceil": "cvt.rpi.f32.f32",
    "trunc": "cvt.rzi.f32.f32",
    "nearbyint": "cvt.rni.f32.f32",
}
_FUNCTIONS = {
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "pow", "rsqrt", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot", "fmod"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}
# TVM computes these in float32, after this module has had its turn.
_COMPUTED_IN_FLOAT32 = ("float32", "bfloat16")
_UP_TO_FLOAT32 = ("float16", *_COMPUTED_IN_FLOAT32)


def without_fast_math(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Gives a kernel that TVM has scheduled the IEEE arithmetic that regraft's own have."""
    if Recipe.of(function) or function.attrs.get("tirx.is_host_func"):
        return function
    # First, since TVM recognises a reduction across threads by its plain sum.
    lowered = with_blocks_lowered(function)
    return lowered.with_body(map_launches(with_simple_vectors(lowered.body), with_ieee_floats))


def with_ieee_floats(launch: tirx.Stmt) -> tirx.Stmt:
    steps = [(tuple(_ARITHMETIC), _arithmetic), (tuple(_COMPARISONS), _comparison)]
    steps += [(tirx.Mod, _remainder), (tirx.Cast, _cast), (ir.Call, _call)]
    return tvm_ffi.structural_map(launch, steps)


def _arithmetic(step: Expr) -> Expr:
    affected = _UP_TO_FLOAT32 if isinstance(step, tirx.Div) else _COMPUTED_IN_FLOAT32
    if (dtype := dtype_of(step)) not in affected:
        return step
    result = instruction(_ARITHMETIC[type(step)], "float32", _widened([step.a, step.b]))
    return result.astype(dtype)


def _remainder(step: tirx.Mod) -> Expr:
    if (dtype := dtype_of(step)) not in _UP_TO_FLOAT32:
        return step
    return _function("fmod", _widened([step.a, step.b])).astype(dtype)


def _comparison(test: Expr) -> Expr:
    if dtype_of(test.a) not in _COMPUTED_IN_FLOAT32:
        return test
    name = f"set.{_COMPARISONS[type(test)]}.s32.f32"
    return instruction(name, "int32", _widened([test.a, test.b])) < 0


def _cast(cast: tirx.Cast) -> Expr:
    source, dtype = dtype_of(cast.value), dtype_of(cast)
    if source in _COMPUTED_IN_FLOAT32 and dtype == "bool":
        return _comparison(tirx.NE(cast.value, tirx.const(0, source)))
    if source in _UP_TO_FLOAT32 and dtype == "float64":
        return instruction("cvt.f64.f32", dtype, _widened([cast.value]))
    if source == "float64" and dtype in _COMPUTED_IN_FLOAT32:
        return instruction("cvt.rn.f32.f64", "float32", [cast.value]).astype(dtype)
    return cast


def _call(call: ir.Call) -> Expr:
    name = str(getattr(call.op, "name", "")).rpartition(".")[2]
    if name == "isnan" and dtype_of(call.args[0]) in _COMPUTED_IN_FLOAT32:
        return _comparison(tirx.NE(call.args[0], call.args[0]))
    is_scalar = tvm.ir.is_prim_expr(call) and dtype_of(call) in _UP_TO_FLOAT32
    if not is_scalar or name not in (*_INSTRUCTIONS, *_FUNCTIONS, "sigmoid"):
        return call
    operands = _widened(call.args)
    if name in _INSTRUCTIONS:
        result = instruction(_INSTRUCTIONS[name], "float32", operands)
    elif name == "sigmoid":
        one = tirx.const(1, "float32")
        power = _function("exp", [instruction("neg.f32", "float32", operands)])
        result = _arithmetic(tirx.Div(one, _arithmetic(tirx.Add(one, power))))
    else:
        result = _function(name, operands)
    return result.astype(dtype_of(call))


def _widened(operands: Sequence[Expr]) -> list[Expr]:
    return [each.astype("float32") for each in operands]


def _function(name: str, operands: Sequence[Expr]) -> Expr:
    """The accurate function of CUDA's library, by a name that fast math does not redirect.

    That one is still built to flush, so float64 takes over wherever a subnormal may be involved.
    """
    places = range(len(operands))
    narrow, wide = (", ".join(f"{letter}{at}" for at in places) for letter in "xw")
    is_subnormal = " || ".join(f"(__float_as_uint(x{at}) << 1) - 1 < 0xFFFFFF" for at in places)
    widening = "".join(
        f' double w{at}; asm("cvt.f64.f32 %0, %1;" : "=d"(w{at}) : "f"(x{at}));' for at in places
    )
    body = (
        f"float y = __nv_{name}f({narrow});"
        f" if ({is_subnormal} || !(__float_as_uint(y) & 0x7F800000)) {{{widening}"
        f' asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"({name}({wide}))); }} return y;'
    )
    declaration = f'extern "C" __device__ float __nv_{name}f({", ".join(["float"] * len(places))});'
    return device_call(f"{name}_float32", "float32", body, operands, before=declaration)
