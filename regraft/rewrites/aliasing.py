"""Alias analysis: which values may share memory.

`Aliases` answers for a whole graph, whatever TVM's later passes do to it. `may_be_overwritten`
answers for one value of a graph that is being rewritten.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import tvm_ffi
from tvm import relax

from regraft.describing.views import RESHAPES, is_reshape
from regraft.graph.graph import Graph
from regraft.graph.operators import has_attribute
from regraft.graph.value import FENCE, INPUT, MATCH_CAST, RETURN, Value
from regraft.tvm_helpers.expressions import (
    ALIAS,
    CALL,
    CONSTANT,
    IN_PLACE_CALLS,
    LITERAL,
    NESTED,
    TUPLE,
    TUPLE_ITEM,
)

COPY = "runtime.TVMTensorCopyFromTo"
"""TVM's own copy between tensors. No pass folds a call of it, or makes a view of one."""

ONLY_READING = ("print", "assert_op")
RENAMING = (ALIAS, FENCE, MATCH_CAST)
_PASS_THROUGH = (*RENAMING, TUPLE)
_HOLD_NO_MEMORY = (LITERAL, RETURN, "shape_of", "tensor_to_shape", *ONLY_READING)
# Like the operators that TVM turns into kernels, these allocate their result.
_ALLOCATING = (
    *("call_tir", "call_tir_with_grad", "call_dps_packed", "ewise_fma", "nonzero", "unique"),
    *("sort", "argsort", "topk", "cumsum", "cumprod", "multinomial_from_uniform"),
)
_RETURN_THEIR_OPERAND = ("grad.no_grad", "grad.start_checkpoint", "grad.end_checkpoint")
# The place of an operand whose elements do not matter. TVM drops it, and may then fold the rest.
_READ_ONLY_FOR_ITS_SHAPE = {
    **dict.fromkeys(("zeros_like", "ones_like", "full_like", "eye_like", "shape_of", "size"), 0),
    "collapse_sum_like": 1,
    "grad.take_backward": 1,
}
_SAMPLES = 64


class Buffer(NamedTuple):
    """The memory that `maker` brings into the function, or one field of it if that is a tuple."""

    maker: Value
    field: int | None = None


