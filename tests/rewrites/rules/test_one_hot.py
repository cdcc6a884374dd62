"""Tensors that are zero but for one element in each row are cleared, and then written."""

import numpy as np
import pytest
import torch

import regraft
from regraft.rewrites.journal import recording


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def fills(function, *inputs):
    """Whether the rule fires. The result has to have eager's bits either way."""
    mod = regraft.from_torch(torch.export.export(Call(function), inputs))
    with recording() as journal:
        regraft.Lower("cpu", dense=True)(mod)
    assert regraft.Model(mod)(*inputs).numpy().tobytes() == function(*inputs).numpy().tobytes()
    return journal.fired["fill_then_write"] == 1


def is_at(ids, width=300):
    return torch.arange(width) == ids[:, None]


IDS, VALUES = torch.randint(-9, 309, (301,)), torch.randn(301, 300)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda ids: torch.nn.functional.one_hot(ids, 300), [IDS.clamp(0, 299)]),
        (lambda ids: is_at(ids).half(), [IDS]),
        (lambda x: x.diag_embed(), [torch.tensor([np.nan, -0.0, 2.0] * 100)]),
        (lambda ids, x: torch.where(is_at(ids), x[:, :1].abs(), 0.0), [IDS, VALUES]),
    ],
    ids=["one_hot", "some rows have none", "diagonal", "a value for each row"],
)
def test_it_fires(function, inputs):
    assert fills(function, *inputs)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda ids: is_at(ids).float(), [IDS[:9]]),
        (lambda ids: is_at(ids, 8).float(), [IDS.repeat(40)]),
        (lambda ids: torch.where(is_at(ids), 1.0, -0.0), [IDS]),
        (lambda ids, x: torch.where(is_at(ids), x, 0.0), [IDS, VALUES]),
        (lambda ids, x: is_at(ids) * x[:, :1], [IDS, VALUES]),
        (lambda ids: (torch.arange(300) == ids).float(), [IDS.repeat(300, 1).T.contiguous()]),
        (lambda ids, at: is_at(ids[at]).float(), [IDS, torch.arange(301)]),
        (lambda ids, x: (ids[:, None] == x.long()).float(), [IDS, VALUES]),
        (lambda ids: (torch.arange(300) > ids[:, None]).float(), [IDS]),
        (lambda x: torch.where(torch.arange(2**16) == 5, x, 0.0), [torch.ones(1)]),
        (lambda x: is_at(x.long().abs()).float(), [VALUES[:, 0].clone()]),
    ],
    ids=[
        *("small", "short rows", "minus zero", "read in the row", "a product", "many places"),
        *("a checked index", "no counter", "an inequality", "a fixed place", "a computed place"),
    ],
)
def test_it_declines(function, inputs):
    assert not fills(function, *inputs)
