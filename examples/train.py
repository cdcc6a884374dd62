"""Trains a small graph network through torch.compile, and again in eager mode for comparison."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from regraft import backend_report
from regraft.runtime.dynamo import backend  # Once regraft is installed, "regraft" names it too.

NODES, EDGES, WIDTH, CLASSES, STEPS = 600, 6000, 16, 4, 30


class MeanOfNeighbours(nn.Module):
    """A GraphSAGE layer, spelt with plain indexing."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.own, self.neighbours = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)

    def forward(self, x, source, target):
        total = torch.zeros_like(x).index_add(0, target, x[source])
        degree = x.new_zeros(len(x)).index_add(0, target, x.new_ones(len(target)))
        return self.own(x) + self.neighbours(total / degree.clamp(min=1)[:, None])


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = MeanOfNeighbours(WIDTH, WIDTH), MeanOfNeighbours(WIDTH, CLASSES)

    def forward(self, x, source, target):
        return self.second(self.first(x, source, target).relu(), source, target)


def communities():
    """Edges join nodes of one class, whose features are too noisy to classify a node alone."""
    labels, source = torch.arange(NODES) % CLASSES, torch.randint(NODES, (EDGES,))
    target = (source + CLASSES * torch.randint(NODES, (EDGES,))) % NODES
    x = torch.randn(CLASSES, WIDTH)[labels] + 3 * torch.randn(NODES, WIDTH)
    return (x, source, target), labels


def losses(model, graph, labels):
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(STEPS):
        optimiser.zero_grad()
        (loss := F.cross_entropy(model(*graph), labels)).backward()
        optimiser.step()
        yield loss.item()


def main() -> None:
    torch.manual_seed(0)
    model, (graph, labels) = Network(), communities()
    compiled = torch.compile(copy.deepcopy(model), backend=backend)
    ours, eager = (list(losses(each, graph, labels)) for each in (compiled, model))
    for step in (0, STEPS // 2, STEPS - 1):
        print(f"Step {step + 1:2}: loss {ours[step]:.5f} compiled, {eager[step]:.5f} eager")
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=0)
    print(backend_report())


if __name__ == "__main__":
    main()
