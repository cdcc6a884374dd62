"""Calls one function of compiled code. This is the path of every call, so it is kept short."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from regraft.kernels import backend_for
from regraft.kernels.cpu.threads import pool
from regraft.kernels.gpu.passes.fault_record import check_indices, records_faults
from regraft.runtime import memory, streams, turns
from regraft.runtime.arguments import Arguments, require_fitting
from regraft.runtime.caches import Caches
from regraft.runtime.compiled import Compiled
from regraft.runtime.nesting import flattened
from regraft.runtime.overlap import require_apart
from regraft.runtime.results import Results
from regraft.runtime.state import State, first_value
from regraft.runtime.tensors import LIBRARIES, NUMPY, TORCH, library_of, note_write
from regraft.tvm_helpers.manifest import Manifest, Tree


class Entry:
    """The function that `manifest` describes. Its calls take turns by `lock`."""

    def __init__(
        self, compiled: Compiled, manifest: Manifest, threads: int, lock: threading.RLock
    ) -> None:
        self._compiled, self._manifest = compiled, manifest
        self._threads, self._lock = threads, lock
        self._function = compiled.machine[manifest.function]
        self._caches = manifest.appending and Caches(manifest, compiled.machine)
        self._checks_indices = records_faults(compiled.machine)
        self._state = State(compiled, lock)
        self._slots, self._owners = self._state.slots, self._state.owners
        self._parameters = _parameters(manifest)
        is_flat = list(self._parameters.values()) == list(range(len(manifest.inputs)))
        self._flat_count = len(manifest.inputs) if is_flat else None
        self._written = [at for at, x in enumerate(manifest.inputs) if x.access != "read"]
        self._arguments = Arguments(manifest.inputs, compiled.alignment, compiled.device)
        self._results = Results(manifest, self._slots)
        self._held = self._results.held
        self._is_one_host_tensor = (
            self._results.is_one_new_value
            and not self._caches
            and backend_for(compiled.target).is_in_host_memory
            and [each.kind for each in manifest.outputs or ()] == ["tensor"]
        )
        self._is_on_cuda = compiled.target.kind.name == "cuda"
        self._trimmer = memory.trimmer_for(manifest)
        self._overriding = manifest.overriding and _Overriding(
            compiled, manifest.overriding, threads, lock
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model. The results are nested like its own, and are the first tensor's kind."""
        if self._is_on_cuda and (stream := streams.wait_for_pytorch(self._compiled.device.index)):
            with streams.in_place_of(stream):
                return Entry.__call__(self, *args, **kwargs)
        values = args
        if kwargs or len(args) != self._flat_count:
            if self._overriding and self._overriding.is_needed(args, kwargs):
                return self._overriding(*args, **kwargs)
            values = flattened(self._parameters, self._manifest, args, kwargs)
        function = self._function
        arguments: Sequence[Any] = values
        if self._caches:
            function = self._caches.placed(values)
            arguments = function.arguments
        views = self._arguments.views(arguments)
        inputs = views or self._converted(arguments)
        if pool.size != self._threads:
            pool.resize(self._threads)
        if turns.held_for_fork:
            turns.let_fork_pass()
        with self._lock:
            if self._trimmer and self._caches:
                self._trimmer.before_append(function.sizes, function.is_one_step)
            elif self._trimmer:
                self._trimmer.before_call(inputs)
            if self._slots:
                inputs += [slot.tensor for slot in self._slots.values()]
            try:
                results = function(*inputs)
                if self._checks_indices:
                    check_indices(self._compiled.machine)
            except Exception:
                self._after_failure(values)
                raise
            if self._owners:
                note_write(self._owners)
            for at in self._written:
                if (library := LIBRARIES[type(values[at])]) is TORCH:
                    TORCH.increment_versions((values[at],))
                elif library is None:
                    note_write(values[at])
            if views and self._held is not None:
                return values[self._held]
            if self._is_one_host_tensor and views:
                return (LIBRARIES[type(values[0])] or NUMPY).adopt(results)
            return self._results.delivered(results, values, not views)

    def _after_failure(self, values: Sequence[Any]) -> None:
        """Blames an argument that does not fit, in better words. Otherwise the call had begun."""
        try:
            require_fitting(values, self._manifest.inputs)
        except (TypeError, ValueError) as error:
            raise error from None
        note_write([*self._owners, *(values[at] for at in self._written)])

    def _converted(self, values: Sequence[Any]) -> list[Any]:
        inputs = self._arguments.converted(values)
        if self._written or self._slots:
            state = {name: slot.tensor for name, slot in self._slots.items()}
            require_apart(self._manifest.inputs, values, inputs, state)
        return inputs


class _Overriding(Entry):
    """The function that also takes the inputs that have defaults. It fills in those left out."""

    def __init__(
        self, compiled: Compiled, manifest: Manifest, threads: int, lock: threading.RLock
    ) -> None:
        super().__init__(compiled, manifest, threads, lock)
        self._required = len(manifest.inputs) - len(manifest.defaults)
        optional = list(self._parameters)[self._required :]
        self._names = {*optional, *(each.name for each in manifest.defaults)}

    def is_needed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return len(args) > self._required or not self._names.isdisjoint(kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = list(flattened(self._parameters, self._manifest, args, kwargs, self._defaults))
        is_first_default = values[0] is self._defaults.get(0)
        for at in self._written:
            if values[at] is self._defaults.get(at):
                values[at] = values[at].copyto(values[at].device)
        if is_first_default:  # The first tensor decides the kind of the results.
            like = next(iter(kwargs.values()))
            values[0] = (library_of(like) or NUMPY).wrap(values[0], like)
        return super().__call__(*values)

    @functools.cached_property
    def _defaults(self) -> dict[int, Any]:
        with self._lock:
            values = [first_value(self._compiled, each) for each in self._manifest.defaults]
        return dict(enumerate(values, self._required))


def _parameters(manifest: Manifest) -> Mapping[str, Tree]:
    if manifest.nesting:
        return manifest.nesting.arguments
    return {each.name: at for at, each in enumerate(manifest.inputs)}
