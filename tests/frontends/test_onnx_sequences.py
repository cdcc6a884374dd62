"""ONNX's sequences of tensors against ONNX Runtime."""

import pytest

import regraft
from tests.frontends.samples import check, onnx_model, slow
from tests.support import floats


def edited(call, position):
    return f"""(float[3] x, float[1] z) => (float[?] y, int64 count) <int64 at = {{{position}}}> {{
        parts = SplitToSequence(x)
        new = {call}
        count = SequenceLength(new)
        y = ConcatFromSequence<axis = 0>(new)
    }}"""


@pytest.mark.parametrize("position", [-1, slow(-3), slow(0), slow(3)])
def test_an_insertion_goes_before_its_position(position):
    check(edited("SequenceInsert(parts, z, at)", position), (floats(3), floats(1, seed=1)))


@pytest.mark.parametrize(
    "call",
    ["SequenceErase(parts, at)", slow("SequenceErase(parts)"), slow("SequenceInsert(parts, z)")],
)
def test_other_edits(call):
    check(edited(call, -2), (floats(3), floats(1, seed=1)))


@pytest.mark.parametrize(
    ("call", "position"),
    [
        ("SequenceInsert(parts, z, at)", -4),
        ("SequenceInsert(parts, z, at)", 4),
        ("SequenceErase(parts, at)", 3),
        ("SequenceAt(parts, at)", -4),
    ],
)
def test_a_position_outside_the_sequence_is_refused(call, position):
    with pytest.raises(regraft.ModelError, match=f"a sequence of 3 has no position {position}"):
        regraft.from_onnx(onnx_model(edited(call, position)))


def last_part(length, split):
    return f"""(float[{length}] x) => (float[?] y) <{split}, int64 last = {{-1}}> {{
        parts = SplitToSequence(x, split)
        y = SequenceAt(parts, last)
    }}"""


@pytest.mark.parametrize("split", ["int64 split = {6}", slow("int64[2] split = {3, 7}")])
def test_the_last_part_of_a_split_has_what_is_left(split):
    check(last_part(10, split), (floats(10),))


@pytest.mark.parametrize(
    ("length", "split", "reason"),
    [
        ("n", "int64 split = {6}", "number of parts is known only when"),
        (10, "int64 split = {0}", "length of a part is 0"),
        (10, "int64[2] split = {3, 6}", "check on its sizes fails"),
        (10, "int64[1] split = {5}", "check on its sizes fails"),
    ],
)
def test_a_split_that_cannot_be_made(length, split, reason):
    with pytest.raises(regraft.ModelError, match=reason):
        regraft.from_onnx(onnx_model(last_part(length, split)))
