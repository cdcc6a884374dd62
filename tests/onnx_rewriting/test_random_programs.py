"""The random programs that ONNX can express, before and after under ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest

from regraft.frontends.errors import ModelError
from tests.fuzz.generator import for_each_program
from tests.fuzz.oracle import evaluate, has_same_bits
from tests.fuzz.translation import to_relax
from tests.onnx_rewriting.exporter import Inexpressible, to_onnx
from tests.onnx_rewriting.support import SCATTERS, rewritten, runner

GATHERS = ["GatherND", "GatherElements"]
OPTIONS = [
    {"opset": 24},
    {"avoid": ["ScatterND", "GatherND"]},
    {"avoid": SCATTERS},
    {"avoid": GATHERS, "distinct": True},
]


def _arrays(result):
    is_tuple = isinstance(result, tuple)
    return [x for part in result for x in _arrays(part)] if is_tuple else [np.asarray(result)]


def exported(program):
    """The model, and the calls on which ONNX Runtime agrees with NumPy about it."""
    try:
        model = to_onnx(to_relax(program), opset=18)
    except Inexpressible:
        return None, []
    calls = []
    for call in evaluate(program):
        inputs = [call.names[each.name] for each in model.graph.input]
        try:
            onnx.checker.check_model(model, full_check=True)
            outputs = runner(model)(*inputs)
        except Exception:  # It lacks kernels for many types, and refuses some empty tensors.
            continue
        if all(map(has_same_bits, outputs, _arrays(call.names["result"]))):
            calls.append(inputs)
    return model, calls


def check(program, options):
    """Whether the program could be checked, and was changed."""
    model, calls = exported(program)
    if not calls:
        return False
    try:
        rewritten(model, *calls, **options)
    except ModelError as error:
        # Nothing else can write to places that depend on data.
        assert options == {"avoid": SCATTERS} and "computed from data" in str(error)
    return rewritten(model, *calls) != model


@pytest.mark.parametrize("count", [16, pytest.param(1000, marks=pytest.mark.slow)])
def test_random_programs_keep_their_values(count):
    programs, changed = [], 0
    for_each_program(programs.append, count, seed="onnx", paths=["simplify"])
    for program, options in zip(programs, itertools.cycle(OPTIONS)):
        try:
            changed += check(program, options)
        except Exception as error:
            error.add_note(f"With {options}, on:\n{program}")
            raise
    assert changed >= count // 5
