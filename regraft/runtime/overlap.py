"""Refuses a call in which a mutated tensor shares memory with another, or with itself.

The compiled function checks the tensors that it is given. This checks the caller's own, for the
calls in which some of those are copies.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from regraft.indexing.reference import Array
from regraft.runtime.tensors import (
    TVM,
    address_of,
    array_at,
    is_writable,
    library_of,
)
from regraft.tvm_helpers.manifest import Input


def require_apart(
    ports: Sequence[Input], values: Sequence[Any], passed: Sequence[Any], state: Mapping[str, Any]
) -> None:
    """`passed` has each of the `values`, or its copy. Views that only interleave are apart."""
    given = {port.name: x for port, x in zip(ports, values, strict=True) if _has_elements(x)}
    mutated = {*state, *(port.name for port in ports if port.access == "mutated")}
    for port, value, tensor in zip(ports, values, passed, strict=True):
        if port.name not in given or address_of(value) == address_of(tensor):
            continue
        is_mutated, device, extent = port.name in mutated, _device(value), array_at(value)
        if is_mutated and is_writable(value) and _overlaps_itself(extent):
            raise ValueError(f"`{port.name}` is mutated, and some of its elements share memory")
        for name, other in {**given, **state}.items():
            matters = name != port.name and (is_mutated or name in mutated)
            if matters and _device(other) == device and np.shares_memory(extent, array_at(other)):
                first, second = (port.name, name) if is_mutated else (name, port.name)
                raise ValueError(f"`{first}` is mutated, and shares memory with `{second}`")


def _has_elements(value: Any) -> bool:
    return library_of(value) is not None and 0 not in value.shape


def _device(value: Any) -> tuple[int, int]:
    return (library_of(value) or TVM).device(value)


def _overlaps_itself(array: Array) -> bool:
    """Two positions of one element first differ along some axis, and can be moved to its start."""
    if array.flags.forc:
        return False
    rests = (array[(0,) * axis] for axis in range(array.ndim))
    return any(np.shares_memory(rest[:1], rest[1:]) for rest in rests)
