"""TVM's fusion and its views for reshapes fail on some symbolic sizes. Neither is essential."""

import warnings
from collections.abc import Collection

import tvm
from tvm import relax
from tvm.ir.transform import Pass, Sequential

from regraft.rewrites.tvm_repairs.passes.rounding import (
    OPAQUE,
    PATTERN,
    is_fusable,
    with_rounding_kept,
)
from regraft.tvm_helpers.modules import module_pass

_MOST_ATTEMPTS = 64
_LONGEST_REASON = 200


class LostOptimisationWarning(UserWarning):
    """One of TVM's optimisations failed. The result is right, and may be slower."""


def forgiving_fusion(stage: Pass) -> Pass:
    """Makes `stage` leave unfused what TVM cannot fuse correctly, if it is `FuseOps`."""
    if stage.info.name == "FuseTIR":  # It runs below. A second run would equate checked sizes.
        return Sequential([])
    if stage.info.name != "FuseOps":
        return stage
    fusion = Sequential([stage, relax.transform.FuseTIR()])

    def fuse(mod: tvm.IRModule) -> tvm.IRModule:
        mod = with_rounding_kept(mod)
        try:
            return fusion(mod)
        except tvm.error.InternalError as error:
            fused, culprits = _bisected(fusion, mod)
            _warn(f"fusion of {', '.join(culprits)}", error)
            return fused

    return module_pass("regraft.Fuse", fuse)


def _bisected(fusion: Pass, mod: tvm.IRModule) -> tuple[tvm.IRModule, list[str]]:
    """Starts with no operator fusable, and admits them in ever smaller groups."""
    functions = mod.functions_items()
    names = [str(name.name_hint) for name, each in functions if is_fusable(each)]
    fused, opaque, groups = mod, set(names), [names]
    for _ in range(_MOST_ATTEMPTS):
        group = groups.pop()
        try:
            fused = fusion(_with_opaque(mod, opaque.difference(group)))
            opaque.difference_update(group)
        except tvm.error.InternalError:
            groups += [group[:half], group[half:]] if (half := len(group) // 2) else []
        if not groups:
            break
    return fused, sorted(opaque)


def _with_opaque(mod: tvm.IRModule, names: Collection[str]) -> tvm.IRModule:
    mod = mod.clone()
    for name in names:
        mod[name] = mod[name].with_attr(PATTERN, OPAQUE)
    return mod


def ReshapeToViews() -> Pass:
    """TVM's `RewriteDataflowReshape`, or nothing if that fails."""

    def make_views(mod: tvm.IRModule) -> tvm.IRModule:
        try:
            return Sequential([relax.transform.RewriteDataflowReshape()])(mod)
        except tvm.error.InternalError as error:
            _warn("views for reshapes", error)
            return mod

    return module_pass("regraft.ReshapeToViews", make_views)


def _warn(optimisation: str, error: Exception) -> None:
    reason = str(error).strip().splitlines()[0][:_LONGEST_REASON]
    message = f"compiled without TVM's {optimisation}, which failed: {reason}"
    warnings.warn(message, LostOptimisationWarning, stacklevel=2)
