"""Converters for products and layers that TVM converts wrongly, in part, or opaquely."""

import math
from collections.abc import Sequence

from tvm import relax

from regraft import ops
from regraft.frontends import arithmetic, arrays, checks
from regraft.frontends.arithmetic import accumulator, apply, widened
from regraft.frontends.builder import Builder, Expr, constant, dims, dtype_of
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.converters import stock
from regraft.frontends.onnx.folding import lengths
from regraft.frontends.onnx.values import Node, converts, dtype_named
from regraft.frontends.pooling import Sliding, positions_of_maxima
from regraft.frontends.sampling import Sampling, sample


@converts("MatMul")
def matmul(b: Builder, node: Node) -> Expr:
    return arithmetic.matmul(b, *node.tensors())


@converts("Gemm")
def gemm(b: Builder, node: Node) -> Expr:
    def operand(position: int, flag: str) -> Expr:
        x = node.tensor(position)
        return arrays.permute(b, x, [*range(x.ty.ndim - 2), -1, -2]) if node.attrs.get(flag) else x

    product = arithmetic.matmul(b, operand(0, "transA"), operand(1, "transB"))
    product = arithmetic.scaled(b, product, node.attrs.get("alpha", 1))
    if not node.has(2) or (beta := node.attrs.get("beta", 1)) == 0:
        return product
    return apply(b, relax.op.add, product, arithmetic.scaled(b, node.tensor(2), beta))


@converts("Einsum")
def einsum(b: Builder, node: Node) -> Expr:
    total = relax.op.einsum([widened(b, x) for x in node.tensors()], node.attrs["equation"])
    return arrays.cast(b, b.emit(total), node.value(0).dtype)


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


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, node: Node) -> Expr:
    x, operator = node.tensor(0), relax.op.max if "Max" in node.op else relax.op.mean
    return arithmetic.reduce(b, operator, x, range(2, x.ty.ndim), True) if x.ty.ndim > 2 else x


@converts("GlobalLpPool")
def global_norm(b: Builder, node: Node) -> Expr:
    x, p = widened(b, node.tensor(0)), node.attrs.get("p", 2)
    powers = arithmetic.power(b, b.emit(relax.op.abs(x)), constant(p, dtype_of(x)))
    total = arithmetic.reduce(b, relax.op.sum, powers, range(2, x.ty.ndim), True)
    norm = arithmetic.power(b, total, constant(1 / p, dtype_of(x)))
    return arrays.cast(b, norm, node.value(0).dtype)


@converts("MaxPool")
def max_pool(b: Builder, node: Node) -> list[Expr]:
    values = stock.convert(b, node)[0]
    if not any(node.proto.output[1:]):
        return [values]
    x, rank = node.tensor(0), values.ty.ndim - 2
    strides, dilations = (node.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    settings = node.attrs["kernel_shape"], strides, stock.explicit_pads(b, node), dilations
    positions = positions_of_maxima(b, x, list(map(Sliding, dims(values)[2:], *settings)))
    (batch, channels, *plane), area = dims(x), math.prod(dims(x)[2:])
    if node.attrs.get("storage_order"):
        by_column = arrays.reshape(b, arrays.ramp(b, 0, area), plane[::-1])
        positions = b.emit(ops.take(arrays.permute(b, by_column, range(rank)[::-1]), positions))
    planes = arrays.reshape(
        b, arrays.ramp(b, 0, batch * channels, area), [batch, channels, *[1] * rank]
    )
    return [values, apply(b, relax.op.add, planes, positions)]


@converts("MaxUnpool")
def max_unpool(b: Builder, node: Node) -> Expr:
    x, kernel = node.tensor(0), node.attrs["kernel_shape"]
    if node.has(2):
        shape = lengths(node, 2)
    else:
        rank = len(kernel)
        strides, pads = (
            node.attrs.get("strides", [1] * rank),
            node.attrs.get("pads", [0] * 2 * rank),
        )
        shape = dims(x)[:2] + [
            (count - 1) * strides[at] + kernel[at] - pads[at] - pads[rank + at]
            for at, count in enumerate(dims(x)[2:])
        ]
    zeros = arrays.full(b, [b.simplify(math.prod(shape))], 0, dtype_of(x))
    positions = checks.from_start(b, b.conform(node.tensor(1), dims(x)), dims(zeros)[0])
    return arrays.reshape(b, b.emit(ops.setitem(zeros, positions, x)), shape)


@converts("GridSample")
def grid_sample(b: Builder, node: Node) -> Expr:
    mode = node.attrs.get("mode", "linear").removeprefix("bi")
    padding, is_aligned = node.attrs.get("padding_mode", "zeros"), node.attrs.get("align_corners")
    return sample(b, node.tensor(0), node.tensor(1), Sampling(mode, padding, bool(is_aligned)))
