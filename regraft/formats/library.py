"""Reads what a compiled library says about itself, without running any of it, and loads it."""

import ast
import mmap
import re
import struct
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from regraft.frontends.errors import ModelError
from regraft.rewrites.manifests import READING_SIZES
from regraft.tvm_helpers.manifest import OPENING, Input, Manifest, size_from_script
from regraft.tvm_helpers.modules import BUILDING

_ELF = b"\x7fELF"
_ELF_64 = _ELF + b"\x02\x01"
_SECTION_TABLE = struct.Struct("<40xQ10xHH")
_MACH_O = b"\xcf\xfa\xed\xfe"
_MACH_O_HEADER = struct.Struct("<16xI12x")
_COMMAND = struct.Struct("<II")
_SEGMENT, _SEGMENT_KIND = struct.Struct("<40xQQ"), 0x19
_LENGTH = struct.Struct("<Q")
# The message with which TVM's virtual machine would refuse an argument.
_PARAMETER = re.compile(
    rb"ErrorContext\(fn=(\w+), loc=param\[(\d+)\], param=([^,\0]+), annotation=([^\0]*?\))\) "
)
_KINDS: dict[str, Any] = {"Tensor": "tensor", "Shape": "shape", "Tuple": "tuple"}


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


def read_manifest(path: Path) -> Manifest:
    """Reads a library's manifest. If it has none, its inputs are inferred from its checks."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        _require_whole(content)
        if (start := content.find(OPENING.encode())) >= 0:
            [length] = _LENGTH.unpack_from(content, start - _LENGTH.size)
            return Manifest.from_json(content[start : start + length])
        if content.find(b"relax.VMExecutable") < 0:
            raise ModelError("this library holds no compiled Relax model")
        return _inferred(content)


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


def _inferred(content: mmap.mmap) -> Manifest:
    functions: dict[str, dict[int, Input]] = {}
    for found in _PARAMETER.findall(content):
        function, position, name, annotation = (each.decode() for each in found)
        functions.setdefault(function, {})[int(position)] = _input(name, annotation)
    function = next(iter(functions)) if len(functions) == 1 else "main"
    if functions and function not in functions:
        raise ModelError(f"the library has no `main`, only {', '.join(functions)}")
    inputs = tuple(each for _, each in sorted(functions.get(function, {}).items()))
    reads_sizes = any(content.find(name.encode()) >= 0 for name in READING_SIZES)
    return Manifest(function, inputs, (), None, None, None, reads_sizes)


def _input(name: str, annotation: str) -> Input:
    kind = _KINDS.get(annotation.partition("(")[0].rpartition(".")[2], "other")
    dtype = shape = None
    match ast.parse(annotation, mode="eval").body:
        case ast.Call(_, operands, keywords) if kind == "tensor":
            dtype = next((ast.literal_eval(x.value) for x in keywords if x.arg == "dtype"), None)
            if operands and isinstance(operands[0], ast.Tuple):
                shape = tuple(size_from_script(ast.unparse(size)) for size in operands[0].elts)
    return Input(name, kind, dtype, shape, access=None)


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
