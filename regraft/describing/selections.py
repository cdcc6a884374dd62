"""Masks that pick one position on an axis: `arange == pos`, and one-hot vectors."""

from dataclasses import dataclass

from regraft.describing.indexed import tensor_of
from regraft.describing.indices import expanded, operand_element
from regraft.describing.uniform import only_number
from regraft.describing.views import traced
from regraft.graph.attributes import normalised
from regraft.graph.value import Value, plain
from regraft.indexing.access import (
    Access,
    Load,
    broadcast_positions,
    flatten,
    loops_over,
    unflatten,
)
from regraft.indexing.analysis.composition import broadcasts_to, operand_access
from regraft.indexing.integers.algebra import Index, Loop, Shape, loops_in, stride_of


@dataclass(frozen=True)
class Pick:
    """A mask that holds where `loop` is at `position`; or, if `is_inverted`, everywhere else."""

    loop: Loop
    position: Index
    wraps: bool
    is_inverted: bool


def pick_of(mask: Value, shape: Shape) -> Pick | None:
    """The position that `mask`, a tensor of zeros and ones broadcast to `shape`, picks."""
    if not broadcasts_to(mask.shape, shape):
        return None
    loops = loops_over(shape)
    test, is_inverted = _test_behind(Access.at(mask, broadcast_positions(loops, mask.shape)))
    differences = [_difference(each) for each in _alternatives(test)]
    for loop in reversed(loops):
        first, *others = positions = [_solved(each, loop) for each in differences]
        if first is not None and not others:
            return Pick(loop, first, False, is_inverted)
        # ONNX's OneHot also accepts a position counted from the end.
        for position in positions:
            if position is not None and {*positions} == {position, position + loop.extent}:
                return Pick(loop, position, True, is_inverted)
    return None


def negated_operand(value: Value) -> tuple[Value, bool] | None:
    """The operand whose truth `value` repeats or inverts, and whether it inverts it."""
    if value.op == "logical_not":
        return value.operands[0], True
    if value.op in ("logical_xor", "equal", "not_equal") and value.operands[0].dtype == "bool":
        for x, other in (value.operands, value.operands[::-1]):
            if (flag := only_number(other)) is not None:
                return x, bool(flag) != (value.op == "equal")
    if value.op == "where":
        condition, *levels = value.operands
        on_and_off = list(map(only_number, levels))
        return (condition, on_and_off == [0, 1]) if on_and_off in ([1, 0], [0, 1]) else None
    return None


def _test_behind(access: Access) -> tuple[Access, bool]:
    """The element of the comparison that decides a mask, and whether the mask inverts it."""
    access = traced(access)
    value = tensor_of(access)
    x, inverts = (value.operands[0], False) if value.op == "astype" else (None, False)
    x, inverts = negated_operand(value) or (x, inverts)
    inner = None if x is None or x.known_shape is None else operand_access(access, x)
    if inner is None:
        return access, value.op == "not_equal"
    test, is_inverted = _test_behind(inner)
    return test, is_inverted != inverts


def _alternatives(test: Access) -> list[Access | None]:
    value = tensor_of(test)
    if value.op != "logical_or":
        return [test]
    return [_plain_test(operand_access(test, x)) for x in value.operands]


def _plain_test(access: Access | None) -> Access | None:
    if access is None:
        return None
    test, is_inverted = _test_behind(access)
    return None if is_inverted else test


def _difference(test: Access | None) -> Index | None:
    """An index that is zero just where the two sides of `test` are equal."""
    if test is None:
        return None
    value = tensor_of(test)
    if value.op in ("equal", "not_equal"):
        left, right = (operand_element(Load(value, test.offset), x) for x in value.operands)
        return None if left is None or right is None else expanded(left - right)
    if value.op != "one_hot":
        return None
    indices, *levels = value.operands
    on_and_off = [plain(level.leaf, value.scope) for level in levels]
    if on_and_off != [1, 0]:
        return None
    positions = list(unflatten(test.offset, value.shape))
    position = positions.pop(normalised(value, "axis"))
    return expanded(position - Load(indices, flatten(positions, indices.shape)))


def _solved(difference: Index | None, loop: Loop) -> Index | None:
    """The value of `loop` at which `difference` is zero, if its stride there is 1 or -1."""
    if difference is None:
        return None
    position = loop - difference * stride_of(difference, loop)
    return None if loop in loops_in(position) else position
