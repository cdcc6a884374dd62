"""Tensors whose elements are all the same."""

import numpy as np

from regraft.describing.views import origin
from regraft.graph.folding import FILLS, FULLS
from regraft.graph.value import Value
from regraft.indexing.integers.algebra import product
from regraft.indexing.reference import Array
from regraft.matcher import build, wildcard
from regraft.ops.shaping import cast
from regraft.tvm_helpers.expressions import CONSTANT


def only_element(value: Value) -> Value | None:
    """A tensor of one element, which `value` repeats."""
    source = origin(value)
    if source.known_shape is None:
        return None
    if product(source.shape) == 1 and source.op not in (*FILLS, *FULLS):
        return source
    if source.op in FILLS:
        return build.const(FILLS[source.op], source.dtype)
    if source.op in FULLS and (element := source.operands[1]).known_shape == ():
        return cast(element, source.dtype)
    if source.op == CONSTANT and (array := source.array) is not None and is_uniform(array):
        return build.const(array.reshape(-1)[0], source.dtype)
    return None


def is_uniform(array: Array) -> bool:
    """Bit for bit, since 0.0 == -0.0. Most weights are told apart by their first few elements."""
    if array.size == 0:
        return False
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    return bool(np.all(bits[:64] == bits[0]) and np.all(bits == bits[0]))


def only_number(value: Value) -> float | None:
    """The number that `value` repeats, if it is known now."""
    element = only_element(value)
    array = None if element is None else element.array
    return None if array is None else array.item()


def is_filled(value: Value) -> bool:
    """Whether `value` repeats one element, and is larger than that."""
    has_many = value.known_shape is not None and product(value.shape) != 1
    return has_many and only_element(value) is not None


FILLED = wildcard().where(is_filled, "repeating one element")
