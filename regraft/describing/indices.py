"""How index tensors are made. Each function says what one element is, in terms of the operands.

They take a `Load` from an integer tensor, and return None if they do not know its producer.
"""

import operator
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from regraft.describing.dense.elements import INTEGERS, is_held_by
from regraft.describing.indexed import as_value
from regraft.describing.uniform import only_number
from regraft.describing.views import view_of
from regraft.graph.attributes import normalised
from regraft.graph.sizes import is_integer
from regraft.graph.value import INPUT, Value
from regraft.indexing.access import Access, Load, flatten, unflatten
from regraft.indexing.analysis.composition import operand_access, through
from regraft.indexing.analysis.tables import formula_for
from regraft.indexing.integers.algebra import Atom, Index, atom_count, is_fixed, substitute
from regraft.indexing.integers.nonlinear import divide, if_negative, maximum, minimum
from regraft.indexing.integers.proofs import at_most, is_within
from regraft.matcher import capture, op
from regraft.matcher.search import matches_at
from regraft.tvm_helpers.expressions import TUPLE

Step: TypeAlias = Callable[[Load], Index | None]

MOST_ATOMS = 96
"""An index that is more involved than this is better computed once, into a tensor."""

_MOST_STEPS = 32
_READ_ONLY_A_SHAPE = ("shape_to_tensor", "zeros_like", "ones_like")


def is_index_dtype(dtype: str) -> bool:
    return dtype in INTEGERS


def _loaded(access: Access) -> Load:
    return Load(access.tensor, access.offset)


def operand_element(load: Load, operand: Value) -> Load | None:
    """The element of an elementwise operator's operand that goes into `load`."""
    if operand.known_shape is None or not is_index_dtype(operand.dtype):
        return None
    access = operand_access(Access(load.tensor, load.offset), operand)
    return None if access is None else _loaded(access)


def element_of_view(load: Load) -> Index | None:
    view = view_of(as_value(load.tensor))
    return None if view is None else _loaded(through(Access(load.tensor, load.offset), view))


def element_of_cast(load: Load) -> Index | None:
    """Only a cast that keeps every value: a narrowing one can bring an index back into range."""
    cast = as_value(load.tensor)
    element = operand_element(load, cast.operands[0]) if cast.op == "astype" else None
    return (
        element if element is not None and np.can_cast(element.tensor.dtype, cast.dtype) else None
    )


def element_of_stack(load: Load) -> Index | None:
    """The element of the one part in which it provably lies."""
    joined = as_value(load.tensor)
    if joined.op not in ("concat", "stack") or joined.operands[0].op != TUPLE:
        return None
    axis = normalised(joined, "axis")
    if axis is None:
        return None
    positions = list(unflatten(load.offset, joined.shape))
    for part in joined.operands[0].operands:
        if part.known_shape is None:
            return None
        length = 1 if joined.op == "stack" else part.shape[axis]
        if is_within(positions[axis], length):
            shape = (*joined.shape[:axis], length, *joined.shape[axis + 1 :])
            return Load(part, flatten(positions, shape))
        positions[axis] -= length
    return None


def element_of_range(load: Load) -> Index | None:
    """An element of an `arange`, of a constant, of a filled tensor or of a shape."""
    value = as_value(load.tensor)
    if value.op == "arange" and value.dtype in ("int32", "int64"):
        start, _, step = (each.leaf for each in value.operands)
        if is_integer(start) and is_integer(step):
            return value.scope.index(start) + value.scope.index(step) * load.offset
    if value.op == "shape_to_tensor" and isinstance(load.offset, int):
        sizes = value.scope.shape(value.operands[0].ty)
        return None if sizes is None else sizes[load.offset]
    if isinstance(number := only_number(value), int) and value.dtype != "uint64":
        return number
    array = value.array
    return None if array is None else formula_for(load, array)


def _truncating_divide(left: Index, right: Index) -> Index:
    return if_negative(left, divide(left + right - 1, right)[0], divide(left, right)[0])


_OVERFLOWING: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
}
_CLAMPS: dict[str, Callable[..., Index]] = {"minimum": minimum, "maximum": maximum}
_DIVISIONS: dict[str, Callable[[Index, Index], Index]] = {
    "floor_divide": lambda left, right: divide(left, right)[0],
    "floor_mod": lambda left, right: divide(left, right)[1],
    "divide": _truncating_divide,
    "mod": lambda left, right: left - right * _truncating_divide(left, right),
}
ARITHMETIC = (*_OVERFLOWING, *_CLAMPS, *_DIVISIONS, "clip")


