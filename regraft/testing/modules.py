"""Builds a small Relax module or ONNX model from a Python function."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tvm

from regraft.graph.tracing import trace

if TYPE_CHECKING:
    import onnx


def module(body: Callable[..., Any], /, **params: Any) -> tvm.IRModule:
    """A module whose `main` returns `body(*params)`: `module(relax.op.exp, x=(2, "n"))`.

    A parameter is a float32 shape, a `(shape, dtype)` pair, or a type. A string in a shape is a
    symbolic size, or an expression of such sizes, as "2*n" is.
    """
    return trace(body, params)


def onnx_model(body: Callable[..., Any], /, opset: int = 21, **params: Any) -> "onnx.ModelProto":
    """An ONNX model that returns `body(*params)`: `onnx_model(build.onnx.Relu, x=(2, "n"))`.

    A parameter is as for `module`, or a NumPy array, which becomes an initialiser.
    """
    from regraft.graph.onnx.building import tracing  # onnx is slow to import.

    return tracing.trace(body, params, opset)
