"""ONNX in, ONNX out: replaces the nodes that the rules improve on, and leaves all else as it is.

`analysis` shows a graph to the rules as Relax, `emit` writes what they found as ONNX, `planning`
keeps what is cheaper than the nodes that it frees, and `editing` puts that into the model.
A *site* is an ONNX value that may be worth computing anew.
"""

from regraft.onnx_rewriting.driver import ModelRewrite, Settings, rewrite_model, rewrite_onnx

__all__ = ["ModelRewrite", "Settings", "rewrite_model", "rewrite_onnx"]
