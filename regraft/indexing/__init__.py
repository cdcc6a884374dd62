"""Indexed reads and writes as data, and their meaning in NumPy. Nothing here imports TVM.

Start with `operations`: a `Gather` or `Scatter` is a loop nest in which each `Access` computes a
flat offset. Offsets are polynomials (`algebra`) over loop counters, sizes and loaded indices, so
a transpose, a reshape or a broadcast is absorbed by substituting one expression into another.
"""
