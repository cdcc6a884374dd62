"""Checks on an operator's inputs that ONNX Runtime makes, and its converter would leave out.

TVM takes sizes that it cannot compare to be equal, and then reads outside a tensor.
"""

from collections.abc import Callable

from tvm import relax

from regraft.frontends import arrays, checks
from regraft.frontends.builder import Builder, Expr, Size, equal
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.folding import sizes
from regraft.frontends.onnx.values import Node


def _require_shape(node: Node, position: int, *shape: Size) -> None:
    if len(found := node.value(position).shape) != len(shape):
        raise ModelError(f"input {position} has the shape {found}, not {list(shape)}")
    for pair in zip(found, shape, strict=True):
        node.b.require(equal(*pair))


def _require_multiple(b: Builder, size: Size, factor: int) -> None:
    b.require(equal(size % factor, 0))


def _require_below(b: Builder, x: Expr, end: Size, name: str) -> None:
    low, high = (arrays.cast(b, each, "int64") for each in (0, end))
    checks.require_none(b, relax.op.logical_or(x < low, x >= high), f"{name}_out_of_range")


def _affine_grid(b: Builder, node: Node) -> None:
    batch, _, *image = sizes(node, 1)
    _require_shape(node, 0, batch, len(image), len(image) + 1)


def _attention(b: Builder, node: Node) -> None:
    for position in (1, 2):
        b.require(equal(node.value(position).shape[0], node.value(0).shape[0]))
    if node.has(6):
        _require_below(b, node.tensor(6), node.value(1).shape[-2] + 1, "nonpad_kv_seqlen")


def _convolution(b: Builder, node: Node) -> None:
    (first, second, *size), groups = node.value(1).shape, node.attrs.get("group", 1)
    is_transposed = node.op == "ConvTranspose"
    b.require(equal(node.value(0).shape[1], first if is_transposed else second * groups))
    _require_shape(node, 1, first, second, *node.attrs.get("kernel_shape", size))
    _require_multiple(b, first, groups)
    if node.has(2):
        _require_shape(node, 2, second * groups if is_transposed else first)


def _depth_to_space(b: Builder, node: Node) -> None:
    _require_multiple(b, node.value(0).shape[1], node.attrs["blocksize"] ** 2)


def _group_norm(b: Builder, node: Node) -> None:
    channels, groups = node.value(0).shape[1], node.attrs["num_groups"]
    _require_multiple(b, channels, groups)
    for position in (1, 2):
        _require_shape(node, position, channels if node.opset >= 21 else groups)


def _integer_product(b: Builder, node: Node) -> None:
    b.require(equal(node.value(0).shape[-1], node.value(1).shape[-2:][0]))


def _max_roi_pool(b: Builder, node: Node) -> None:
    _require_shape(node, 1, node.value(1).shape[0], 5)
    images = arrays.narrow(b, node.tensor(1), 1, arrays.window(b, 5, 0, 1))
    _require_below(b, arrays.cast(b, images, "int64"), node.value(0).shape[0], "batch_indices")


def _rotary_embedding(b: Builder, node: Node) -> None:
    _require_shape(node, 2, *node.value(1).shape)
    if node.has(3):
        checks.require_not_negative(b, node.tensor(3), "position_ids")


def _space_to_depth(b: Builder, node: Node) -> None:
    for length in node.value(0).shape[2:]:
        _require_multiple(b, length, node.attrs["blocksize"])


PRECONDITIONS: dict[str, Callable[[Builder, Node], None]] = {
    "AffineGrid": _affine_grid,
    "Attention": _attention,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "DepthToSpace": _depth_to_space,
    "GroupNormalization": _group_norm,
    "MaxRoiPool": _max_roi_pool,
    "RotaryEmbedding": _rotary_embedding,
    "SpaceToDepth": _space_to_depth,
    "com.microsoft.MatMulInteger16": _integer_product,
}
