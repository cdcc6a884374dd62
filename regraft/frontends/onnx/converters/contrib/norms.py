"""The simplified (RMS), the skip and the embedding layer norms."""

from tvm import relax

from regraft import ops
from regraft.frontends import arithmetic, arrays, checks
from regraft.frontends.arithmetic import accumulator, apply, widened
from regraft.frontends.builder import Builder, Expr, constant, dims
from regraft.frontends.onnx.converters.contrib.support import require_attributes
from regraft.frontends.onnx.converters.layers import inverse_rms
from regraft.frontends.onnx.values import Node, converts


def _widened(b: Builder, node: Node, position: int) -> Expr:
    return arrays.cast(b, node.tensor(position), accumulator(node.value(0).dtype))


@converts("SimplifiedLayerNormalization")
def simplified(b: Builder, node: Node) -> list[Expr]:
    require_attributes(node, ["axis", "epsilon"], stash_type=1)
    x, scale = _widened(b, node, 0), _widened(b, node, 1)
    axes = list(range(node.axis(-1), x.ty.ndim))
    inverse = inverse_rms(b, x, axes, node.attrs.get("epsilon", 1e-5))
    y = apply(b, relax.op.multiply, b.emit(x * inverse), scale)
    return [arrays.cast(b, y, node.value(1).dtype), arrays.cast(b, inverse, "float32")]


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip(b: Builder, node: Node) -> list[Expr]:
    """The norm of a residual sum, then its mean, its inverse deviation, and the sum itself."""
    require_attributes(node, ["epsilon"])
    dtype, is_simplified = node.value(0).dtype, "Simplified" in node.op
    total = apply(b, relax.op.add, _widened(b, node, 0), _widened(b, node, 1))
    if node.has(bias := 3 if is_simplified else 4):
        total = apply(b, relax.op.add, total, _widened(b, node, bias))
    if is_simplified:
        mean, centred = arrays.full(b, [*dims(total)[:-1], 1], 0, "float32"), total
    else:
        mean = arithmetic.reduce(b, relax.op.mean, total, [-1], True)
        centred = b.emit(total - mean)
    inverse = inverse_rms(b, centred, [-1], node.attrs.get("epsilon", 1e-12))
    y = apply(b, relax.op.multiply, b.emit(centred * inverse), _widened(b, node, 2))
    if not is_simplified and node.has(3):
        y = apply(b, relax.op.add, y, _widened(b, node, 3))
    statistics = (arrays.cast(b, each, "float32") for each in (mean, inverse))
    return [arrays.cast(b, y, dtype), *statistics, arrays.cast(b, total, dtype)]


@converts("com.microsoft.EmbedLayerNormalization")
def embedding(b: Builder, node: Node) -> list[Expr]:
    """The norm of a sum of embeddings, then how many tokens each sequence has, and the sum."""
    require_attributes(node, ["epsilon", "mask_index_type"])
    dtype, (batch, tokens) = node.value(2).dtype, node.value(0).shape

    def rows(table: int, ids: Expr) -> Expr:
        counted = checks.from_start(b, ids, node.value(table).shape[0])
        return widened(b, b.emit(ops.take(node.tensor(table), counted, 0)))

    positions = node.tensor(8) if node.has(8) else arrays.ramp(b, 0, tokens)
    total = apply(b, relax.op.add, rows(2, node.tensor(0)), rows(3, positions))
    if node.has(1):
        total = apply(b, relax.op.add, total, rows(4, node.tensor(1)))
    scale, bias = (b.conform(widened(b, node.tensor(at)), dims(total)[2:]) for at in (5, 6))
    y = b.emit(relax.op.nn.layer_norm(total, scale, bias, [2], node.attrs.get("epsilon", 1e-12)))
    mask = node.tensor(7) if node.has(7) else arrays.full(b, [batch, tokens], 0, "int32")
    is_token = b.emit(relax.op.equal(b.conform(mask, [batch, tokens]), constant(1, "int32")))
    counts = arithmetic.reduce(b, relax.op.sum, arrays.cast(b, is_token, "int32"), [1], False)
    return [arrays.cast(b, y, dtype), counts, arrays.cast(b, total, dtype)]
