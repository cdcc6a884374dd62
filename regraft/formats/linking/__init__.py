"""Links a library: the compiled module, its weights, a check of the CPU, and a thread pool."""

from pathlib import Path

import tvm_ffi
from tvm import IRModule, relax
from tvm.support.cc import get_cc
from tvm.target import Target

from regraft.cache.code import exportable
from regraft.formats.linking.weights import MappedWeights
from regraft.frontends.errors import ModelError
from regraft.kernels import backend_for
from regraft.kernels.cpu.features import features_of, llvm_host
from regraft.kernels.cpu.threads import pool_module
from regraft.tvm_helpers.donation import entry_points
from regraft.tvm_helpers.modules import map_functions

_SOURCES = Path(__file__).parent
_CHECK = "regraft_check_cpu"


def link(finished: IRModule, target: Target, folder: Path) -> Path:
    """The library of a module that has been through every stage, as a file in `folder`."""
    if get_cc() is None:
        raise ModelError("linking a library needs a C++ compiler: install g++, or name one in CXX")
    weights, host = MappedWeights(), llvm_host(target)
    light = weights.taken_from(finished) if backend_for(target).maps_weights else finished
    executable = exportable(_checking_cpu(light, set(entry_points(finished))), target, folder)
    pool_module(host).write_to_file(pool := str(folder / "pool.o"))
    sources = [*weights.written_to(folder), _SOURCES / "check_cpu.cc", _SOURCES / "threads.cc"]
    options = [
        *(f"-I{path}" for path in tvm_ffi.libinfo.include_paths()),
        *("-std=c++17", "-O1", "-pthread"),
        f'-DREGRAFT_FEATURES=" {" ".join(features_of(host))} "',
    ]
    executable.export_library(
        linked := folder / "linked.so",
        addons=[pool, *map(str, sources)],
        workspace_dir=str(folder),
        options=options,
        cwd=str(folder),
    )
    return linked


def _checking_cpu(mod: IRModule, entries: set[str]) -> IRModule:
    """Each of these functions that runs anything first calls the check."""

    def checking(name: str, function: relax.Function) -> relax.Function:
        if name not in entries or not function.body.blocks:
            return function
        nothing = relax.TupleType([])
        call = relax.Call(relax.ExternFunc(_CHECK), [], None, [nothing], ret_ty=nothing)
        check = relax.BindingBlock([relax.VarBinding(relax.Var("_", nothing), call)])
        body = relax.SeqExpr([check, *function.body.blocks], function.body.body)
        return relax.Function(function.params, body, function.ret_ty, False, function.attrs)

    return map_functions(mod, checking)
