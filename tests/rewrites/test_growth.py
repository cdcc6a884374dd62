"""Which results are an input that has grown. Donating it changes no value either way."""

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft.rewrites.appends.buffers import UseBuffers
from regraft.rewrites.appends.callers import AddCallers
from regraft.rewrites.appends.growth import growing_inputs
from regraft.testing import module
from tests import support
from tests.frontends.samples import assert_close, in_onnxruntime, onnx_model
from tests.support import branch, emit, floats, stated

SIGNATURE = """(float[p, 4] past, float[n, 4] new, float[q, 4] other, bool[1] flag)
    => (float[t, w] present)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] end = {1000},
     int64[2] ones = {1, 1}, int64[2] ends = {1000, 1000}, int64[2] both = {0, 1},
     int64[1, 1] row = {1}, float[1, 4] values = {1, 2, 3, 4}, int64[2] folded = {-1, 2}>"""
JOINED = "joined = Concat<axis = 0>(past, new)"


def either(yes, no):
    return f"""present = If(flag) <
        then_branch = yes () => (float[t1, 4] a) {{ a = {yes} }},
        else_branch = no () => (float[t2, w2] b) {{ b = {no} }}>"""


GROWING = {
    "a concatenation": "present = Concat<axis = 0>(past, new)",
    "a window": f"{JOINED} present = Slice(joined, one, end, zero)",
    "a write into it": f"{JOINED} present = ScatterND(joined, row, values)",
    "both arms": either("Concat<axis = 0>(past, new)", "Concat<axis = 0>(past, other)"),
    "one arm": either("Concat<axis = 0>(past, new)", "Neg(new)"),
}
COPYING = {
    "no concatenation": "present = Slice(past, one, end, zero)",
    "onto a computed value": "minus = Neg(past) present = Concat<axis = 0>(minus, new)",
    "a slice with a step": f"{JOINED} present = Slice(joined, zero, end, zero, two)",
    "a slice of another axis": f"{JOINED} present = Slice(joined, one, end, one)",
    "a slice of two axes": f"{JOINED} present = Slice(joined, ones, ends, both)",
    "a reshape": f"{JOINED} present = Reshape(joined, folded)",
    "along two axes": f"{JOINED} present = Concat<axis = 1>(joined, joined)",
    "two sources": either("Concat<axis = 0>(past, new)", "Concat<axis = 0>(other, new)"),
    "an arm with other rows": either("Concat<axis = 0>(past, new)", "Slice(new, one, end, one)"),
    "a number of rows that depends on data": """
        first = Gather<axis = 1>(new, zero) limit = Cos(first) mask = Less(first, limit)
        flat = Squeeze(mask, one) kept = Compress<axis = 0>(new, flat)
        present = Concat<axis = 0>(past, new, kept)""",
}


@pytest.mark.filterwarnings("ignore:.*writes nothing in place")
@pytest.mark.parametrize("name", GROWING | COPYING)
def test_an_input_grows_only_along_one_axis_and_by_a_known_amount(name):
    model = onnx_model(f"{SIGNATURE} {{ {(GROWING | COPYING)[name]} }}")
    assert growing_inputs(regraft.from_onnx(model)) == ["past"] * (name in GROWING)
    step, past = regraft.Model(model, donate=["past"]), floats(5, 4)
    for seed, flag in enumerate([True, False, True]):
        inputs = past, floats(3, 4, seed=seed), floats(2, 4, seed=9), np.array([flag])
        expected, present = in_onnxruntime(model, *inputs), step(*inputs)
        assert_close([present], expected)
        past = present if present.shape[1] == 4 else floats(6, 4)


def joined(past, new):
    return emit(R.concat([past, new]))


def window(past, new):
    return R.strided_slice(joined(past, new), [0], [1], [1000])


def cut_to_the_width(past, new):
    """The slice keeps the shape of the rows, and still is not along the growing axis."""
    return R.strided_slice(joined(past, new), [1], [-4], [4])


def cut_along_both(past, new):
    return R.strided_slice(joined(past, new), [0, 1], [1, 0], [1000, 4])


def stepping_by_a_size(past, new):
    return R.strided_slice(joined(past, new), [0], [0], [1000], [new.ty.shape[0] + 1])


def from_a_tuple(past, new):
    return emit(R.split(joined(past, new), [2]))[1]


def flattened(past, new):
    return R.concat([emit(R.flatten(past)), emit(R.flatten(new))], None)


def with_axes_in_a_variable(past, new):
    call = window(past, new)
    operands = [call.args[0], emit(call.args[1]), *call.args[2:]]
    return stated(relax.Call(call.op, operands, call.attrs), emit(call).ty)


@pytest.mark.parametrize(
    "body",
    [
        *(window, cut_to_the_width, cut_along_both, stepping_by_a_size),
        *(with_axes_in_a_variable, from_a_tuple, flattened),
    ],
)
def test_spellings_that_only_relax_has(body):
    mod = module(body, past=("p", 4), new=("n", 4))
    assert growing_inputs(mod) == ["past"] * (body is window)


def test_a_part_of_unknown_length_is_not_appended():
    mod = module(lambda past, new: joined(past, emit(R.unique(new))), past=("p",), new=("n",))
    assert growing_inputs(mod) == []


@pytest.mark.parametrize(
    ("other", "rows", "grows"),
    [
        (lambda new: relax.Tuple([new, emit(-new)]), (4,), True),
        (lambda new: emit(R.split(new, [1])), (4,), False),
        (lambda new: relax.Tuple([new, emit(R.tile(new, [1, 2]))]), (4,), False),
        (lambda new: relax.Tuple([new, emit(R.unique(new))]), (), False),
    ],
    ids=["the same rows", "an operator's tuple", "other rows", "an unknown length"],
)
def test_the_other_arm_has_to_fit_the_buffer(other, rows, grows):
    def body(past, new, flag):
        appends = branch(lambda: relax.Tuple([new, joined(past, new)]))
        return emit(emit(relax.If(flag, appends, branch(lambda: other(new))))[1])

    past, new = ((tirx.Var(name, "int64"), *rows) for name in "pn")
    mod = support.module(body, False, past=past, new=new, flag=np.array(True))
    assert growing_inputs(mod) == ["past"] * grows


def test_a_module_that_appends_already_has_nothing_to_donate():
    mod = module(joined, past=("p", 4), new=("n", 4))
    assert growing_inputs(mod) == ["past"]
    assert growing_inputs(AddCallers()(UseBuffers(["past"])(mod))) == []
