"""Checks that ONNX Runtime makes, for operators whose definitions by simpler ones make none."""

from tvm import relax

from regraft.frontends import arrays, checks
from regraft.frontends.builder import Builder
from regraft.frontends.onnx.values import Node


def check_inputs(b: Builder, node: Node) -> None:
    if node.op == "RotaryEmbedding" and node.has(3):
        checks.require_not_negative(b, node.tensor(3), "position_ids")
    if node.op == "Attention" and node.has(6):
        lengths, keys = node.tensor(6), arrays.cast(b, node.value(1).shape[-2], "int64")
        is_outside = relax.op.logical_or(lengths < arrays.cast(b, 0, "int64"), lengths > keys)
        checks.require_none(b, is_outside, "nonpad_kv_seqlen_out_of_range")
