"""Calls a `Model` as a user does, with the parameters and results of its Relax function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tvm

from regraft.indexing.reference import Array
from regraft.kernels.targets import npu_chip
from regraft.runtime.compiled import Compiled
from regraft.runtime.model import Model
from regraft.runtime.nesting import nested
from regraft.testing.running import flattened, to_tensor
from regraft.tvm_helpers.manifest import Tree


class FlatModel:
    """A `Model` that takes and returns flat lists, as its Relax function does.

    `names` are the function's parameters: the model's inputs and its state.
    The results include the new values of what the model mutates, which `Model` only stores.
    """

    def __init__(self, compiled: Compiled, names: Sequence[str]) -> None:
        self._model, self._names, self._device = Model(compiled), names, compiled.device
        self._takes_arrays = compiled.device == tvm.cpu() and not npu_chip(compiled.target)

    def arguments(self, items: Sequence[Any]) -> list[Any]:
        """Copies that a call may overwrite. They are on the device, or sharing would not show."""

        def copied(name: str, item: Any) -> Any:
            is_array = self._takes_arrays and isinstance(item, np.ndarray)
            is_input = name not in self._model.state
            return item.copy() if is_array and is_input else to_tensor(item, self._device)

        return [copied(*pair) for pair in zip(self._names, items, strict=True)]

    def prepared(self, *arguments: Any) -> Callable[[], Any]:
        """The call of the model itself, once it has been given the state among `arguments`."""
        model, nesting = self._model, self._model.manifest.nesting
        assert nesting is not None
        given = dict(zip(self._names, arguments, strict=True))
        model.state = {name: given[name] for name in model.state}
        inputs = dict(enumerate(given[each.name] for each in model.inputs))
        return partial(model, *(nested(tree, inputs) for tree in nesting.arguments.values()))

    def call(self, *arguments: Any) -> list[Any]:
        manifest = self._model.manifest
        assert manifest.nesting is not None and manifest.outputs is not None
        returned = _by_position(manifest.nesting.result, self.prepared(*arguments)())
        mutated = dict(zip(self._names, arguments, strict=True)) | dict(self._model.state)
        return [
            _as_tensor(returned[at], x.dtype) if at in returned else mutated[x.replaces or ""]
            for at, x in enumerate(manifest.outputs)
        ]

    def run(self, items: Sequence[Any]) -> list[Array]:
        return flattened(self.call(*self.arguments(items)))


def _by_position(tree: Tree, result: Any) -> dict[int, Any]:
    """The parts of a nested result, by their places among the function's results."""
    match tree:
        case int(at) | {"number": int(at)}:
            return {at: result}
        case {"tuple": parts} | {"list": parts}:
            pass
        case {"dict": keyed} | {"record": keyed}:
            parts = keyed.values()
        case _:
            return {}
    pairs = zip(parts, result.values() if isinstance(result, Mapping) else result, strict=True)
    return {at: leaf for pair in pairs for at, leaf in _by_position(*pair).items()}


def _as_tensor(result: Any, dtype: str | None) -> Any:
    return np.asarray(result, dtype) if isinstance(result, int | float) else result
