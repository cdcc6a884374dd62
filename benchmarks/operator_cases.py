"""Each PyTorch operator alone, on about a million elements.

A case is a function. The names of its parameters choose its inputs from `INPUTS`.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randint, randn

INPUTS: dict[str, Callable[[], Tensor]] = {
    **dict.fromkeys(("x", "y", "z"), lambda: randn(1000, 1024)),
    "unit": lambda: rand(1000, 1024) * 0.98 + 0.01,
    "large": lambda: rand(1000, 1024) * 100 + 1,
    "half": lambda: randn(1000, 1024).half(),
    "brain": lambda: randn(1000, 1024).bfloat16(),
    "double": lambda: rand(1000, 1024).double() * 10 + 0.01,
    "i": lambda: randint(-(10**6), 10**6, (1000, 1024)),
    "j": lambda: randint(1, 30, (1000, 1024)),
    "narrow": lambda: randint(-(10**6), 10**6, (1000, 1024), dtype=torch.int32),
    "divisors": lambda: randint(1, 1000, (1000, 1024), dtype=torch.int32),
    **dict.fromkeys(("mask", "other_mask"), lambda: rand(1000, 1024) < 0.5),
    **dict.fromkeys(("row", "bias"), lambda: randn(1024)),
    "flat": lambda: randn(1_000_000),
    "edges": lambda: randn(10_000).sort().values,
    "ids": lambda: randint(1000, (1000,)),
    "labels": lambda: randint(1000, (200_000,)),
    "starts": lambda: torch.arange(0, 200_000, 40),
    "columns": lambda: randint(1024, (1000, 1024)),
    "square": lambda: randn(1024, 1024) / 32,
    "points": lambda: randn(1000, 64),
    **dict.fromkeys(("q", "k", "v"), lambda: randn(2, 8, 256, 64)),
    "signal": lambda: randn(8, 64, 2048),
    "image": lambda: randn(4, 64, 64, 64),
    "photo": lambda: randn(2, 3, 384, 384),
    "volume": lambda: randn(2, 16, 32, 32, 32),
    **dict.fromkeys(("gain", "shift"), lambda: rand(64) + 0.5),
    "taps": lambda: randn(64, 64, 5) / 18,
    "filters": lambda: randn(64, 64, 3, 3) / 24,
    "wide_filters": lambda: randn(64, 32, 4, 4) / 16,
    "own_filters": lambda: randn(64, 1, 3, 3) / 3,
    "cubes": lambda: randn(16, 16, 3, 3, 3) / 20,
    "grid": lambda: rand(4, 64, 64, 2) * 2.1 - 1.05,
    "theta": lambda: randn(4, 2, 3),
    "patches": lambda: randn(4, 144, 1024),
}

WEIGHTS = ("square", "taps", "filters", "wide_filters", "own_filters", "cubes")
"""These are constants, as they are in a model."""

Cases = dict[str, Callable[..., object]]

_OF_ANY = """
    abs neg sign ceil floor round trunc frac reciprocal square exp expm1 sin cos tan sinh cosh
    tanh atan asinh erf sigmoid relu sinc isnan isinf isfinite nan_to_num
    exp2 erfc signbit angle
"""
_ACTIVATIONS = """
    gelu silu mish elu selu softplus softsign hardtanh hardswish hardsigmoid leaky_relu logsigmoid
    glu softshrink
"""
_OF_PAIRS = """
    add sub mul div maximum fmax fmin atan2 hypot copysign fmod remainder floor_divide logaddexp
    lt eq
