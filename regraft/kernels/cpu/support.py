"""The few instructions that TIR has no words for, as LLVM functions that are always inlined."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from itertools import pairwise

import tvm_ffi
from tvm import DataType, ir, tirx

from regraft.kernels.addressing import Products
from regraft.kernels.code import Code, Expr, int64
from regraft.kernels.cpu.machine import LINE

_INSTRUCTION = "regraft_llvm_"

# An error of a kind that TVM does not know reaches Python as a RuntimeError.
tvm_ffi.register_error("ZeroDivisionError", ZeroDivisionError)


def prefetch(code: Code, address: Expr, level: int = 2) -> None:
    """Into the cache of that level. The second can wait for more lines at once. Never faults."""
    for_reading, locality, is_data = (tirx.const(flag, "int32") for flag in (0, 4 - level, 1))
    code.run(
        tirx.call_llvm_intrin("void", "llvm.prefetch", address, for_reading, locality, is_data)
    )


# TIR has no store that bypasses the cache, and TVM's passes fail on a pointer cast to a number.
# Nor can it call a variadic function, which on some systems takes its arguments elsewhere.
_SUPPORT = """
define i64 @regraft_address(ptr %pointer) {
  %number = ptrtoint ptr %pointer to i64
  ret i64 %number
}
define ptr @regraft_pointer(i64 %number) {
  %pointer = inttoptr i64 %number to ptr
  ret ptr %pointer
}
@regraft_no_tensor = private constant [6 x i64] zeroinitializer
define ptr @regraft_tensor_in(ptr %tuple, i64 %at) {
  %cell = getelementptr i8, ptr %tuple, i64 24
  %items = load ptr, ptr %cell
  %place = getelementptr {i32, i32, ptr}, ptr %items, i64 %at
  %item = load {i32, i32, ptr}, ptr %place
  %kind = extractvalue {i32, i32, ptr} %item, 0
  %object = extractvalue {i32, i32, ptr} %item, 2
  %is_tensor = icmp eq i32 %kind, 70
  %held = getelementptr i8, ptr %object, i64 24
  %tensor = select i1 %is_tensor, ptr %held, ptr @regraft_no_tensor
  ret ptr %tensor
}
define void @regraft_stream(ptr %address, <16 x i32> %line) {
  store <16 x i32> %line, ptr %address, align 64, !nontemporal !{i32 1}
  ret void
}
define i64 @regraft_mask(<64 x i8> %flags) {
  %set = icmp ne <64 x i8> %flags, zeroinitializer
  %mask = bitcast <64 x i1> %set to i64
  ret i64 %mask
}
define void @regraft_clear(ptr %address, i64 %size) {
  call void @llvm.memset.p0.i64(ptr %address, i8 0, i64 %size, i1 false)
  ret void
}
define void @regraft_fence() {
  fence seq_cst
  ret void
}
declare i32 @sprintf(ptr, ptr, ...)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)
define void @regraft_set_error(ptr %kind, ptr %form, i64 %first, i64 %second) {
  %text = alloca [256 x i8]
  call i32 (ptr, ptr, ...) @sprintf(ptr %text, ptr %form, i64 %first, i64 %second)
  call void @TVMFFIErrorSetRaisedFromCStr(ptr %kind, ptr %text)
  ret void
}
"""


def with_support(body: tirx.Stmt) -> tirx.Stmt:
    """`body`, able to use the functions here. They are inlined, so a library needs no others."""
    names: set[str] = set()
    tvm_ffi.structural_walk(body, (ir.StringImm, lambda text: names.add(str(text.value))))
    used = sorted(name for name in names if name.startswith(_INSTRUCTION))
    return tirx.AttrStmt(0, "pragma_import_llvm", _SUPPORT + "".join(map(_defined, used)), body)


def instruction(name: str, *operands: Expr) -> Expr:
    """An LLVM instruction on integers of one type, or "permute"."""
    dtype = operands[0].ty.dtype
    return tirx.call_pure_extern(operands[0].ty, f"{_INSTRUCTION}{name}_{dtype}", *operands)


def _defined(function: str) -> str:
    name, written = function.removeprefix(_INSTRUCTION).split("_")
    dtype = DataType(written)
    ty = f"i{dtype.bits}" if dtype.lanes == 1 else f"<{dtype.lanes} x i{dtype.bits}>"
    is_unary = name == "freeze"
    parameters = f"{ty} %a" if is_unary else f"{ty} %a, {ty} %b"
    step = f"%c = {name} {ty} %a" if is_unary else f"%c = {name} {ty} %a, %b"
    steps = "\n".join(_permutation(ty, dtype.lanes)) if name == "permute" else step
    return f"define {ty} @{function}({parameters}) {{\n{steps}\nret {ty} %c\n}}\n"


def _permutation(ty: str, lanes: int) -> Iterator[str]:
    """`a[b % lanes]` of int32s, lane by lane. LLVM makes one instruction of it where there is one.

    A CPU's own intrinsic would end the process when TVM folds a kernel's result, since it compiles
    that for the architecture's baseline.
    """
    yield f"%masked = and {ty} %b, <{', '.join([f'i32 {lanes - 1}'] * lanes)}>"
    # Or LLVM would hoist some steps out of a loop, and no longer recognise the rest.
    yield f"%held = alloca {ty}"
    yield f"store {ty} %masked, ptr %held"
    yield f"%places = load volatile {ty}, ptr %held"
    vectors = ["poison", *(f"%c{at}" for at in range(lanes - 1)), "%c"]
    for at, (before, after) in enumerate(pairwise(vectors)):
        yield f"%place{at} = extractelement {ty} %places, i32 {at}"
        yield f"%item{at} = extractelement {ty} %a, i32 %place{at}"
        yield f"{after} = insertelement {ty} {before}, i32 %item{at}, i32 {at}"


def wrapping_sum(products: Products) -> Expr:
    """TVM tells LLVM that no sum or product of its own overflows, even an unsigned one."""
    add, multiply = partial(instruction, "add"), partial(instruction, "mul")
    return reduce(add, (reduce(multiply, factors) for factors in products))


def address_of(pointer: Expr) -> Expr:
    return tirx.call_pure_extern("int64", "regraft_address", pointer)


def pointer_to(address: Expr) -> Expr:
    return tirx.call_extern("handle", "regraft_pointer", address)


def tensor_in(items: Expr, at: Expr) -> Expr:
    """The DLTensor at a place in a tuple, or an empty one. The layouts are those of TVM's C ABI."""
    return tirx.call_extern("handle", "regraft_tensor_in", items, at)


