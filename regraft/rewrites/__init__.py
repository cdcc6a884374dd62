"""Rules by family, the driver that applies them, the in-place planner, and the TVM passes."""

from regraft.kernels.ascend.offload import Offload
from regraft.rewrites.own.partition import Partition
from regraft.rewrites.passes import Lower, Rewrite, Simplify, UseInPlace
from regraft.rewrites.pipeline import compile, pipeline, stages

__all__ = [
    "Lower",
    "Offload",
    "Partition",
    "Rewrite",
    "Simplify",
    "UseInPlace",
    "compile",
    "pipeline",
    "stages",
]
