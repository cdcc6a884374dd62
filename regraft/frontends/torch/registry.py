"""The table of converters.

A converter takes the builder, the node, and the operator's arguments in the order of its schema,
with defaults filled in. A tensor arrives as a Relax expression, a size as an int or a symbol.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from regraft.frontends.errors import ModelError

Node: TypeAlias = torch.fx.Node
Converter = Callable[..., Any]

CONVERTERS: dict[str, Converter] = {}

MAY_RAISE = (
    *("embedding", "gather", "index", "index_select", "take"),
    *("index_add", "index_copy", "index_fill", "index_put", "index_reduce"),
    *("put", "scatter", "scatter_add", "scatter_reduce"),
)
"""The operators that check indices. They are run even if nothing uses their result."""


def converts(*names: str) -> Callable[[Converter], Converter]:
    """Register for one overload of an ATen operator ("max.dim"), or for all others ("max")."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys((f"aten.{name}" for name in names), converter))
        return converter

    return register


def name_of(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    return str(getattr(target, "__name__", target))


def is_write(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and bool(target._schema.is_mutable)


def converter_of(target: Any) -> Converter | None:
    name = name_of(target)
    return CONVERTERS.get(name) or CONVERTERS.get(name.rpartition(".")[0])


def dtype_named(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        raise ModelError("complex tensors are not supported")
    return str(dtype).removeprefix("torch.")


def result_dtype(node: Node) -> str:
    """The element type that PyTorch found for the node's (first) result."""
    example = node.meta["val"]
    return dtype_named((example[0] if isinstance(example, list | tuple) else example).dtype)


def common_dtype(*arguments: Any) -> str:
    """The element type to which PyTorch promotes two of a node's arguments."""
    examples = (_example(x.meta["val"]) if isinstance(x, torch.fx.Node) else x for x in arguments)
    return dtype_named(torch.result_type(*examples))


def _example(value: Any) -> Any:
    """Something of the same type, that takes part in promotion in the same way."""
    if isinstance(value, torch.Tensor):
        return torch.empty([1] * value.ndim, dtype=value.dtype, device="meta")
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)
