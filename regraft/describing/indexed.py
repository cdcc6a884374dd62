"""`gather` and `scatter` as operators. They hold a description, and never leave a pass."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from tvm import relax

from regraft.graph.build import best_scope
from regraft.graph.sizes import SizeContext, tensor_type, to_expr
from regraft.graph.value import Value
from regraft.indexing import verifier
from regraft.indexing.access import Access, Tensor
from regraft.indexing.operations import Gathers, Operation, Scatter
from regraft.indexing.ordering import Ordering
from regraft.indexing.reference import Array
from regraft.matcher import Pattern, capture, is_op
from regraft.tvm_helpers.expressions import CONSTANT

GATHER, SCATTER = "gather", "scatter"
ORDER, GATHERS = "order", "gathers"
"""A sort or a grouping, and a gather with several results. No user's rule meets these."""


Kind = TypeVar("Kind", bound=Operation)


class Indexed(Value):
    """A call of `gather`, `scatter` or `order`. Its operands are the tensors of its description."""

    def __init__(self, operation: Operation) -> None:
        if verifier.IS_ON:
            verifier.verify(operation)
        inputs = list(map(as_value, operation.tensors))
        placed = next((each.ty for each in inputs if each.ty.vdevice is not None), None)
        ty = tensor_type(operation.shape, operation.dtype, placed)
        if isinstance(operation, Gathers):
            ty = relax.TupleType(
                [tensor_type(operation.shape, x.dtype, placed) for x in operation.body.operands]
            )
        scope = best_scope(inputs) or SizeContext([ty])
        op = SCATTER if isinstance(operation, Scatter) else GATHER
        op = ORDER if isinstance(operation, Ordering) else op
        op = GATHERS if isinstance(operation, Gathers) else op
        super().__init__(op, inputs, None, relax.DataflowVar("lv", ty), scope)
        self.hidden = [to_expr(symbol) for symbol in operation.symbols]
        self.feeds_write = op == SCATTER
        self._described = self._current = operation
        self._current_operands = inputs

    @property
    def operation(self) -> Operation:
        """The description, on the operands as they are now."""
        if (operands := self.operands) != self._current_operands:
            self._current, self._current_operands = self._described.on(operands), operands
        return self._current

    @property
    def attrs(self) -> Mapping[str, Any]:
        return {"operation": self.operation}


def as_value(tensor: Tensor | None) -> Value:
    """In a graph, the tensors of a description are values."""
    return cast(Value, tensor)


def tensor_of(access: Access) -> Value:
    return as_value(access.tensor)


def described(value: Tensor | None, kind: type[Kind]) -> Kind | None:
    """The description of `value`, if it is a gather or a scatter of this kind."""
    operation = value.operation if isinstance(value, Indexed) else None
    return operation if isinstance(operation, kind) else None


def is_indexed(value: Value) -> bool:
    """Whether `value` is a scatter, an ordering, or a gather by indices. Dense work is not."""
    return isinstance(value, Indexed) and value.operation.is_indexed


def weights_of(operation: Operation) -> set[Tensor]:
    return {tensor for tensor in operation.tensors if as_value(tensor).op == CONSTANT}


def arrays_of(tensors: Iterable[Tensor]) -> dict[Tensor, Array] | None:
    """The elements of each tensor, if all are constants, for the reference to compute with."""
    arrays = {}
    for tensor in tensors:
        if (array := as_value(tensor).array) is None:
            return None
        arrays[tensor] = array
    return arrays


def indexed(name: str, *operands: Any) -> Pattern:
    """A gather or a scatter, whose description is captured as `name`."""
    return is_op(GATHER, SCATTER)(*operands, operation=capture(name))


def gather(name: str, *operands: Any) -> Pattern:
    return is_op(GATHER)(*operands, operation=capture(name))


def scatter(name: str, *operands: Any) -> Pattern:
    """The first operand is the base, if there is one."""
    return is_op(SCATTER)(*operands, operation=capture(name))
