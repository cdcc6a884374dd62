"""Non-maximum suppression, as plain loops that TVM schedules with one thread for each class.

Each step depends on the boxes that the ones before it kept, so no loop nest describes it.
"""

from typing import Any

from tvm import s_tir, te, tirx
from tvm.ir import Range

from regraft.kernels.code import Buffer, Code, Expr, int64

Box = tuple[Expr, ...]

# A class's row of the scratch tensor holds these, and then the boxes that are still candidates.
_COUNT, _BEST, _POOL = range(3)


def suppression(most: Expr, *inputs: te.Tensor, is_centred: bool) -> list[te.Tensor]:
    """For each image and class, the numbers of up to `most` boxes that are kept, and then -1s.

    The inputs are the boxes, their scores, which of those are candidates, and vectors of one
    element with the limit and the threshold of overlap. The second result is scratch memory.
    """
    *rows, count = inputs[1].shape

    def statement(reads: list[Buffer], writes: list[Buffer]) -> tirx.Stmt:
        code, place = Code(), [tirx.Var(name, "int64") for name in ("image", "kind")]
        _keep_boxes(is_centred, code, place, *reads, *writes)
        return _for_each(place, writes[0].shape[:2], code.finish(), reads, writes)

    shapes = [[*rows, most], [*rows, count + _POOL]]
    return list(te.extern(shapes, list(inputs), statement, "suppression", ["int64", "int64"]))


def _for_each(
    place: list[Expr], extents: list[Expr], body: tirx.Stmt, *buffers: list[Buffer]
) -> tirx.Stmt:
    """Runs `body` for each `place`, in any order. `buffers` are those it reads and writes."""
    counters = [tirx.Var("counter", "int64") for _ in place]
    axes = [tirx.IterVar(Range(int64(0), n), at, 0) for n, at in zip(extents, place, strict=True)]
    regions = ([*map(_whole, each)] for each in buffers)
    nest = s_tir.SBlockRealize(counters, True, s_tir.SBlock(axes, *regions, "classes", body))
    for counter, extent in reversed(list(zip(counters, extents, strict=True))):
        nest = tirx.For(counter, int64(0), extent, tirx.ForKind.SERIAL, nest)
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", nest))


def _whole(buffer: Buffer) -> Any:
    return tirx.BufferRegion(buffer, [Range(int64(0), size) for size in buffer.shape])


def _store(code: Code, buffer: Buffer, at: list[Any], value: Any) -> None:
    code.add(tirx.BufferStore(buffer, int64(value), list(map(int64, at))))


def _keep_boxes(is_centred: bool, code: Code, place: list[Expr], *buffers: Buffer) -> None:
    """Keeps the best box of a class and drops those that overlap it, until none is left.

    The slots of `kept` that are not needed hold -1.
    """
    boxes, scores, is_candidate, limit, threshold, kept, scratch = buffers

    def held(at: Any) -> Expr:
        return scratch[*place, int64(at)]

    def enter(box: Expr) -> None:
        _store(code, scratch, [*place, held(_COUNT) + _POOL], box)
        _store(code, scratch, [*place, _COUNT], held(_COUNT) + 1)

    def corners(box: Expr) -> Box:
        return _corners([boxes[place[0], box, int64(at)] for at in range(4)], is_centred)

    _store(code, scratch, [*place, _COUNT], 0)
    with code.loop("box", scores.shape[2]) as box, code.when(is_candidate[*place, box]):
        enter(box)
    with code.loop("slot", kept.shape[2]) as slot:
        _store(code, kept, [*place, slot], -1)
        with code.when(tirx.all(held(_COUNT) > 0, slot < limit[0])):
            count = code.let("count", held(_COUNT))
            _store(code, scratch, [*place, _BEST], held(_POOL))
            with code.loop("scanned", count) as at:
                box, best = held(at + _POOL), held(_BEST)
                better = tirx.Select(scores[*place, box] > scores[*place, best], box, best)
                _store(code, scratch, [*place, _BEST], better)
            best = code.let("best", held(_BEST))
            _store(code, kept, [*place, slot], best)
            _store(code, scratch, [*place, _COUNT], 0)
            with code.loop("left", count) as at:
                other = code.let("other", held(at + _POOL))
                overlaps = _overlap(code, corners(best), corners(other), threshold[0])
                with code.when(tirx.all(other != best, tirx.Not(overlaps))):
                    enter(other)


def _corners(box: list[Expr], is_centred: bool) -> Box:
    """The least coordinates of a box, then the greatest."""
    pairs = list(zip(box[:2], box[2:], strict=True))
    if is_centred:
        return *(at - size / 2 for at, size in pairs), *(at + size / 2 for at, size in pairs)
    return *(tirx.min(*pair) for pair in pairs), *(tirx.max(*pair) for pair in pairs)


def _overlap(code: Code, one: Box, other: Box, threshold: Expr) -> Expr:
    """Whether the intersection over the union is above the threshold."""
    height, width = (
        code.let("side", tirx.min(one[at + 2], other[at + 2]) - tirx.max(one[at], other[at]))
        for at in range(2)
    )
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other))
    ratio = height * width / (first + second - height * width)
    return tirx.all(height > 0, width > 0, ratio > threshold)
