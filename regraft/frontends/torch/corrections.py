"""Replacements for the operators that PyTorch traces into something else than eager does."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def correct(module: torch.fx.GraphModule) -> None:
    """Changes `module`, and the branches in it, before they are traced."""
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            for node in each.graph.nodes:
                if replacement := _REPLACEMENTS.get(node.target):
                    node.target = replacement
            each.recompile()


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


def _dropout(operator: Any) -> Callable[..., torch.Tensor]:
    """A dropout that drops nothing returns its operand, where its decomposition makes a copy."""

    def dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
        if not train or p == 0:
            return x
        return x * 0 if p == 1 else operator(x, p, train)

    return dropout


def _on_probabilities(operator: Any, position: int) -> Callable[..., torch.Tensor]:
    """Adds the check that one argument lies in [0, 1], which the decomposition lacks."""

    def checked(*args: Any, **kwargs: Any) -> torch.Tensor:
        x = args[position]
        torch._assert_async(((x >= 0) & (x <= 1)).all(), "of probabilities between 0 and 1")
        return operator(*args, **kwargs)

    return checked


_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_REPLACEMENTS: dict[Any, Callable[..., torch.Tensor]] = {
    aten.as_strided.default: _strided,
    aten.fill_diagonal_.default: _fill_diagonal,
    aten.binary_cross_entropy.default: _on_probabilities(
        _on_probabilities(aten.binary_cross_entropy.default, 0), 1
    ),
    **{x.default: _dropout(x.default) for x in _DROPOUTS},
    **{x.default: _on_probabilities(x.default, 1) for x in (aten.quantile, aten.nanquantile)},
}
