"""Reshapes, transposes and broadcasts that are left out when they would do nothing."""

from collections.abc import Sequence

from regraft.graph.build import build
from regraft.graph.value import Value
from regraft.indexing.access import extents
from regraft.indexing.integers.algebra import Index, Loop
from regraft.indexing.tensors.layouts import transposition


def reshaped(value: Value, shape: Sequence[Index]) -> Value:
    if value.op == "reshape" and not value.is_live:
        value = value.inputs[0]
    if value.known_shape == tuple(shape):
        return value
    # To Relax's reshape, a zero means "the operand's length on this axis".
    return (
        build.zeros(tuple(shape), value.dtype) if 0 in shape else build.reshape(value, tuple(shape))
    )


def broadcast(value: Value, shape: Sequence[Index]) -> Value:
    return value if value.known_shape == tuple(shape) else build.broadcast_to(value, tuple(shape))


def cast(value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else build.astype(value, dtype)


def aligned(value: Value, held: Sequence[Loop], wanted: Sequence[Loop]) -> Value:
    """`value`, whose elements run over the loops `held`, with one axis for each loop `wanted`.

    An axis has length one where the value does not depend on the loop.
    """
    held, order = transposition(held, wanted)
    if order != sorted(order):
        value = build.permute_dims(reshaped(value, extents(held)), order)
    return reshaped(value, [loop.extent if loop in held else 1 for loop in wanted])
