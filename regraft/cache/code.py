"""Generates the machine code of a module on several cores, and keeps it as object files."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.runtime import Module
from tvm.support import cc
from tvm.target import Target
from tvm_ffi.serialization import to_json_graph_str

from regraft.cache.digests import digest_of, has_default_passes, toolchain
from regraft.cache.store import Store, log
from regraft.kernels.cpu.threads import thread_count
from regraft.kernels.recipe import STRATEGY
from regraft.rewrites.pipeline import executable_of
from regraft.tvm_helpers.modules import BUILDING
from regraft.tvm_helpers.progress import stage

Result = TypeVar("Result")
Functions = dict[relax.GlobalVar, tirx.PrimFunc]

# Each piece starts LLVM anew.
_LEAST_PER_PIECE, _PIECES_PER_CORE = 2, 3
# In regraft's kernels these find nothing to do, or only what LLVM does again.
_LEFT_TO_LLVM = [
    "s_tir.CompactBufferAllocation",
    "s_tir.HoistIfThenElse",
    "s_tir.InjectPermutedLayout",
    "s_tir.InjectVirtualThread",
    "s_tir.StmtSimplify",
    "tirx.RemoveNoOp",
]
_LINKING_ATTRIBUTES = ("external_mods", "const_name_to_constant", "system_lib_prefix")


def runnable(finished: tvm.IRModule, target: Target) -> relax.VMExecutable:
    """The executable of a module that has been through every stage, for this process alone."""
    with BUILDING, stage("generating code"):
        if not (groups := _groups(finished, target)):
            return executable_of(finished, target)
        return _linked(finished, target, partial(_runnable_code, groups, target))


def exportable(finished: tvm.IRModule, target: Target, folder: Path) -> relax.VMExecutable:
    """Likewise, for `export_library`. It may leave files in `folder`."""
    with BUILDING, stage("generating code"):
        if not (groups := _groups(finished, target)):
            return executable_of(finished, target)
        return _linked(finished, target, partial(_exportable_code, groups, target, folder))


def _runnable_code(groups: Sequence[Functions], target: Target) -> list[Module]:
    store = Store.open() if cc.get_cc() else None
    if store and (library := _loaded(_objects(groups, target, store))):
        return [library]
    pieces = [piece for group in groups for piece in _pieces(group)]
    return _in_parallel(partial(_in_memory, target), pieces)


def _exportable_code(groups: Sequence[Functions], target: Target, folder: Path) -> list[Module]:
    files = _written(_objects(groups, target, Store.open()), folder)
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")(str(target), "kernels")
    return [empty, *(tvm.runtime.load_static_library(str(each), []) for each in files)]


def _groups(mod: tvm.IRModule, target: Target) -> list[Functions]:
    """regraft's kernels, and the other TIR functions. Empty if they cannot be compiled apart.

    TVM orders the terms of a symbolic size differently from run to run. In a group of their own,
    its functions do not spoil the key of the kernels.
    """
    is_plain = not mod.global_infos and not any(x in mod.attrs for x in _LINKING_ATTRIBUTES)
    if target.kind.name != "llvm" or not is_plain or not has_default_passes():
        return []
    items = sorted(mod.functions_items(), key=lambda item: item[0].name_hint)
    functions = {name: each for name, each in items if isinstance(each, tirx.PrimFunc)}
    others = {name: each for name, each in functions.items() if STRATEGY not in each.attrs}
    if any('"ir.GlobalVar"' in to_json_graph_str(each) for each in others.values()):
        return []
    own = {name: each for name, each in functions.items() if name not in others}
    return [group for group in (own, others) if group]


def _key(group: Functions, target: Target) -> str:
    def text(function: tirx.PrimFunc) -> str:
        """A kernel's attributes say what it computes. The hash covers any later pass."""
        if STRATEGY not in function.attrs:
            return str(to_json_graph_str(function))
        return f"{sorted(dict(function.attrs).items())} {tvm_ffi.structural_hash(function)}"

    names = (name.name_hint for name in group)
    return digest_of("code", toolchain(), str(target), *names, *map(text, group.values()))


def _objects(groups: Sequence[Functions], target: Target, store: Store | None) -> list[bytes]:
    objects, missing = list[bytes](), dict[str, list[tvm.IRModule]]()
    for group in groups:
        key = _key(group, target)
        if store and (found := store.read(key)) is not None:
            log.info("Found the code of %d functions in the cache", len(group))
            objects += found.values()
        else:
            missing[key] = _pieces(group)
    pieces = [piece for each in missing.values() for piece in each]
    made = iter(_in_parallel(partial(_object, target), pieces))
    for key, each in missing.items():
        objects += (files := {f"{at}.o": next(made) for at in range(len(each))}).values()
        if store:
            store.write(key, files)
    return objects


def _pieces(group: Functions) -> list[tvm.IRModule]:
    """A few for each core, since the size of a function says little of its time."""
    names, most = list(group), _PIECES_PER_CORE * thread_count(None)
    count = max(min(most, len(names) // _LEAST_PER_PIECE), 1)
    return [tvm.IRModule({x: group[x] for x in names[at::count]}) for at in range(count)]


def _in_parallel(
    work: Callable[[tvm.IRModule], Result], pieces: list[tvm.IRModule]
) -> list[Result]:
    """TVM lets go of Python's lock while it compiles."""
    with ThreadPoolExecutor(thread_count(None)) as threads:
        return list(threads.map(work, pieces))


def _built(target: Target, piece: tvm.IRModule) -> Module:
    is_own = all(STRATEGY in each.attrs for each in piece.functions.values())
    with target, tvm.transform.PassContext(disabled_pass=_LEFT_TO_LLVM if is_own else []):
        return tirx.build(piece, target)


def _in_memory(target: Target, piece: tvm.IRModule) -> Module:
    module = _built(target, piece)
    for function in piece.functions.values():  # The first look-up runs LLVM's back end.
        module.get_function(function.attrs["global_symbol"])
    return module


def _object(target: Target, piece: tvm.IRModule) -> bytes:
    with tempfile.TemporaryDirectory(prefix="regraft-") as folder:
        _built(target, piece).write_to_file(str(path := Path(folder, "kernels.o")))
        return path.read_bytes()


def _written(objects: Sequence[bytes], folder: Path) -> list[Path]:
    paths = [folder / f"kernels{at}.o" for at in range(len(objects))]
    for path, content in zip(paths, objects, strict=True):
        path.write_bytes(content)
    return paths


def _loaded(objects: Sequence[bytes]) -> Module | None:
    """None if they cannot be linked and loaded here, as where temporary files may not be run."""
    try:
        with tempfile.TemporaryDirectory(prefix="regraft-") as name:
            library, files = Path(name, "kernels.so"), _written(objects, Path(name))
            cc.create_shared(str(library), list(map(str, files)))
            return tvm_ffi.load_module(library, keep_module_alive=False)
    except (OSError, RuntimeError) as error:
        log.info("The kernels are compiled in memory: %s", error)
        return None


def _linked(
    finished: tvm.IRModule, target: Target, code: Callable[[], Sequence[Module]]
) -> relax.VMExecutable:
    """The last step of `relax.build`. It hashes every weight while `code` makes the kernels."""
    with ThreadPoolExecutor(1) as thread:
        bytecode = thread.submit(
            relax.vm_build._vmcodegen, builder := relax.ExecBuilder(), finished
        )
        first, *others = code()
        bytecode.result()
    for each in others:
        first.import_module(each)
    return relax.VMExecutable(relax._ffi_api.VMLink(builder, target, first, [], {}))
