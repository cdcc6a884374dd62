"""Makes AOTAutograd trace what eager mode does, where the two differ."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from regraft.frontends.torch.corrections import exact_dropout, on_probabilities
from regraft.frontends.torch.decompose import decompositions
from regraft.frontends.torch.registry import MAY_RAISE, name_of

aten = torch.ops.aten

Function = Callable[..., Any]

_UNTRACEABLE_VIEWS = ("expand", "broadcast_t", "meshgrid", "unfold", "unsafe_split", "unsafe_chunk")
_WRITING_OPERATORS = {
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
}


def decompositions_for(is_training: bool) -> dict[Any, Function]:
    table, entropy = dict(decompositions()), aten.binary_cross_entropy.default
    del table[aten.lift_fresh.default]  # Tracing needs it to take in a real tensor.
    table[entropy] = on_probabilities(on_probabilities(table[entropy], 0), 1)
    if is_training:  # Its converter gives no mean and deviation, which the backward graph reads.
        table[aten.native_layer_norm.default] = decomposition_table[aten.native_layer_norm.default]
    return table


@contextlib.contextmanager
def eager_dropout() -> Iterator[None]:
    """As traced, a dropout that drops nothing makes a copy, and one that drops all loses NaN."""
    operator = aten.dropout.default
    originals = dict(operator.py_kernels)

    operator.py_kernels |= {key: exact_dropout(f) for key, f in originals.items()}
    operator._dispatch_cache.clear()
    try:
        yield
    finally:
        operator.py_kernels |= originals
        operator._dispatch_cache.clear()


def untraceable_write(graph: Graph) -> str | None:
    """A write in Dynamo's graph that tracing would get wrong, because of the view it goes through.

    Tracing undoes a broadcast or windows by a sum, and takes an unsafe split's pieces for copies.
    """
    for node in graph.nodes:
        view = node.kwargs.get("out") or (node.args[0] if _writes(node) and node.args else None)
        while isinstance(view, Node) and view.op.startswith("call"):
            name = name_of(view.target).removeprefix("aten.")
            if name.startswith(_UNTRACEABLE_VIEWS):
                return f"it writes through {name}"
            view = next(
                (each for each in view.all_input_nodes if _storages(each) & _storages(view)), None
            )
    return None


def _writes(node: Node) -> bool:
    name = name_of(node.target).removeprefix("aten.").partition(".")[0]
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    if is_operator:
        return name in _WRITING_OPERATORS
    is_custom = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    return name.endswith("_") or is_custom or bool(node.kwargs.get("inplace"))


def _storages(node: Node) -> set[int]:
    values = tree_leaves(node.meta.get("example_value"))
    tensors = (x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return {each.untyped_storage()._cdata for each in tensors}


def discard(_: torch.Tensor) -> None:
    """Uses a tensor that nothing else does, since computing it may raise an error."""


torch.fx.node.has_side_effect(discard)


def keep_unused_checks(graph: Graph) -> None:
    """Gives each unused operator of the program that may raise a `discard`, and drops the rest."""
    checks = [each for each in graph.nodes if _may_raise(each)]
    for node in checks:
        with graph.inserting_after(node):
            graph.call_function(discard, (node,)).meta = node.meta | {"val": None}
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=discard):
        if _is_used(node.args[0]):
            graph.erase_node(node)


def _may_raise(node: Node) -> bool:
    is_backward = node.meta.get("partitioner_tag") == "is_backward"
    return not is_backward and name_of(node.target).removeprefix("aten.").split(".")[0] in MAY_RAISE


def _is_used(node: Node) -> bool:
    """Whether more than its shape is read, as the results or other checks need it."""
    readers = (each for each in node.users if each.target is not discard)
    return any(not isinstance(each.meta.get("val"), int | torch.SymInt) for each in readers)


def drop_discards(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=discard):
        graph.erase_node(node)
    graph.eliminate_dead_code()


def restore_casts(graph: Graph) -> None:
    """After decomposing, PyTorch turns float arguments into tensors, with primitive casts."""
    cast = torch.ops.prims.convert_element_type.default
    for node in graph.find_nodes(op="call_function", target=cast):
        tensor, dtype = node.args
        node.target, node.args, node.kwargs = aten._to_copy.default, (tensor,), {"dtype": dtype}
