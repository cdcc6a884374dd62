"""Finding the work that has no good kernel on a CPU."""

import tvm
from tvm import relax, tirx

from regraft.describing.views import is_reshape
from regraft.graph.value import Value
from regraft.indexing.integers.algebra import product
from regraft.indexing.nests import likely_length
from regraft.matcher.search import graphs_of
from regraft.tvm_helpers.expressions import TUPLE

# With fewer elements than this, a call costs more than its loops do. A symbolic size is more.
_FEW_ELEMENTS = 256


def is_large(value: Value) -> bool:
    """Whether the result or an operand of `value` may have more than a few elements."""
    operands = (
        x for each in value.operands for x in (each.operands if each.op == TUPLE else [each])
    )
    tensors = (each for each in (value, *operands) if isinstance(each.ty, relax.TensorType))
    shapes = (each.known_shape for each in tensors)
    return any(shape is None or likely_length(product(shape)) > _FEW_ELEMENTS for shape in shapes)


def becomes_loops(value: Value) -> bool:
    """Whether `value` is an operator that TVM makes a kernel of, and no mere reshape."""
    operator = value.expr.op if isinstance(value.expr, relax.Call) else None
    is_legalised = isinstance(operator, tvm.ir.Op) and operator.get_attr("FLegalize") is not None
    return is_legalised and value.op != "reshape" and not is_reshape(value) and is_large(value)


def plain_loops_in(lowered: tvm.IRModule) -> list[str]:
    """The name of each call that `Lower` has left to TVM's plain loops, on one thread."""
    functions = dict(lowered.functions_items())
    names = []
    for value in (value for _, graph in graphs_of(lowered) for value in graph.values):
        if becomes_loops(value):
            names.append(value.op)
        elif value.op == "call_tir" and is_large(value):
            callee = functions.get(name := value.operands[0].leaf)
            if isinstance(callee, tirx.PrimFunc) and "tirx.is_scheduled" not in callee.attrs:
                names.append(name.name_hint)
    return names
