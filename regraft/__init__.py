"""Graph rewriting for Apache TVM: indexed reads and writes become fast, in-place kernels.

The public names load on first use, because importing TVM takes seconds.
"""

import importlib
from typing import TYPE_CHECKING, Any

from regraft._versions import VERSION

if TYPE_CHECKING:
    from regraft import ops, patterns, testing
    from regraft.formats import ModelError, from_onnx, from_torch, initial_state, load, save
    from regraft.inspection import Report, explain
    from regraft.kernels.ascend.runtime import npu
    from regraft.kernels.gpu import check_indices
    from regraft.matcher import rule
    from regraft.onnx_rewriting import rewrite_onnx
    from regraft.rewrites import (
        Lower,
        Offload,
        Partition,
        Rewrite,
        Simplify,
        UseInPlace,
        compile,
        pipeline,
        stages,
    )
    from regraft.rewrites.own.relax_rules import find, why_not
    from regraft.runtime import Model
    from regraft.runtime.dynamo import backend_report as backend_report

__version__ = VERSION

__all__ = [
    "Lower",
    "Model",
    "ModelError",
    "Offload",
    "Partition",
    "Report",
    "Rewrite",
    "Simplify",
    "UseInPlace",
    "check_indices",
    "compile",
    "explain",
    "find",
    "from_onnx",
    "from_torch",
    "initial_state",
    "load",
    "npu",
    "ops",
    "patterns",
    "pipeline",
    "rewrite_onnx",
    "rule",
    "save",
    "stages",
    "testing",
    "why_not",
]

_SUBMODULES = ("ops", "patterns", "testing")
_HOMES = {
    "formats": "ModelError from_onnx from_torch initial_state load save",
    "onnx_rewriting": "rewrite_onnx",
    "kernels.ascend.runtime": "npu",
    "kernels.gpu": "check_indices",
    "inspection": "Report explain",
    "matcher": "rule",
    "rewrites.own.relax_rules": "find why_not",
    "rewrites": "Lower Offload Partition Rewrite Simplify UseInPlace compile pipeline stages",
    "runtime": "Model",
    "runtime.dynamo": "backend_report",  # It needs torch, so `import *` leaves it out.
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
