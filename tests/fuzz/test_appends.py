"""Random chains of appending calls, against NumPy.

A program appends to one or two caches, perhaps through a window, and reads them before and after.
Its caller passes back what it got, a part of that, a reordered copy, or an array of its own.
"""

import random

import numpy as np
import pytest
import torch

import regraft
from tests.frontends.programs import Function

UPDATES = [
    lambda past, new, axis: torch.cat([past, new], axis),
    lambda past, new, axis: torch.cat([past, new * 2, -new], axis),
    lambda past, new, axis: torch.cat([torch.cat([past, new], axis), new + 1], axis),
    lambda past, new, axis: torch.cat([past, new + past.sum(axis, keepdim=True)], axis),
    lambda past, new, axis: cut(torch.cat([past, new], axis), axis, slice(-6, None)),
    lambda past, new, axis: torch.cat([cut(past, axis, slice(1, None)), new], axis),
    lambda past, new, axis: torch.cat([cut(past, axis, slice(None, -1)), new], axis),
]
READS = [
    lambda past, present, axis: present.sum(axis),
    lambda past, present, axis: present.flip(axis) * 3,
    lambda past, present, axis: past.sum(axis) - present.sum(axis),
    lambda past, present, axis: past * 2,
    lambda past, present, axis: present,
]


def cut(x, axis, part):
    return x[(slice(None),) * axis + (part,)]


def program(rng, axis):
    parts = [(rng.choice(UPDATES), rng.choice(READS)) for _ in range(rng.choice([1, 1, 2]))]

    def function(new, *pasts):
        presents = [update(x, new, axis) for x, (update, _) in zip(pasts, parts, strict=True)]
        both = zip(pasts, presents, parts, strict=True)
        return *presents, *(read(past, present, axis) for past, present, (_, read) in both)

    return function, len(parts)


def passed_back(rng, present, axis):
    length = present.shape[axis]
    return rng.choice(
        [
            *[present] * 6,
            cut(present, axis, slice(rng.randint(0, length))),
            cut(present, axis, slice(rng.randint(0, length), None)),
            cut(present, axis, slice(None, None, 2)),
            np.flip(present, rng.randrange(present.ndim)),
            present.copy(),
        ]
    )


def check(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = [rng.choice([2, 3, 17]) for _ in range(rng.randint(1, 4))]
    axis, dtype = rng.randrange(len(shape)), rng.choice(["float32", "float64", "int64"])

    def made(length):
        return numbers.integers(-1, 2, [*shape[:axis], length, *shape[axis + 1 :]]).astype(dtype)

    function, count = program(rng, axis)
    example = tuple(torch.tensor(made(n)) for n in [4, 9, 11][: 1 + count])
    shapes = (({axis: torch.export.Dim.DYNAMIC},) * len(example),)
    exported = torch.export.export(Function(function), example, dynamic_shapes=shapes)
    step = regraft.Model(exported, donate=range(1, 1 + count))
    pasts, in_place = [made(8)] * count, 0
    for _ in range(25):
        # Export assumes that a window cuts something off, and that a slice leaves something.
        pasts = [x if x.shape[axis] >= 6 and abs(x).max() < 1000 else made(7) for x in pasts]
        new = made(rng.choice([1, 1, 1, 2, 9, int(any(x.shape[axis] == 6 for x in pasts))]))
        expected = function(*(torch.tensor(x.copy()) for x in (new, *pasts)))
        results = step(new, *pasts)
        for got, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(got, wanted.numpy(), strict=True)
        in_place += sum(map(np.shares_memory, pasts, results))
        pasts = [passed_back(rng, present, axis) for present in results[:count]]
    return in_place


@pytest.mark.filterwarnings("ignore:.*writes nothing in place")
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.slow)])
def test_chains_of_appending_calls(seeds):
    assert sum(map(check, seeds)) > 2 * len(seeds)
