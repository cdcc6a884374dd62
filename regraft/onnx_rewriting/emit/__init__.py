"""Writes Relax values, gathers and scatters among them, as the cheapest standard ONNX.

Each way to write a value is built as a `Term`, which touches no graph, and `costs` picks one.
"""