def bytes_to_next_line(address: Expr) -> Expr:
    return -address_of(address) & int64(LINE - 1)


@contextmanager
def streaming(code: Code, enabled: Expr) -> Iterator[None]:
    """The part of one thread's work that may `stream`. Other threads see the stores after it."""
    yield
    for _ in code.provided(enabled):
        code.run(tirx.call_extern("void", "regraft_fence"))


def stream(code: Code, address: Expr, line: Expr) -> None:
    """Store a whole, aligned cache line without first reading it from memory."""
    words = tirx.reinterpret("int32x16", line)
    code.run(tirx.call_extern("void", "regraft_stream", address, words))


def clear(code: Code, address: Expr, size: Expr) -> None:
    """Sets `size` bytes to zero."""
    code.run(tirx.call_extern("void", "regraft_clear", address, size))


def raise_error(code: Code, kind: str, form: str | Expr, first: Expr, second: Expr) -> None:
    """`form` is a line of text with two `%lld`. TVM's own pool may lose a worker's error."""
    # TVM may narrow a counter to 32 bits, even as an argument, but not an element of an array.
    numbers = code.local("numbers", "int64", 2)
    code.store(numbers, 0, first)
    code.store(numbers, 1, second)
    code.run(tirx.call_extern("void", "regraft_set_error", kind, form, numbers[0], numbers[1]))
    code.run(tirx.tvm_throw_last_error())
