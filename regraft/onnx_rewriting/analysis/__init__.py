"""Imports part of an ONNX graph as Relax, and runs the rules on that. It changes no node."""
