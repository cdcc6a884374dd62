"""The names by which users ask for a target."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import tvm
from tvm.target import Target

from regraft.kernels.cpu.features import this_cpu
from regraft.kernels.gpu.toolkit import why_no_device

TargetLike: TypeAlias = Target | str | Mapping[str, Any] | None

# CUDA source for this architecture also compiles for every later one.
_DEFAULT_CUDA_ARCH = "sm_80"

NPU_CHIPS = ("a2", "a3", "950", "910", "310p")
"""The series of Ascend chips, for "npu:950" and the like. Plain "npu" is the first."""
_NPU_LIBRARY = "aclnn"


def _this_gpu() -> Target:
    return Target(_with_architecture("cuda"), host="llvm")


def _with_architecture(target: str | Mapping[str, Any]) -> str | dict[str, Any]:
    """Without a device TVM would choose sm_50, for which CUDA 13 cannot compile."""
    if target == "cuda":
        target = {"kind": "cuda"}
    elif isinstance(target, str) and target.lstrip().startswith("{"):
        target = json.loads(target)
    if not isinstance(target, Mapping):
        return target
    if target.get("kind") != "cuda" or "arch" in target:
        return dict(target)
    if why_no_device():
        return {**target, "arch": _DEFAULT_CUDA_ARCH}
    return {**target, "arch": f"sm_{tvm.cuda().compute_version.replace('.', '')}"}


def _npu(chip: str = NPU_CHIPS[0]) -> Target:
    """TVM generates no code for an NPU: to it, this is a CPU that calls a library."""
    if chip not in NPU_CHIPS:
        raise ValueError(f"unknown NPU chip {chip!r}: use {', '.join(NPU_CHIPS)}")
    return Target({**this_cpu().export(), "libs": [_NPU_LIBRARY], "model": chip})


def npu_chip(target: Target) -> str | None:
    """The chip that `target` sends gathers and scatters to, if any."""
    return str(target.attrs["model"]) if _NPU_LIBRARY in target.attrs.get("libs", ()) else None


_SHORT_NAMES: dict[str, Callable[[], Target]] = {"cpu": this_cpu, "gpu": _this_gpu, "npu": _npu}


def resolve_target(target: TargetLike) -> Target:
    """A short name, or anything that TVM accepts. None is the current target, or else "cpu"."""
    if target is None:
        target = Target.current(allow_none=True) or "cpu"
    if isinstance(target, Target):
        return target
    if isinstance(target, str) and target in _SHORT_NAMES:
        return _SHORT_NAMES[target]()
    if isinstance(target, str) and target.startswith("npu:"):
        return _npu(target.removeprefix("npu:").lower())
    try:
        return Target(_with_architecture(target))
    except (ValueError, TypeError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"unknown target {target!r}: use {', '.join(_SHORT_NAMES)}, "
            f"or a target that TVM accepts (TVM says: {reason})"
        ) from error
