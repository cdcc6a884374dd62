"""Finds a mutated input that shares memory with another, which tracing took to be false."""

from collections.abc import Collection, Sequence
from typing import Any

import torch


class OverlapCheck:
    """`tensors` and `mutated` are positions among a call's arguments."""

    def __init__(self, tensors: Sequence[int], mutated: Collection[int]) -> None:
        self._tensors, self._mutated = tensors, mutated
        self._apart: list[tuple[int, int]] = []
        """The memory of the last call in which no two storages met."""

    def __call__(self, args: Sequence[Any]) -> bool:
        storages = [args[at].untyped_storage() for at in self._tensors]
        blocks = [(each.data_ptr(), each.nbytes()) for each in storages]
        if blocks == self._apart:
            return False
        if not self._any_meet(blocks):
            self._apart = blocks
            return False
        return self._any_meet([_span(args[at]) for at in self._tensors])

    def _any_meet(self, blocks: Sequence[tuple[int, int]]) -> bool:
        """Of each tensor, `blocks` has a first address and a number of bytes."""
        end = mutated_end = 0
        for (start, length), at in sorted(zip(blocks, self._tensors, strict=True)):
            if length and start < (end if at in self._mutated else mutated_end):
                return True
            end = max(end, start + length)
            mutated_end = max(mutated_end, start + length if at in self._mutated else 0)
        return False


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0
