"""Computes a body at one point of a kernel, on scalars or on vectors."""
