"""Tensors that are zero but for one element in each row."""

from dataclasses import replace

from regraft.describing.indexed import Indexed, gather
from regraft.graph.value import Value
from regraft.indexing.access import Access, Load, Offsets, Outside, checked, extents, is_stored
from regraft.indexing.fusion.pieces import decided
from regraft.indexing.integers.algebra import Index, Loop
from regraft.indexing.nests import canonical, likely_length, reordered
from regraft.indexing.operations import Gather, as_scatter
from regraft.indexing.reference import evaluate
from regraft.indexing.scalars import Apply, Scalar, integer, nodes, number, transformed
from regraft.matcher import build, rule

# Anything smaller is computed before a fill would have gained much.
_SHORTEST_ROW, _FEWEST_ELEMENTS = 256, 2**16


@rule(gather("computation"))
def fill_then_write(computation: Gather) -> Value | None:
    """where(arange(n) == pos, v, 0) -> zeros, and a write in each row: one_hot, diag_embed

    Memory is cleared faster than it is written.
    """
    if not _is_worth_a_fill(computation) or computation.guards:
        return None
    *rows, column = computation.loops
    for test in nodes(computation.body):
        if (position := _picked(test, column)) is None:
            continue
        place = checked(position, column.extent, False, Outside.SKIP)
        hit, miss = (_given(computation.body, test, holds) for holds in (True, False))
        is_readable = place == position or column not in hit.free_loops
        if is_readable and _is_zero(miss):
            write = as_scatter(replace(computation, body=hit))
            target = Access.at(write.target.tensor, [*rows, place], extents(write.loops))
            write = replace(write.reindexed(write.loops, {column: place}), target=target)
            zero = build.const(0, write.dtype)
            return Indexed(canonical(reordered(replace(write, base=zero), rows)))
    return None


def _is_worth_a_fill(computation: Gather) -> bool:
    if not computation.loops or computation.body.height:
        return False
    is_long = likely_length(computation.loops[-1].extent) >= _SHORTEST_ROW
    return is_long and likely_length(computation.iterations) >= _FEWEST_ELEMENTS


def _picked(test: Scalar, column: Loop) -> Index | None:
    """The one place along `column` where `test` holds, if it compares that counter."""
    if not isinstance(test, Apply) or test.function != "equal":
        return None
    others = [each for each in test.operands if each != integer(column)]
    if len(others) != 1 or not isinstance(other := others[0], Access) or column in other.free_loops:
        return None
    if isinstance(other.tensor, Offsets):
        return other.offset
    return Load(other.tensor, other.offset) if is_stored(other.tensor) else None


def _given(body: Scalar, test: Scalar, holds: bool) -> Scalar:
    return transformed(body, lambda x: number(holds, "bool") if x == test else decided(x))


def _is_zero(body: Scalar) -> bool:
    alone = Gather((), (), body)
    is_constant = not (body.free_loops or alone.tensors or alone.symbols)
    return is_constant and not any(evaluate(alone, {}).tobytes())
