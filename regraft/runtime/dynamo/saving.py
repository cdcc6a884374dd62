"""Chooses what a forward graph saves for the backward one.

Gathered rows are the largest tensors of a graph network or a recommender, and the cheapest to
compute again: fused into their readers, they never reach memory.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from regraft.runtime.dynamo.layouts import hint
from regraft.runtime.dynamo.partition import aten, is_free, obstacle

_GATHERS = (aten.index, aten._unsafe_index, aten.index_select, aten.embedding, aten.gather)


def split(
    joint: GraphModule, inputs: Sequence[Any], **options: Any
) -> tuple[GraphModule, GraphModule]:
    """The forward and the backward graph. PyTorch's minimum cut decides all but the gathers."""
    gathered: set[Node] = set()
    for node in joint.graph.nodes:
        if "recompute" not in node.meta and _is_recomputed(node, gathered):
            gathered.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return min_cut_rematerialization_partition(joint, inputs, **options)  # type: ignore[no-any-return]


def _is_recomputed(node: Node, gathered: set[Node]) -> bool:
    """A gather, unless its table is the larger tensor to keep; or a view of one."""
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    if node.op != "call_function" or not is_tensor or obstacle(node):
        return False
    if getattr(node.target, "overloadpacket", None) in _GATHERS:
        table = node.args[0]
        return _is_kept_anyway(table) or _count(table) <= _count(node)
    return is_free(node) and node.args[0] in gathered


def _is_kept_anyway(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr") or (
        is_free(node) and _is_kept_anyway(node.args[0])
    )


def _count(node: Node) -> int:
    return math.prod(map(hint, node.meta["val"].shape))
