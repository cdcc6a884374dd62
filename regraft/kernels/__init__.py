"""A description and a target in, a scheduled TIR function out.

`addressing` and `elements` say what one iteration does, once for all targets. Each back end adds
only its mapping of loops to hardware.
"""

from collections.abc import Callable

from tvm.target import Target

from regraft.indexing.operations import Operation
from regraft.kernels import ascend, cpu, gpu
from regraft.kernels.settings import Kernel, Settings
from regraft.kernels.targets import npu_chip

__all__ = ["Kernel", "Settings", "build_kernel"]

_BACK_ENDS: dict[str, Callable[[Operation, Target, Settings], Kernel]] = {
    "llvm": cpu.build,
    **dict.fromkeys(gpu.KINDS, gpu.build),
}


def build_kernel(operation: Operation, target: Target, settings: Settings) -> Kernel:
    """The kernel for an abstract, canonical `operation`."""
    kind = target.kind.name
    if kind not in _BACK_ENDS:
        raise ValueError(
            f"regraft has no kernels for {kind!r} targets, only for {', '.join(_BACK_ENDS)}"
        )
    kernel = _BACK_ENDS[kind](operation, target, settings)
    chip = npu_chip(target)
    return ascend.labelled(kernel, operation, settings, chip) if chip else kernel