"""


def _of_x(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _of_unit(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda unit: function(unit)


def _of_large(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda large: function(large)


def _of_pair(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(x, y)


def _each(
    module: object, names: str, case: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]
) -> Cases:
    return {name: case(getattr(module, name)) for name in names.split()}


ELEMENTWISE: Cases = {
    **_each(torch, _OF_ANY, _of_x),
    **_each(torch.special, "erfcx log_ndtr", _of_x),
    **_each(F, _ACTIVATIONS, _of_x),
    **_each(torch, "asin acos atanh logit", _of_unit),
    **_each(torch, "sqrt rsqrt log log2 log10 log1p acosh", _of_large),
    **_each(torch, _OF_PAIRS, _of_pair),
    "pow": lambda large, x: large**x,
    "pow_number": lambda large: large**1.7,
    "clamp": lambda x: x.clamp(-1, 1),
    "where": lambda mask, x, y: x.where(mask, y),
    "masked_fill": lambda x, mask: x.masked_fill(mask, 0),
    "lerp": lambda x, y, unit: x.lerp(y, unit),
    "addcmul": lambda x, y, z: x.addcmul(y, z),
    "prelu": lambda image, gain: F.prelu(image, gain),
    "exp_double": lambda double: double.exp(),
    "log_double": lambda double: double.log(),
    "sin_double": lambda double: double.sin(),
    "tanh_double": lambda double: double.tanh(),
    "add_half": lambda half: half + half,
    "gelu_bfloat16": lambda brain: F.gelu(brain),
    "to_half": lambda x: x.half(),
    "to_bfloat16": lambda x: x.bfloat16(),
    "to_long": lambda large: large.long(),
    "view_dtype": lambda x: x.view(torch.int32) >> 23,
    "logical_and": lambda mask, other_mask: mask & other_mask,
    "bitwise_xor": lambda i, j: i ^ j,
    "shift": lambda i, j: i << j,
    "floor_divide_long": lambda i, j: i // j,
    "floor_divide_int": lambda narrow, divisors: narrow // divisors,
    "floor_divide_number": lambda i: i // 7,
    "remainder_long": lambda i, j: i % j,
    "remainder_number": lambda i: i % 1000,
    "pow_long": lambda i, j: i**j,
}
REDUCTIONS: Cases = {
    "sum": lambda x: x.sum(),
    "sum_rows": lambda x: x.sum(1),
    "sum_columns": lambda x: x.sum(0),
    "sum_channels": lambda photo: photo.sum((0, 2, 3)),
    "mean": lambda x: x.mean(),
    "prod": lambda unit: (unit + 0.55).prod(1),
    "max": lambda x: x.max(),
    "amax": lambda x: x.amax(1),
    "max_dim": lambda x: x.max(1),
    "argmax": lambda x: x.argmax(1),
    "argmin_all": lambda x: x.argmin(),
    "any": lambda mask: mask.any(1),
    "all": lambda mask: mask.all(),
    "count_nonzero": lambda mask: mask.count_nonzero(),
    "var": lambda x: x.var(1),
    "std": lambda x: x.std(),
    "norm": lambda x: x.norm(dim=1),
    "logsumexp": lambda x: x.logsumexp(1),
    "dot": lambda flat: flat @ flat,
    "softmax": lambda x: x.softmax(1),
    "softmax_channels": lambda image: image.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "cumsum": lambda x: x.cumsum(1),
    "cumsum_columns": lambda x: x.cumsum(0),
    "cumprod": lambda unit: (unit + 0.55).cumprod(1),
    "cummax": lambda x: x.cummax(1),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "embedding_bag": lambda labels, points, starts: F.embedding_bag(labels, points, starts),
    "cross_entropy": lambda x, ids: F.cross_entropy(x, ids),
    "mse_loss": lambda x, y: F.mse_loss(x, y),
    "bce_with_logits": lambda x, unit: F.binary_cross_entropy_with_logits(x, unit),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y),
}
ORDERING: Cases = {
    "sort": lambda x: x.sort(stable=True),
    "argsort": lambda labels: labels.argsort(stable=True),
    "topk": lambda x: x.topk(10),
    "median": lambda x: x.median(1).values,
    "kthvalue": lambda x: x.kthvalue(5).values,
    "unique": lambda labels: labels.unique(return_inverse=True, return_counts=True),
    "unique_consecutive": lambda labels: labels.unique_consecutive(),
    "bincount": lambda labels: labels.bincount(),
    "histc": lambda x: x.histc(100, -3, 3),
    "nonzero": lambda mask: mask.nonzero(),
    "masked_select": lambda x, mask: x[mask],
    "masked_scatter": lambda x, mask, y: x.masked_scatter(mask, y),
    "searchsorted": lambda edges, x: torch.searchsorted(edges, x),
    "bucketize": lambda x, edges: torch.bucketize(x, edges[::500].contiguous()),
}
LAYOUT: Cases = {
    "clone": lambda x: x.clone(),
    "transpose": lambda x: x.T.contiguous(),
    "channels_last": lambda image: image.permute(0, 2, 3, 1).contiguous(),
    "strided_slice": lambda x: x[:, ::2].contiguous(),
    "cat": lambda x, y: torch.cat([x, y], 1),
    "stack_last": lambda x, y: torch.stack([x, y], 2),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(5, 1),
    "repeat": lambda points: points.repeat(2, 8),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "repeat_by_counts": lambda ids: (ids % 500).repeat_interleave(ids % 500),
    "tril": lambda x: x.tril(),
    "diag_embed": lambda row: row.diag_embed(),
    "one_hot": lambda ids: F.one_hot(ids, 1000),
    "pad": lambda image: F.pad(image, (1, 1, 1, 1)),
    "pad_reflect": lambda image: F.pad(image, (2, 2, 2, 2), "reflect"),
    "pad_replicate": lambda image: F.pad(image, (2, 2, 2, 2), "replicate"),
    "pad_circular": lambda image: F.pad(image, (2, 2, 2, 2), "circular"),
    "pixel_shuffle": lambda image: F.pixel_shuffle(image, 2),
    "pixel_unshuffle": lambda image: F.pixel_unshuffle(image, 2),
    "unfold": lambda photo: F.unfold(photo, 3, padding=1),
    "fold": lambda patches: F.fold(patches, 32, 3, padding=1),
    "embedding": lambda ids, x: F.embedding(ids, x),
    "index_select": lambda x, ids: x.index_select(1, ids),
    "gather": lambda x, columns: x.gather(1, columns),
    "scatter_add": lambda x, columns, y: x.scatter_add(1, columns, y),
    "index_add": lambda x, ids, y: x.index_add(0, ids, y),
}
LAYERS: Cases = {
    "linear": lambda x, square, bias: F.linear(x, square, bias),
    "matrix_vector": lambda x, row: x @ row,
    "bmm": lambda q, k: q @ k.mT,
    "addbmm": lambda row, q, k: torch.addbmm(row[:256], q[0], k[0].mT),
    "outer": lambda row, bias: row.outer(bias),
    "cdist": lambda points: torch.cdist(points, points + 1),
    "cdist_manhattan": lambda points: torch.cdist(points, points + 1, 1),
    "cdist_cubic": lambda points: torch.cdist(points[:200], points + 1, 3),
    "cdist_maximum": lambda points: torch.cdist(points, points + 1, torch.inf),
    "attention": lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
    "conv1d": lambda signal, taps: F.conv1d(signal, taps, padding=2),
    "conv2d": lambda image, filters: F.conv2d(image, filters, padding=1),
    "conv2d_depthwise": lambda image, own_filters: F.conv2d(image, own_filters, None, 1, 1, 1, 64),
    "conv3d": lambda volume, cubes: F.conv3d(volume, cubes, padding=1),
    "conv_transpose1d": lambda signal, taps: F.conv_transpose1d(signal, taps, stride=2),
    "conv_transpose2d": lambda image, wide_filters: F.conv_transpose2d(
        image, wide_filters, stride=2, padding=1
    ),
    "layer_norm": lambda x, row, bias: F.layer_norm(x, [1024], row, bias),
    "rms_norm": lambda x, row: F.rms_norm(x, [1024], row),
    "batch_norm": lambda image, gain, shift: F.batch_norm(image, shift, gain, gain, shift),
    "group_norm": lambda image, gain, shift: F.group_norm(image, 8, gain, shift),
    "instance_norm": lambda image: F.instance_norm(image),
    "local_response_norm": lambda image: F.local_response_norm(image, 5),
    "normalize": lambda x: F.normalize(x),
    "max_pool1d": lambda signal: F.max_pool1d(signal, 2),
    "max_pool2d": lambda image: F.max_pool2d(image, 3, 2, 1),
    "max_pool2d_indices": lambda image: F.max_pool2d(image, 2, return_indices=True),
    "max_pool3d": lambda volume: F.max_pool3d(volume, 2),
    "avg_pool2d": lambda image: F.avg_pool2d(image, 2),
    "avg_pool3d": lambda volume: F.avg_pool3d(volume, 2),
    "adaptive_avg_pool2d": lambda image: F.adaptive_avg_pool2d(image, 7),
    "adaptive_max_pool2d": lambda image: F.adaptive_max_pool2d(image, 8),
    "adaptive_max_pool2d_uneven": lambda image: F.adaptive_max_pool2d(image, 7),
    "global_pool": lambda image: F.adaptive_avg_pool2d(image, 1),
    "nearest": lambda image: F.interpolate(image, scale_factor=2),
    "linear_resize": lambda signal: F.interpolate(signal, scale_factor=2, mode="linear"),
    "bilinear_resize": lambda image: F.interpolate(image, scale_factor=2, mode="bilinear"),
    "bicubic_resize": lambda photo: F.interpolate(photo, (224, 224), mode="bicubic"),
    "trilinear_resize": lambda volume: F.interpolate(volume, (40, 40, 40), mode="trilinear"),
    "grid_sampler": lambda image, grid: F.grid_sample(image, grid, align_corners=False),
    "affine_grid": lambda theta: F.affine_grid(theta, [4, 3, 256, 256], align_corners=False),
}
FAMILIES = {
    "Elementwise": ELEMENTWISE,
    "Reductions and scans": REDUCTIONS,
    "Ordering and searching": ORDERING,
    "Layout and indexing": LAYOUT,
    "Layers": LAYERS,
}
CASES = {name: case for family in FAMILIES.values() for name, case in family.items()}
