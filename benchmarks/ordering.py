"""Workloads whose indices come from a sort, from the k best, or from a mask."""

import torch
from torch import rand, randn, randperm

from benchmarks.workload import Workload


def distinct(*shape: int, spread: float) -> torch.Tensor:
    """Numbers around zero with no ties, whose order each contender would settle in its own way."""
    count = torch.Size(shape).numel()
    return ((randperm(count) / count - 0.5) * spread).reshape(shape)


def voxel_means(scale: float = 1) -> Workload:
    def downsample(points, features):
        x, y, z = (points * 64).long().unbind(1)
        voxels, inverse, counts = torch.unique(
            (x * 64 + y) * 64 + z, return_inverse=True, return_counts=True
        )
        sums = features.new_zeros(voxels.shape[0], features.shape[1])
        return sums.index_add(0, inverse, features) / counts[:, None]

    count = int(200_000 * scale)
    return Workload(downsample, (rand(count, 3), randn(count, 16)), varying="N. N.", is_exact=False)


def best_detections(scale: float = 1) -> Workload:
    def select(logits, boxes):
        scores, best = logits.sigmoid().flatten(1).topk(300)
        chosen = boxes.gather(1, (best // logits.shape[2])[..., None].expand(-1, -1, 4))
        return torch.cat([chosen, scores[..., None]], -1)

    anchors = int(8400 * scale)
    inputs = distinct(2, anchors, 80, spread=8) - 4, rand(2, anchors, 4)
    return Workload(select, inputs, varying=".?. .?.", is_exact=False)


def nearest_neighbours(scale: float = 1) -> Workload:
    def interpolate(queries, points, features):
        distances = ((queries[:, None] - points) ** 2).sum(-1)
        return features[distances.topk(16, largest=False).indices].mean(1)

    inputs = rand(int(1024 * scale), 3), rand(4096, 3), randn(4096, 32)
    return Workload(interpolate, inputs, varying="Q. ?. ?.", is_exact=False)


def top_p(scale: float = 1) -> Workload:
    def keep_nucleus(logits):
        ordered, order = logits.sort(descending=True)
        probabilities = ordered.softmax(-1)
        # A hard cut would move by a token with the order of the sum, so the edge is a ramp. It
        # multiplies the error of eager's softmax, which with AVX2 is 1e-6.
        weights = (10 * (0.9 - probabilities.cumsum(-1))).clamp(0, 1)
        return torch.zeros_like(logits).scatter(-1, order, probabilities * weights)

    logits = distinct(max(int(8 * scale), 2), 50_000, spread=20)
    return Workload(keep_nucleus, (logits,), varying="B.", is_exact=False)


def mask_select(scale: float = 1) -> Workload:
    def select(x, mask):
        return x[mask]

    rows = int(2000 * scale)
    return Workload(select, (randn(rows, 1000), rand(rows, 1000) < 0.3), varying="N. N.")


ORDERING = {
    make.__name__: make
    for make in (voxel_means, best_detections, nearest_neighbours, top_p, mask_select)
}
