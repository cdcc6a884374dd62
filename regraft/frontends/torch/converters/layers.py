"""Converters for layers and matrix products. A few call TVM's converter, where that is right.

The rest of TVM's table is left unused: it ignores arguments such as `alpha`, freezes random
numbers, and gives zeros for the indices of a pooling.
"""

from typing import Any

import torch
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from regraft.frontends import arithmetic, arrays, pooling
from regraft.frontends.arithmetic import accumulator, remainder, widened
from regraft.frontends.builder import Builder, Expr, constant, dims, dtype_of
from regraft.frontends.errors import ModelError
from regraft.frontends.sampling import Sampling, sample
from regraft.frontends.torch.registry import Node, converts


@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "leaky_relu")
def layer(b: Builder, node: Node, *arguments: Any) -> Expr:
    importer = ExportedProgramImporter()
    importer.block_builder = b.bb
    pairs = zip(node.args, arguments, strict=False)
    importer.env = {
        given: widened(b, x) if arrays.is_tensor(x) else x
        for given, x in pairs
        if isinstance(given, torch.fx.Node)
    }
    result = b.emit(importer.convert_map[node.target.__name__](node))
    return b.emit(result[0]) if isinstance(result.ty, relax.TupleType) else result


@converts("convolution")
def convolution(b: Builder, node: Node, x: Expr, weights: Expr, bias: Any, *options: Any) -> Expr:
    """A convolution of any rank. TVM's converter would sum float64 in float32."""
    rank, dtype = x.ty.ndim - 2, accumulator(dtype_of(x))
    if not isinstance(channels := dims(x)[1], int):
        b.require(channels >= 1)  # Without any, eager's result has no channels either.
    *geometry, is_transposed, extra, groups = options
    strides, padding, dilation, extra = (_per_axis(each, rank) for each in (*geometry, extra))
    how = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}
    how |= {"output_padding": extra} if is_transposed else {}
    convolve = getattr(relax.op.nn, f"conv{rank}d{'_transpose' * is_transposed}")
    result = b.emit(convolve(*(arrays.cast(b, each, dtype) for each in (x, weights)), **how))
    if bias is None:
        return result
    per_channel = arrays.unsqueeze(b, arrays.cast(b, bias, dtype), range(1, rank + 1))
    return relax.op.add(result, per_channel)


@converts("native_layer_norm")
def layer_norm(b: Builder, node: Node, *arguments: Any) -> list[Expr]:
    return [layer(b, node, *arguments)]


@converts("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    b: Builder, node: Node, x: Expr, kernel: list[int], stride: list[int], *options: Any
) -> list[Expr]:
    """Maximum pooling. TVM's converter does not know that no stride means the kernel's size."""
    rank, (padding, dilation, ceil_mode) = 2 if "2d" in str(node.target) else 3, options
    settings = [_per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation)]
    pool = relax.op.nn.max_pool2d if rank == 2 else relax.op.nn.max_pool3d
    added = range(rank + 2 - x.ty.ndim)
    pooled = pool(arrays.unsqueeze(b, x, added), *settings, ceil_mode)
    values = arrays.squeeze(b, b.emit(pooled), added)
    if all(user.args[1] == 0 for user in node.users):
        return [values]
    windows = list(map(pooling.Sliding, dims(values)[-rank:], *settings))
    return [values, pooling.positions_of_maxima(b, x, windows)]


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(b: Builder, node: Node, x: Expr, output_size: list[int]) -> list[Expr]:
    counts = _per_axis(output_size, 2 if "2d" in str(node.target) else 3)
    outer, lengths = dims(x)[: -len(counts)], dims(x)[-len(counts) :]
    if 0 in counts:
        return [arrays.full(b, [*outer, *counts], 0, each) for each in (dtype_of(x), "int64")]
    pairs = list(zip(lengths, counts, strict=True))
    if all(isinstance(length, int) and length % count == 0 for length, count in pairs):
        kernel = [length // count for length, count in pairs]
        return list(max_pool(b, node, x, kernel, kernel, 0, 1, False))
    return pooling.adaptive_maxima(b, x, counts)


def _per_axis(setting: int | list[int], rank: int) -> list[int]:
    values = [setting] if isinstance(setting, int) else list(setting)
    return values * rank if len(values) == 1 else values


@converts("avg_pool2d", "avg_pool3d")
def average_pool(b: Builder, node: Node, *arguments: Any) -> Expr:
    if arguments[-1] is not None:
        raise ModelError("divisor_override is not supported")
    return layer(b, node, *arguments)


@converts("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    b: Builder, node: Node, x: Expr, grid: Expr, mode: int, padding: int, is_aligned: bool
) -> Expr:
    """PyTorch's decomposition would multiply the first pixel by zero, and so spread its NaN."""
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    how = Sampling(modes[mode], paddings[padding], is_aligned)
    if how[:2] == ("nearest", "reflection"):  # Ties are rounded only after the reflection.
        grid = _reflected(b, widened(b, grid))
    return sample(b, x, grid, how)


def _reflected(b: Builder, grid: Expr) -> Expr:
    """Coordinates, folded back at -1 and 1 until they lie between them."""
    one, two, four = (constant(n, dtype_of(grid)) for n in (1, 2, 4))
    folded = one - relax.op.abs(remainder(b.emit(grid + one), four) - two)
    return b.emit(relax.op.where(relax.op.abs(grid) <= one, grid, folded))


@converts("mm", "bmm")
def matmul(b: Builder, node: Node, x: Expr, y: Expr) -> Expr:
    return arithmetic.matmul(b, x, y)


@converts("addmm")
def addmm(b: Builder, node: Node, bias: Expr, x: Expr, y: Expr, beta: Any, alpha: Any) -> Expr:
    return arithmetic.product_added(b, bias, x, y, beta, alpha)


@converts("addbmm")
def addbmm(b: Builder, node: Node, bias: Expr, x: Expr, y: Expr, *factors: Any) -> Expr:
    """The sum of a batch of products is one product, whose inner axis runs over the batch too."""
    if accumulator(dtype_of(x)) != dtype_of(x):
        raise ModelError(f"{dtype_of(x)} is not supported: eager rounds after each product")
    (count, rows, depth), columns = dims(x), dims(y)[2]
    x = arrays.reshape(b, arrays.move_axis(b, x, 0, 1), [rows, count * depth])
    y = arrays.reshape(b, b.conform(y, [count, depth, columns]), [count * depth, columns])
    return addmm(b, node, bias, x, y, *factors)
