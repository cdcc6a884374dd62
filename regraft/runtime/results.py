"""Takes a call's results to where they belong: the state, the mutated inputs and the caller."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm.runtime import Tensor

from regraft.runtime.nesting import nested
from regraft.runtime.state import Slot
from regraft.runtime.tensors import NUMPY, TVM, Library, address_of, is_writable, library_of
from regraft.tvm_helpers.manifest import Manifest, positions_in


class Results:
    """What to do with each result of one function. Most are in place, and need nothing."""

    def __init__(self, manifest: Manifest, slots: Mapping[str, Slot]) -> None:
        self._slots, self._is_tuple = slots, manifest.returns_tuple
        self._tree = manifest.nesting.result if manifest.nesting else None
        self._moved: dict[int, str] = {}
        """Results that are a buffer's new value, perhaps in new memory."""
        self._mutations: dict[int, int] = {}
        """Results that are the new value of a mutated input, and its position."""
        self._holders: dict[int, int] = {}
        """Results that are an input itself, and its position."""
        positions = {each.name: at for at, each in enumerate(manifest.inputs)}
        for at, output in enumerate(manifest.outputs or ()):
            if output.replaces and output.replaces in slots and not output.in_place:
                self._moved[at] = output.replaces
            if output.replaces in positions:
                replaced = manifest.inputs[position := positions[output.replaces]]
                is_known = output.shape is not None and None not in output.shape
                if replaced.access == "mutated":
                    self._mutations[at] = position
                if output.in_place and is_known and output.type == replaced.type:
                    self._holders[at] = position
        self._is_in_place = not self._moved and self._mutations.keys() <= self._holders.keys()
        self._returned = [] if self._tree is None else positions_in(self._tree)
        is_single = isinstance(self._tree, int) and self._is_in_place
        self.held = self._holders.get(self._returned[0]) if is_single else None
        """The position of the input that is the whole result, unless that input was copied."""
        self.is_one_new_value = is_single and not self._is_tuple and not self._holders

    def delivered(self, results: Any, values: Sequence[Any], has_copies: bool) -> Any:
        """What the call returns. `values` are its inputs as they were given."""
        library, like = _first_tensor(values) or (NUMPY, None)
        if self._tree is None or self.is_one_new_value:
            return _wrapped(results, library, like)
        results = results if self._is_tuple else (results,)
        if has_copies or not self._is_in_place:
            results = self._stored(results, values)
        returned = {}
        for at in self._returned:
            held = values[self._holders[at]] if at in self._holders else None
            is_held = held is not None and (not has_copies or _is_at(held, results[at]))
            returned[at] = held if is_held else _wrapped(results[at], library, like)
        return nested(self._tree, returned)

    def _stored(self, results: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """The results, once each new value that is not in place has been copied there."""
        homes = {at: values[position] for at, position in self._mutations.items()}
        for at, name in self._moved.items():
            if results[at].device == self._slots[name].tensor.device:
                homes[at] = self._slots[name].tensor
            else:  # It has gone to a device, and the next call will want it there.
                self._slots[name].tensor = results[at]
        stale = {at: x for at, x in homes.items() if is_writable(x) and not _is_at(x, results[at])}
        # An old value may be a result too, and still lie where the new one is to go.
        taken = set(map(address_of, stale.values()))
        kept = [x.copyto(x.device) if taken and _is_in(x, taken) else x for x in results]
        for at, home in stale.items():
            (library_of(home) or TVM).assign(home, kept[at])
        return kept


def _is_in(result: Any, addresses: set[int | None]) -> bool:
    return isinstance(result, Tensor) and result.data_ptr() in addresses


def _is_at(value: Any, result: Tensor) -> bool:
    return bool(address_of(value) == result.data_ptr())


def _first_tensor(values: Sequence[Any]) -> tuple[Library, Any] | None:
    for value in values:
        if library := library_of(value):
            return library, value
        if isinstance(value, tuple | list) and (found := _first_tensor(value)):
            return found
    return None


def _wrapped(result: Any, library: Library, like: Any) -> Any:
    if isinstance(result, Tensor):
        return library.wrap(result, like)
    if library_of(result):  # A view of a cache.
        return result
    if isinstance(result, tvm_ffi.Array):
        return tuple(_wrapped(each, library, like) for each in result)
    return tuple(result) if isinstance(result, tvm_ffi.Shape) and library is not TVM else result
