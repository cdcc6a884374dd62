"""Sorts and groupings on a GPU."""

from functools import cache

import pytest

from tests import needs
from tests.kernels.cases import assert_same_bits
from tests.kernels.gpu.harness import REAL, RUNNERS, TINY, Batch, Trial
from tests.kernels.ordering_cases import ORDERINGS, TYPED, of_any_size

CASES = ORDERINGS | TYPED


@cache
def catalogue(runner: str) -> Batch:
    return Batch(runner, {name: Trial(case, TINY) for name, case in CASES.items()})


@pytest.mark.parametrize("name", CASES)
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


@pytest.mark.slow
@pytest.mark.parametrize("runner", RUNNERS)
def test_one_kernel_selects_from_any_size(runner):
    cases = list(of_any_size(False, "float32"))
    batch = Batch(runner, {"select": Trial(cases[0], TINY)})
    for case in cases:
        assert_same_bits(batch.run("select", case), case.expected())
