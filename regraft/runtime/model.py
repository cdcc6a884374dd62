"""A compiled model that is called like its source."""

import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from regraft.frontends.interface.sizes import Sizes
from regraft.kernels.cpu.threads import thread_count
from regraft.kernels.targets import TargetLike
from regraft.rewrites.options import Keywords
from regraft.runtime import memory, turns
from regraft.runtime.compiled import compiled_from
from regraft.runtime.entry import Entry
from regraft.runtime.state import State
from regraft.tvm_helpers.manifest import Input, Manifest, Output, positions_in


class Model(Entry):
    """A model, compiled and ready to call with NumPy, PyTorch or TVM tensors.

    `source` is a model file, a library that regraft wrote, an IRModule, an ONNX proto or an
    exported program. `target` and `options` are those of `regraft.compile`, and `sizes` and
    `allow_code` those of `regraft.load`. `threads` is by default every core that the process may
    use. Calls from several threads take turns.
    """

    def __init__(
        self,
        source: Any,
        target: TargetLike = "cpu",
        *,
        threads: int | None = None,
        sizes: Sizes | None = None,
        allow_code: bool = False,
        **options: Unpack[Keywords],
    ) -> None:
        count = thread_count(threads)
        compiled = compiled_from(source, target, sizes, allow_code, options)
        super().__init__(compiled, compiled.manifest, count, turns.new_lock())
        weakref.finalize(self, memory.release_for, compiled.target).atexit = False

    @property
    def manifest(self) -> Manifest:
        """All that the compiled code says about itself, as `regraft info` shows it."""
        return self._compiled.manifest

    @property
    def inputs(self) -> tuple[Input, ...]:
        """Each with a `name`, a `dtype`, a `shape`, and in `access` whether it is overwritten."""
        return self.manifest.inputs

    @property
    def optional_inputs(self) -> tuple[Input, ...]:
        """The inputs that have a default, as ONNX's have if they are also initialisers."""
        overriding = self.manifest.overriding
        return overriding.inputs[len(self.inputs) :] if overriding else ()

    @property
    def outputs(self) -> tuple[Output, ...] | None:
        """Each with a `name`, a `dtype`, a `shape`, and what it `replaces`. None if not known."""
        manifest = self.manifest
        if manifest.outputs is None or manifest.nesting is None:
            return None
        return tuple(manifest.outputs[at] for at in positions_in(manifest.nesting.result))

    @property
    def state(self) -> State:
        """The buffers that the model mutates, by name. Assign another model's to share them."""
        return self._state

    @state.setter
    def state(self, tensors: Mapping[str, Any]) -> None:
        self._state.adopt(tensors)

    def reset(self) -> None:
        """Give every buffer its first value again."""
        self._state.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the library (`.so`). It holds the first state, not the present one."""
        self._compiled.save(Path(path))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{each.name}: {each.type}" for each in self.inputs)
        outputs = "?" if self.outputs is None else ", ".join(each.type for each in self.outputs)
        return f"<regraft.Model ({inputs}) -> {outputs}>"
