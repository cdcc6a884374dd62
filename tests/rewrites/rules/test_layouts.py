"""Images that are transposed before they are sampled."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import regraft
from regraft.rewrites.journal import recording
from tests.support import run


class Sample(torch.nn.Module):
    def forward(self, image, grid):
        return F.grid_sample(image, grid, align_corners=False)


@pytest.mark.parametrize(
    ("channels", "points", "fires"),
    [(19, 11, True), (3, 11, False), (19, 3, False)],
    ids=["many channels", "few channels", "few points"],
)
def test_sample_channels_last(channels, points, fires):
    torch.manual_seed(0)
    inputs = torch.randn(2, channels, 9, 7), torch.rand(2, points, points, 2) * 2.4 - 1.2
    mod = regraft.from_torch(torch.export.export(Sample(), inputs))
    with recording() as journal:
        got = run(mod, *(each.numpy() for each in inputs), target="cpu")
    assert journal.fired["sample_channels_last"] == fires
    np.testing.assert_allclose(got, Sample()(*inputs), atol=1e-5)


class Summed(Sample):
    def forward(self, image, grid):
        return super().forward(image, grid).sum(2)


class Nearest(torch.nn.Module):
    def forward(self, image, grid):
        return F.grid_sample(image, grid, "nearest", align_corners=False)


class OfSomeChannels(Sample):
    def forward(self, image, grid):
        return super().forward(image[:, 1:33], grid)


class Blend(torch.nn.Module):
    def forward(self, image, at):
        return image[:, :, at] + image[:, :, at + 1]


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (Summed(), (torch.empty(2, 32, 9, 7), torch.empty(2, 3, 64, 2))),
        (Blend(), (torch.empty(2, 32, 63), torch.zeros(200, dtype=torch.int64))),
        (Sample(), (torch.empty(2, 3, 32, 32), torch.empty(2, 64, 64, 2))),
        (Sample(), (torch.empty(2, 32, 64, 64), torch.empty(2, 8, 8, 2))),
        (Nearest(), (torch.empty(2, 32, 8, 8), torch.empty(2, 64, 64, 2))),
        (OfSomeChannels(), (torch.empty(2, 64, 8, 8), torch.empty(2, 64, 64, 2))),
    ],
    ids=[
        *("in a sum", "indices that may raise", "few channels of a large image"),
        *("few points of a large image", "one read", "a slice of the channels"),
    ],
)
def test_it_declines(model, inputs):
    mod = regraft.from_torch(torch.export.export(model, inputs))
    assert not regraft.explain(mod).rules_fired.get("sample_channels_last")
