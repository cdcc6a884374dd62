"""TVM gives the slice 4:2 the length -2, and then fails to compile it. It is empty."""

from typing import Any

import tvm
from tvm import relax, tirx

from regraft.graph.sizes import dimensions
from regraft.tvm_helpers.expressions import parts_of


def with_empty_slices_repaired(function: relax.Function) -> relax.Function:
    """`function` with empty tensors for such slices, and the types that follow inferred again."""
    if not any(map(_is_backward_slice, parts_of(function, relax.Call))):
        return function
    repaired = _Repairer().visit_expr(function)
    return relax.Function(
        repaired.params, repaired.body, None, repaired.is_pure, repaired.attrs, repaired.span
    )


def _is_backward_slice(expr: relax.Expr) -> bool:
    is_slice = isinstance(expr, relax.Call) and expr.op.same_as(_STRIDED_SLICE)
    return is_slice and any(map(_is_negative, dimensions(expr.ty) or ()))


def _is_negative(size: tirx.Expr) -> bool:
    return isinstance(size, tirx.IntImm) and size.value < 0


_STRIDED_SLICE = tvm.ir.Op.get("relax.strided_slice")


@relax.expr_functor.mutator
class _Repairer(relax.PyExprMutator):  # type: ignore[misc]
    def visit_call_(self, call: relax.Call) -> Any:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        if not _is_backward_slice(call):
            return call
        shape = [0 if _is_negative(size) else size for size in dimensions(call.ty)]
        return relax.op.zeros(shape, call.ty.dtype)
