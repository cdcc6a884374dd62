"""Kernels for GPU targets.

`strategies/` and `ordering/` emit launches through `code`, which maps loops to threads. `passes/`
work on whole modules. Only `cuda/`, `opencl` and `device` know a device's language.
"""

import re
from functools import partial

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.target import Target

from regraft.indexing.fusion.processor import Processor
from regraft.indexing.operations import Operation
from regraft.indexing.ordering import Ordering
from regraft.kernels.backend import Backend
from regraft.kernels.gpu.cuda import Cuda
from regraft.kernels.gpu.cuda.floats import without_fast_math
from regraft.kernels.gpu.device import Device, Limits, Rocm, WebGpu
from regraft.kernels.gpu.kernel import build_for
from regraft.kernels.gpu.opencl import OpenCl
from regraft.kernels.gpu.passes.fault_record import (
    check_indices,
    with_recording_kernels,
    with_reports,
)
from regraft.kernels.gpu.passes.grids import with_valid_grids
from regraft.kernels.gpu.passes.scans import with_own_scans
from regraft.kernels.gpu.passes.schedules import with_forgiving_schedules
from regraft.kernels.gpu.passes.scratch import with_planned_scratch
from regraft.kernels.gpu.toolkit import prepare_compiler, why_no_device
from regraft.kernels.settings import Kernel, Settings
from regraft.tvm_helpers.donation import Donation
from regraft.tvm_helpers.modules import kernel_pass, module_pass

__all__ = ["KINDS", "GpuBackend", "build_for", "check_indices", "device_of"]

_DEVICES: dict[str, type[Device]] = {
    "cuda": Cuda,
    "opencl": OpenCl,
    "metal": Device,
    "rocm": Rocm,
    "vulkan": Device,
    "webgpu": WebGpu,
}
KINDS = tuple(_DEVICES)
# A target that does not know its device states a warp of one thread.
_LEAST_WARP = 32


class GpuBackend(Backend):
    kernels_run_on_host = False

    @staticmethod
    def accepts(target: Target) -> bool:
        return target.kind.name in _DEVICES

    @property
    def processor(self) -> Processor:
        return Processor(lanes=max(int(self.target.attrs.get("thread_warp_size", 1)), _LEAST_WARP))

    @property
    def runs_bodies(self) -> bool:
        """Only on CUDA and OpenCL: the others lack the 8-bit or wrapping integers of a body."""
        return self.target.kind.name in ("cuda", "opencl")

    def kernel(self, operation: Operation, settings: Settings) -> Kernel:
        return build_for(operation, device_of(self.target), settings)

    @property
    def runs_orderings(self) -> bool:
        return self.runs_bodies

    def ordering_kernel(self, ordering: Ordering, settings: Settings) -> Kernel:
        return build_for(ordering, device_of(self.target), settings)

    def legalize_passes(self) -> list[Pass]:
        passes = with_forgiving_schedules(super().legalize_passes(), self.target)
        at = [each.info.name for each in passes].index("LegalizeOps")
        scans = partial(with_own_scans, device=device_of(self.target))
        return [*passes[:at], module_pass("regraft.ReplaceScans", scans), *passes[at:]]

    def placement_passes(self, donate: Donation) -> list[Pass]:
        report = partial(with_reports, target=self.target, device=device_of(self.target))
        return [relax.transform.ToNonDataflow(), module_pass("regraft.ReportFaults", report)]

    def finalize_passes(self) -> list[Pass]:
        record = partial(with_recording_kernels, target=self.target, device=device_of(self.target))
        for_cuda = [
            kernel_pass("regraft.UndoFastMath", without_fast_math),
            module_pass("regraft.PrepareCudaCompiler", _with_compiler_ready),
        ]
        return [
            kernel_pass("regraft.LimitGrids", with_valid_grids),
            module_pass("regraft.RecordFaults", record),
            module_pass("regraft.PlanScratch", with_planned_scratch),
            *super().finalize_passes(),
            *(for_cuda if self.target.kind.name == "cuda" else []),
        ]

    def device(self) -> tvm.runtime.Device:
        if self.target.kind.name == "cuda" and (reason := why_no_device()):
            raise ValueError(f"this machine has no cuda device to run the model on: {reason}")
        return super().device()


def device_of(target: Target) -> Device:
    limits = Limits(threads=min(Limits.threads, int(target.attrs["max_num_threads"])))
    if target.kind.name == "cuda":
        return Cuda(limits, architecture=int(re.sub(r"\D", "", target.attrs["arch"])))
    return _DEVICES[target.kind.name](limits)


def _with_compiler_ready(mod: tvm.IRModule) -> tvm.IRModule:
    prepare_compiler()
    return mod
