"""The simplified (RMS) and the skip layer norms."""

from tvm import relax

from regraft.frontends import arithmetic, arrays
from regraft.frontends.arithmetic import accumulator, apply
from regraft.frontends.builder import Builder, Expr, dims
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
