"""A program with a kernel of each kind that a stored description can hold."""

import torch
import torch.nn.functional as F


class Kernels(torch.nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.linear, self.convolution = torch.nn.Linear(8, 20), torch.nn.Conv2d(2, 4, 3, 1, 1)

    def forward(self, table, ids, x, image):
        results = {
            "bag": table[ids].sum(1),
            "computed_index": table[(x[:, 0].sigmoid() * 15).floor().long()],
            "nested_reductions": F.layer_norm(x, (8,)).softmax(-1),
            "packed_product": self.linear(x).relu(),
            "product": x @ table.T,
            "convolution": F.max_pool2d(self.convolution(image), 2),
            "guards": torch.cat([F.pad(x, (1, 2), value=3.0), x.flip(1)], 1).tril(2),
            "positions": torch.where(torch.arange(8) % 3 == 0, x, x.amax(1, keepdim=True)),
            "maxima": table[0].scatter_reduce(0, ids[:, 0] % 8, x[:, 1], "amax"),
            "dot_into_rows": table[:, 0].index_add(0, ids[:, 1], (x * x).sum(1)),
        }
        return *results.values(), table.index_add(0, ids[:, 2], x.exp())


def arguments(count):
    generator = torch.Generator().manual_seed(count)
    table, x, image = (
        torch.randn(shape, generator=generator) for shape in [(16, 8), (count, 8), (1, 2, 6, 6)]
    )
    return table, torch.randint(16, (count, 5), generator=generator), x, image


def program():
    count = {0: torch.export.Dim("count", max=64)}
    return torch.export.export(Kernels(), arguments(4), dynamic_shapes=(None, count, count, None))
