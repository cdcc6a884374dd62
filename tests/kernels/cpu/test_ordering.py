"""Sorts and groupings on a CPU, between guard pages and on several numbers of threads."""

import pytest

from tests.kernels.cpu.harness import EAGER, compiled
from tests.kernels.ordering_cases import ORDERINGS


@pytest.mark.parametrize("name", ORDERINGS)
@pytest.mark.parametrize(
    "machine", [EAGER, pytest.param(None, marks=pytest.mark.slow)], ids=["eager", "default"]
)
def test_catalogue(name, machine):
    compiled(ORDERINGS[name], machine).check()


def test_a_dropped_key_is_in_no_group():
    compiled(ORDERINGS["bad_key"], bounds="drop").check()
