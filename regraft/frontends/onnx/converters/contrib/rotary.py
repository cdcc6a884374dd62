"""Rotary position embedding."""

from typing import NamedTuple

from tvm import relax

from regraft import ops
from regraft.frontends import arrays, checks
from regraft.frontends.arithmetic import accumulator
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.converters.contrib.support import require_attributes
from regraft.frontends.onnx.values import Node, Value, converts
from regraft.indexing.integers.slices import Window


class Angles(NamedTuple):
    """The cosines and sines of each token, as [batch, tokens, pairs]."""

    cosines: Expr
    sines: Expr


def angles_at(b: Builder, positions: Expr, cosines: Value, sines: Value) -> Angles:
    """Rows of the two tables. Every layer asks for the same ones."""

    def rows(table: Value) -> Expr:
        indices = checks.from_start(b, positions, table.shape[0])
        picked = b.emit(ops.take(table.tensor(b), indices, 0))
        return arrays.cast(b, picked, accumulator(table.dtype))

    angles: Angles = b.once((positions, cosines, sines), lambda: Angles(rows(cosines), rows(sines)))
    return angles


def rotated(b: Builder, x: Expr, angles: Angles, is_interleaved: bool, head_axis: int) -> Expr:
    """Turns the first pairs of each head. A pair is two neighbours, or one from each half."""
    (*outer, width), pairs = dims(x), dims(angles.cosines)[-1]
    b.require(2 * pairs <= width)
    side = 4 if is_interleaved else 3
    turned = arrays.narrow(b, x, 3, Window(0, 2 * pairs))
    turned = arrays.reshape(b, turned, [*outer, *((pairs, 2) if is_interleaved else (2, pairs))])
    cosines, sines = (arrays.unsqueeze(b, each, [head_axis, side]) for each in angles)
    signs = constant([-1, 1] if is_interleaved else [[-1], [1]], dtype_of(x))
    cosines, sines = (arrays.fit(b, each, dims(turned)) for each in (cosines, sines))
    turned = b.emit(turned * cosines + relax.op.flip(turned, side) * signs * sines)
    rest = arrays.narrow(b, x, 3, Window(2 * pairs, width - 2 * pairs))
    return arrays.concat(b, [arrays.reshape(b, turned, [*outer, 2 * pairs]), rest], 3)


def counted_from(b: Builder, first: Expr, count: Size) -> Expr:
    """The positions of `count` tokens, as [batch, tokens], from the first of each sequence."""
    return arrays.ramp(b, arrays.reshape(b, arrays.cast(b, first, "int64"), [-1, 1]), count)


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(b: Builder, node: Node) -> Expr:
    known = ["interleaved", "num_heads", "rotary_embedding_dim"]
    require_attributes(node, known, is_packed_batching=0, scale=1)
    shape, dtype, pairs = node.value(0).shape, node.value(0).dtype, node.value(2).shape[-1]
    x, positions = arrays.cast(b, node.tensor(0), accumulator(dtype)), node.tensor(1)
    if len(shape) == 3:
        heads = node.attrs.get("num_heads") or shape[2] // (2 * pairs)
        x = arrays.reshape(b, x, [*shape[:2], heads, shape[2] // heads])
    if positions.ty.ndim < 2:
        positions = counted_from(b, arrays.reshape(b, positions, [1]), shape[-2])
    angles = angles_at(b, positions, node.value(2), node.value(3))
    if width := node.attrs.get("rotary_embedding_dim"):
        angles = Angles(*(arrays.narrow(b, each, 2, Window(0, width // 2)) for each in angles))
    elif not b.proves(dims(x)[-1] == 2 * pairs):
        raise ModelError("without rotary_embedding_dim, the tables have to cover half of a head")
    y = rotated(b, x, angles, bool(node.attrs.get("interleaved")), 2 if len(shape) == 3 else 1)
    return arrays.cast(b, arrays.reshape(b, y, shape), dtype)
