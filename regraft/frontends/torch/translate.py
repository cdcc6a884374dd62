"""Walks a functional graph, and emits each node through its converter."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from tvm import relax

from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, dims
from regraft.frontends.errors import ModelError, blaming
from regraft.frontends.torch import converters  # noqa: F401  (registers them)
from regraft.frontends.torch.registry import (
    CONVERTERS,
    MAY_RAISE,
    Node,
    converter_of,
    dtype_named,
    name_of,
)
from regraft.tvm_helpers.tensors import tensor_of

_SHAPES = ("size", "shape", "split_sizes")


def translate(b: Builder, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
    """Emit a graph, and return its results."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            values[node] = constant_from(held) if isinstance(held, torch.Tensor) else held
        elif node.op == "call_function":
            with blaming(f"{name_of(node.target)} node {node.name!r}", node):
                values[node] = _converted(b, node, values)
    return list(torch.fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__))


def _converted(b: Builder, node: Node, values: dict[Node, Any]) -> Any:
    """Emits one node, and checks its sizes against the traced ones where that is needed.

    Tracing takes a symbolic size to be at least 2, and so gives `x[-2:]` two rows. Such a result
    keeps its true size until it meets a node that may have the 2 built in.
    """

    def operand(source: Node) -> Any:
        x = values[source]
        return x if is_free else _with_traced_sizes(b, x, source.meta.get("val"))

    is_free, example = _holds_no_sizes(node), node.meta.get("val")
    converter = converter_of(node.target)
    assert converter is not None
    given = torch.fx.node.map_arg(_arguments(node), operand)
    result = _emitted(b, converter(b, node, *given), example)
    if name_of(node.target).removeprefix("aten.").partition(".")[0] in MAY_RAISE:
        b.keep(result)
    if is_free and isinstance(example, torch.Tensor) and _may_be_shorter(b, result, example):
        return result
    return _with_traced_sizes(b, result, example)


def _may_be_shorter(b: Builder, x: Expr, example: torch.Tensor) -> bool:
    """Whether a size that was traced as a number depends on those of the inputs."""
    return any(
        isinstance(traced, int) and b.follows_inputs(own) and not b.proves(own >= traced)
        for traced, own in zip(example.shape, dims(x), strict=True)
    )


def _holds_no_sizes(node: Node) -> bool:
    """Whether no traced size can be built into the node, or into the decomposition it is from."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    if any(each.name in _SHAPES for each in node.target._schema.arguments):
        return False
    origin = node.meta.get("original_aten") or node.target
    is_own = name_of(origin) == name_of(node.target)
    return is_own or origin.is_view or torch.Tag.pointwise in origin.tags


def constant_from(tensor: torch.Tensor) -> Expr:
    """A copy, which later changes to the torch model cannot reach."""
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    elements = flat.view(torch.uint8).numpy().view(dtype_named(tensor.dtype))
    return relax.const(tensor_of(elements.reshape(tensor.shape)))


def _arguments(node: Node) -> list[Any]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args)
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def _emitted(b: Builder, result: Any, example: Any) -> Any:
    """A converter's result, with the type that PyTorch traced."""
    if isinstance(result, list):
        return [_emitted(b, *pair) for pair in zip(result, example, strict=False)]
    if not isinstance(example, torch.Tensor):
        return result
    return arrays.cast(b, b.shaped(b.emit(result)), dtype_named(example.dtype))


def _with_traced_sizes(b: Builder, x: Any, example: Any) -> Any:
    if isinstance(x, list):
        return [_with_traced_sizes(b, *pair) for pair in zip(x, example, strict=False)]
    if not isinstance(example, torch.Tensor):
        return x
    pairs = zip(example.shape, dims(x), strict=True)
    shape = [traced if isinstance(traced, int) else own for traced, own in pairs]
    return b.once((x, str(shape)), lambda: b.conform(x, shape))


def _pick(b: Builder, node: Node, results: list[Any], position: int) -> Any:
    if position >= len(results):
        raise ModelError(f"result {position} of {name_of(node.args[0].target)} is not supported")
    return results[position]


def _cond(b: Builder, node: Node, condition: Any, yes: Any, no: Any, operands: Any) -> list[Any]:
    if isinstance(condition, bool):
        return translate(b, yes if condition else no, operands)
    arms = (functools.partial(translate, b, arm, operands) for arm in (yes, no))
    return b.branch(arrays.cast(b, condition, "bool"), *arms)


CONVERTERS.update(getitem=_pick, cond=_cond)
