"""Keeps TVM's pool of memory bounded.

The pool keeps a block of every size that it has seen. That makes a repeated call fast, so it is
kept, and emptied when the sizes have changed a few times.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm.target import Target

from regraft.kernels.ascend.runtime import release_caches
from regraft.kernels.targets import npu_chip
from regraft.tvm_helpers.manifest import Manifest

_MOST_SHAPES = 4
_STEPS_COUNTED_AS_ONE = 16

release_unused = tvm.get_global_func("vm.builtin.memory_manager.clear")


def release_for(target: Target) -> None:
    """Gives back what was kept for a model that is gone."""
    release_unused()
    if npu_chip(target):
        release_caches()


def trimmer_for(manifest: Manifest) -> "Trimmer | None":
    """None if every call needs the same blocks."""
    varying = [at for at, x in enumerate(manifest.inputs) if x.kind != "tensor" or not x.is_static]
    if not varying and not manifest.sizes_depend_on_data:
        return None
    return Trimmer(varying, is_predictable=not manifest.sizes_depend_on_data)


class Trimmer:
    def __init__(self, varying: Sequence[int], is_predictable: bool) -> None:
        self._varying, self._is_predictable = varying, is_predictable
        self._seen: set[object] = set()
        self._steps = 0

    def before_call(self, arguments: Sequence[Any]) -> None:
        self._count([_sizes(arguments[at]) for at in self._varying])

    def before_append(self, sizes: Sequence[int], is_one_step: bool) -> None:
        """The pool rounds up to pages, so most steps of a decoder find the last one's blocks."""
        self._steps += is_one_step
        if not is_one_step or self._steps % _STEPS_COUNTED_AS_ONE == 0:
            self._count(sizes)

    def _count(self, sizes: Sequence[object]) -> None:
        key = tuple(sizes) if self._is_predictable else object()
        if key not in self._seen and len(self._seen) == _MOST_SHAPES:
            self._seen.clear()
            release_unused()
        self._seen.add(key)


def _sizes(argument: Any) -> object:
    if isinstance(argument, tvm.runtime.Tensor):
        return argument.shape
    if isinstance(argument, list | tuple):
        return tuple(map(_sizes, argument))
    return argument if isinstance(argument, int) else None
