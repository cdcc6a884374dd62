"""MatMulNBits: a product with weights of a few bits, which are widened only where they are read."""

import numpy as np
from tvm import relax

from regraft.frontends import arithmetic, arrays
from regraft.frontends.arithmetic import accumulator, apply
from regraft.frontends.builder import Builder, Expr, constant, with_name
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.converters.contrib.support import refuse_inputs, require_attributes
from regraft.frontends.onnx.values import Node, converts
from regraft.indexing.integers.slices import Window

_WORD = 32


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(b: Builder, node: Node) -> Expr:
    """`accuracy_level` allows a runtime to be less accurate, and so needs nothing here."""
    known = ["K", "N", "bits", "block_size", "accuracy_level"]
    require_attributes(node, known, weight_prepacked=0)
    refuse_inputs(node, g_idx=4)
    depth, width, block = (node.attrs[name] for name in ("K", "N", "block_size"))
    dtype, blocks = accumulator(node.value(0).dtype), -(-depth // block)
    scales = arrays.reshape(b, arrays.cast(b, node.tensor(2), dtype), [width, blocks, 1])
    levels = arrays.reshape(b, arrays.cast(b, _levels(b, node), dtype), [width, blocks, block])
    if node.has(3):
        levels = b.emit(levels - _zero_points(b, node, blocks, dtype))
    weights = arrays.reshape(b, b.emit(levels * scales), [width, blocks * block])
    weights = arrays.permute(b, arrays.narrow(b, weights, 1, Window(0, depth)), [1, 0])
    y = arithmetic.matmul(b, arrays.cast(b, node.tensor(0), dtype), weights)
    if node.has(5):
        y = apply(b, relax.op.add, y, arrays.cast(b, node.tensor(5), dtype))
    return arrays.cast(b, y, node.value(0).dtype)


def _bits_of(node: Node) -> int:
    if (bits := int(node.attrs.get("bits", 4))) not in (2, 4, 8):
        raise ModelError(f"the attribute bits = {bits} is not supported")
    return bits


def _levels(b: Builder, node: Node) -> Expr:
    """Each weight less the middle of its range, which is the default zero point.

    Flipping a field's top bit makes it that signed number, so two shifts of a word extract it.
    """
    bits, packed = _bits_of(node), node.value(1)
    if packed.constant is None:
        raise ModelError("its weights have to be a constant")
    top_bits = sum(1 << at for at in range(bits - 1, 8, bits))
    words = (packed.constant.reshape(node.attrs["N"], -1) ^ np.uint8(top_bits)).view("<i4")
    to_top = constant(np.arange(0, _WORD, bits)[::-1], "int32")
    fields = relax.op.left_shift(
        with_name(constant(words[..., None], "int32"), packed.name), to_top
    )
    return b.emit(relax.op.right_shift(fields, constant(_WORD - bits, "int32")))


def _zero_points(b: Builder, node: Node, blocks: int, dtype: str) -> Expr:
    """One for each block, less the middle of the range. Each row of bytes is padded."""
    bits, width, zeros = _bits_of(node), node.attrs["N"], node.value(3)
    if zeros.dtype != "uint8":
        points = node.tensor(3)
    elif zeros.constant is not None:
        fields = zeros.constant.reshape(width, -1, 1) >> np.arange(0, 8, bits) & (2**bits - 1)
        points = constant(fields.reshape(width, -1)[:, :blocks], "uint8")
    else:
        raise ModelError("its packed zero points have to be a constant")
    points = arrays.reshape(b, arrays.cast(b, points, dtype), [width, blocks, 1])
    return b.emit(points - constant(2 ** (bits - 1), dtype))
