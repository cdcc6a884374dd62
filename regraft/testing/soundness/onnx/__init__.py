"""ONNX as an operator set: how its nodes are drawn, built, rewritten and run."""
