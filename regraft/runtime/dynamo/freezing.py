"""Builds a graph on its first call, and again for each set of frozen parameters.

Dynamo uses one graph for every module of a class, and passes their weights as inputs.

No later change to a frozen parameter is seen. Only a comparison of all its elements could find
every change: a fused optimiser, or a write through `.data`, leaves no other trace.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from regraft.runtime.dynamo.session import session
from regraft.tvm_helpers.modules import BUILDING

Function = Callable[..., Any]

# A parameter that is a new object in each call would build without end.
_MOST_BUILDS = 128


class FrozenWeightWarning(UserWarning):
    """A frozen parameter has been changed, and compiled graphs go on using its first value."""


@dataclass(frozen=True)
class _Snapshot:
    value: torch.Tensor
    version: int


@dataclass(frozen=True)
class _Build:
    function: Function
    values: list[torch.Tensor]
    versions: list[int]


class Specializer:
    """`build` takes the value of each frozen input by position. `weights` are those to freeze."""

    def __init__(
        self, build: Callable[[Mapping[int, torch.Tensor]], Function], weights: Sequence[int]
    ) -> None:
        self._boxed_call = True  # AOTAutograd passes the arguments as one list.
        self._build, self._weights = build, list(weights)
        self._built: dict[tuple[int, ...], _Build] = {}
        self._unfrozen: Function | None = None
        self._builds = 0

    def __call__(self, args: list[Any]) -> Any:
        """The function takes `args` over, so that it can free a tensor after its last use."""
        if not self._weights:
            return self._plain()(args)
        weights = [args[at] for at in self._weights]
        built = self._built.get(tuple(map(id, weights))) or self._specialized(weights)
        if built.versions != _versions(weights):
            _warn_of_change()
        for at, value in zip(self._weights, built.values, strict=True):
            args[at] = value  # For the nodes that PyTorch runs.
        return built.function(args)

    def _plain(self) -> Function:
        if self._unfrozen is None:
            with BUILDING:
                self._unfrozen = self._unfrozen or self._build({})
        return self._unfrozen

    def _specialized(self, weights: list[torch.Tensor]) -> _Build:
        with BUILDING:
            if (key := tuple(map(id, weights))) in self._built:
                return self._built[key]
            snapshots = [_snapshot(each) for each in weights]
            values, self._builds = [each.value for each in snapshots], self._builds + 1
            frozen = dict(zip(self._weights, values, strict=True))
            function = self._build(frozen) if self._builds <= _MOST_BUILDS else self._plain()
            self._built[key] = _Build(function, values, [each.version for each in snapshots])
            for each in weights:  # Another tensor may get its id.
                weakref.finalize(each, _forget, weakref.ref(self), key).atexit = False
            return self._built[key]


def _snapshot(weight: torch.Tensor) -> _Snapshot:
    """One for each parameter, so that a graph that is compiled later agrees with the others."""
    snapshots = session().snapshots
    if weight not in snapshots:
        with torch.no_grad():
            value = weight.new_empty_strided(weight.shape, weight.stride()).copy_(weight)
        snapshots[weight] = _Snapshot(value, *_versions([weight]))
    return snapshots[weight]  # type: ignore[no-any-return]


def _versions(weights: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [each._version for each in weights]
    except RuntimeError:
        return [0 if each.is_inference() else each._version for each in weights]


def _warn_of_change() -> None:
    warnings.warn(
        "a parameter has changed since freezing copied it, and the change is not seen; "
        "call torch.compiler.reset(), or compile without freezing",
        FrozenWeightWarning,
        stacklevel=2,
    )


def _forget(specializer: "weakref.ref[Specializer]", key: tuple[int, ...]) -> None:
    if (alive := specializer()) is not None:
        alive._built.pop(key, None)
