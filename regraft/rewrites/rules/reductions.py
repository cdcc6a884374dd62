"""Reductions that one kernel would repeat, or would leave to one thread."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from regraft.describing.indexed import Indexed, gather, weights_of
from regraft.graph.value import Value
from regraft.indexing.access import Access, Outside, extents, flatten, is_stored, loops_over
from regraft.indexing.combiners import STEP_OF
from regraft.indexing.fusion.cost import best_product, lanes_of_reduction
from regraft.indexing.fusion.processor import processor
from regraft.indexing.integers.algebra import Index, Loop, product
from regraft.indexing.integers.arithmetic import divide
from regraft.indexing.integers.proofs import at_most, is_within
from regraft.indexing.nests import canonical, likely_length
from regraft.indexing.operations import Gather
from regraft.indexing.scalars import (
    Fold,
    Reduce,
    Scalar,
    accesses_in,
    apply,
    at_iteration,
    folds_in,
    map_folds,
    reduced,
)
from regraft.matcher import rule

# Fewer steps than this are not worth another kernel.
_MANY_STEPS = 2**17
# A kernel whose threads have fewer things than this to share out leaves some of them idle.
_ENOUGH_SHARES = 8
_PARTS = 256
# A long part is a multiple of this, so that it ends with a whole vector.
_UNIT = 16


def _movable_folds(computation: Gather) -> Iterator[tuple[Reduce | Fold, list[Loop]]]:
    """The folds that could run in an earlier kernel, each with the loops that it depends on."""
    if not computation.body.height or best_product(computation, weights_of(computation)):
        return
    for fold in folds_in(computation.body):
        used = [loop for loop in computation.loops if loop in fold.free_loops]
        always_runs = all(at_most(1, x.extent) for x in computation.loops if x not in used)
        is_safe = always_runs or all(map(_cannot_miss, accesses_in(fold)))
        if len(used) == len(fold.free_loops) and is_safe:
            yield fold, used


def _cannot_miss(read: Access) -> bool:
    """Whether `read` may also be made where the result is empty."""
    if any(guard.outside is not Outside.SKIP for guard in read.guards):
        return False
    return not is_stored(read.tensor) or is_within(read.offset, product(read.tensor.shape))


def _count(loops: Sequence[Loop]) -> int:
    return likely_length(product(extents(loops)))


def _stored(body: Scalar, loops: Sequence[Loop]) -> Access:
    """The read of a new tensor that holds `body` for each iteration of `loops`."""
    own = loops_over(extents(loops))
    body = at_iteration(body, dict(zip(loops, own, strict=True)))
    tensor = Indexed(canonical(Gather(extents(loops), own, body)))
    return Access(tensor, flatten(loops, extents(loops)))


def _replacing(computation: Gather, old: Scalar, new: Scalar) -> Value:
    body = map_folds(computation.body, lambda each: new if each == old else each)
    return Indexed(canonical(replace(computation, body=body)))


@rule(gather("computation"))
def store_shared_reduction(computation: Gather) -> Value | None:
    """a reduction that several rows share -> a tensor of its own, as in a softmax down columns"""
    for fold, used in _movable_folds(computation):
        repeating = [loop for loop in computation.loops[:-1] if loop not in used]
        if (
            _count([*used, *fold.loops]) * (_count(repeating) - 1) >= _MANY_STEPS
        ):  # Only saves time.
            return _replacing(computation, fold, _stored(fold, used))
    return None


@rule(gather("computation"))
def split_reduction(computation: Gather) -> Value | None:
    """a long reduction to a few results -> the reduction of its parts, which threads share out

    The parts depend only on the sizes, so the result is the same with any number of threads.
    """
    for fold, used in _movable_folds(computation):
        if isinstance(fold, Reduce) and _leaves_threads_idle(fold, used, computation):
            return _replacing(computation, fold, _in_parts(fold, used))
    return None


def _longest_loop(total: Reduce) -> Loop:
    return max(total.loops, key=lambda loop: likely_length(loop.extent))


def _leaves_threads_idle(total: Reduce, used: Sequence[Loop], computation: Gather) -> bool:
    """A thread takes a vector of results at a time, or several if it adds them side by side."""
    cut, shares = _longest_loop(total), _count(used)
    if cut not in total.body.free_loops:  # Its parts would be equal, and be split in turn.
        return False
    length = cut.extent
    if not used and not isinstance(length, int):  # Integers of this kind mostly count for a check.
        return "float" in total.dtype and not at_most(length, _MANY_STEPS)
    if used and (last := used[-1]) == computation.loops[-1]:
        shares //= processor().lanes * (4 if lanes_of_reduction(total, last) == last else 1)
    is_long = _count([*used, *total.loops]) >= _MANY_STEPS and likely_length(length) >= 8 * _PARTS
    return is_long and shares < _ENOUGH_SHARES


def _in_parts(total: Reduce, used: Sequence[Loop]) -> Scalar:
    """The longest loop is cut into equal parts, and what is left over is combined last."""
    cut, how = _longest_loop(total), total.reduction
    unit = _UNIT if at_most(_PARTS * _UNIT**2, cut.extent) or not used else 1
    units, rest = divide(cut.extent, _PARTS * unit)

    def over(start: Index, length: Index) -> Scalar:
        def body(loops: Sequence[Loop]) -> Scalar:
            counters = dict[Loop, Index](zip(total.loops, loops, strict=True))
            return at_iteration(total.body, counters | {cut: start + counters[cut]})

        return reduced(how, [length if x == cut else x.extent for x in total.loops], body)

    part = Loop.named("part", _PARTS)
    parts = _stored(over(part * units * unit, units * unit), [part, *used])
    most = reduced(how, [_PARTS], lambda loops: parts.at_iteration({part: loops[0]}))
    return most if rest == 0 else apply(STEP_OF[how], most, over(_PARTS * units * unit, rest))
