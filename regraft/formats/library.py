"""Reads what a compiled library says about itself, without running any of it, and loads it."""

import mmap
import struct
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import tvm
import tvm_ffi
from tvm import relax

from regraft.frontends.errors import ModelError
from regraft.tvm_helpers.manifest import OPENING, Input, Manifest
from regraft.tvm_helpers.modules import BUILDING

_ELF = b"\x7fELF"
_ELF_64 = _ELF + b"\x02\x01"
_SECTION_TABLE = struct.Struct("<40xQ10xHH")
_MACH_O = b"\xcf\xfa\xed\xfe"
_MACH_O_HEADER = struct.Struct("<16xI12x")
_COMMAND = struct.Struct("<II")
_SEGMENT, _SEGMENT_KIND = struct.Struct("<40xQQ"), 0x19
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Loaded:
    """A library in memory. It is unloaded once this and its virtual machines are gone."""

    module: tvm.runtime.Module


_loaded: weakref.WeakValueDictionary[tuple[int, ...], Loaded] = weakref.WeakValueDictionary()


def is_library(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_ELF)) in (_ELF, _MACH_O)


def read_manifest(path: Path) -> Manifest | None:
    """A library's manifest, or None if stock TVM or regraft's first release built it."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        _require_whole(content)
        if (start := content.find(OPENING.encode())) >= 0:
            [length] = _LENGTH.unpack_from(content, start - _LENGTH.size)
            return Manifest.from_json(content[start : start + length])
        if content.find(b"relax.VMExecutable") < 0:
            raise ModelError("this library holds no compiled Relax model")
        return None


def _require_whole(content: mmap.mmap) -> None:
    """Refuses a truncated file, which would crash the dynamic loader."""
    try:
        size = _mach_o_size(content) if content[: len(_MACH_O)] == _MACH_O else _elf_size(content)
    except struct.error:
        size = len(content) + 1
    if size > len(content):
        raise ModelError("the library is truncated")


def _elf_size(content: mmap.mmap) -> int:
    """Where the table of sections ends, which comes last."""
    start, entry_size, count = _SECTION_TABLE.unpack_from(content)
    return int(start + entry_size * count) if content[: len(_ELF_64)] == _ELF_64 else 0


def _mach_o_size(content: mmap.mmap) -> int:
    """Where the last segment ends."""
    [count], at, end = _MACH_O_HEADER.unpack_from(content), _MACH_O_HEADER.size, 0
    for _ in range(min(count, len(content) // _COMMAND.size)):
        kind, length = _COMMAND.unpack_from(content, at)
        if kind == _SEGMENT_KIND:
            end = max(end, sum(_SEGMENT.unpack_from(content, at)))
        at += length
    return end


def stand_in_manifest(machine: relax.VirtualMachine) -> Manifest:
    """What the virtual machine knows of a library without a manifest: its parameters' names."""
    if not machine.module.implements_function("main"):
        raise ModelError("the library has no manifest and no `main`")
    count, name = (machine.module[f"get_function_{each}"] for each in ("arity", "param_name"))
    names = (str(name("main", at)) for at in range(count("main")))
    inputs = tuple(Input(each, "other", access=None) for each in names)
    return Manifest("main", inputs, (), None, None, None, sizes_depend_on_data=True)


def file_identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns


def load_library(path: Path) -> Loaded:
    """Models of one file share it, and so its weights."""
    with BUILDING:
        if (loaded := _loaded.get(identity := file_identity(path))) is None:
            loaded = _loaded[identity] = Loaded(_opened(path))
        return loaded


def _opened(path: Path) -> tvm.runtime.Module:
    # Given a name that it has seen, the loader returns the old code even for a new file.
    with tempfile.TemporaryDirectory(prefix="regraft-") as folder:
        (link := Path(folder, "model.so")).symlink_to(path.resolve())
        return tvm_ffi.load_module(link, keep_module_alive=False)
