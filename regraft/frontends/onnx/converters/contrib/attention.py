"""The three kinds of attention. Heads are held as [batch, heads, tokens, width]."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import relax

from regraft import ops
from regraft.frontends import arithmetic, arrays, checks
from regraft.frontends.arithmetic import accumulator, apply, widened
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of, equal
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.converters.contrib import rotary
from regraft.frontends.onnx.converters.contrib.support import refuse_inputs, require_attributes
from regraft.frontends.onnx.converters.layers import inverse_rms
from regraft.frontends.onnx.folding import lengths
from regraft.frontends.onnx.values import Node, converts
from regraft.indexing.integers.slices import Window

_PAST_KEY, _PAST_VALUE = 3, 4


def _heads(b: Builder, x: Expr, count: int) -> Expr:
    batch, tokens, hidden = dims(x)
    split = arrays.reshape(b, x, [batch, tokens, count, hidden // count])
    return arrays.permute(b, split, [0, 2, 1, 3])


def _attention(
    b: Builder, node: Node, query: Expr, key: Expr, value: Expr, weigh: Callable[[Expr], Expr]
) -> Expr:
    """Attends, with `weigh` to turn scores into weights. Heads that share a key are one product."""
    dtype = node.value(0).dtype
    query, key, value = (arrays.cast(b, x, accumulator(dtype)) for x in (query, key, value))
    (batch, heads, tokens, width), (_, groups, keys, _) = dims(query), dims(key)
    rows = [batch, groups, heads // groups * tokens]
    query = arrays.reshape(b, query, [*rows, width])
    scores = arithmetic.matmul(b, query, arrays.permute(b, key, [0, 1, 3, 2]))
    scale = constant(node.attrs.get("scale") or 1 / math.sqrt(width), dtype_of(scores))
    weights = weigh(b.emit(arrays.reshape(b, scores, [batch, heads, tokens, keys]) * scale))
    mixed = arithmetic.matmul(b, arrays.reshape(b, weights, [*rows, keys]), value)
    mixed = arrays.reshape(b, mixed, [batch, heads, tokens, dims(value)[3]])
    joined = arrays.permute(b, mixed, [0, 2, 1, 3])
    return arrays.cast(b, arrays.reshape(b, joined, [batch, tokens, heads * dims(value)[3]]), dtype)


def _hiding(b: Builder, scores: Expr, is_visible: Expr) -> Expr:
    return apply(b, relax.op.where, is_visible, scores, constant(-np.inf, dtype_of(scores)))


class _Sequences(NamedTuple):
    """Where the new tokens lie in their sequences. All layers share it."""

    positions: Expr
    """As [batch, tokens]."""
    padding: Expr
    """The positions after them, up to `total`. A row that has fewer repeats its last."""
    is_first_call: Expr
    total: Size
    """The length of the longest sequence."""


def _sequences(b: Builder, node: Node, batch: Size, tokens: Size) -> _Sequences:
    """`seqlens_k` is each sequence's last position. A first call starts all of them at zero."""
    (total,) = lengths(node, 6)
    b.require(total >= tokens)
    last = arrays.cast(b, arrays.reshape(b, node.tensor(5), [batch]), "int64")
    count, end, zero, one = (arrays.cast(b, n, "int64") for n in (tokens, total, 0, 1))
    is_first_call = b.emit(relax.op.equal(count, end))
    first = b.emit(relax.op.where(is_first_call, zero, last + one - count))
    is_outside = relax.op.logical_or(relax.op.minimum(first, last) < zero, last >= end)
    checks.require_none(b, is_outside, "seqlens_k_out_of_range")
    most = arrays.read_bound(b, b.emit(end - count - first - one), "padding")
    padding = relax.op.minimum(rotary.counted_from(b, b.emit(first + count), most), end - one)
    return _Sequences(rotary.counted_from(b, first, tokens), b.emit(padding), is_first_call, total)


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(b: Builder, node: Node) -> list[Expr]:
    known = ["num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "smooth_softmax"]
    known += ["do_rotary", "rotary_interleaved", "qk_norm_epsilon"]
    unquantised = {"k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0}
    require_attributes(node, known, causal=1, qk_output=0, sliding_window_cache=0, **unquantised)
    refuse_inputs(node, k_scale=12, v_scale=13, query_seqlens=16)
    query, key, value = _projections(b, node)
    batch, _, tokens, _ = dims(query)
    shared = (node.value(5), node.value(6), str([batch, tokens]))
    sequences: _Sequences = b.once(shared, lambda: _sequences(b, node, batch, tokens))
    query, key = (_prepared(b, node, *each, sequences) for each in ((query, 14), (key, 15)))
    presents = [
        _present(b, node, *each, sequences) for each in ((key, _PAST_KEY), (value, _PAST_VALUE))
    ]
    keys, values = (arrays.narrow(b, x, 2, Window(0, sequences.total)) for x in presents)
    mask = sequences.positions, sequences.total, node.attrs.get("local_window_size", -1)
    is_visible = b.once((mask[0], mask[2]), lambda: _visible_keys(b, *mask))
    output = _attention(b, node, query, keys, values, lambda x: _weights(b, node, x, is_visible))
    return [output, *presents]


def _projections(b: Builder, node: Node) -> list[Expr]:
    """The query, key and value, which may be packed into the first input."""
    counts = [node.attrs["num_heads"], *[node.attrs["kv_num_heads"]] * 2]
    if node.has(1):
        return [_heads(b, node.tensor(at), count) for at, count in enumerate(counts)]
    return arrays.split(b, _heads(b, node.tensor(0), sum(counts)), 1, counts)


def _prepared(b: Builder, node: Node, x: Expr, norm: int, sequences: _Sequences) -> Expr:
    """A query or a key, normalised by the weight at input `norm`, and rotated."""
    dtype, x = dtype_of(x), widened(b, x)
    if node.has(norm):
        x = b.emit(x * inverse_rms(b, x, [-1], node.attrs.get("qk_norm_epsilon", 1e-6)))
        x = apply(b, relax.op.multiply, x, arrays.cast(b, node.tensor(norm), dtype_of(x)))
    if node.attrs.get("do_rotary"):
        positions = sequences.positions
        if node.has(9):
            positions = b.once((node.value(9), positions), lambda: _given(b, node, sequences))
        angles = rotary.angles_at(b, positions, node.value(7), node.value(8))
        x = rotary.rotated(b, x, angles, bool(node.attrs.get("rotary_interleaved")), 1)
    return arrays.cast(b, x, dtype)


def _given(b: Builder, node: Node, sequences: _Sequences) -> Expr:
    """The input `position_ids`. In a first call, all sequences count on from its first element."""
    given = b.conform(node.tensor(9), dims(sequences.positions))
    counted = rotary.counted_from(b, b.emit(ops.getitem(given, (0, 0))), dims(given)[1])
    return apply(b, relax.op.where, sequences.is_first_call, counted, given)


def _present(b: Builder, node: Node, new: Expr, position: int, sequences: _Sequences) -> Expr:
    """The past, lengthened if it has no room, with each sequence's new tokens at its own end."""
    batch, heads, tokens, width = dims(new)
    if not node.has(position):
        b.require(equal(sequences.total, tokens))
        return new
    length = node.value(position).shape[2]
    past = b.conform(node.tensor(position), [batch, heads, length, width])
    b.require(sequences.total <= length + tokens)
    growth = b.least(b.most(sequences.total - length, 0), tokens)
    room = arrays.full(b, [batch, heads, growth, width], 0, dtype_of(new))
    present = arrays.concat(b, [past, room], 2)
    if position == _PAST_VALUE:  # A weight of zero would not hide a NaN that lies in the padding.
        present = _written(b, present, sequences.padding, 0)
    return _written(b, present, sequences.positions, new)


def _written(b: Builder, cache: Expr, positions: Expr, values: Expr | int) -> Expr:
    batch, heads, _, _ = dims(cache)
    key = (
        arrays.unsqueeze(b, arrays.ramp(b, 0, batch), [1, 2]),
        arrays.unsqueeze(b, arrays.ramp(b, 0, heads), [1]),
        arrays.unsqueeze(b, positions, [1]),
    )
    return b.emit(ops.setitem(cache, key, values))


def _visible_keys(b: Builder, positions: Expr, total: Size, window: int) -> Expr:
    """Which keys each token sees. A negative `window` has no limit."""
    keys, tokens = arrays.ramp(b, 0, total), arrays.unsqueeze(b, positions, [1, 3])
    is_recent = keys > tokens - constant(window, "int64")
    return b.emit(
        relax.op.logical_and(keys <= tokens, is_recent) if window >= 0 else keys <= tokens
    )


def _weights(b: Builder, node: Node, scores: Expr, is_visible: Expr) -> Expr:
    dtype, keys = dtype_of(scores), dims(scores)[3]
    if (cap := node.attrs.get("softcap", 0)) > 0:
        scores = b.emit(relax.op.tanh(scores / constant(cap, dtype)) * constant(cap, dtype))
    if node.has(10):
        b.require(node.value(10).shape[3] >= keys)
        bias = arrays.narrow(b, node.tensor(10), 3, Window(0, keys))
        scores = apply(b, relax.op.add, scores, arrays.cast(b, bias, dtype))
    scores = _hiding(b, scores, is_visible)
    if not node.has(11) and node.attrs.get("smooth_softmax", 0) != 1:
        return b.emit(relax.op.nn.softmax(scores))
    # A sink is one more score in the softmax, which has no value.
    sink = arrays.unsqueeze(b, node.tensor(11), [1, 2]) if node.has(11) else 0
    sink = arrays.cast(b, sink, dtype)
    top = apply(b, relax.op.maximum, arithmetic.reduce(b, relax.op.max, scores, [3], True), sink)
    powers = b.emit(relax.op.exp(scores - top))
    total = arithmetic.reduce(b, relax.op.sum, powers, [3], True) + relax.op.exp(sink - top)
    return b.emit(powers / total)


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(b: Builder, node: Node) -> list[Expr]:
    require_attributes(node, ["num_heads", "scale", "unidirectional", "mask_filter_value"])
    refuse_inputs(node, past_sequence_length=8, cache_indirection=9)
    if not node.has(2) or len(node.value(0).shape) != 3:
        raise ModelError("a packed query, key and value is not supported")
    query, key, value = _biased_heads(b, node)
    if node.has(6) and len(node.value(1).shape) == 3:
        key, value = (arrays.concat(b, [node.tensor(at), x], 2) for at, x in ((6, key), (7, value)))
    weigh = partial(_masked_softmax, b, node, 4, node.value(6).shape[2] if node.has(6) else 0)
    return [_attention(b, node, query, key, value, weigh), key, value]


@converts("com.microsoft.Attention")
def self_attention(b: Builder, node: Node) -> Expr:
    """MultiHeadAttention, after one product that gives the query, the key and the value."""
    known = ["num_heads", "scale", "unidirectional", "mask_filter_value", "qkv_hidden_sizes"]
    require_attributes(node, known, do_rotary=0, past_present_share_buffer=0)
    refuse_inputs(node, past=4, past_sequence_length=6)
    if any(node.proto.output[1:]):
        raise ModelError("its present state is not supported")
    bias = node.tensor(2) if node.has(2) else None
    packed = arithmetic.product_added(b, bias, node.tensor(0), node.tensor(1), 1, 1)
    widths = node.attrs.get("qkv_hidden_sizes") or [dims(packed)[2] // 3] * 3
    parts = arrays.split(b, packed, 2, widths)
    query, key, value = (_heads(b, x, node.attrs["num_heads"]) for x in parts)
    return _attention(b, node, query, key, value, partial(_masked_softmax, b, node, 3, 0))


def _biased_heads(b: Builder, node: Node) -> list[Expr]:
    """The query, key and value in heads, with their bias. One of rank four already has both."""
    heads, start = [], 0
    for x in map(node.tensor, range(3)):
        if x.ty.ndim == 3 and node.has(3):
            x = b.emit(x + arrays.narrow(b, node.tensor(3), 0, Window(start, dims(x)[2])))
            start += dims(x)[2]
        heads.append(_heads(b, x, node.attrs["num_heads"]) if x.ty.ndim == 3 else x)
    return heads


def _masked_softmax(b: Builder, node: Node, mask_at: int, past: Size, scores: Expr) -> Expr:
    """Input `mask_at` is the mask, and input 5 is added to the scores."""
    dtype, (batch, _, tokens, count) = dtype_of(scores), dims(scores)
    keys = arrays.ramp(b, 0, count)
    if node.has(5):
        scores = apply(b, relax.op.add, scores, arrays.cast(b, node.tensor(5), dtype))
    if node.has(mask_at):
        mask = arrays.cast(b, node.tensor(mask_at), "int64")
        if mask.ty.ndim == 1:  # The length of each sequence.
            is_kept = keys < arrays.unsqueeze(b, b.conform(mask, [batch]), [1, 2, 3])
        else:
            is_kept = arrays.unsqueeze(b, mask, range(1, 5 - mask.ty.ndim)) > constant(0, "int64")
        penalty = constant(node.attrs.get("mask_filter_value", -10000), dtype)
        added = b.emit(relax.op.where(is_kept, constant(0, dtype), penalty))
        scores = apply(b, relax.op.add, scores, added)
    if node.attrs.get("unidirectional"):
        positions = arrays.unsqueeze(b, arrays.ramp(b, past, tokens), [1])
        is_single = arrays.cast(b, b.choose(tokens > 1, 0, 1), "bool")  # It sees every key.
        scores = _hiding(b, scores, b.emit(relax.op.logical_or(keys <= positions, is_single)))
    return b.emit(relax.op.nn.softmax(scores))
