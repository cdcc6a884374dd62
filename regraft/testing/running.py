"""Calling a compiled function on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from regraft.indexing.reference import Array

CALL_ERRORS = (IndexError, ValueError, RuntimeError)
"""What a compiled function raises for arguments that it does not accept."""


class Runner:
    """One function of an executable that stock TVM built. What regraft builds runs in `Model`."""

    def __init__(self, executable: Any, function: str, device: tvm.runtime.Device) -> None:
        self.device = device
        self.call: Callable[..., Any] = relax.VirtualMachine(executable, device)[function]

    def arguments(self, items: Sequence[Any]) -> list[Any]:
        """Copies, which a call may overwrite."""
        return [to_tensor(item, self.device) for item in items]

    def run(self, items: Sequence[Any]) -> list[Array]:
        return flattened(self.call(*self.arguments(items)))


def to_tensor(item: Any, device: tvm.runtime.Device) -> Any:
    """An array as a tensor, a list of them as a list, and anything else as it is."""
    if isinstance(item, list):
        return [to_tensor(part, device) for part in item]
    if not isinstance(item, np.ndarray | np.generic):
        return item
    empty = tvm.runtime.empty(item.shape, str(item.dtype), device)
    return empty.copyfrom(np.array(item, order="C"))


def flattened(result: Any) -> list[Array]:
    """Copies of the arrays in a result, however its tuples nest."""
    return [each.numpy() if hasattr(each, "numpy") else np.array(each) for each in leaves(result)]


def leaves(result: Any) -> list[Any]:
    if isinstance(result, Sequence) and not isinstance(result, str):
        return [leaf for part in result for leaf in leaves(part)]
    return [] if result is None else [result]
