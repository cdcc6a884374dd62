"""Finds the operators that regraft could run, but more slowly than PyTorch does."""

import math
from collections.abc import Iterator

import torch
import tvm
from torch.fx import Node

from regraft.describing.dense import computation_of
from regraft.graph.value import RETURN, Value
from regraft.indexing.reference import ELEMENTARY
from regraft.indexing.scalars import Apply, nodes
from regraft.kernels.cpu.elementary import VECTORISED
from regraft.matcher.search import graphs_of
from regraft.rewrites import Lower
from regraft.rewrites.plain_loops import becomes_loops, is_large, plain_loops_in
from regraft.rewrites.rules.ordering import SORTS

aten = torch.ops.aten

_TAKEN_UP_BY_RULES = {
    *("take", "gather_nd", "gather_elements", "index_tensor", "split", "concat", "stack"),
    *("scatter_nd", "scatter_elements", "index_put", "slice_scatter", *SORTS),
}
"""These have no description of their own. Listing them only saves time."""
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.convolution)
_SCALAR = {*ELEMENTARY, "fmod"}.difference(VECTORISED["float64"])
# A product with fewer rows waits for memory, and a smaller one for its call.
_MANY_ROWS, _MANY_RESULTS = 16, 2**13


def slow_product(node: Node) -> str | None:
    """regraft multiplies bfloat16 as float32, at a third of the speed of a CPU that need not."""
    result = node.meta.get("val")
    if getattr(node.target, "overloadpacket", None) not in _PRODUCTS:
        return None
    if result.dtype != torch.bfloat16 or not torch.cpu._is_avx512_bf16_supported():
        return None
    sizes = [size if isinstance(size, int) else size.node.hint or 1 for size in result.shape]
    if sizes[-2] < _MANY_ROWS or math.prod(sizes) < _MANY_RESULTS:
        return None
    return "PyTorch multiplies faster, with this CPU's instructions for bfloat16"


def may_be_slow(mod: tvm.IRModule) -> bool:
    """The quick half of `why_slow`, which does not lower the module."""
    return any(_scalar_functions(mod)) or any(map(_has_no_description, _values(mod)))


def why_slow(mod: tvm.IRModule) -> str | None:
    if function := next(_scalar_functions(mod), None):
        return f"regraft has no vector form of {function}"
    if may_be_slow(mod) and (left := plain_loops_in(Lower("cpu", dense=True)(mod))):
        return f"regraft has only TVM's plain loops for {left[0]}"
    return None


def _values(mod: tvm.IRModule) -> Iterator[Value]:
    return (x for _, graph in graphs_of(mod) for x in graph.values if x.op != RETURN)


def _has_no_description(value: Value) -> bool:
    return (
        value.op not in _TAKEN_UP_BY_RULES
        and computation_of(value) is None
        and becomes_loops(value)
    )


def _scalar_functions(mod: tvm.IRModule) -> Iterator[str]:
    """The steps that call the C library for each element. Only float64 has such."""
    doubles = (value for value in _values(mod) if value.known_shape and value.dtype == "float64")
    for computation in map(computation_of, filter(is_large, doubles)):
        for step in nodes(computation.body) if computation else ():
            if isinstance(step, Apply) and step.function in _SCALAR:
                yield f"{step.function} in float64"
