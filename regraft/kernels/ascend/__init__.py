"""Gathers and scatters on Huawei Ascend, through CANN's aclnn operators.

`table` picks operators, each with one of the `layouts`. `offload` replaces kernels by `calls`: a
CPU kernel from `indices`, then functions of the C++ shim, which `runtime` builds and loads.
"""

from dataclasses import replace

import tvm
from tvm.ir.transform import Pass
from tvm.target import Target

from regraft.indexing.operations import Operation
from regraft.indexing.ordering import Ordering
from regraft.kernels.ascend.offload import LoadRuntime, Offload
from regraft.kernels.ascend.runtime import npu
from regraft.kernels.ascend.table import Unsupported, choose
from regraft.kernels.cpu import CpuBackend
from regraft.kernels.settings import Kernel, Settings
from regraft.kernels.targets import npu_chip
from regraft.tvm_helpers.donation import Donation


class AscendBackend(CpuBackend):
    """The NPU's back end. To TVM, the target is a CPU that calls a library."""

    is_in_host_memory = False
    maps_weights = False

    @property
    def runs_bodies(self) -> bool:
        return False

    @staticmethod
    def accepts(target: Target) -> bool:
        return npu_chip(target) is not None

    def kernel(self, operation: Operation, settings: Settings) -> Kernel:
        """The CPU's kernel, until `Offload` replaces it. Its strategy names the NPU operator."""
        on_cpu = super().kernel(operation, settings)
        try:
            strategy = str(choose(operation, settings, str(npu_chip(self.target))))
        except Unsupported as reason:
            strategy = f"on the CPU, because {reason}: {on_cpu.strategy}"
        return replace(on_cpu, strategy=strategy)

    def ordering_kernel(self, ordering: Ordering, settings: Settings) -> Kernel:
        on_cpu = super().ordering_kernel(ordering, settings)
        return replace(on_cpu, strategy=f"on the CPU: {on_cpu.strategy}")

    def placement_passes(self, donate: Donation) -> list[Pass]:
        return [*super().placement_passes(donate), Offload(self.target, donate), LoadRuntime()]

    def device(self) -> tvm.runtime.Device:
        try:
            npu().sync()
        except RuntimeError as error:  # It says what is missing.
            raise ValueError(str(error)) from error
        return super().device()
