"""The bytes that a call moves: the sum of what its operators write, before TVM fuses any."""

from collections.abc import Mapping

import tvm
from tvm import relax

from regraft.describing.views import is_reshape
from regraft.graph.value import FENCE, Value
from regraft.indexing.integers.algebra import Index, product, total
from regraft.indexing.operations import Operation
from regraft.kernels.elements import Element
from regraft.matcher.search import graphs_of
from regraft.rewrites.aliasing import constants, is_allocated


def bytes_moved(mod: tvm.IRModule, in_place: Mapping[relax.Var, Operation]) -> Index:
    """The bytes that one call writes. Reshapes and whatever can be folded count as none."""
    amounts = []
    for _, graph in graphs_of(mod):
        folded = constants(graph, frozenset())
        for value in graph.values:
            if value.var in in_place and value.op != FENCE:
                write = in_place[value.var]
                amounts.append(write.iterations * Element(write.dtype).size)
            elif is_allocated(value) and value not in folded and not is_reshape(value):
                amounts.append(_size(value, value.ty))
    return total(amounts)


def _size(value: Value, ty: relax.Type) -> Index:
    if isinstance(ty, relax.TupleType):
        return total(_size(value, field) for field in ty.fields)
    shape = value.scope.shape(ty) if isinstance(ty, relax.TensorType) else None
    return 0 if shape is None or not ty.dtype else product(shape) * Element(str(ty.dtype)).size
