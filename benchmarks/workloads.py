"""The workloads, as the PyTorch code that a model would hold. Every contender starts from these.

`scale` multiplies the amount of work, and leaves the length of a row alone.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, randint, randn, randperm

from benchmarks.fused import FUSED
from benchmarks.models import MODELS
from benchmarks.ordering import ORDERING
from benchmarks.published import PUBLISHED
from benchmarks.ragged import RAGGED, RAGGED_VARIANTS
from benchmarks.workload import Workload


def size_of(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def distinct_bytes(rows: Tensor, row_bytes: int) -> int:
    return len(rows.unique()) * row_bytes


def kv_decode(scale: float = 1) -> Workload:
    def step(cache, pos, k):
        cache[:, :, pos] = k
        return cache

    length = int(4096 * scale)
    cache, pos, k = randn(1, 8, length, 128), randint(length, (1,)), randn(1, 8, 1, 128)
    return Workload(
        step, (cache, pos, k), size_of(pos, k, k), "..L. . ....", moves_rows=False, donates=1
    )


def kv_prefill(scale: float = 1, dtype: torch.dtype = torch.float32) -> Workload:
    def prefill(cache, pos, k):
        return cache.index_copy_(2, pos, k)

    count = int(512 * scale)
    cache, k = randn(1, 8, 8 * count, 128).to(dtype), randn(1, 8, count, 128).to(dtype)
    pos = torch.arange(count) + randint(7 * count, ())
    return Workload(prefill, (cache, pos, k), size_of(pos, k, k), "..L. N ..N.", donates=1)


def paged_write(scale: float = 1) -> Workload:
    def write(cache, slots, k):
        cache.view(-1, 8, 128)[slots] = k
        return cache

    pages, count = int(512 * scale), int(256 * scale)
    cache, slots, k = randn(pages, 16, 8, 128), randperm(16 * pages)[:count], randn(count, 8, 128)
    return Workload(write, (cache, slots.clone(), k), size_of(slots, k, k), "P... N N..", donates=1)


def roi_merge(scale: float = 1) -> Workload:
    boxes, count = int(1000 * scale), int(250 * scale)

    def merge(rows, pooled):
        return pooled.new_zeros(boxes, 256, 7, 7).index_put_((rows,), pooled)

    rows, pooled = randperm(boxes)[:count].clone(), randn(count, 256, 7, 7)
    return Workload(
        merge, (rows, pooled), size_of(rows, pooled) + boxes * pooled[0].nbytes, "N N..."
    )


def strided_set(scale: float = 1) -> Workload:
    height, start, stop = (int(size * scale) for size in (2048, 100, 1900))

    def assign(x, v):
        y = x.clone()
        y[start:stop:2, 256:1792] = v
        return y

    x, v = randn(height, 2048), randn(len(range(start, stop, 2)), 1536)
    return Workload(assign, (x, v), size_of(x, x), "?. ..")


def box_decode(scale: float = 1) -> Workload:
    def decode(x, s, grid, anchors):
        y = x * s
        y[..., 0:2] = (y[..., 0:2] * 2 - 0.5 + grid) * 8
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * anchors
        return y

    height = int(80 * scale)
    x, s = randn(1, 3, height, 80, 85), randn(1)
    grid, anchors = randn(1, 1, height, 80, 2), randn(1, 3, 1, 1, 2)
    return Workload(
        decode, (x, s, grid, anchors), size_of(x, x, grid), "..HW. . ..HW. .....", moves_rows=False
    )


def message_passing(scale: float = 1, power_law: bool = False) -> Workload:
    def aggregate(x, src, dst):
        return torch.zeros_like(x).index_add_(0, dst, x[src])

    nodes, edges = int(100_000 * scale), int(1_000_000 * scale)
    x, src, dst = randn(nodes, 64), randint(nodes, (edges,)), randint(nodes, (edges,))
    if power_law:  # Zipf's law: node k receives a share of the edges in proportion to 1 / k.
        dst = torch.multinomial(1 / torch.arange(1, nodes + 1), edges, replacement=True)
    return Workload(aggregate, (x, src, dst), size_of(x, x, src, dst), "N. E E")


def scatter_add_rows(scale: float = 1) -> Workload:
    rows, count = int(10_000 * scale), int(100_000 * scale)

    def add_rows(dst, m):
        return m.new_zeros(rows, 64).scatter_add_(0, dst[:, None].expand_as(m), m)

    dst, m = randint(rows, (count,)), randn(count, 64)
    return Workload(add_rows, (dst, m), size_of(dst, m) + rows * m[0].nbytes, "N N.")


def histogram(scale: float = 1) -> Workload:
    def count(bins, w):
        return w.new_zeros(65_536).index_put_((bins,), w, accumulate=True)

    samples = int(4_000_000 * scale)
    bins, w = randint(65_536, (samples,)), randn(samples)
    return Workload(count, (bins, w), size_of(bins, w) + 4 * 65_536, "N N", moves_rows=False)


def pillars(scale: float = 1) -> Workload:
    cells, count = int(214_272 * scale), int(12_000 * scale)

    def paint(cell, feats):
        canvas = feats.new_zeros(64, cells)
        canvas[:, cell] = feats.t()
        return canvas

    cell, feats = randperm(cells)[:count].clone(), randn(count, 64)
    moved = size_of(cell, feats) + cells * feats[0].nbytes
    return Workload(paint, (cell, feats), moved, "N N.", moves_rows=False)


def embedding(scale: float = 1) -> Workload:
    def look_up(table, ids):
        return table[ids]

    table, ids = randn(50_000, 768), randint(50_000, (8, int(512 * scale)))
    moved = size_of(ids) + distinct_bytes(ids, 4 * 768) + ids.numel() * 4 * 768
    return Workload(look_up, (table, ids), moved, ".. BS")


def gather_rows(scale: float = 1) -> Workload:
    def gather(data, c):
        return data[c[:, 0], c[:, 1]]

    data, c = randn(512, 512, 64), randint(512, (int(200_000 * scale), 2))
    moved = size_of(c) + distinct_bytes(512 * c[:, 0] + c[:, 1], 4 * 64) + len(c) * 4 * 64
    return Workload(gather, (data, c), moved, "HW. N.")


def gather_columns(scale: float = 1) -> Workload:
    def gather(data, c):
        return data[c[0], c[1]]

    data, c = randn(2048, 2048), randint(2048, (2, int(1_000_000 * scale)))
    moved = size_of(c) + distinct_bytes(2048 * c[0] + c[1], 4) + c.shape[1] * 4
    return Workload(gather, (data, c), moved, "HW .N", moves_rows=False)


def gather_batched(scale: float = 1) -> Workload:
    batch = max(int(16 * scale), 1)

    def group(points, idx):
        return points[torch.arange(batch, device=idx.device).view(batch, 1, 1), idx]

    points, idx = randn(batch, 4096, 64), randint(4096, (batch, 512, 32))
    read = sum(distinct_bytes(rows, 4 * 64) for rows in idx)
    return Workload(group, (points, idx), size_of(idx) + read + idx.numel() * 4 * 64, ".N. .SK")


def gather_expanded(scale: float = 1) -> Workload:
    def keep_patches(x, keep):
        return x.gather(1, keep[..., None].expand(-1, -1, 768))

    batch = max(int(64 * scale), 1)
    x, keep = randn(batch, 197, 768), randint(197, (batch, 49))
    read = sum(distinct_bytes(rows, 4 * 768) for rows in keep)
    return Workload(
        keep_patches, (x, keep), size_of(keep) + read + keep.numel() * 4 * 768, "BN. BK"
    )


MAIN: dict[str, Callable[[float], Workload]] = {
    make.__name__: make
    for make in (
        *(kv_decode, kv_prefill, paged_write, roi_merge, strided_set, box_decode),
        *(message_passing, scatter_add_rows, histogram, pillars, embedding),
        *(gather_rows, gather_columns, gather_batched, gather_expanded),
    )
}
"""The fifteen that the geometric mean is taken over."""

VARIANTS: dict[str, Callable[[float], Workload]] = {
    "kv_prefill_float16": partial(kv_prefill, dtype=torch.float16),
    "message_passing_power_law": partial(message_passing, power_law=True),
}

WORKLOADS = MAIN | VARIANTS | FUSED | ORDERING | MODELS | RAGGED | RAGGED_VARIANTS | PUBLISHED


def make(name: str, scale: float = 1) -> Workload:
    """The workload called `name`, with the same random inputs every time."""
    torch.manual_seed(0)
    return WORKLOADS[name](scale)
