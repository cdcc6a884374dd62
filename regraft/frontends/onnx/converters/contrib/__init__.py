"""Converters for the operators that ONNX Runtime adds to ONNX, which exported decoders use."""

from regraft.frontends.onnx.converters.contrib import attention, norms, products, rotary

__all__ = ["attention", "norms", "products", "rotary"]
