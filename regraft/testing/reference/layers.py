"""Softmax, norms, attention and losses."""

from typing import Any

import numpy as np

from regraft.testing.reference.elementwise import along
from regraft.testing.reference.reductions import mean, variance
from regraft.testing.reference.table import Array, Table

Axes = tuple[int, ...]

OPERATORS = Table()


@OPERATORS.define("nn.log_softmax")
def log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


@OPERATORS.define("nn.softmax")
def softmax(x: Array, axis: int) -> Array:
    return np.asarray(np.exp(log_softmax(x, axis)))


def _standardised(x: Array, axes: Axes, epsilon: float) -> Array:
    return np.asarray((x - mean(x, axes)) / np.sqrt(variance(x, axes) + epsilon))


def _affine(x: Array, gamma: Array, beta: Array, center: bool, scale: bool) -> Array:
    scaled = x * gamma if scale else x
    return scaled + beta if center else scaled


def _over(weights: Array, axes: Axes, rank: int) -> Array:
    """`weights`, whose axes stand for `axes`, shaped to broadcast."""
    padded = weights.reshape(weights.shape + (1,) * (rank - weights.ndim))
    return np.moveaxis(padded, range(len(axes)), axes)


@OPERATORS.define("nn.layer_norm")
def layer_norm(x: Array, *weights: Array, axes: Axes, epsilon: float, **flags: bool) -> Array:
    gamma, beta = (_over(each, axes, x.ndim) for each in weights)
    return _affine(_standardised(x, axes, epsilon), gamma, beta, **flags)


@OPERATORS.define("nn.rms_norm")
def rms_norm(x: Array, weight: Array, axes: Axes, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt(mean(x * x, axes) + epsilon) * _over(weight, axes, x.ndim))


@OPERATORS.define("nn.instance_norm")
def instance_norm(
    x: Array, *weights: Array, channel_axis: int, axes: Axes, epsilon: float, **flags: bool
) -> Array:
    gamma, beta = (along(each, channel_axis, x.ndim) for each in weights)
    return _affine(_standardised(x, axes, epsilon), gamma, beta, **flags)


@OPERATORS.define("nn.group_norm")
def group_norm(
    x: Array,
    *weights: Array,
    num_groups: int,
    channel_axis: int,
    axes: Axes,
    epsilon: float,
    **flags: bool,
) -> Array:
    gamma, beta = (along(each, channel_axis, x.ndim) for each in weights)
    groups = np.split(x, num_groups, channel_axis)
    each = [_standardised(group, (channel_axis, *axes), epsilon) for group in groups]
    return _affine(np.concatenate(each, channel_axis), gamma, beta, **flags)


@OPERATORS.define("nn.batch_norm")
def batch_norm(
    x: Array,
    *weights: Array,
    axis: int,
    epsilon: float,
    momentum: float,
    training: bool,
    **flags: bool,
) -> tuple[Array, ...]:
    gamma, beta, centre, spread = (along(each, axis, x.ndim) for each in weights)
    moving = [centre, spread]
    if training:
        others = tuple(at for at in range(x.ndim) if at != axis % x.ndim)
        centre, spread = seen = mean(x, others), variance(x, others)
        moving = [old + momentum * (new - old) for old, new in zip(moving, seen, strict=True)]
    result = _affine((x - centre) / np.sqrt(spread + epsilon), gamma, beta, **flags)
    return result, *map(np.ravel, moving)


@OPERATORS.define("nn.attention", "nn.attention_bias")
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Any = 0,
    *,
    scale: float | None,
    causal_mask: str | None,
    window_size: int | None,
) -> Array:
    """The axes of each operand are the batch, the position, the head and the feature."""
    if window_size is not None:
        raise NotImplementedError("the reference has no nn.attention with a window_size")
    groups = query.shape[2] // max(key.shape[2], 1)
    key, value = key.repeat(groups, 2), value.repeat(groups, 2)
    scale = 1 / np.sqrt(query.shape[-1]) if scale is None else scale
    scores = np.einsum("bqhd,bkhd->bhqk", query, key) * scale + bias
    if causal_mask:
        queries, keys = scores.shape[-2:]
        offset = 0 if causal_mask == "TopLeft" else abs(keys - queries)
        scores = np.where(np.tri(queries, keys, offset, bool), scores, -np.inf)
    return np.asarray(np.einsum("bhqk,bkhd->bqhd", softmax(scores, -1), value))


@OPERATORS.define("nn.cross_entropy_with_logits")
def cross_entropy_with_logits(predictions: Array, labels: Array) -> Array:
    return np.asarray(-(predictions * labels).sum() / (len(labels) if labels.ndim > 1 else 1))


@OPERATORS.define("nn.nll_loss")
def nll_loss(
    x: Array, targets: Array, weights: Array | None = None, *, reduction: str, ignore_index: int
) -> Array:
    axis, counts = min(x.ndim - 1, 1), targets != ignore_index
    classes = np.where(counts, targets, 0)
    if (classes < 0).any():
        raise IndexError("a class is negative")
    weight = np.where(counts, 1.0 if weights is None else weights[classes], 0)
    picked = np.take_along_axis(x, np.expand_dims(classes, axis), axis).squeeze(axis)
    losses = np.where(counts, -picked * weight, 0)
    if reduction == "none":
        return losses
    return np.asarray(losses.sum() / (weight.sum() if reduction == "mean" else 1))
