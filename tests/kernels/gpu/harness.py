"""Builds many kernels into one module, runs each, and compares with NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pytest
import tvm
from tvm.target import Target

from regraft.indexing.operations import Scatter
from regraft.kernels import Kernel, Settings, gpu
from regraft.kernels.gpu.cuda import Cuda
from regraft.kernels.gpu.device import Device, Limits
from regraft.kernels.gpu.opencl import OpenCl
from regraft.kernels.gpu.toolkit import why_no_device
from tests import needs
from tests.kernels.cases import Case, assert_same_bits, numpy_dtype
from tests.kernels.gpu import hosted, pocl
from tests.kernels.gpu.standin import emulated, on_stand_in

REAL = [] if why_no_device() else ["cuda"]
RUNNERS = [
    pytest.param("opencl", marks=needs.OPENCL),
    pytest.param("emulated", marks=needs.CXX),
    *REAL,
]

CHIP = Limits()
TINY = Limits(32, resident_threads=16, bytes_per_launch=0, comparisons_per_launch=0, serial_steps=0)
"""Makes small cases take the strategies meant for large ones, with many blocks."""


def on_cuda(test):
    """Makes `test` run on this machine's GPU, or if there is none on the stand-in."""
    return test if REAL else on_stand_in(test)


def cuda_target(architecture: int) -> Target:
    return Target({"kind": "cuda", "arch": f"sm_{architecture}"}, host="llvm")


class Plain(OpenCl):
    """What Metal, Vulkan, ROCm and WebGPU get, in a language that can be run here."""

    vector_bytes = Device.vector_bytes
    has_atomics = Device.has_atomics


@dataclass(frozen=True)
class Trial:
    case: Case
    limits: Limits = CHIP
    in_place: bool = False
    deterministic: bool = False
    has_atomics: bool = True

    def kernel(self, target: Target) -> Kernel:
        device = replace(gpu.device_of(target), limits=self.limits)
        if not self.has_atomics:
            device = (PlainCuda if isinstance(device, Cuda) else Plain)(self.limits)
        settings = Settings("drop", self.deterministic, self.in_place)
        return gpu.build_for(self.case.operation, device, settings)

    @property
    def keeps_order(self) -> bool:
        operation = self.case.operation
        is_reduction = isinstance(operation, Scatter) and operation.reduction != "update"
        return self.deterministic or not self.has_atomics or not is_reduction

    @property
    def comparable_case(self) -> Case:
        return self.case if self.keeps_order else in_any_order(self.case)


class PlainCuda(Cuda):
    has_atomics = False


def module_of(trials: Mapping[str, Trial], target: Target) -> tvm.IRModule:
    return tvm.IRModule(
        {
            name: trial.kernel(target).function.with_attr("global_symbol", name)
            for name, trial in trials.items()
        }
    )


def in_any_order(case: Case) -> Case:
    """`case` with floats so round that no order of a sum or a product changes it."""
    dtype = case.operation.dtype
    if "float" not in dtype:
        return case

    def rounded(array):
        wide = array.astype("float64")
        return np.where(np.isfinite(wide), np.clip(wide.round(), -1, 1), wide).astype(array.dtype)

    arrays = (rounded(each) if each.dtype.name == dtype else each for each in case.arrays)
    return replace(case, arrays=tuple(arrays))


@dataclass
class Batch:
    """`trials`, compiled together on first use for "opencl", "emulated" or a real "cuda"."""

    runner: str
    trials: Mapping[str, Trial]
    launches: list[hosted.Launch] = field(default_factory=list)
    """Those of the last check, except on a real device."""
    kernels: hosted.Runner | None = None

    @property
    def device(self) -> tvm.runtime.Device:
        return tvm.cuda() if self.runner == "cuda" else tvm.cpu()

    def check(self, name: str) -> None:
        trial = self.trials[name]
        case = trial.comparable_case
        actual, expected = self.run(name, case), case.expected("drop")
        if not trial.keeps_order and case.operation.reduction in ("min", "max"):
            # The order decides between 0.0 and -0.0.
            actual, expected = (np.where(x == 0, np.zeros_like(x), x) for x in (actual, expected))
        assert_same_bits(actual, expected)

    def run(self, name: str, case: Case) -> np.ndarray:
        tensors = [tvm.runtime.tensor(array, self.device) for array in case.arrays]
        if self.trials[name].in_place:
            self.call(name, *tensors, *case.sizes)
            result = tensors[0]
        else:
            stale = np.full(case.shape, 77).astype(numpy_dtype(case.operation.dtype))
            result = tvm.runtime.tensor(stale, self.device)
            self.call(name, *tensors, *case.sizes, result)
        for tensor, array in zip(tensors, case.arrays, strict=True):
            assert tensor is result or tensor.numpy().tobytes() == array.tobytes()
        return result.numpy()

    def call(self, name: str, *arguments) -> None:
        if isinstance(self._library, Exception):
            raise self._library
        self.launches.clear()
        self._library[name](*arguments)

    @cached_property
    def _library(self) -> tvm.runtime.Module | Exception:
        try:
            return self._compile()
        except Exception as error:  # Or each test of the batch would try again.
            return error

    def _compile(self) -> tvm.runtime.Module:
        if self.runner == "cuda":
            target = cuda_target(int(self.device.compute_version.replace(".", "")))
            return tvm.tirx.build(module_of(self.trials, target), target)
        target, load = {
            "opencl": (pocl.TARGET, pocl.load),
            "emulated": (cuda_target(90), emulated.Kernels),
        }[self.runner]

        def load_and_record(source, kernels):
            run = self.kernels = load(source, kernels)
            return lambda launch: self.launches.append(launch) or run(launch)

        with hosted.tir_pipeline(load_and_record) as pipeline:
            return tvm.tirx.build(module_of(self.trials, target), target, pipeline=pipeline)
