"""Operators that rearrange elements, or make them from nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.testing.reference.elementwise import cast
from regraft.testing.reference.table import Array, Table, Undefined

Numbers = Sequence[int]

OPERATORS = Table(
    {
        "broadcast_to": np.broadcast_to,
        "concat": np.concatenate,
        "expand_dims": np.expand_dims,
        "flatten": np.ravel,
        "flip": np.flip,
        "meshgrid": lambda tensors, indexing: np.meshgrid(*tensors, indexing=indexing or "ij"),
        "nn.batch_flatten": lambda x: x.reshape(len(x), math.prod(x.shape[1:])),
        "nonzero": lambda x: np.array(np.nonzero(np.atleast_1d(x))),
        "permute_dims": np.transpose,
        "repeat": np.repeat,
        "reshape": np.reshape,
        "shape_of": np.shape,
        "shape_to_tensor": lambda shape: np.array(shape, np.int64),
        "size": lambda x: np.int64(x.size),
        "stack": lambda tensors, axis: np.stack(tensors, axis or 0),
        "tensor_to_shape": lambda x: tuple(x.tolist()),
        "tile": lambda x, repeats: np.tile(x, repeats),
        "tril": np.tril,
        "triu": np.triu,
        "tuple": lambda *fields: fields,
        "tuple_item": lambda fields, index: fields[index],
    }
)


@OPERATORS.define("full")
def full(shape: Numbers, value: Array, dtype: str | None = None) -> Array:
    return np.full(shape, cast(value, dtype) if dtype else value)


OPERATORS |= {
    "ones": np.ones,
    "zeros": np.zeros,
    "ones_like": np.ones_like,
    "zeros_like": np.zeros_like,
    "full_like": lambda x, value, dtype: full(x.shape, value, dtype or str(x.dtype)),
    "eye": lambda n, m, k, dtype: np.eye(n, m, k, dtype),
    "eye_like": lambda x, k, dtype: np.eye(len(x), x.shape[1], k, dtype or x.dtype),
    "arange": lambda start, end, step, dtype: np.arange(start, end, step).astype(dtype),
}


@OPERATORS.define("one_hot")
def one_hot(indices: Array, on: Any, off: Any, depth: int, axis: int) -> Array:
    is_hot = indices[..., None] == np.arange(depth)
    return np.asarray(np.moveaxis(np.where(is_hot, on, off), -1, axis))


@OPERATORS.define("squeeze")
def squeeze(x: Array, axis: Numbers | None) -> Array:
    """An axis that is named but is not of length one stays."""
    return x.squeeze(None if axis is None else tuple(at for at in axis if x.shape[at] == 1))


@OPERATORS.define("split")
def split(x: Array, indices_or_sections: int | Numbers, axis: int) -> list[Array]:
    cuts = indices_or_sections
    if isinstance(cuts, int):
        cuts = [-(-x.shape[axis] // cuts) * at for at in range(1, cuts)]
    return np.split(x, [max(cut, 0) for cut in cuts], axis)


@OPERATORS.define("strided_slice")
def strided_slice(
    x: Array,
    axes: Numbers,
    begin: Numbers,
    end: Numbers,
    strides: Numbers | None,
    assume_inbound: bool = False,
) -> Array:
    key = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, begin, end, strides or [1] * len(axes), strict=True):
        key[axis] = slice(*bounds)
    return x[tuple(key)]


@OPERATORS.define("dynamic_strided_slice")
def dynamic_strided_slice(x: Array, begin: Array, end: Array, strides: Array) -> Array:
    return strided_slice(x, range(x.ndim), begin.tolist(), end.tolist(), strides.tolist())


@OPERATORS.define("nn.pad")
def pad(x: Array, pad_width: Numbers, pad_mode: str, pad_value: float) -> Array:
    widths = np.reshape(pad_width, (x.ndim, 2))
    if pad_mode == "constant":
        return np.pad(x, widths, constant_values=cast(np.asarray(pad_value), str(x.dtype)))
    most = np.array(x.shape) - (pad_mode == "reflect")
    if pad_mode != "replicate" and (widths.max(1) > np.maximum(most, 0)).any():
        raise Undefined("the padding is wider than its axis")
    modes: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    return np.asarray(np.pad(x, widths, modes[pad_mode]))


@OPERATORS.define("nn.pixel_shuffle")
def pixel_shuffle(x: Array, upscale_factor: int) -> Array:
    (*batch, channels, height, width), by = x.shape, upscale_factor
    blocks = x.reshape(*batch, channels // by**2, by, by, height, width)
    spread = np.moveaxis(blocks, (-4, -3), (-3, -1))
    return spread.reshape(*batch, channels // by**2, height * by, width * by)


@OPERATORS.define("reverse_sequence")
def reverse_sequence(x: Array, lengths: Array, seq_axis: int, batch_axis: int) -> Array:
    if ((lengths < 0) | (lengths > x.shape[seq_axis])).any():
        raise IndexError("a length is outside its axis")
    result = x.copy()
    for row, length in zip(
        np.moveaxis(result, (batch_axis, seq_axis), (0, 1)), lengths, strict=True
    ):
        row[:length] = row[:length][::-1]
    return result
