"""Links large weights into a library as plain data, which kernels read where the loader maps it.

TVM would serialise them with the executable, and copy them several times to write or to load that.
"""

import string
from pathlib import Path

import tvm
from tvm import relax, tirx

from regraft.tvm_helpers.expressions import bindings_of, parts_of, with_bindings_replaced
from regraft.tvm_helpers.modules import map_functions
from regraft.tvm_helpers.tensors import raw

_GETTER = "regraft_weight"
_LARGE_BYTES = 2**16

# Either linker puts this section last, so code need not reach across it.
_DATA = string.Template("""
#ifdef __APPLE__
.section __WEIGHTS, __const
.private_extern _regraft_weight_$number
#define LABEL _regraft_weight_$number
#else
.section .note.GNU-stack, "", %progbits
.section .lrodata, "a"
.globl regraft_weight_$number
.hidden regraft_weight_$number
#define LABEL regraft_weight_$number
#endif
.balign 64
LABEL: .incbin "$file"
""")
_DECLARATION = string.Template("""
extern "C" char regraft_weight_$number[];
static int64_t shape_$number[] = {$shape};
""")
_ENTRY = string.Template(
    "  {regraft_weight_$number, {kDLCPU, 0}, $rank, {$code, $bits, 1}, shape_$number},\n"
)
_TABLE = string.Template("""
#include <stdlib.h>
#include <tvm/ffi/c_api.h>
$declarations
static DLTensor weights[] = {
$entries};

extern "C" int __tvm_ffi_$getter(void*, const TVMFFIAny* number, int32_t, TVMFFIAny* result) {
  // The tensor may be freed after this library is unloaded, so that must need nothing from here.
  auto* managed = static_cast<DLManagedTensor*>(malloc(sizeof(DLManagedTensor)));
  *managed = {weights[number->v_int64], nullptr, (void (*)(DLManagedTensor*))free};
  TVMFFIObjectHandle tensor;
  if (int error = TVMFFITensorFromDLPack(managed, 0, 0, &tensor)) return error;
  result->type_index = kTVMFFITensor;
  result->v_obj = static_cast<TVMFFIObject*>(tensor);
  return 0;
}
""")


class MappedWeights:
    """The weights that have been taken out of a module."""

    def __init__(self) -> None:
        self._numbers: dict[tvm.runtime.Tensor, int] = {}

    def taken_from(self, mod: tvm.IRModule) -> tvm.IRModule:
        """`mod`, which has been through every stage, with a call in place of each large operand."""
        return map_functions(mod, lambda _, function: self._taken_from(function))

    def _taken_from(self, function: relax.Function) -> relax.Function:
        if not function.body.blocks and _is_large(function.body.body):  # It returns a first value.
            fetch = self._fetch(function.body.body)
            body = relax.SeqExpr([relax.BindingBlock([fetch])], fetch.var)
            return relax.Function([], body, function.ret_ty, False, function.attrs)
        bindings = (x for body in parts_of(function, relax.SeqExpr) for x in bindings_of(body))
        calls = (x for x in bindings if isinstance(x.value, relax.Call))
        new = {x.var: self._fetching(x) for x in calls if any(map(_is_large, x.value.args))}
        return with_bindings_replaced(function, new)

    def _fetching(self, binding: relax.VarBinding) -> list[relax.Binding]:
        call = binding.value
        fetches = {at: self._fetch(x) for at, x in enumerate(call.args) if _is_large(x)}
        args = [fetches[at].var if at in fetches else x for at, x in enumerate(call.args)]
        changed = relax.Call(call.op, args, call.attrs, call.ty_args, ret_ty=call.ty)
        return [*fetches.values(), relax.VarBinding(binding.var, changed)]

    def _fetch(self, weight: relax.Expr) -> relax.VarBinding:
        number = tirx.IntImm("int64", self._numbers.setdefault(weight.value, len(self._numbers)))
        call = relax.Call(relax.ExternFunc(_GETTER), [number], None, [weight.ty], ret_ty=weight.ty)
        return relax.VarBinding(relax.Var("weight", weight.ty), call)

    def written_to(self, folder: Path) -> list[Path]:
        """Writes the weights and their table, and returns the files to compile."""
        if not self._numbers:
            return []
        # The assembler and the linker each hold one file at a time.
        sources = [_data_file(tensor, number, folder) for tensor, number in self._numbers.items()]
        (table := folder / "weights.cc").write_text(self._table())
        return [table, *sources]

    def _table(self) -> str:
        fields = [_fields(tensor, number) for tensor, number in self._numbers.items()]
        declarations, entries = ("".join(map(x.substitute, fields)) for x in (_DECLARATION, _ENTRY))
        return _TABLE.substitute(declarations=declarations, entries=entries, getter=_GETTER)


def _is_large(expr: relax.Expr) -> bool:
    tensor = expr.value if isinstance(expr, tvm.ir.GenericConst) else None
    if not isinstance(tensor, tvm.runtime.Tensor) or tensor.device != tvm.cpu():
        return False
    dtype = tvm.DataType(tensor.dtype)
    return dtype.lanes == 1 and dtype.bits % 8 == 0 and _size(tensor) >= _LARGE_BYTES


def _size(tensor: tvm.runtime.Tensor) -> int:
    return int(tensor.numel() * tvm.DataType(tensor.dtype).itemsize)


def _data_file(tensor: tvm.runtime.Tensor, number: int, folder: Path) -> Path:
    source = folder / f"weight_{number}.S"
    data = source.with_suffix(".bin")
    raw(tensor).tofile(data)
    source.write_text(_DATA.substitute(number=number, file=data.name))
    return source


def _fields(tensor: tvm.runtime.Tensor, number: int) -> dict[str, object]:
    dtype = tvm.DataType(tensor.dtype)
    sizes = {"shape": ", ".join(map(str, tensor.shape)), "rank": len(tensor.shape)}
    return {"number": number, "code": int(dtype.type_code), "bits": dtype.bits, **sizes}
