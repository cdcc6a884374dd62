"""Small CUDA functions, most with inline PTX, that travel inside the TIR."""

from collections.abc import Sequence

from tvm import tirx

from regraft.kernels.code import Expr

C_TYPES = {
    "bool": "bool",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
    "void": "void",
}
CONSTRAINTS = {"uint16": "h", "int32": "r", "uint32": "r", "float32": "f", "float64": "d"}


def instruction(name: str, returns: str, operands: Sequence[Expr]) -> Expr:
    """One PTX instruction with one result."""
    registers = ", ".join(f"%{at}" for at in range(len(operands) + 1))
    inputs = ", ".join(f'"{CONSTRAINTS[dtype_of(x)]}"(x{at})' for at, x in enumerate(operands))
    body = (
        f'{C_TYPES[returns]} y; asm("{name} {registers};"'
        f' : "={CONSTRAINTS[returns]}"(y) : {inputs}); return y;'
    )
    return device_call(name.replace(".", "_"), returns, body, operands)


def device_call(
    name: str,
    returns: str,
    body: str,
    values: Sequence[Expr],
    address: Expr | None = None,
    before: str = "",
) -> Expr:
    """Call a function whose `body` knows `address` as p, and `values` as x0, x1, ..."""
    parameters = [f"{C_TYPES[dtype_of(value)]} x{at}" for at, value in enumerate(values)]
    if address is not None:
        parameters, values = ["void* p", *parameters], [address, *values]
    head = f"__device__ __forceinline__ {C_TYPES[returns]} regraft_{name}({', '.join(parameters)})"
    source = f"{before}\n{head} {{\n  {body}\n}}\n"
    return tirx.call_intrin(returns, "tirx.cuda.func_call", f"regraft_{name}", *values, source)


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)
