"""Sorts and groupings on a GPU."""

from functools import cache

import pytest

from tests import needs
from tests.kernels.gpu.harness import REAL, TINY, Batch, Trial
from tests.kernels.ordering_cases import ORDERINGS


@cache
def catalogue(runner: str) -> Batch:
    return Batch(runner, {name: Trial(case, TINY) for name, case in ORDERINGS.items()})


@pytest.mark.parametrize("name", ORDERINGS)
@pytest.mark.parametrize(
    "runner",
    [
        pytest.param("opencl", marks=[needs.OPENCL, pytest.mark.slow]),
        pytest.param("emulated", marks=[needs.CXX, pytest.mark.slow]),
        *REAL,
    ],
)
def test_catalogue(runner, name):
    catalogue(runner).check(name)
