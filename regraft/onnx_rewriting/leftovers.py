"""Errors and warnings about the nodes that are still there after a rewrite."""

import warnings
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from regraft.frontends.errors import ModelError
from regraft.onnx_rewriting.nodes import (
    constant_array,
    describe,
    is_reducing_scatter_nd,
    is_standard,
)


class LostUpdatesWarning(UserWarning):
    """The model holds a ScatterND with a reduction, which races in ONNX Runtime."""


def refuse_avoided(model: ir.Model, avoid: Collection[str], kept: Mapping[ir.Node, str]) -> None:
    """Raises if an operator to `avoid` is left. `kept` says why the planner left each node."""
    if left := [(node, why) for node, why in _reasons(model, kept) if is_standard(node, *avoid)]:
        node, reason = left[0]
        others = f" ({len(left) - 1} more cannot be avoided either)" if len(left) > 1 else ""
        raise ModelError(f"{describe(node)} cannot be avoided: {reason}{others}")


def _reasons(model: ir.Model, kept: Mapping[ir.Node, str]) -> Iterator[tuple[ir.Node, str]]:
    for node in model.graph.all_nodes():
        if node.op_type == "NonZero":
            yield node, "what is done with its positions has a size that depends on the data"
        else:
            yield node, kept.get(node, "the ranks and types of its inputs are not known")
    for function in model.functions.values():
        for node in function.all_nodes():
            yield node, f"it is in the function {function.name!r}; inline that with onnx.inliner"


def warn_of_races(model: ir.Model) -> None:
    bodies: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    nodes = (node for body in bodies for node in body.all_nodes())
    if racing := [x for x in nodes if is_reducing_scatter_nd(x) and _may_repeat(x)]:
        others = f" (and {len(racing) - 1} more)" if racing[1:] else ""
        message = (
            f"{describe(racing[0])}{others} has a reduction: where its indices repeat, ONNX "
            "Runtime loses updates on several threads, which `check` does not show; "
            "--avoid ScatterND replaces it"
        )
        warnings.warn(message, LostUpdatesWarning, 5)


def _may_repeat(scatter: ir.Node) -> bool:
    if (indices := constant_array(scatter.inputs[1])) is None:
        return True
    rows = indices.reshape(-1, indices.shape[-1] or 1)
    is_mixed = ((rows < 0).any(0) & (rows >= 0).any(0)).any()
    return bool(is_mixed) or len(np.unique(rows, axis=0)) < len(rows)
