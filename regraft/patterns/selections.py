"""Masks that pick one position on an axis: `arange == pos`, and one-hot vectors."""

from dataclasses import dataclass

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
from regraft.indexing.algebra import Index, Loop, Shape, loops_in, stride_of
from regraft.indexing.composition import broadcasts_to, operand_access
from regraft.patterns.indexed import tensor_of
from regraft.patterns.indices import expanded, is_index_dtype, operand_element
from regraft.patterns.views import traced


@dataclass(frozen=True)
class Pick:
    """A mask that holds where `loop` is at `position`; or, if `is_inverted`, everywhere else."""

    loop: Loop
    position: Index
    is_inverted: bool


def pick_of(mask: Value, shape: Shape) -> Pick | None:
    """The position that `mask`, a tensor of zeros and ones broadcast to `shape`, picks."""
    if not broadcasts_to(mask.shape, shape):
        return None
    loops = loops_over(shape)
    test = _test_behind(Access.at(mask, broadcast_positions(loops, mask.shape)))
    if test is None:
        return None
    difference, is_inverted = expanded(test[0]), test[1]
    for loop in sorted(loops, key=lambda loop: -loop.position):
        step = stride_of(difference, loop)
        if step in (1, -1) and loop not in loops_in(position := loop - difference * step):
            return Pick(loop, position, is_inverted)
    return None


def _test_behind(access: Access) -> tuple[Index, bool] | None:
    """A difference that is zero just where the element is set, or just where it is not."""
    access = traced(access)
    value = tensor_of(access)
    if value.op in ("astype", "logical_not") and value.operands[0].known_shape is not None:
        inner = operand_access(access, value.operands[0])
        test = None if inner is None else _test_behind(inner)
        return test and (test[0], test[1] != (value.op == "logical_not"))
    if value.op in ("equal", "not_equal"):
        left, right = (operand_element(Load(value, access.offset), x) for x in value.operands)
        return None if left is None or right is None else (left - right, value.op == "not_equal")
    return _test_of_one_hot(value, access.offset) if value.op == "one_hot" else None


def _test_of_one_hot(value: Value, offset: Index) -> tuple[Index, bool] | None:
    indices, *levels = value.operands
    on_and_off = [plain(level.leaf, value.scope) for level in levels]
    if on_and_off != [1, 0] or not is_index_dtype(indices.dtype):
        return None
    positions = list(unflatten(offset, value.shape))
    position = positions.pop(normalised(value, "axis"))
    return position - Load(indices, flatten(positions, indices.shape)), False
