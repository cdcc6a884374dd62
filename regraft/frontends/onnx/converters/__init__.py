"""The converters of ONNX's operators. Importing a module registers those that it holds."""

from regraft.frontends.onnx.converters import (  # noqa: F401
    contrib,
    detection,
    elementwise,
    indexing,
    layers,
    quantisation,
    reductions,
    resizing,
    sequences,
    shapes,
    windows,
)
