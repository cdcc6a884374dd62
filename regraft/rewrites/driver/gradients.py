"""Keeps what TVM's `Gradient` can differentiate in a form that it still can."""

from regraft.describing.indexed import SCATTER, Indexed
from regraft.graph.graph import Graph, unattached
from regraft.graph.operators import has_attribute
from regraft.graph.value import INPUT, MATCH_CAST, Value
from regraft.indexing.operations import Gather
from regraft.matcher import require
from regraft.ops.emit import emit_take
from regraft.rewrites.driver.replacing import Changes
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, LITERAL, TUPLE, TUPLE_ITEM

_PASS_GRADIENTS = (INPUT, CONSTANT, LITERAL, ALIAS, TUPLE, TUPLE_ITEM, MATCH_CAST)


class Gradients:
    """Remembers the slots of a graph's differentiable bindings, which replacements inherit."""

    def __init__(self, graph: Graph) -> None:
        smooth: set[Value] = set()
        for value in graph.values:
            if _has_gradient(value) and all(map(_is_discrete, set(value.inputs) - smooth)):
                smooth.add(value)
        self._slots = {value.slot for value in smooth} - {None}

    def check(self, changes: Changes) -> None:
        """Decline to make a scatter of a `where` or a `concat`: TVM differentiates no scatter."""
        for old, new in changes.items():
            if old.slot in self._slots and not _is_discrete(old):
                is_write = any(each.op == SCATTER for each in unattached(new))
                require(not is_write, "TVM could no longer differentiate it")

    def kept(self, value: Indexed, plain: Value) -> Value:
        """`plain`, which is `value` in plain Relax, or a `take` if only that has a gradient."""
        operation = value.operation
        needs_gradient = value.slot in self._slots and not _is_discrete(value)
        if not needs_gradient or not isinstance(operation, Gather):
            return plain
        is_smooth = all(_has_gradient(each) or _is_discrete(each) for each in unattached(plain))
        return plain if is_smooth else emit_take(operation)


def _is_discrete(value: Value) -> bool:
    return value.dtype.startswith(("int", "uint", "bool"))


def _has_gradient(value: Value) -> bool:
    if value.op == "take":
        return value.operands[1].rank == 1  # Its gradient compiles for no other indices.
    return value.op in _PASS_GRADIENTS or has_attribute(value.op, "FPrimalGradient")
