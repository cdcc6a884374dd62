"""The graphs that each release leaves behind. At a release, run this and keep the files:

python -m tests.releases.graphs tests/releases/COMMIT
"""

import gzip
import sys
from pathlib import Path

import torch

import regraft
from tests.releases import kernels


class Step(torch.nn.Module):
    """Its kernels hold a wrap, a division, a clamp, a scale and a symbolic size."""

    def forward(self, cache, slots, rows):
        cache = cache.index_put((slots // 4, slots % 4), rows)
        read = cache[0][slots.clamp(0, 3)]
        sums = torch.zeros(8, 3).index_add(0, slots, read * rows[:, :1])
        return cache, sums, cache[slots // 4, slots * 3 % 4]


class Marks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("marks", torch.arange(8.0))

    def forward(self, at):
        self.marks[at] = -1
        return self.marks.sum()


def graphs():
    count = {0: torch.export.Dim("count", max=8)}
    example = torch.zeros(2, 4, 3), torch.tensor([5, 2]), torch.ones(2, 3)
    step = torch.export.export(Step(), example, dynamic_shapes=(None, count, count))
    lowered = regraft.Lower("llvm")(regraft.from_torch(step))
    marks = regraft.from_torch(torch.export.export(Marks(), (torch.tensor([0]),)))
    varied = regraft.from_torch(kernels.program())
    return {
        "lowered": lowered,
        "in_place": regraft.UseInPlace(["cache"])(lowered),
        "imported_state": marks,
        "state": regraft.UseInPlace()(regraft.Lower("llvm")(marks)),
        "indexed_kernels": regraft.Lower("llvm")(varied),
        "kernels": regraft.Lower("llvm", dense=True)(varied),
    }


if __name__ == "__main__":
    for name, mod in graphs().items():
        for suffix in (".json", ".py"):
            regraft.save(mod, path := Path(sys.argv[1], name + suffix))
            Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
            path.unlink()
