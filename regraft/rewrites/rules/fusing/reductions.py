"""Reductions that one kernel would repeat, or would leave to one thread."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from regraft.describing.indexed import Indexed, gather, weights_of
from regraft.graph.value import Value
from regraft.indexing.access import Access, Outside, extents, flatten, loops_over
from regraft.indexing.combiners import reducing
from regraft.indexing.fusion.cost import best_product, lanes_of_reduction
from regraft.indexing.fusion.processor import processor
from regraft.indexing.integers.algebra import Index, Loop, product
from regraft.indexing.integers.nonlinear import divide
from regraft.indexing.integers.proofs import at_most, is_within
from regraft.indexing.nests import canonical, likely_length
from regraft.indexing.operations import Gather, Gathers
from regraft.indexing.scalars import (
    Fold,
    Reduce,
    Scalar,
    accesses_in,
    at_iteration,
    folded,
    folds_in,
    map_accesses,
    map_folds,
    reduced,
)
from regraft.matcher import build, rule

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
    return is_within(read.offset, product(read.tensor.shape))


def _count(loops: Sequence[Loop]) -> int:
    return likely_length(product(extents(loops)))


def _stored(bodies: Sequence[Scalar], loops: Sequence[Loop]) -> list[Access]:
    """The reads of new tensors that hold `bodies` for each iteration of `loops`."""
    shape, own = extents(loops), loops_over(extents(loops))
    bodies = [at_iteration(body, dict(zip(loops, own, strict=True))) for body in bodies]
    tensors: list[Value]
    if len(bodies) == 1:
        tensors = [Indexed(canonical(Gather(shape, own, *bodies)))]
    else:
        together = Indexed(canonical(Gathers.of(shape, own, bodies)))
        tensors = [build.tuple_item(together, at) for at in range(len(bodies))]
    return [Access(tensor, flatten(loops, shape)) for tensor in tensors]


def _replacing(computation: Gather, old: Sequence[Scalar], new: Sequence[Scalar]) -> Value:
    changes = dict(zip(old, new, strict=True))
    body = map_folds(computation.body, lambda each: changes.get(each, each))
    return Indexed(canonical(replace(computation, body=body)))


@rule(gather("computation"))
def store_shared_reduction(computation: Gather) -> Value | None:
    """a reduction that several rows share -> a tensor of its own, as in a softmax down columns"""
    for fold, used in _movable_folds(computation):
        repeating = [loop for loop in computation.loops[:-1] if loop not in used]
        repeated = _count([*used, *fold.loops]) * (_count(repeating) - 1)
        if repeated >= _MANY_STEPS:  # Only saves time.
            return _replacing(computation, [fold], _stored([fold], used))
    return None


@rule(gather("computation"))
def split_reduction(computation: Gather) -> Value | None:
    """a long reduction to a few results -> the reduction of its parts, which threads share out

    The parts depend only on the sizes, so the result is the same with any number of threads.
    """
    for fold, used in _movable_folds(computation):
        may_be_cut = isinstance(fold, Reduce) or (fold.combiner.may_reorder and not fold.bounds)
        if may_be_cut and _leaves_threads_idle(fold, used, computation):
            return _replacing(computation, _fields(fold), _in_parts(fold, used))
    return None


def _longest_loop(total: Reduce | Fold) -> Loop:
    return max(total.loops, key=lambda loop: likely_length(loop.extent))


def _leaves_threads_idle(total: Reduce | Fold, used: Sequence[Loop], computation: Gather) -> bool:
    """A thread takes a vector of results at a time, or several if it adds them side by side."""
    cut, shares = _longest_loop(total), _count(used)
    if all(cut not in x.free_loops for x in total.operands):  # Equal parts would be split in turn.
        return False
    length = cut.extent
    if not used and not isinstance(length, int):  # Integers of this kind mostly count for a check.
        return "float" in total.operands[0].dtype and not at_most(length, _MANY_STEPS)
    if used and (last := used[-1]) == computation.loops[-1]:
        shares //= processor().lanes * (8 if lanes_of_reduction(total, last) == last else 1)
    is_long = _count([*used, *total.loops]) >= _MANY_STEPS and likely_length(length) >= 8 * _PARTS
    return is_long and shares < _ENOUGH_SHARES


def _in_parts(total: Reduce | Fold, used: Sequence[Loop]) -> Sequence[Scalar]:
    """Its fields, with the longest loop cut into equal parts. What is left over comes last."""
    cut, part = _longest_loop(total), Loop.named("part", _PARTS)
    unit = _UNIT if at_most(_PARTS * _UNIT**2, cut.extent) or not used else 1
    units, rest = divide(cut.extent, _PARTS * unit)
    parts = _stored(_over(total, cut, part * units * unit, units * unit), [part, *used])

    def items(counter: Loop) -> list[Scalar]:
        return [each.at_iteration({part: counter}) for each in parts]

    most: Sequence[Scalar]
    if isinstance(total, Fold):
        combiner, most = total.combiner, folded(total.combiner, total.initial, _PARTS, items)
    else:
        combiner = reducing(total.reduction, total.dtype, may_reorder=True)
        most = [reduced(total.reduction, [_PARTS], lambda loops: items(*loops)[0])]
    if rest == 0:
        return most
    last = _over(total, cut, _PARTS * units * unit, rest)
    given = dict(zip(combiner.arguments, [*most, *last], strict=True))
    return [map_accesses(step, lambda x: given.get(x, x)) for step in combiner.steps]


def _over(total: Reduce | Fold, cut: Loop, start: Index, length: Index) -> Sequence[Scalar]:
    """The fields of `total`, with `cut` running over a part of its range."""
    shorter = replace(cut, extent=length)
    loops = [shorter if loop == cut else loop for loop in total.loops]
    return _fields(total.reindexed(loops, {cut: start + shorter}))


def _fields(total: Reduce | Fold) -> Sequence[Scalar]:
    return total.fields if isinstance(total, Fold) else [total]
