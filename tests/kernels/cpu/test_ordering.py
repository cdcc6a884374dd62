"""Sorts and groupings on a CPU, between guard pages and on several numbers of threads."""

from dataclasses import replace

import pytest

from tests.kernels.cpu.harness import EAGER, compiled
from tests.kernels.ordering_cases import ORDERINGS, TYPED, of_any_size


@pytest.mark.parametrize("name", ORDERINGS)
@pytest.mark.parametrize(
    "machine", [EAGER, pytest.param(None, marks=pytest.mark.slow)], ids=["eager", "default"]
)
def test_catalogue(name, machine):
    compiled(ORDERINGS[name], machine).check()


def test_a_dropped_key_is_in_no_group():
    compiled(ORDERINGS["bad_key"], bounds="drop").check()


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPED)
def test_every_type(name):
    compiled(TYPED[name], EAGER).check()


@pytest.mark.parametrize(
    ("keeps_all", "dtype"), [(True, "int64"), (False, "float32"), (False, "bool")]
)
def test_one_kernel_sorts_any_size(keeps_all, dtype):
    cases = list(of_any_size(keeps_all, dtype))
    kernel = compiled(cases[0], EAGER)
    for case in cases:
        replace(kernel, case=case).check()
