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
