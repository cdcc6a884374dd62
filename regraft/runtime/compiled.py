"""From anything that `Model` takes to code that this machine can run."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import IRModule, relax
from tvm.target import Target

from regraft.cache.code import runnable
from regraft.formats import library
from regraft.formats.saving import replacing, save_library
from regraft.frontends.errors import ModelError, blaming
from regraft.frontends.interface.sizes import Sizes
from regraft.kernels import backend_for
from regraft.kernels.cpu import features
from regraft.kernels.targets import TargetLike, resolve_target
from regraft.rewrites.options import Keywords, Options, rule_list
from regraft.runtime.building import finished_module
from regraft.tvm_helpers import manifest
from regraft.tvm_helpers.manifest import Build, Manifest
from regraft.tvm_helpers.progress import stage

_TVM_ALIGNMENT = 64
_ADVICE = "build it again for this CPU, or for one that both machines include"


@dataclass(frozen=True)
class Compiled:
    """Compiled code, with a virtual machine of its own."""

    manifest: Manifest
    machine: relax.VirtualMachine
    device: tvm.runtime.Device
    target: Target
    origin: "_Module | _File"

    @property
    def alignment(self) -> int:
        return self.manifest.build.alignment if self.manifest.build else _TVM_ALIGNMENT

    def save(self, path: Path) -> None:
        with blaming(path):
            if path.suffix.lower() != ".so":
                raise ModelError("a compiled model's name must end in .so")
            self.origin.save(path)


@dataclass(frozen=True)
class _Module:
    finished: IRModule
    target: Target

    def save(self, path: Path) -> None:
        save_library(self.finished, self.target, path)


@dataclass(frozen=True)
class _File:
    path: Path
    identity: tuple[int, ...]
    loaded: library.Loaded

    def save(self, path: Path) -> None:
        if library.file_identity(self.path) != self.identity:
            raise ModelError(f"{self.path} has changed since it was loaded")
        with replacing(path) as draft:
            shutil.copy(self.path, draft)


def compiled_from(
    source: Any, target: TargetLike, sizes: Sizes | None, allow_code: bool, options: Keywords
) -> Compiled:
    if isinstance(source, Compiled):
        return source
    rules = rule_list(Options(**options).rules)
    if isinstance(source, str | os.PathLike):
        with blaming(source):
            is_library = library.is_library(Path(source))
        if is_library and (given := [*options, *(["sizes"] if sizes else [])]):
            raise TypeError(f"{', '.join(given)}: {source} is compiled already")
        if is_library:
            with blaming(source):
                return _loaded(Path(source).absolute(), target)
    chosen = resolve_target(target)
    backend_for(chosen).device()  # A missing device shows before any work is done.
    with stage("building"):
        if any(rule.is_onnx for rule in rules):
            from regraft.formats.with_rules import import_with_rules  # onnx is slow to import.

            source, sizes = import_with_rules(source, rules, sizes)[0], None
        on_relax: Keywords = {**options, "rules": [rule for rule in rules if not rule.is_onnx]}
        finished = finished_module(source, sizes, allow_code, chosen, Options(**on_relax))
        return loaded_module(finished, chosen)


def loaded_module(finished: IRModule, target: Target) -> Compiled:
    """Generates the code for a module that has been through every stage."""
    device = backend_for(target).device()
    machine = relax.VirtualMachine(runnable(finished, target), device)
    found = Manifest.from_json(str(machine[manifest.FUNCTION]()))
    assert found.build is not None
    _require_this_cpu(found.build)
    return Compiled(found, machine, device, target, _Module(finished, target))


def _loaded(path: Path, target: TargetLike) -> Compiled:
    identity, found = library.file_identity(path), library.read_manifest(path)
    if build := found and found.build:
        _require_this_cpu(build)
        _require_this_tvm(build)
    built_for = Target(build.target) if build else resolve_target(target)
    backend = backend_for(built_for)
    if target != "cpu" and type(backend_for(resolve_target(target))) is not type(backend):
        raise ModelError(f"it was built for {json.loads(str(built_for))}, not for {target}")
    device, origin = backend.device(), _File(path, identity, library.load_library(path))
    machine = relax.VirtualMachine(origin.loaded.module, device)
    return Compiled(found or library.stand_in_manifest(machine), machine, device, built_for, origin)


def _require_this_cpu(build: Build) -> None:
    if (wanted := build.architecture) != (here := features.this_architecture()):
        raise ModelError(f"the model was built for {wanted}, and this machine is {here}")
    if missing := features.missing_features(build.cpu_features):
        raise ModelError(f"the model needs {', '.join(missing)}, which this CPU lacks; {_ADVICE}")


def _require_this_tvm(build: Build) -> None:
    wanted = build.versions["tvm"]
    if wanted.split(".")[:2] != tvm.__version__.split(".")[:2]:
        raise ModelError(f"it was built with TVM {wanted}, and this is TVM {tvm.__version__}")
