"""Replacements for the operators that PyTorch traces into something else than eager does."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any, cast

import torch

from regraft.frontends.errors import ModelError
from regraft.frontends.torch.registry import is_write

aten = torch.ops.aten

_SPATIAL = re.compile(
    r"aten\.(conv(\dd|_transpose)|\w*(avg|max)_pool\dd|upsample_|im2col|grid_sampler)"
)
_BROADCASTS = (
    aten.expand,
    aten.expand_as,
    aten.broadcast_to,
    aten.broadcast_tensors,
    aten.meshgrid,
)


def correct(module: torch.fx.GraphModule) -> None:
    """Changes `module`, and the branches in it, before they are traced."""
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            for node in each.graph.nodes:
                _refuse_untraceable_write(node)
                _refuse_integer_logspace(node)
                if _SPATIAL.match(str(node.target)) and not _is_global_mean(node):
                    node.target = _on_images(node.target)
                elif node.target is aten.scaled_dot_product_attention.default:
                    node.target = _laid_out(node.target, tuple(node.meta["val"].dim_order()))
                elif replacement := _REPLACEMENTS.get(node.target):
                    node.target = replacement
            each.recompile()


def _is_global_mean(node: torch.fx.Node) -> bool:
    """Eager pools into one pixel by `mean`, which also takes an image without any."""
    return "adaptive_avg_pool" in str(node.target) and set(cast(list[int], node.args[1])) == {1}


def _refuse_untraceable_write(node: torch.fx.Node) -> None:
    """Refuses a write through `expand` or `unfold`, which tracing would sum like a gradient."""
    view = node.args[0] if is_write(node.target) and node.args else None
    while isinstance(view, torch.fx.Node) and view.op == "call_function":
        if getattr(view.target, "overloadpacket", None) in _BROADCASTS:
            raise ModelError(f"{node.target} writes into a tensor that is broadcast")
        if view.target is aten.unfold.default:
            raise ModelError(f"{node.target} writes into the windows of aten.unfold")
        is_view = view.target is operator.getitem or getattr(view.target, "is_view", False)
        view = view.args[0] if is_view else None


def _refuse_integer_logspace(node: torch.fx.Node) -> None:
    """Eager raises for a power that does not fit the type, where its decomposition wraps round."""
    is_logspace = getattr(node.target, "overloadpacket", None) is aten.logspace
    if is_logspace and not node.meta["val"].is_floating_point():
        raise ModelError(f"aten.logspace in {node.meta['val'].dtype} is not supported")


def _strided(x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> torch.Tensor:
    """`as_strided` on the base. It can reach beyond a view, which tracing does not record."""
    if x._base is None or x._base.dtype != x.dtype:
        return x.as_strided(size, stride, storage_offset)
    offset = x.storage_offset() if storage_offset is None else storage_offset
    return x._base.as_strided(size, stride, offset)


def _fill_diagonal(x: torch.Tensor, fill_value: Any, wrap: bool = False) -> torch.Tensor:
    """`fill_diagonal_` by views. With `wrap`, a tall matrix gets one every `columns + 1` rows."""
    starts = range(0, x.shape[0], x.shape[1] + 1) if wrap and x.ndim == 2 else [0]
    for start in starts:
        diagonal = x[start:] if start else x
        while diagonal.ndim > 1:
            diagonal = diagonal.diagonal()
        diagonal.fill_(fill_value)
    return x


def exact_dropout(original: Any) -> Callable[..., torch.Tensor]:
    """A dropout that drops nothing returns its operand, where its decomposition makes a copy."""

    def dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
        if not train or p == 0:
            return x
        return x * 0 if p == 1 else original(x, p, train)

    return dropout


def on_probabilities(original: Any, position: int) -> Callable[..., torch.Tensor]:
    """Adds the check that one argument lies in [0, 1], which the decomposition lacks."""

    def checked(*args: Any, **kwargs: Any) -> torch.Tensor:
        x = args[position]
        torch._assert_async(((x >= 0) & (x <= 1)).all(), "of probabilities between 0 and 1")
        return original(*args, **kwargs)

    return checked


@functools.cache
def _laid_out(original: Any, order: tuple[int, ...]) -> Callable[..., torch.Tensor]:
    """Gives the result the order in memory that it had when exported, which later views rely on."""

    def laid_out(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = original(*args, **kwargs).permute(order).contiguous()
        return result.permute([order.index(axis) for axis in range(len(order))])

    return laid_out


@functools.cache  # Layers are alike only if their nodes have the same targets.
def _on_images(original: Any) -> Callable[..., Any]:
    """Adds the check that an image and its result have pixels. Tracing takes that for granted."""
    first = 2 if "conv" in str(original) else 1

    def checked(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(x, *args, **kwargs)
        for image in (x, result if isinstance(result, torch.Tensor) else result[0]):
            _require_at_least(1, *image.shape[min(first, image.ndim - 1) :])
        return result

    return checked


def _require_at_least(least: int, *sizes: int) -> None:
    for size in sizes:
        if isinstance(size, torch.SymInt):
            aten.sym_constrain_range(size, min=least)


def _cross_entropy(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Adds the check that there are classes. Eager has a case of its own for none."""
    _require_at_least(1, x.shape[min(1, x.ndim - 1)])
    return aten.cross_entropy_loss.default(x, *args, **kwargs)


def _addmv(x: torch.Tensor, matrix: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Adds the check that `matrix` has elements. Without any, eager does not broadcast `x`."""
    if all(isinstance(size, int) and size == 1 for size in x.shape):
        _require_at_least(1, *matrix.shape)
    return aten.addmv.default(x, matrix, *args, **kwargs)


def _pad(x: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> torch.Tensor:
    """Adds the check that circular padding wraps round at most once."""
    pairs = zip(reversed(x.shape), pad[::2], pad[1::2], strict=False)
    for size, before, after in pairs if mode == "circular" else ():
        if isinstance(before, int) and isinstance(after, int):
            _require_at_least(max(before, after, -before - after), size)
    return aten.pad.default(x, pad, mode, value)


def _multilabel_margin(x: torch.Tensor, target: torch.Tensor, reduction: int = 1) -> torch.Tensor:
    """The labels end at the first -1. The decomposition goes on, as if the rest were class 0."""
    x, target = torch.atleast_1d(x), torch.atleast_1d(target)
    torch._assert_async(((target >= -1) & (target < x.shape[-1])).all(), "of labels in range")
    is_label = (target < 0).cumsum(-1) == 0
    named = torch.arange(x.shape[-1]) == target.where(is_label, -1).unsqueeze(-1)
    margins = 1 - x.gather(-1, target.where(is_label, 0)).unsqueeze(-1) + x.unsqueeze(-2)
    counts = is_label.unsqueeze(-1) & ~named.any(-2, keepdim=True) & (margins > 0)
    losses = margins.where(counts, 0).sum((-2, -1)) / x.shape[-1]
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_REPLACEMENTS: dict[Any, Callable[..., torch.Tensor]] = {
    aten.addmv.default: _addmv,
    aten.as_strided.default: _strided,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.multilabel_margin_loss.default: _multilabel_margin,
    aten.pad.default: _pad,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.fill_diagonal_.default: _fill_diagonal,
    aten.binary_cross_entropy.default: on_probabilities(
        on_probabilities(aten.binary_cross_entropy.default, 0), 1
    ),
    **{x.default: exact_dropout(x.default) for x in _DROPOUTS},
    **{x.default: on_probabilities(x.default, 1) for x in (aten.quantile, aten.nanquantile)},
}
