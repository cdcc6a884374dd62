"""Applying a user's own rules and patterns, on Relax or on ONNX."""