class _Constant:
    """A constant as a key. Its hash takes a sample, where TVM's would read all of a weight."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def __hash__(self) -> int:
        array = self._value.array
        assert array is not None
        return hash((array.shape, array.reshape(-1)[:: array.size // _SAMPLES + 1].tobytes()))

    def __eq__(self, other: object) -> bool:
        assert isinstance(other, _Constant)
        return bool(tvm_ffi.structural_equal(self._value.expr, other._value.expr))


class Aliases:
    """The buffers that each value of a graph may refer to."""

    def __init__(self, graph: Graph) -> None:
        self.buffers: dict[Value, frozenset[Buffer]] = {}
        self._holders: dict[Buffer, list[Value]] = defaultdict(list)
        self._first_with_key: dict[Hashable, Value] = {}
        self._leaders: dict[Value, Value] = {}
        for value in graph.values:
            self._leaders[value] = self._leader_of(value)
            self.buffers[value] = self._buffers_of(value)
            for buffer in self.buffers[value]:
                self._holders[buffer].append(value)

    def holders(self, buffer: Buffer, besides: Value) -> list[Value]:
        """The values that may refer to `buffer`, but not those that get it only from `besides`."""
        found: dict[Value, None] = {}
        for holder in self._holders[buffer]:
            sources = [each for each in holder.inputs if buffer in self.buffers[each]]
            if holder is not besides and (not sources or any(each in found for each in sources)):
                found[holder] = None
        return list(found)

    def _leader_of(self, value: Value) -> Value:
        """The first of the values that common-subexpression elimination may merge with `value`."""
        if value.op in RENAMING:
            return self._leaders[value.inputs[0]]
        if value.op == TUPLE_ITEM and (values := self._leaders[value.inputs[0]]).op == TUPLE:
            return self._leaders[values.inputs[value.attrs["index"]]]
        if value.op in (INPUT, RETURN, NESTED) or is_copy(value):
            return value
        return self._first_with_key.setdefault(self._key(value), value)

    def _key(self, value: Value) -> Hashable:
        if value.op == CONSTANT:
            return value.op, _Constant(value)
        if value.op == LITERAL:
            return value.op, tvm_ffi.StructuralKey(value.expr)
        call = value.expr
        details = [call.attrs, call.ty_args] if isinstance(call, relax.Call) else []
        index = value.attrs["index"] if value.op == TUPLE_ITEM else None
        operands = tuple(self._leaders[each] for each in value.inputs)
        return value.op, index, operands, tvm_ffi.StructuralKey(details)

    def _buffers_of(self, value: Value) -> frozenset[Buffer]:
        if value.op in _HOLD_NO_MEMORY:
            return frozenset()
        if value.op == TUPLE_ITEM:
            return self.field(value.inputs[0], value.attrs["index"])
        if value.op in IN_PLACE_CALLS:
            return self._written_by(value)
        if value.op in _PASS_THROUGH or _may_be_a_view(value):
            return self._held_by(value.inputs)
        own = _made_by(self._leaders[value])
        return own if is_allocated(value) else own | self._held_by(value.inputs)

    def _held_by(self, values: list[Value]) -> frozenset[Buffer]:
        return frozenset().union(*(self.buffers[value] for value in values))

    def field(self, values: Value, index: int) -> frozenset[Buffer]:
        while values.op in RENAMING:
            values = values.inputs[0]
        if values.op == TUPLE:
            return self.buffers[values.inputs[index]]
        maker = self._leaders[values]
        return frozenset(
            each for each in self.buffers[values] if each.maker is not maker or each.field == index
        )

    def _written_by(self, call: Value) -> frozenset[Buffer]:
        places = call.attrs["inplace_indices"]
        if call.op == "call_tir_inplace" and call.operands[1].op == TUPLE and min(places) >= 0:
            return self._held_by([call.operands[1].inputs[at] for at in places])
        return _made_by(call) | self._held_by(call.inputs)


def _made_by(maker: Value) -> frozenset[Buffer]:
    if isinstance(maker.ty, relax.TupleType):
        return frozenset(Buffer(maker, at) for at in range(len(maker.ty.fields)))
    return frozenset([Buffer(maker)])


def _may_be_a_view(value: Value) -> bool:
    """Whether TVM may make `value` a view of its operand.

    A kernel that only copies, such as `x * 1`, becomes one too, but only while all of its readers
    are in its own dataflow block. A write in place never is.
    """
    if value.op in RESHAPES and value.known_shape is None:
        return True
    return value.op in ("reshape", *_RETURN_THEIR_OPERAND) or is_reshape(value)


def is_allocated(value: Value) -> bool:
    """Whether the operator behind `value` is known to put its result in new memory."""
    return value.op in _ALLOCATING or has_kernel(value.op)


def has_kernel(name: str) -> bool:
    return has_attribute(name, "FLegalize")


def is_copy(value: Value) -> bool:
    callee = value.operands[0].leaf if value.op == "call_dps_packed" else None
    return getattr(callee, "global_symbol", None) == COPY


def constants(graph: Graph, fixed_inputs: frozenset[relax.Var]) -> set[Value]:
    """The values that TVM may compute once, ahead of all calls."""
    found: set[Value] = set()
    for value in graph.values:
        if value.var in fixed_inputs if value.op == INPUT else _is_foldable(value, found):
            found.add(value)
    return found


def _is_foldable(value: Value, known: set[Value]) -> bool:
    if value.op.startswith("inspect."):
        return True
    if is_copy(value):
        return False
    shape_only = _READ_ONLY_FOR_ITS_SHAPE.get(value.op)
    return all(each in known for at, each in enumerate(value.inputs) if at != shape_only)


def is_exposed(nested: Value) -> bool:
    """Whether a call that comes after an `if` or a local function may write into its result."""
    return may_be_overwritten(nested, nested.epoch + nested.has_effects)


def may_be_overwritten(value: Value, epoch: int) -> bool:
    """Whether a call with side effects, from `epoch` on, is handed something that holds `value`."""
    origins: set[Value] = set()
    holders: set[Value] = set()
    pending = _origins(value, origins)
    while pending:
        for reader in pending.pop().readers:
            if _may_write(reader):
                if reader.epoch >= epoch:
                    return True
                pending += _origins(reader, origins)  # It may have put one operand into another.
            elif _holds_operands(reader) and reader not in holders:
                holders.add(reader)
                pending.append(reader)
    return False


def _origins(value: Value, seen: set[Value]) -> list[Value]:
    """`value` and the earlier values that it may alias, but for those `seen`. Extends `seen`."""
    found, pending = [], [value]
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            found.append(each)
            pending += each.inputs if _holds_operands(each) else ()
    return found


def _holds_operands(value: Value) -> bool:
    return value.op in (*_PASS_THROUGH, TUPLE_ITEM, CALL, NESTED) or _may_write(value)


def _may_write(value: Value) -> bool:
    return value.has_effects and value.op not in ONLY_READING
