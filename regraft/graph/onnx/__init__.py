"""Reads an ONNX model as graphs of values that rules can edit, and writes them back."""
