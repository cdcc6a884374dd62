"""Saves modules and compiled libraries, and replaces a file only once the new one is whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Unpack

from tvm import IRModule
from tvm.target import Target

from regraft.formats import json_writing, script
from regraft.formats.linking import link
from regraft.frontends.errors import ModelError, blaming
from regraft.kernels.targets import TargetLike, resolve_target
from regraft.rewrites.options import Keywords
from regraft.rewrites.pipeline import pipeline
from regraft.tvm_helpers.progress import stage

_PRINTERS: dict[str, Callable[[IRModule], Iterable[str] | str]] = {
    ".json": json_writing.pieces_of,
    ".py": script.print_module,
}


class _CompileKeywords(Keywords, total=False):
    target: TargetLike


def save(mod: IRModule, path: str | os.PathLike[str], **options: Unpack[_CompileKeywords]) -> None:
    """Write Relax JSON (`.json`), TVMScript (`.py`) or a compiled library (`.so`).

    A library is built by `regraft.compile(mod, **options)`, so `target` and `donate` go here.
    A failure is a ModelError that names the file, and leaves an existing file as it was.
    """
    file = Path(path)
    suffix = file.suffix.lower()
    if not isinstance(mod, IRModule):
        raise TypeError(f"save takes an IRModule, not {type(mod).__name__}")
    if options and suffix in _PRINTERS:
        raise TypeError(f"{', '.join(options)}: only a .so is compiled and takes options")
    with blaming(file):
        if suffix == ".so":
            _compile_to(file, mod, **options)
        elif suffix in _PRINTERS:
            write_text(_PRINTERS[suffix](mod), file)
        else:
            raise ModelError("the name must end in .json, .py or .so, which chooses the format")


def _compile_to(
    path: Path, mod: IRModule, target: TargetLike = "cpu", **options: Unpack[Keywords]
) -> None:
    chosen = resolve_target(target)
    with stage("building"):
        save_library(pipeline(chosen, **options)(mod), chosen, path)


def save_library(finished: IRModule, target: Target, path: Path) -> None:
    """Links a module that has been through every stage."""
    # LLVM exits without cleaning up if a write fails, so nothing is linked beside `path`.
    with tempfile.TemporaryDirectory(prefix="regraft-") as folder:
        linked = link(finished, target, Path(folder))
        with replacing(path) as draft:
            shutil.move(linked, draft)


def write_text(text: Iterable[str] | str, path: Path) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines([text] if isinstance(text, str) else text)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the place of `path` in one step, once it is complete and on disk."""
    suffix = path.suffix.lower()
    path = path.resolve()  # Write through a symbolic link, not over it.
    if path.exists() and not (path.is_file() or path.is_dir()):  # A pipe or a device would be lost.
        raise ModelError("this is not a regular file")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".regraft-") as folder:
        draft = Path(folder, f"draft{suffix}")
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
