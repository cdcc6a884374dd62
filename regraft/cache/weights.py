"""Takes the large constants out of a module, and makes them again from the weights of its source.

A constant is known by the digest of its bytes. It is one of the source's weights, or such a
weight as a kernel has packed it.
"""

import json
from collections.abc import Callable, Container, Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from regraft.cache.digests import bytes_of, digest_of_elements
from regraft.indexing.reference import Array
from regraft.kernels.cpu.packing.relayout import Relayout
from regraft.tvm_helpers.tensors import empty_tensor, raw

_LARGE_BYTES = 2**10
_MARK = b"regraft weight "

Weights = Mapping[str, Callable[[], Array]]
"""A function that reads each, by its digest. Reading may copy, so they are not all held."""


@dataclass(frozen=True)
class Stripped:
    module: tvm.IRModule
    """With a stand-in for each large constant, which holds its digest."""
    taken: dict[str, Array]


def stripped(mod: tvm.IRModule) -> Stripped:
    taken = {}

    def stand_in(constant: tvm.ir.GenericConst) -> tvm.runtime.Tensor | None:
        if not _is_large(constant.value):
            return None
        elements = raw(constant.value)
        taken[digest := digest_of_elements(elements)] = elements
        return tvm.runtime.tensor(np.frombuffer(_MARK + digest.encode(), np.uint8))

    return Stripped(_map_constants(mod, stand_in), taken)


def restored(mod: tvm.IRModule, fill: Callable[[str, Array], None]) -> tvm.IRModule:
    """The inverse of `stripped`. `fill` writes the bytes that have a digest into new memory."""

    def real(constant: tvm.ir.GenericConst) -> tvm.runtime.Tensor | None:
        if not isinstance(constant.value, tvm.runtime.Tensor):
            return None
        shape = [int(size) for size in constant.ty.shape.values]
        if (tuple(shape), constant.ty.dtype) == (constant.value.shape, constant.value.dtype):
            return None
        tensor = empty_tensor(shape, str(constant.ty.dtype))
        fill(constant.value.numpy().tobytes().removeprefix(_MARK).decode(), raw(tensor))
        return tensor

    return _map_constants(mod, real)


def _is_large(value: Any) -> bool:
    if not isinstance(value, tvm.runtime.Tensor) or value.device != tvm.cpu():
        return False
    dtype = tvm.DataType(value.dtype)
    is_plain = dtype.lanes == 1 and dtype.bits % 8 == 0
    return bool(is_plain and value.numel() * dtype.itemsize >= _LARGE_BYTES)


def _map_constants(
    mod: tvm.IRModule, change: Callable[[tvm.ir.GenericConst], tvm.runtime.Tensor | None]
) -> tvm.IRModule:
    """Also in the attributes of functions, which hold the first state."""
    changed: dict[tvm.ir.GenericConst, tvm.ir.GenericConst] = {}

    def mapped(constant: tvm.ir.GenericConst) -> tvm.ir.GenericConst:
        if constant not in changed:
            new = change(constant)
            changed[constant] = (
                constant if new is None else tvm.ir.GenericConst(new, constant.ty, constant.span)
            )
        return changed[constant]

    result = mod.clone()
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function):
            new = tvm_ffi.structural_map(function, (tvm.ir.GenericConst, mapped))
            for key, value in (function.attrs or {}).items():
                new = new.with_attr(
                    key, tvm_ffi.structural_map(value, (tvm.ir.GenericConst, mapped))
                )
            result[name] = new
    return result


@dataclass
class Packings:
    """How each packed constant was made: from which digest, of which item size, and how."""

    made: dict[str, tuple[str, int, Relayout]] = field(default_factory=dict)

    def note(self, source: Array, layout: Relayout, result: Array) -> None:
        self.made[digest_of_elements(result)] = digest_of_elements(source), source.itemsize, layout

    def can_make(self, weights: Container[str], digest: str) -> bool:
        return digest in weights or (digest in self.made and self.made[digest][0] in weights)

    def fill(self, weights: Weights, digest: str, memory: Array) -> None:
        if digest in weights:
            memory[...] = bytes_of(weights[digest]())
        else:
            source, size, layout = self.made[digest]
            layout.fill(bytes_of(weights[source]()).view(f"u{size}"), memory.view(f"u{size}"))

    def to_json(self) -> str:
        return json.dumps({new: [old, n, astuple(how)] for new, (old, n, how) in self.made.items()})

    @staticmethod
    def from_json(text: bytes) -> "Packings":
        items = json.loads(text).items()
        return Packings({new: (old, n, Relayout(*how)) for new, (old, n, how) in items})
