"""Computes one ONNX node on arrays, with ONNX's reference implementation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from regraft.graph.folding import Array


def evaluated(node: onnx.NodeProto, opset: int, inputs: Sequence[Array | None]) -> list[Array]:
    """The node's outputs. There are none if the reference fails on these inputs."""
    from onnx.reference.ops import load_op  # It is slow to import.

    context = {"log": lambda *_: None, "opsets": {"": opset}, "new_ops": {}}
    try:
        if node.op_type == "Slice" and len(inputs) == 5:
            inputs = _with_clamped_starts(*inputs)
        with np.errstate(all="ignore"):
            outputs = load_op("", node.op_type, opset)(node, context).run(*inputs)
    except Exception:  # It raises every class there is.
        return []
    return [np.asarray(output) for output in outputs]


def _with_clamped_starts(x: Any, starts: Any, ends: Any, axes: Any, steps: Any) -> list[Any]:
    """Clamps a Slice's starts. Going backwards from before the axis, the reference does not."""
    sizes = np.take(x.shape, range(len(starts)) if axes is None else axes)
    return [x, np.maximum(starts, -sizes), ends, axes, steps]
