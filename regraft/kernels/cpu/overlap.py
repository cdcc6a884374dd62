"""A host function that raises if an argument to be overwritten shares memory with another."""

from collections.abc import Mapping, Sequence

import tvm
from tvm import tirx
from tvm.relax.transform.legalize_ops.inspect_op import TVMStructFieldKind as Field

from regraft.kernels.code import Buffer, Code, Expr, int64
from regraft.kernels.cpu.stack import StackCode
from regraft.kernels.cpu.support import address_of, pointer_to, raise_error, tensor_in, with_support

_LONGEST_NAME = 100


def overlap_check(positions: Sequence[int], donated: Mapping[int, str]) -> tirx.PrimFunc:
    """It takes a tuple of the tensors at `positions`, on any device, and reads no element.

    With a parameter for each, LLVM would take seconds over a few hundred.
    """
    code, tensors = StackCode(), tirx.Var("tensors", "handle")
    count, numbers = len(positions), _table(code, [*map(int64, positions)])
    written = _table(code, [int64(positions.index(at)) for at in donated])
    forms = _table(code, [address_of(_message(name)) for name in donated.values()])
    devices, starts, ends = (code.local(name, "int64", count) for name in ("on", "start", "end"))
    with code.loop("tensor", count) as at:
        place = _place(code, tensor_in(tensors, at))
        for array, value in zip((devices, starts, ends), place, strict=True):
            code.store(array, at, value)
    with code.loop("donated", len(donated)) as which, code.loop("other", count) as other:
        at = written[which]
        meets = tirx.max(starts[at], starts[other]) < tirx.min(ends[at], ends[other])
        with code.when(tirx.all(other != at, devices[at] == devices[other], meets)):
            raise_error(code, "ValueError", pointer_to(forms[which]), numbers[at], numbers[other])
    function = tirx.PrimFunc([tensors], with_support(code.finish()))
    return function.with_attr({"s_tir": True, "tirx.is_host_func": True, "tirx.is_scheduled": True})


def _message(name: str) -> Expr:
    shown = name[:_LONGEST_NAME].encode("ascii", "replace").decode().replace("%", "%%")
    form = f"argument %lld, `{shown}`, is donated, and shares memory with argument %lld"
    return tvm.ir.StringImm(form)


def _table(code: Code, entries: Sequence[Expr]) -> Buffer:
    table = code.local("table", "int64", len(entries))
    for at, entry in enumerate(entries):
        code.store(table, at, entry)
    return table


def _place(code: Code, tensor: Expr) -> Sequence[Expr]:
    """The kind of device that a DLTensor is on, its first address, and the one after its last."""

    def field(kind: Field, dtype: str | tvm.ir.Type) -> Expr:
        return tirx.tvm_struct_get(tensor, 0, int(kind), dtype)

    def number(kind: Field, dtype: str) -> Expr:
        return field(kind, dtype).astype("int64")

    rank, bits = number(Field.kDLTensorNDim, "int32"), code.local("bits", "int64")
    shape = tirx.decl_buffer([rank], "int64", "shape", data_alignment=8, layout=None)
    sizes = tvm.ir.PointerType(tvm.ir.PrimType("int64"))
    code.add(tirx.DeclBuffer(shape, data=field(Field.kDLTensorShape, sizes)))
    code.store(bits, 0, number(Field.kDLTensorTypeBits, "uint8"))
    with code.loop("axis", rank) as axis:
        code.store(bits, 0, bits[0] * shape[axis])
    start = address_of(field(Field.kDLTensorData, "handle")) + number(
        Field.kDLTensorByteOffset, "uint64"
    )
    return number(Field.kDLTensorDeviceType, "int32"), start, start + bits[0] // 8
