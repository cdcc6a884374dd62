"""Replaces kernels by others that take more arguments, in a module after `CallTIRRewrite`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import relax, tirx


@dataclass(frozen=True)
class Extended:
    function: tirx.PrimFunc
    extra_arguments: Sequence[Callable[[], relax.Expr]]
    """Called for each call of the kernel, since TVM cannot plan one allocation node twice."""


def with_extended_kernels(
    mod: tvm.IRModule, kernels: Mapping[relax.GlobalVar, Extended], suffix: str
) -> tvm.IRModule:
    if not kernels:
        return mod
    builder = relax.BlockBuilder(mod)
    names = {
        old: builder.add_func(new.function, old.name_hint + suffix) for old, new in kernels.items()
    }

    def extended(binding: relax.Binding) -> list[relax.Binding]:
        call = binding.value
        if not isinstance(call, relax.Call) or call.op not in kernels:
            return [binding]
        values = (builder.normalize(make()) for make in kernels[call.op].extra_arguments)
        extras = [relax.VarBinding(relax.Var("extra", value.ty), value) for value in values]
        call = builder.normalize(names[call.op](*call.args, *(each.var for each in extras)))
        return [*extras, relax.VarBinding(binding.var, call)]

    def with_new_calls(block: relax.BindingBlock) -> relax.BindingBlock:
        return relax.BindingBlock([new for old in block.bindings for new in extended(old)])

    for name, function in mod.functions_items():
        if isinstance(function, relax.Function):
            changed = tvm_ffi.structural_map(function, (relax.BindingBlock, with_new_calls))
            builder.update_func(name, changed)
    result = builder.get()
    for name in kernels:
        del result[name]
    return result
