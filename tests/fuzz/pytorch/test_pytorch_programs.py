from dataclasses import replace

import pytest

from tests import needs
from tests.fuzz.pytorch.checking import check
from tests.fuzz.pytorch.generator import generate

SHARES = {"export": 6, "onnx": 1, "legacy_onnx": 2, "torch.compile": 1, "gradients": 1}


def calls_compared(program, way):
    program = replace(program, settings=replace(program.settings, way=way))
    print(program)  # pytest shows it if the check fails.
    return check(program)


@pytest.mark.parametrize("route", SHARES)
def test_random_pytorch_programs_agree_with_eager(route):
    compared = 0
    for number in range(SHARES[route]):
        program = generate(f"{route} {number}", [route])
        way = program.settings.way
        compared += calls_compared(program, "model" if way in ("library", "opencl") else way)
    assert compared >= SHARES[route]


@needs.CXX
@pytest.mark.parametrize("route", ["export", "legacy_onnx"])
def test_a_reloaded_library_agrees_with_eager(route):
    assert calls_compared(generate(f"{route} 0", [route]), "library")


@needs.OPENCL
def test_a_program_on_opencl_agrees_with_eager():
    programs = (generate(f"opencl {number}", ["export"]) for number in range(100))
    assert calls_compared(next(x for x in programs if x.settings.way == "opencl"), "opencl")
