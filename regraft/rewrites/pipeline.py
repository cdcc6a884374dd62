"""The one list of stages from a Relax module to an executable.

The rewriting stages make every decision that a report shows, and leave Relax that can be saved.
The compiling stages cannot undo any of them.
"""

from typing import Unpack

import tvm
from tvm import relax
from tvm.ir.transform import Pass, Sequential
from tvm.target import Target

from regraft.kernels import backend_for
from regraft.kernels.targets import TargetLike, resolve_target
from regraft.rewrites.appends import AddCallers, UseBuffers
from regraft.rewrites.in_place.arguments import CheckArguments
from regraft.rewrites.in_place.copies import CopyByKernels
from regraft.rewrites.in_place.state import StoreState
from regraft.rewrites.manifests import AttachManifest, NoteKnownSizes
from regraft.rewrites.options import Keywords, Options
from regraft.rewrites.own.relax_rules import on_plain_relax
from regraft.rewrites.passes import Rewrite, UseInPlace, lowering_pass
from regraft.rewrites.tvm_repairs.casts import ProtectCasts
from regraft.rewrites.tvm_repairs.divisions import GuardSizeDivisions
from regraft.rewrites.tvm_repairs.operators import RepairOperators
from regraft.rewrites.tvm_repairs.passes.alignment import AllowAnyAlignment
from regraft.rewrites.tvm_repairs.passes.branch_storage import sparing_branches
from regraft.rewrites.tvm_repairs.passes.empty_library import AddPlaceholderKernel
from regraft.rewrites.tvm_repairs.passes.fusion import ReshapeToViews, forgiving_fusion
from regraft.rewrites.tvm_repairs.passes.no_alias import DeclareNoAlias
from regraft.rewrites.tvm_repairs.passes.size_checks import ExplainSizeChecks
from regraft.rewrites.tvm_repairs.passes.unknown_shapes import refusing_unknown_shapes
from regraft.tvm_helpers.donation import as_list
from regraft.tvm_helpers.modules import BUILDING, module_pass


def appends_in_place(target: Target, options: Options) -> bool:
    """Only regraft's own kernels read a part of a buffer where it lies. TVM's would copy it."""
    return options.dense and backend_for(target).is_in_host_memory


def rewriting_stages(target: Target, options: Options) -> list[Pass]:
    return [
        Rewrite(on_plain_relax(options.rules)),
        UseBuffers(as_list(options.donate) if appends_in_place(target, options) else []),
        lowering_pass(target, options),
        StoreState(target),
        UseInPlace(options.donate),
        AddCallers(),
    ]


def repairs() -> list[Pass]:
    """The passes that rewrite the operators left to TVM, so that it computes them rightly."""
    return [RepairOperators(), ProtectCasts()]


def compiling_stages(target: Target, options: Options) -> list[Pass]:
    backend = backend_for(target)
    return [
        *repairs(),
        *map(forgiving_fusion, refusing_unknown_shapes(backend.legalize_passes())),
        ReshapeToViews(),
        *([CopyByKernels(target)] if options.dense and backend.is_in_host_memory else []),
        *backend.placement_passes(options.donate),
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
        CheckArguments(),
        NoteKnownSizes(),
        ExplainSizeChecks(),
        *map(sparing_branches, backend.finalize_passes()),
        GuardSizeDivisions(),
        AddPlaceholderKernel(),
        AllowAnyAlignment(target),
        DeclareNoAlias(),
        AttachManifest(target),
    ]


def stages(target: TargetLike = None, **options: Unpack[Keywords]) -> list[Pass]:
    """The passes of `pipeline`, in order, for you to add to or to take from."""
    return _stages(resolve_target(target), Options(**options))


def _stages(target: Target, options: Options) -> list[Pass]:
    return [*rewriting_stages(target, options), *compiling_stages(target, options)]


def pipeline(target: TargetLike = None, **options: Unpack[Keywords]) -> Pass:
    """All the stages as one pass, for `tvm.compile`. None is the target that is current then."""
    stated, checked = None if target is None else resolve_target(target), Options(**options)

    def run(mod: tvm.IRModule) -> tvm.IRModule:
        with BUILDING, stated or resolve_target(None) as chosen:
            return Sequential(_stages(chosen, checked))(mod)

    return module_pass("regraft.pipeline", run)


def compile(
    mod: tvm.IRModule, target: TargetLike = "cpu", **options: Unpack[Keywords]
) -> relax.VMExecutable:
    """`tvm.compile` with `regraft.pipeline(target, **options)`."""
    chosen = resolve_target(target)
    return executable_of(pipeline(chosen, **options)(mod), chosen)


def executable_of(finished: tvm.IRModule, target: Target) -> relax.VMExecutable:
    """Generates the code for a module that has been through every stage."""
    # Outside the target's scope, TVM compiles CUDA for the device at hand instead.
    with BUILDING, target:
        return tvm.compile(finished, target, relax_pipeline=None)
