"""Turning a changed description into a value, if a kernel can work from it."""

from collections.abc import Mapping

from regraft.describing.dense.elements import NUMBERS
from regraft.describing.indexed import Indexed, as_value
from regraft.describing.indices import is_index_dtype
from regraft.graph.value import Value
from regraft.indexing.access import Tensor
from regraft.indexing.analysis.composition import nests_coordinates
from regraft.indexing.integers.overflow import overflows_by_design
from regraft.indexing.nests import canonical, divides_a_loop
from regraft.indexing.operations import Operation, Scatter
from regraft.matcher import require


def call(operation: Operation) -> Value:
    """A value that computes `operation`. Declines the rewrite if no kernel can."""
    operation = canonical(operation)
    _require_known_dtypes(operation)
    require(not nests_coordinates(operation), "one checked index would pick another")
    require(
        not overflows_by_design(*operation.indices),
        "the index is computed with numbers large enough to overflow, as a hash is",
    )
    return Indexed(operation)


def _require_known_dtypes(operation: Operation) -> None:
    """Kernels move any element of whole bytes, but compute only with the usual ones."""
    dtype = operation.dtype
    computes = isinstance(operation, Scatter) and operation.reduction != "update"
    is_moved = not computes and dtype.startswith("float8_") and "x" not in dtype
    require(is_moved or dtype in NUMBERS, f"no kernel does this with {dtype or 'an unknown dtype'}")
    for indices in operation.index_tensors:
        require(is_index_dtype(indices.dtype), f"no kernel reads {indices.dtype} indices")


def no_slower(new: Operation, old: Operation) -> Value:
    """`call(new)`. Declines the rewrite if `new` has lost the contiguous rows of `old`."""
    new = canonical(new)
    require(
        divides_a_loop(old) or not divides_a_loop(new),
        "the view cuts across the axes that are indexed, so each address would need a division",
    )
    return call(new)


def all_at_once(operations: Mapping[Value, Operation]) -> dict[Value, Value]:
    """A replacement for each value. Where one reads another, it reads that one's replacement."""
    new: dict[Value, Value] = {}
    return {old: _replacement(old, operations, new) for old in operations}


def _replacement(
    old: Value, operations: Mapping[Value, Operation], new: dict[Value, Value]
) -> Value:
    if old not in new:
        read = filter(operations.__contains__, map(as_value, operations[old].tensors))
        others: dict[Tensor, Tensor] = {x: _replacement(x, operations, new) for x in read}
        new[old] = Indexed(operations[old].with_tensors(others) if others else operations[old])
    return new[old]
