"""Converters for products and layers that TVM converts wrongly, in part, or opaquely."""

from collections.abc import Sequence
from itertools import chain

from tvm import relax

from regraft.describing.dense.einsum import labels_in
from regraft.frontends import arithmetic, arrays
from regraft.frontends.arithmetic import accumulator, apply, widened
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.values import Node, converts, dtype_named
from regraft.frontends.sampling import Sampling, sample


@converts("MatMul")
def matmul(b: Builder, node: Node) -> Expr:
    return arithmetic.matmul(b, *node.tensors())


@converts("Gemm")
def gemm(b: Builder, node: Node) -> Expr:
    def operand(position: int, flag: str) -> Expr:
        x = node.tensor(position)
        return arrays.permute(b, x, [*range(x.ty.ndim - 2), -1, -2]) if node.attrs.get(flag) else x

    x, y, bias = operand(0, "transA"), operand(1, "transB"), node.tensor(2) if node.has(2) else None
    beta, alpha = (node.attrs.get(name, 1) for name in ("beta", "alpha"))
    return arithmetic.product_added(b, bias, x, y, beta, alpha)


@converts("Einsum")
def einsum(b: Builder, node: Node) -> Expr:
    equation, operands = node.attrs["equation"], [widened(b, x) for x in node.tensors()]
    total = relax.op.einsum(_agreeing(b, equation, operands), equation)
    return arrays.cast(b, b.emit(total), node.value(0).dtype)


def _agreeing(b: Builder, equation: str, operands: Sequence[Expr]) -> list[Expr]:
    """The operands, with one size for all axes that have the same label."""
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    labels = [labels_in(term, x.ty.ndim) for term, x in zip(terms, operands, strict=False)]
    if list(map(len, labels)) != (ranks := [x.ty.ndim for x in operands]):
        raise ModelError(f"the equation {equation!r} does not suit operands of ranks {ranks}")
    sizes: dict[str | int, Size] = {}
    for label, size in zip(chain(*labels), chain(*map(dims, operands)), strict=True):
        [sizes[label]] = arrays.broadcast_shape(b, [sizes.get(label, 1)], [size])
    pairs = zip(operands, labels, strict=True)
    return [arrays.fit(b, x, [sizes[label] for label in own]) for x, own in pairs]


@converts("BatchNormalization")
def batch_norm(b: Builder, node: Node) -> Expr:
    if node.attrs.get("training_mode") or any(node.proto.output[1:]):
        raise ModelError("training_mode is not supported")
    dtype = accumulator(node.value(0).dtype)
    x, *per_channel = (arrays.cast(b, each, dtype) for each in node.tensors())
    scale, bias, mean, variance = (
        arrays.unsqueeze(b, each, range(each.ty.ndim, x.ty.ndim - 1)) for each in per_channel
    )
    deviation = relax.op.sqrt(variance + constant(node.attrs.get("epsilon", 1e-5), dtype))
    factor = apply(b, relax.op.divide, scale, b.emit(deviation))
    scaled = apply(b, relax.op.multiply, apply(b, relax.op.subtract, x, mean), factor)
    return arrays.cast(b, apply(b, relax.op.add, scaled, bias), node.value(0).dtype)


@converts("LayerNormalization")
def layer_norm(b: Builder, node: Node) -> list[Expr]:
    """Normalises over the last axes. TVM's converter does not broadcast the scale and bias."""
    dtype, axis = node.value(0).dtype, node.axis(-1)
    wide, epsilon = accumulator(dtype), node.attrs.get("epsilon", 1e-5)
    x, scale = (arrays.cast(b, node.tensor(position), wide) for position in range(2))
    axes, row = list(range(axis, x.ty.ndim)), dims(x)[axis:]
    bias = arrays.cast(b, node.tensor(2), wide) if node.has(2) else arrays.full(b, row, 0, wide)
    if max(scale.ty.ndim, bias.ty.ndim) <= len(row) and not any(node.proto.output[1:]):
        scale, bias = (arrays.broadcast_to(b, each, row) for each in (scale, bias))
        return [
            arrays.cast(b, b.emit(relax.op.nn.layer_norm(x, scale, bias, axes, epsilon)), dtype)
        ]
    mean = arithmetic.reduce(b, relax.op.mean, x, axes, True)
    centred = b.emit(x - mean)
    inverse = inverse_rms(b, centred, axes, epsilon)
    y = apply(b, relax.op.add, apply(b, relax.op.multiply, b.emit(centred * inverse), scale), bias)
    stashed = dtype_named(node.attrs.get("stash_type", 1))
    return [arrays.cast(b, y, dtype), *(arrays.cast(b, each, stashed) for each in (mean, inverse))]


def inverse_rms(b: Builder, x: Expr, axes: Sequence[int], epsilon: float) -> Expr:
    mean = arithmetic.reduce(b, relax.op.mean, b.emit(x * x), axes, True)
    return b.emit(relax.op.rsqrt(mean + constant(epsilon, dtype_of(x))))


@converts("GridSample")
def grid_sample(b: Builder, node: Node) -> Expr:
    mode = node.attrs.get("mode", "linear").removeprefix("bi")
    padding, is_aligned = node.attrs.get("padding_mode", "zeros"), node.attrs.get("align_corners")
    return sample(b, node.tensor(0), node.tensor(1), Sampling(mode, padding, bool(is_aligned)))