def element_of_arithmetic(load: Load) -> Index | None:
    """Indices are int64, so a narrower operator counts only if it cannot overflow."""
    value = as_value(load.tensor)
    is_narrow = value.op in _OVERFLOWING and value.dtype != "int64"
    if value.op not in ARITHMETIC or is_narrow or value.dtype == "uint64":
        return None
    if value.op == "clip":
        return _clipped(load, *value.operands)
    operands = [_known_or_loaded(load, operand) for operand in value.operands]
    if None in operands:
        return None
    if value.op not in _DIVISIONS:
        return (_OVERFLOWING | _CLAMPS)[value.op](*operands)
    left, right = operands
    assert left is not None and right is not None
    if right == 0 or not at_most(0, right):
        return None
    return _DIVISIONS[value.op](left, maximum(right, 1))


def _clipped(load: Load, x: Value, *bounds: Value) -> Index | None:
    element = operand_element(load, x)
    if element is None or not all(is_held_by(x.dtype, bound) for bound in bounds):
        return None
    low, high = (x.scope.index(bound.leaf) for bound in bounds)
    return maximum(minimum(element, high), low) if at_most(low, high) else None


def _known_or_loaded(load: Load, operand: Value) -> Index | None:
    element = operand_element(load, operand)
    known = expanded(element) if element is not None and _is_made_of_sizes(operand) else None
    return known if known is not None and is_fixed(known) else element


def _is_made_of_sizes(value: Value) -> bool:
    """Whether a few operators make `value` from constants and shapes. Every path counts."""
    reached = [value]
    for each in reached:
        if (each.op == INPUT and not is_integer(each.leaf)) or len(reached) > _MOST_STEPS:
            return False
        reached += [] if each.op in _READ_ONLY_A_SHAPE else each.operands
    return True


# A graph may compute `i` anew for each of its three uses.
_i, _tested, _moved, _n, _zero = map(capture, ("i", "tested", "moved", "n", "zero"))
_is_negative = op.less(_tested, _zero) | op.greater(_zero, _tested)
_is_not_negative = op.greater_equal(_tested, _zero) | op.less_equal(_zero, _tested)

WRAP = (
    op.where(_is_negative, op.add(_moved, _n), _i)
    | op.where(_is_not_negative, _i, op.add(_moved, _n))
    | op.add(_i.named("moved"), op.multiply(op.astype(_is_negative).ignoring("dtype"), _n))
)
"""`i + n if i < 0 else i`, as TVM's ONNX importer, `regraft.ops` and tf2onnx write it."""


def unwrapped(load: Load) -> tuple[Load, Index] | None:
    """The `i` and the `n` of an element of `WRAP`."""
    for match in matches_at(WRAP, as_value(load.tensor)):
        index = _common_element(load, match["i"], match["tested"], match["moved"])
        zero, size = (_known_or_loaded(load, match[name]) for name in ("zero", "n"))
        if index is None or size is None or not index.tensor.dtype.startswith("int"):
            continue
        cannot_overflow = index.tensor.dtype == "int64" or at_most(0, size)
        if zero == 0 and is_fixed(size) and cannot_overflow:
            return index, size
    return None


def wrapped_by(load: Load) -> Index | None:
    """The `n` of the `WRAP` whose element `load` is, through any views, casts and stacks."""
    while (parts := unwrapped(load)) is None:
        found = (step(load) for step in (element_of_view, element_of_cast, element_of_stack))
        if not isinstance(source := next(filter(None, found), None), Load):
            return None
        load = source
    return parts[1]


def _common_element(load: Load, *operands: Value) -> Load | None:
    """The element of the first of `operands` that goes into `load`, if the others' equal it."""
    first, *others = (operand_element(load, each) for each in dict.fromkeys(operands))
    if first is None:
        return None
    are_equal = all(each is not None and expanded(each) == expanded(first) for each in others)
    return first if are_equal else None


def element_of_wrap(load: Load) -> Index | None:
    parts = unwrapped(load)
    return None if parts is None else if_negative(parts[0], parts[0] + parts[1], parts[0])


_STEPS: tuple[Step, ...] = (
    element_of_view,
    element_of_cast,
    element_of_stack,
    element_of_range,
    element_of_wrap,
    element_of_arithmetic,
)


def expanded(index: Index) -> Index:
    """`index` with every load followed as far up the graph as it is understood."""

    def step(atom: Atom) -> Index | None:
        found = (each(atom) for each in _STEPS) if isinstance(atom, Load) else ()
        return next((element for element in found if element is not None), None)

    for _ in range(_MOST_STEPS):
        further = substitute(index, step)
        if further == index:  # Only saves time.
            break
        if atom_count(further) > MOST_ATOMS:
            break
        index = further
    return index
