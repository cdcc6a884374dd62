"""Converters for convolutions and pools."""

import math
from collections.abc import Sequence

from tvm import relax

from regraft import ops
from regraft.frontends import arithmetic, arrays, checks
from regraft.frontends.arithmetic import apply, widened
from regraft.frontends.builder import Builder, Expr, constant, dims, dtype_of
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.converters import stock
from regraft.frontends.onnx.folding import lengths
from regraft.frontends.onnx.values import Node, converts
from regraft.frontends.pooling import Sliding, positions_of_maxima


def _with_pixels(b: Builder, image: Expr) -> Expr:
    """Returns `image`, and adds the check that none of its spatial axes is empty."""
    for length in dims(image)[2:]:
        b.require(length > 0)
    return image


def _window(b: Builder, node: Node) -> tuple[Sequence[int], ...]:
    """A pool's size, strides, pads and dilations."""
    ones = [1] * len(size := node.attrs["kernel_shape"])
    strides, dilations = (node.attrs.get(name, ones) for name in ("strides", "dilations"))
    return size, strides, stock.explicit_pads(b, node), dilations


@converts("Conv", "ConvTranspose")
def convolution(b: Builder, node: Node) -> Expr:
    """Checks only the result for pixels, since an empty input may be padded."""
    return _with_pixels(b, stock.convert(b, node)[0])


def _pooled(b: Builder, node: Node) -> Expr:
    _with_pixels(b, node.tensor(0))
    return _with_pixels(b, stock.convert(b, node)[0])


@converts("AveragePool")
def average_pool(b: Builder, node: Node) -> Expr:
    is_dilated = max(node.attrs.get("dilations", [1])) > 1
    if is_dilated and node.attrs.get("ceil_mode") and node.attrs.get("count_include_pad"):
        # TVM's converter would divide by a wrong count.
        raise ModelError("dilations with ceil_mode and count_include_pad are not supported")
    return _pooled(b, node)


@converts("LpPool")
def norm_pool(b: Builder, node: Node) -> Expr:
    """The p-norm of each window, from the mean of its powers over an image padded with zeros.

    TVM's converter gives only the shape: it scales a partial window as if it were whole.
    """
    shape, (size, strides, pads, dilations) = dims(_pooled(b, node)), _window(b, node)
    mean_of, rank = getattr(relax.op.nn, f"avg_pool{len(size)}d"), len(size)
    if node.attrs.get("ceil_mode"):
        pads = [*pads[:rank], *(x + step - 1 for x, step in zip(pads[rank:], strides, strict=True))]
    means = b.emit(mean_of(_powers(b, node), size, strides, pads, dilations, False, True))
    for axis in range(2, len(shape)):
        means = arrays.narrow(b, means, axis, arrays.window(b, dims(means)[axis], 0, shape[axis]))
    return _root(b, node, arithmetic.scaled(b, b.conform(means, shape), math.prod(size)))


@converts("GlobalLpPool")
def global_norm(b: Builder, node: Node) -> Expr:
    powers = _with_pixels(b, _powers(b, node))
    return _root(
        b, node, arithmetic.reduce(b, relax.op.sum, powers, range(2, powers.ty.ndim), True)
    )


def _powers(b: Builder, node: Node) -> Expr:
    x = b.emit(relax.op.abs(widened(b, node.tensor(0))))
    return arithmetic.power(b, x, constant(node.attrs.get("p", 2), dtype_of(x)))


def _root(b: Builder, node: Node, total: Expr) -> Expr:
    norm = arithmetic.power(b, total, constant(1 / node.attrs.get("p", 2), dtype_of(total)))
    return arrays.cast(b, norm, node.value(0).dtype)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, node: Node) -> Expr:
    x = _with_pixels(b, node.tensor(0))
    operator = relax.op.max if "Max" in node.op else relax.op.mean
    return arithmetic.reduce(b, operator, x, range(2, x.ty.ndim), True) if x.ty.ndim > 2 else x


@converts("MaxPool")
def max_pool(b: Builder, node: Node) -> list[Expr]:
    values = _pooled(b, node)
    if not any(node.proto.output[1:]):
        return [values]
    x, rank = node.tensor(0), len(dims(values)) - 2
    positions = positions_of_maxima(b, x, list(map(Sliding, dims(values)[2:], *_window(b, node))))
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
