"""TVM passes over an operator whose shapes it does not know, and later fails with no cause."""

from collections.abc import Iterator
from functools import partial

import tvm
from tvm import relax
from tvm.ir.transform import Pass

from regraft.tvm_helpers.expressions import all_bindings, parts_of
from regraft.tvm_helpers.modules import map_functions, module_pass

_RUN_BY_THE_MACHINE = ("relax.reshape", "relax.shape_to_tensor")


def refusing_unknown_shapes(passes: list[Pass]) -> Iterator[Pass]:
    """`passes`, with one after `LegalizeOps` that raises for the first such operator."""
    for each in passes:
        yield each
        if each.info.name == "LegalizeOps":
            yield module_pass(
                "regraft.RefuseUnknownShapes", partial(map_functions, change=_checked)
            )


def _checked(name: str, function: relax.Function) -> relax.Function:
    for binding in all_bindings(function):
        if _needs_a_kernel(call := binding.value) and (cause := _cause(call)):
            where = f"{call.op.name} at {name}.{binding.var.name}"
            raise ValueError(f"{where} cannot be compiled: {cause}; state it with match_cast")
    return function


def _needs_a_kernel(value: relax.Expr) -> bool:
    if not isinstance(value, relax.Call) or not isinstance(op := value.op, tvm.ir.Op):
        return False
    return op.get_attr("FLegalize") is not None and op.name not in _RUN_BY_THE_MACHINE


def _cause(call: relax.Call) -> str | None:
    if vague := [each for each in parts_of(call, relax.Var) if _has_no_shape(each.ty)]:
        return f"the shape of `{vague[0].name}` is not known"
    if _has_no_shape(call.ty):
        types = ", ".join(str(each.ty) for each in call.args)
        return f"TVM cannot infer a shape from {types}"
    return None


def _has_no_shape(ty: relax.Type) -> bool:
    return isinstance(ty, relax.TensorType) and ty.shape is None
