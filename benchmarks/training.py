"""A training step through the back end, against eager and Inductor: python -m benchmarks.training

A step is the forward pass, the backward pass and the optimiser's update. Each contender's peak
memory is measured in a process of its own.
"""

import argparse
import copy
import ctypes
import multiprocessing
import re
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import GAT, GraphSAGE

from benchmarks import pages, timing
from benchmarks.markdown import duration, table, times
from regraft.runtime import dynamo
from regraft.runtime.memory import release_unused

BACKENDS = {"eager": None, "torch.compile": "inductor", "regraft": dynamo.backend}

Task = tuple[nn.Module, tuple[torch.Tensor, ...]]


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x, edges, labels):
        return F.cross_entropy(self.network(x, edges), labels)


class Recommender(nn.Module):
    """Matrix factorisation with biases. It ranks each user's item above some sampled ones."""

    def __init__(self, users: int, items: int, width: int = 64) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)
        self.biases = nn.Embedding(items, 1)

    def forward(self, users, items):
        scores = (self.users(users)[:, None] * self.items(items)).sum(-1)
        scores = scores + self.biases(items).squeeze(-1)
        return -F.logsigmoid(scores[:, :1] - scores[:, 1:]).mean()


def _on_a_graph(network: nn.Module, scale: float) -> Task:
    nodes = int(20_000 * scale)
    edges, labels = torch.randint(nodes, (2, 15 * nodes)), torch.randint(16, (nodes,))
    return Classifier(network), (torch.randn(nodes, 64), edges, labels)


def _recommender(scale: float) -> Task:
    users, items, batch = (int(count * scale) for count in (50_000, 20_000, 16_384))
    inputs = torch.randint(users, (batch,)), torch.randint(items, (batch, 9))
    return Recommender(users, items), inputs


TASKS: dict[str, Callable[[float], Task]] = {
    "GraphSAGE": lambda scale: _on_a_graph(GraphSAGE(64, 64, 2, 16), scale),
    "GAT": lambda scale: _on_a_graph(GAT(64, 64, 2, 16, heads=4), scale),
    "Recommender": _recommender,
}


class Step:
    def __init__(self, task: Task, contender: str) -> None:
        self.model, self._inputs, backend = copy.deepcopy(task[0]), task[1], BACKENDS[contender]
        self._loss = torch.compile(self.model, backend=backend) if backend else self.model
        self._optimiser = torch.optim.SGD(self.model.parameters(), 0.01)

    def __call__(self) -> None:
        self._optimiser.zero_grad()
        self._loss(*self._inputs).backward()
        self._optimiser.step()


def _task(name: str, scale: float) -> Task:
    torch.manual_seed(0)
    return TASKS[name](scale)


def seconds(name: str, scale: float, rounds: int) -> dict[str, float]:
    torch.compiler.reset()
    task = _task(name, scale)
    steps = {contender: Step(task, contender) for contender in BACKENDS}
    for step in steps.values():
        step()
    models = (steps[contender].model.parameters() for contender in ("regraft", "eager"))
    for ours, expected in zip(*models, strict=True):
        tolerance = 1e-3 * float(expected.grad.abs().max())
        torch.testing.assert_close(ours.grad, expected.grad, rtol=0, atol=tolerance)
    return timing.medians(steps, rounds)


def peak_bytes(name: str, scale: float, contender: str) -> int:
    """What three steps add to the resident memory, once all that compiling left has been freed."""
    step = Step(_task(name, scale), contender)
    step()
    step.model.zero_grad()
    release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _peak()
    for _ in range(3):
        step()
    return _peak() - before


def _peak() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _alone(function: Callable[..., int], *arguments: object) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--names", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the amount of work")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    options, rows, ratios = parser.parse_args(), [], []
    for name in options.names:
        took = seconds(name, options.scale, options.rounds)
        ratios.append(min(took["eager"], took["torch.compile"]) / took["regraft"])
        peaks = [_alone(peak_bytes, name, options.scale, each) for each in ("eager", "regraft")]
        memory = [f"{each / 1e6:,.0f} MB" for each in peaks]
        rows.append([name, *map(duration, took.values()), f"**{times(ratios[-1])}**", *memory])
    results = table(["Step", *BACKENDS, "Speed-up", "Peak, eager", "Peak, regraft"], rows)
    mean = times(statistics.geometric_mean(ratios))
    print(text := f"{results}\n\nThe geometric mean is **{mean}** the better peer.")
    if options.names == list(TASKS) and options.scale == 1:
        pages.rewrite({"training": text}, pages.ROOT / "docs" / "torch-compile.md")


if __name__ == "__main__":
    main()
