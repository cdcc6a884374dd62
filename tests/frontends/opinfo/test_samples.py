"""Every operator for which PyTorch has samples is right, raises where eager does, or is refused."""

import re

import pytest
import torch

from tests.frontends.opinfo.sweep import OPERATORS, sweep

pytestmark = pytest.mark.slow

# Where eager itself has no single answer. Each is a pattern for the start of a fault.
_UNSETTLED = {
    r"topk, ": "eager leaves the order of equal elements open",
    r"kthvalue, .*dtype=torch.u?int": "so it does here, and samples of integers have some",
    r"unique, nan": "a NaN has no place in eager's order of slices",
    r".*conv\w+, (nan|-?inf) in tensor [01]": "eager's back ends differ in multiplying the padding",
    r".*conv_transpose[23]d, .*bfloat16": "eager rounds each partial sum, and regraft does not",
    r".*conv_transpose.*Output size is too small": "with a larger batch, eager gives no elements",
    r".*multi_margin_loss, nan": "eager skips a NaN that PyTorch's own decomposition keeps",
    r".*(interpolate.bi|upsample_bi).*uint8": "eager's fixed point depends on the CPU",
    r".*grid_sample.*bfloat16": "eager rounds each coordinate, and regraft does not",
}
_TYPES = {
    "usual": (torch.float32, torch.int64),
    "narrow": (torch.bfloat16, torch.uint8, torch.bool),
}
# Eager crashes on some of their offsets.
_UNSAFE = ("_segment_reduce.lengths", "_segment_reduce.offsets")


def unexplained(findings):
    return [x for x in findings.faults if not any(re.match(start, x) for start in _UNSETTLED)]


@pytest.mark.parametrize("types", _TYPES)
@pytest.mark.parametrize("name", OPERATORS)
def test_samples_with_one_element_spoilt(name, types):
    assert not unexplained(sweep(name, _TYPES[types], 2))


@pytest.mark.parametrize("name", [name for name in OPERATORS if name not in _UNSAFE])
def test_samples_with_symbolic_sizes(name):
    """An input without elements is not held to eager's errors, which guard its own kernels."""
    faults = unexplained(sweep(name, [torch.float32], 1, is_symbolic=True))
    assert not [each for each in faults if not re.search(r", 0 for \d+: a value, where", each)]


def test_the_sweep_compares_values_and_errors():
    counts = sweep("index_select", [torch.float32], 2).counts
    assert counts["compiled"] >= 2 and counts["values"] and counts["errors"]
