"""Sorts and groupings on a CPU, between guard pages and on several numbers of threads."""

from dataclasses import replace

import pytest

from tests.kernels.cpu.harness import EAGER, compiled
from tests.kernels.ordering_cases import ORDERINGS, TYPED, of_any_size


@pytest.mark.parametrize("name", ORDERINGS)
def test_catalogue(name):
    compiled(ORDERINGS[name], EAGER).check()


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDERINGS)
def test_catalogue_with_the_usual_thresholds(name):
    compiled(ORDERINGS[name]).check()


def test_a_dropped_key_is_in_no_group():
    compiled(ORDERINGS["bad_key"], bounds="drop").check()


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPED)
def test_every_type(name):
    compiled(TYPED[name], EAGER).check()


@pytest.mark.parametrize(
    ("keeps_all", "dtype"),
    [pytest.param(True, "int64", marks=pytest.mark.slow), (False, "float32"), (False, "bool")],
)
def test_one_kernel_sorts_any_size(keeps_all, dtype):
    cases = list(of_any_size(keeps_all, dtype))
    kernel = compiled(cases[0], EAGER)
    for case in cases:
        replace(kernel, case=case).check()
