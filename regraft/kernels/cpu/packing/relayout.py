"""A packed weight as a function of the plain one. The compile cache stores this in its place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from tvm.runtime import Tensor

from regraft.indexing.reference import Array
from regraft.tvm_helpers.tensors import empty_tensor, raw

Observer = Callable[[Array, "Relayout", Array], None]
"""Is told of a weight, a layout, and the weight in that layout."""

_observer: ContextVar[Observer | None] = ContextVar("observer of packing", default=None)


@dataclass(frozen=True)
class Relayout:
    """A strided view of a flat weight, counted in elements, whose last axis is cut into panels.

    The axis that counts the panels comes after the first `outer`. The last is filled with zeros.
    """

    start: int
    shape: Sequence[int]
    steps: Sequence[int]
    outer: int
    width: int

    @property
    def packed_shape(self) -> tuple[int, ...]:
        *others, columns = self.shape
        count = -(-columns // self.width)
        return (*others[: self.outer], count, *others[self.outer :], self.width)

    def applied(self, weight: Array, dtype: str) -> Tensor:
        result, bits = empty_tensor(self.packed_shape, dtype), f"u{weight.itemsize}"
        self.fill(weight.reshape(-1).view(bits), raw(result).view(bits))
        if observer := _observer.get():
            observer(weight, self, raw(result))
        return result

    def fill(self, flat: Array, result: Array) -> None:
        steps = [step * flat.itemsize for step in self.steps]
        seen = np.lib.stride_tricks.as_strided(flat[self.start :], self.shape, steps)
        for at, panel in enumerate(np.moveaxis(result.reshape(self.packed_shape), self.outer, 0)):
            part = seen[..., at * self.width : (at + 1) * self.width]
            panel[..., : part.shape[-1]] = part
            panel[..., part.shape[-1] :] = 0


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)
