"""The cases that the onnx package generates for its operators."""

import functools
import importlib
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as generated
from onnx.reference import ReferenceEvaluator

import regraft
from tests.frontends.samples import assert_close, compiled, in_onnxruntime

INDEXED = "gather gatherelements gathernd scatter scatterelements scatternd tensorscatter"
MANUAL = Path(__file__).parents[2] / "docs" / "formats.md"
SHARES = 16


def cases_of(modules):
    first = len(generated._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        for name in modules.split():
            importlib.import_module(f"{generated.__name__}.{name}")
    return [case for case in generated._NodeTestCases[first:] if "expanded" not in case.name]


def arrays_of(items):
    is_proto = onnx.TensorProto.__instancecheck__
    return [onnx.numpy_helper.to_array(x) if is_proto(x) else np.asarray(x) for x in items]


@pytest.mark.parametrize("case", cases_of(INDEXED), ids=lambda case: case.name)
def test_indexed_operator(case):
    inputs, outputs = map(arrays_of, case.data_sets[0])
    assert_close(compiled(regraft.from_onnx(case.model))(*inputs), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float16", "float16_expanded"])
def test_a_long_log_cum_sum_exp_is_not_unrolled(every_case, name):
    [case] = (each for each in every_case if each.name == f"test_logcumsumexp_{name}")
    assert regraft.from_onnx(case.model)["main"].script().count("call_tir") == 1


@pytest.fixture(scope="module")
def every_case():
    with warnings.catch_warnings(action="ignore"):
        return sorted(generated.collect_testcases(None), key=lambda case: case.name)


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_every_case_is_right_or_refused_as_documented(every_case, share):
    cases, faults, right = every_case[share::SHARES], {}, 0
    for case in cases:
        try:
            right += is_imported_and_right(case)
        except Exception as error:
            faults[case.name] = error
    print(f"{right} of {len(cases)} are right, and {len(faults)} are at fault")
    assert not faults
    assert right > 0.8 * len(cases)


def is_imported_and_right(case):
    """The suite gives axes and weights as inputs. If that is refused, they become constants."""
    inputs, outputs = case.data_sets[0]
    for kept in (len(inputs), 1, 0):
        try:
            mod = regraft.from_onnx(with_constants(case.model, inputs, kept))
            break
        except regraft.ModelError as error:
            refusal = error
    else:
        assert_is_clear_and_documented(refusal, case.model)
        return False
    got = flattened(compiled(mod)(*arrays_of(inputs[:kept])))
    expected = arrays_of(flattened(outputs))
    tolerances = max(case.rtol, *map(rounding_of, expected)), max(case.atol, 1e-5)
    try:
        assert_close(got, expected, *tolerances)
    except AssertionError:
        if "expanded" not in case.name:
            raise
        # The expected values are the operator's. Its expansion rounds at each step, as onnx shows.
        feeds = {
            info.name: x for info, x in zip(case.model.graph.input, arrays_of(inputs), strict=True)
        }
        assert_close(got, ReferenceEvaluator(case.model).run(None, feeds), *tolerances)
    return True


def flattened(items):
    """A sequence stands for its tensors."""
    return [x for item in items for x in (item if isinstance(item, list) else [item])]


def rounding_of(array):
    """Two units in the last place of a half, since the expected values are rounded at each step."""
    return {"bfloat16": 2**-6, "float16": 2**-9}.get(array.dtype.name, 0)


def with_constants(model, inputs, kept):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for info, item in list(zip(model.graph.input, inputs, strict=True))[kept:]:
        if info.type.HasField("tensor_type"):
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(*arrays_of([item]), info.name)
            )
    return model


def assert_is_clear_and_documented(refusal, model):
    """The cause is the importer's own, not one that leaked from a library."""
    cause = refusal
    while cause.__cause__ is not None:
        cause = cause.__cause__
    assert isinstance(cause, regraft.ModelError), refusal
    section = MANUAL.read_text().partition("### What ONNX's own tests")[2].partition("\n## ")[0]
    listed = re.findall(r"`([^`]+)`", section)
    assert any(re.search(rf"\b{re.escape(each)}\b", str(refusal)) for each in listed), refusal


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_where_onnx_runtime_refuses_an_integer_so_does_regraft(every_case, share):
    """ONNX defines an empty image and a reflection of any width, which ONNX Runtime lacks."""
    defined = re.compile("expanded|resize|affine_grid|reflect")
    cases = [case for case in every_case if not defined.search(case.name)][share::SHARES]
    assert not [fault for case in cases for fault in values_for_errors(case)]


def values_for_errors(case):
    """Spoils one element of each tensor of integers, and lists the errors that are missed."""
    inputs = case.data_sets[0][0]
    places = [at for at, x in enumerate(inputs) if getattr(x, "dtype", None) in ("int32", "int64")]
    try:
        places and in_onnxruntime(case.model, *inputs)
        ours = places and compiled(regraft.from_onnx(case.model))
    except Exception:  # One of the two does not support the case.
        return
    for at, value in (
        (at, value) for at in places for value in (-1, 0, -50, 50) if inputs[at].size
    ):
        spoilt = list(map(np.array, inputs))
        spoilt[at].flat[-1] = value
        if raises(functools.partial(in_onnxruntime, case.model), spoilt) and not raises(
            ours, spoilt
        ):
            yield f"{case.name}: {value} in input {at}"


def raises(function, inputs):
    try:
        function(*inputs)
    except Exception:
        return True
    return False
