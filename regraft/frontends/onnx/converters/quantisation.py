"""Converters for quantised tensors, as plain arithmetic."""

import numpy as np
from tvm import relax

from regraft import ops
from regraft.frontends import arithmetic, arrays
from regraft.frontends.arithmetic import accumulator, apply
from regraft.frontends.builder import (
    Builder,
    Expr,
    Size,
    constant,
    dims,
    dtype_of,
    equal,
    is_float,
    is_float8,
)
from regraft.frontends.onnx.values import Node, converts, dtype_named, refuse_packed
from regraft.indexing.integers.slices import Window


@converts("DequantizeLinear")
def dequantize(b: Builder, node: Node) -> Expr:
    x, named = node.value(0).unpacked(b), node.attrs.get("output_dtype")
    scale, zero = _parameters(b, node, dims(x))
    return _dequantized(b, x, scale, zero, dtype_named(named) if named else dtype_of(scale))


def _dequantized(b: Builder, x: Expr, scale: Expr, zero: Expr | None, dtype: str) -> Expr:
    wide = accumulator(dtype)
    if zero is not None:
        exact = wide if is_float(dtype_of(x)) else "int32"
        x = apply(b, relax.op.subtract, arrays.cast(b, x, exact), arrays.cast(b, zero, exact))
    product = apply(b, relax.op.multiply, arrays.cast(b, x, wide), arrays.cast(b, scale, wide))
    return arrays.cast(b, product, dtype)


@converts("QuantizeLinear")
def quantize(b: Builder, node: Node) -> Expr:
    x, named, precision = node.tensor(0), *map(node.attrs.get, ("output_dtype", "precision"))
    dtype = dtype_named(named) if named else node.value(2).dtype if node.has(2) else "uint8"
    refuse_packed(dtype)
    scale, zero = _parameters(b, node, dims(x))
    wide = dtype_named(precision) if precision else "float32"
    x = apply(b, relax.op.divide, arrays.cast(b, x, wide), arrays.cast(b, scale, wide))
    return _quantized(b, arrays.cast(b, x, "float32"), zero, dtype, node.attrs.get("saturate", 1))


def _quantized(b: Builder, x: Expr, zero: Expr | None, dtype: str, saturates: bool) -> Expr:
    """Rounds, shifts and clamps float32 values that are already scaled."""
    x = x if is_float8(dtype) else b.emit(relax.op.round(x))
    if zero is not None:
        x = apply(b, relax.op.add, x, arrays.cast(b, zero, "float32"))
    if not is_float8(dtype):
        low, high = (constant(n, "float32") for n in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        x = b.emit(relax.op.minimum(relax.op.where(x > low, x, low), high))
    elif saturates:
        x = arithmetic.saturated(b, x, dtype)
    return arrays.cast(b, x, dtype)


def _parameters(b: Builder, node: Node, shape: list[Size]) -> tuple[Expr, Expr | None]:
    """The scale and the zero point, so that they broadcast against a tensor of this shape."""

    def spread(position: int) -> Expr:
        x = node.value(position).unpacked(b)
        if all(map(arrays.is_one, dims(x))):
            return arrays.reshape(b, x, [])
        axis = node.axis(1 if len(shape) > 1 else 0)
        if block := node.attrs.get("block_size"):
            return _per_element(b, x, axis, block, shape[axis])
        return arrays.unsqueeze(b, x, range(1, len(shape) - axis))

    return spread(1), spread(2) if node.has(2) else None


def _per_element(b: Builder, x: Expr, axis: int, block: Size, length: Size) -> Expr:
    """From one value for each block along an axis, one for each of its `length` elements."""
    shape = dims(x)
    b.require(equal(shape[axis], (length + block - 1) // block))
    spaced = [*shape[: axis + 1], block, *shape[axis + 1 :]]
    repeated = arrays.broadcast_to(b, arrays.unsqueeze(b, x, [axis + 1]), spaced)
    joined = arrays.reshape(b, repeated, arrays.replaced(shape, axis, shape[axis] * block))
    return arrays.narrow(b, joined, axis, Window(0, length))


@converts("com.microsoft.GatherBlockQuantized")
def gather_quantized(b: Builder, node: Node) -> Expr:
    """Reads rows, and unpacks and scales only those. An index out of range reads zeros."""
    table, scales = node.value(0).unpacked(b), node.tensor(2)
    axis, blocked = (
        arrays.axis_of(node.attrs.get(name, default), table.ty.ndim)
        for name, default in (("gather_axis", 0), ("quantize_axis", 1))
    )
    is_bytes = node.value(0).dtype == "uint8"
    width = node.attrs.get("bits", 4) if is_bytes else 8
    shape = [*dims(table)[:-1], dims(table)[-1] * (8 // width)]
    block = node.attrs.get("block_size", 128) or shape[blocked]
    rows, is_valid = _rows(b, node.tensor(1), shape[axis])

    def read(x: Expr, at: Expr, is_packed: bool) -> Expr:
        picked = b.emit(ops.take(x, at, axis))
        return arithmetic.bit_fields(b, picked, width) if is_packed else picked

    def read_parameter(x: Expr, is_packed: bool) -> Expr:
        if blocked == axis:
            blocks = b.emit(relax.op.floor_divide(rows, arrays.cast(b, block, "int64")))
            return read(x, blocks, False)
        is_shared = arrays.is_one(dims(x)[axis])
        x = read(x, arrays.full(b, dims(rows), 0, "int64") if is_shared else rows, is_packed)
        if is_packed:  # Each row fills whole bytes.
            x = arrays.narrow(b, x, x.ty.ndim - 1, Window(0, dims(scales)[-1]))
        moved = blocked + rows.ty.ndim - 1 if blocked > axis else blocked
        return _per_element(b, x, moved, block, shape[blocked])

    zero = constant(2 ** (width - 1), "uint8") if is_bytes else None
    zero = read_parameter(node.value(3).unpacked(b), width < 8) if node.has(3) else zero
    scale = read_parameter(scales, False)
    result = _dequantized(b, read(table, rows, width < 8), scale, zero, dtype_of(scales))
    is_valid = arrays.unsqueeze(b, is_valid, range(rows.ty.ndim, result.ty.ndim - axis))
    return relax.op.where(is_valid, result, constant(0, dtype_of(result)))


def _rows(b: Builder, indices: Expr, length: Size) -> tuple[Expr, Expr]:
    """Indices that count from the start, with 0 for those that are not valid; and which are."""
    size, zero = arrays.cast(b, length, "int64"), constant(0, "int64")
    rows = arrays.wrapped(b, indices, size)
    is_valid = b.emit(relax.op.logical_and(rows >= zero, rows < size))
    return b.emit(relax.op.where(is_valid, rows, zero)), is_valid


@converts("MatMulInteger")
def integer_matmul(b: Builder, node: Node) -> Expr:
    def centred(position: int) -> Expr:
        x = arrays.cast(b, node.tensor(position), "int16")
        if not node.has(position + 2):
            return x
        zero = arrays.cast(b, node.tensor(position + 2), "int16")
        is_per_row = position == 0 and zero.ty.ndim == 1 and x.ty.ndim > 1
        return apply(b, relax.op.subtract, x, arrays.unsqueeze(b, zero, [1] * is_per_row))

    return arithmetic.matmul(b, centred(0), centred(1), "int32")
