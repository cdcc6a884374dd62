"""Tensors with no elements, which TVM can neither schedule for a GPU nor store as constants."""

from tvm import relax

from regraft.graph.build import apply
from regraft.graph.scope import dimensions
from regraft.graph.value import Value
from regraft.matcher import rule, wildcard
from regraft.rewrites.memory import is_allocated


def allocated(like: Value) -> Value:
    """A tensor of this type that nothing has written, and that TVM does not fold."""
    return apply(relax.op.builtin.alloc_tensor, relax.ShapeExpr(dimensions(like.ty)), like.dtype, 0)


def _is_empty_result(value: Value) -> bool:
    is_placed = getattr(value.ty, "vdevice", None) is not None
    return 0 in (value.known_shape or ()) and is_allocated(value) and not is_placed


@rule(wildcard().where(_is_empty_result, "computing no elements"))
def allocate_empty_result(root: Value) -> Value:
    """any operator whose result is empty -> an allocation"""
    return allocated(root)
