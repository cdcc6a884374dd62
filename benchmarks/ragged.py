"""Ragged work in the modules of transformers and torch-geometric, as their users spell it.

Where a specialist would spell it otherwise, that spelling is a peer.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn, rand, randint, randn

from benchmarks.workload import Workload


def _indices(below: int, count: int, power_law: bool) -> Tensor:
    """Under Zipf's law, the k-th most popular index has a share in proportion to 1 / k."""
    if not power_law:
        return randint(below, (count,))
    return torch.randperm(below)[torch.multinomial(1 / torch.arange(1, below + 1), count, True)]


def _edges(nodes: int, count: int, power_law: bool = False) -> Tensor:
    return torch.stack([randint(nodes, (count,)), _indices(nodes, count, power_law)])


def _workload(function: Callable[..., Tensor], *inputs: Tensor, **options: object) -> Workload:
    if isinstance(function, nn.Module):
        function.eval().requires_grad_(False)
    return Workload(function, inputs, **{"is_exact": False, "has_onnx": False} | options)


def _experts(family: str, block: str, tokens: int, **sizes: int) -> Workload:
    import transformers

    config = transformers.AutoConfig.for_model(family, **sizes)
    config._experts_implementation = "grouped_mm"
    modeling = getattr(getattr(transformers.models, family), f"modeling_{family}")
    layer = getattr(modeling, block)(config)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.05)
    return _workload(layer, randn(1, tokens, config.hidden_size))


def mixtral(scale: float = 1, tokens: int = 256) -> Workload:
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 8}
    return _experts("mixtral", "MixtralSparseMoeBlock", int(tokens * scale), **sizes)


def qwen3_moe_decode(scale: float = 1, tokens: int = 1) -> Workload:
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 384, "num_experts": 32}
    return _experts("qwen3_moe", "Qwen3MoeSparseMoeBlock", max(int(tokens * scale), 1), **sizes)


def bags_with_offsets(scale: float = 1, power_law: bool = False) -> Workload:
    count, bags = int(200_000 * scale), int(5000 * scale)
    offsets = F.pad(randint(count, (bags - 1,)).sort().values, (1, 0))
    ids = _indices(100_000, count, power_law)
    return _workload(nn.EmbeddingBag(100_000, 64, mode="sum"), ids, offsets, rand(count))


def rgcn(scale: float = 1) -> Workload:
    from torch_geometric.nn import RGCNConv

    nodes, count = int(20_000 * scale), int(200_000 * scale)
    inputs = randn(nodes, 64), _edges(nodes, count), randint(8, (count,))
    return _workload(RGCNConv(64, 64, 8), *inputs, is_exportable=False)


class SparseConvolution(nn.Module):
    """`neighbours` has a row for each voxel, with -1 where a neighbour is missing."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Parameter(randn(27, 32, 32) / 30)

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:
        rows = torch.where(neighbours[..., None] >= 0, x[neighbours], 0)
        return torch.einsum("nkc,kcd->nd", rows, self.weights)

    def by_offset(self, x: Tensor, neighbours: Tensor) -> Tensor:
        result = x.new_zeros(len(neighbours), 32)
        for column, weights in zip(neighbours.T, self.weights, strict=True):
            [present] = torch.nonzero(column >= 0, as_tuple=True)
            result.index_add_(0, present, x[column[present]] @ weights)
        return result


def sparse_convolution(scale: float = 1) -> Workload:
    voxels, layer = int(40_000 * scale), SparseConvolution()
    neighbours = torch.where(rand(voxels, 27) < 0.25, randint(voxels, (voxels, 27)), -1)
    return _workload(layer, randn(voxels, 32), neighbours, by_hand=layer.by_offset, has_onnx=True)


def weighted_segments(scale: float = 1, power_law: bool = False) -> Workload:
    def reduce(x, columns, weights, offsets):
        return torch.segment_reduce(x[columns] * weights[:, None], "sum", offsets=offsets)

    def as_csr(x, columns, weights, offsets):
        return torch.sparse_csr_tensor(offsets, columns, weights, (nodes, nodes)) @ x

    nodes, count = int(60_000 * scale), int(900_000 * scale)
    columns, rows = _edges(nodes, count, power_law)
    offsets = F.pad(rows.bincount(minlength=nodes).cumsum(0), (1, 0))
    return _workload(reduce, randn(nodes, 96), columns, rand(count), offsets, by_hand=as_csr)


class SageOnFixedGraph(nn.Module):
    def __init__(self, edges: Tensor) -> None:
        from torch_geometric.nn import SAGEConv

        super().__init__()
        self.layer = SAGEConv(96, 96)
        self.register_buffer("edges", edges)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, self.edges)


def sage(scale: float = 1, power_law: bool = False) -> Workload:
    nodes = int(60_000 * scale)
    model = SageOnFixedGraph(edges := _edges(nodes, 15 * nodes, power_law))
    degrees = edges[1].bincount(minlength=nodes)
    offsets, columns = F.pad(degrees.cumsum(0), (1, 0)), edges[0, edges[1].argsort()]
    adjacency = torch.sparse_csr_tensor(offsets, columns, torch.ones(len(columns)), (nodes, nodes))
    by_hand = partial(model.layer, edge_index=adjacency)
    return _workload(model, randn(nodes, 96), by_hand=by_hand)


def gat_v2(scale: float = 1, power_law: bool = False) -> Workload:
    from torch_geometric.nn import GATv2Conv

    nodes = int(20_000 * scale)
    layer = GATv2Conv(64, 16, heads=4, add_self_loops=False)
    return _workload(layer, randn(nodes, 64), _edges(nodes, 10 * nodes, power_law))


RAGGED = {
    make.__name__: make
    for make in (
        *(mixtral, qwen3_moe_decode, bags_with_offsets, rgcn),
        *(sparse_convolution, weighted_segments, sage, gat_v2),
    )
}
RAGGED_VARIANTS = {
    "mixtral_2048_tokens": partial(mixtral, tokens=2048),
    "qwen3_moe_16_tokens": partial(qwen3_moe_decode, tokens=16),
    "sage_2000_nodes": lambda scale: sage(scale / 30),
    **{
        f"{make.__name__}_power_law": partial(make, power_law=True)
        for make in (bags_with_offsets, weighted_segments, sage, gat_v2)
    },
}
