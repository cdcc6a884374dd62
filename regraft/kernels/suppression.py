"""Non-maximum suppression, as plain loops that TVM schedules with one thread for each class.

Each step depends on the boxes that the ones before it kept, so no loop nest describes it.
"""

from typing import Any

from tvm import s_tir, te, tirx
from tvm.ir import Range

from regraft.kernels.code import Buffer, Code, Expr, int64

Box = tuple[Expr, ...]


def suppression(most: Expr, *inputs: te.Tensor, is_centred: bool) -> list[te.Tensor]:
    """For each image and class, the numbers of up to `most` boxes that are kept, and then -1s.

    The inputs are the boxes, their numbers by falling score, how many of those are candidates, and
    vectors of one element with the limit and the threshold of overlap. The second result is scratch
    memory for the corners of the kept boxes.
    """
    rows = list(inputs[2].shape)

    def statement(reads: list[Buffer], writes: list[Buffer]) -> tirx.Stmt:
        code, place = Code(), [tirx.Var(name, "int64") for name in ("image", "kind")]
        _keep_boxes(is_centred, code, place, *reads, *writes)
        return _for_each(place, writes[0].shape[:2], code.finish(), reads, writes)

    shapes = [[*rows, most], [*rows, int64(4), most]]
    return list(te.extern(shapes, list(inputs), statement, "suppression", ["int64", "float32"]))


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


def _keep_boxes(is_centred: bool, code: Code, place: list[Expr], *buffers: Buffer) -> None:
    """Takes the candidates of a class in order, and keeps each that overlaps none kept before."""
    boxes, order, candidates, limit, threshold, kept, corners = buffers
    count, overlaps = code.local("count", "int64"), code.local("overlaps", "int32")
    sides = list(map(int64, range(4)))
    with code.loop("slot", kept.shape[2]) as slot:
        code.add(tirx.BufferStore(kept, int64(-1), [*place, slot]))
    code.store(count, 0, int64(0))
    with code.loop("rank", candidates[*place]) as rank, code.when(count[0] < limit[0]):
        number, free = code.let("number", order[*place, rank]), code.let("free", count[0])
        box = _corners([boxes[place[0], number, side] for side in sides], is_centred)
        code.store(overlaps, 0, tirx.const(0, "int32"))
        with code.loop("slot", free) as slot:  # Without an early exit, it runs in vectors.
            other = tuple(corners[*place, side, slot] for side in sides)
            is_above = _overlap(code, box, other, threshold[0])
            code.store(overlaps, 0, overlaps[0] | is_above.astype("int32"))
        with code.when(overlaps[0] == 0):
            code.add(tirx.BufferStore(kept, number, [*place, free]))
            for side, corner in zip(sides, box, strict=True):
                code.add(tirx.BufferStore(corners, corner, [*place, side, free]))
            code.store(count, 0, free + 1)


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
