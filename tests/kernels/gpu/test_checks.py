"""A kernel raises for the index that the reference raises for."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tvm

from regraft.kernels import Settings, gpu
from tests.kernels.cases import FAULTY, VALID, assert_same_bits
from tests.kernels.gpu.harness import RUNNERS, TINY, Batch, Trial


def copies_base(case):
    return getattr(case.operation, "copies_base", False)


HARMLESS = ("set_padding", "set_skipping", "set_window", "take_symbolic_empty")
CASES = FAULTY | {name: VALID[name] for name in HARMLESS}
CASES |= {f"{name}_in_place": case for name, case in CASES.items() if copies_base(case)}


class Checked(Trial):
    def kernel(self, target):
        """With many blocks."""
        device = replace(gpu.device_of(target), limits=replace(TINY, threads=2))
        settings = Settings("error", deterministic=True, in_place=self.in_place)
        return gpu.build_for(self.case.operation, device, settings)


@cache
def batch(runner: str) -> Batch:
    trials = {name: Checked(case, in_place="in_place" in name) for name, case in CASES.items()}
    return Batch(runner, trials)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("runner", RUNNERS)
def test_the_error_is_the_references_and_nothing_is_written(runner, name):
    case, kernels = CASES[name], batch(runner)
    if name.removesuffix("_in_place") in HARMLESS:
        assert_same_bits(kernels.run(name, case), case.expected("error"))
        return
    with pytest.raises(IndexError) as expected:
        case.expected("error")
    tensors = [tvm.runtime.tensor(each, kernels.device) for each in case.arrays]
    result = tvm.runtime.tensor(np.zeros_like(case.expected("drop")), kernels.device)
    with pytest.raises(IndexError) as raised:
        kernels.call(name, *tensors, *case.sizes, *([] if "in_place" in name else [result]))
    assert str(raised.value) == str(expected.value)
    for tensor, array in zip(tensors, case.arrays, strict=True):
        assert_same_bits(tensor.numpy(), array)
