"""Stock TVM's build of a module, to time regraft against."""

import tvm
import tvm_ffi
from tvm import relax, tirx

from regraft.kernels.targets import TargetLike, resolve_target
from regraft.rewrites.tvm_repairs.passes.empty_library import with_placeholder_kernel


def stock_executable(mod: tvm.IRModule, target: TargetLike) -> relax.VMExecutable:
    """Builds with TVM's own fusing pipeline."""
    chosen = resolve_target(target)
    with chosen:
        lowered = relax.get_default_pipeline(chosen)(with_placeholder_kernel(mod))
    for name, function in lowered.functions_items():
        if isinstance(function, tirx.PrimFunc):
            lowered[name] = tvm_ffi.structural_map(function, (tirx.AttrStmt, _without_marker))
    return tvm.compile(lowered, chosen, relax_pipeline=None)


def _without_marker(statement: tirx.AttrStmt) -> tirx.Stmt:
    """TVM's scatters hold a pragma that means nothing, and its code generator warns of it."""
    return statement.body if statement.attr_key == "pragma_scope" else statement
