"""Loops over segments, as `embedding_bag` is exported, against ONNX Runtime."""

import io

import numpy as np
import onnx
import pytest
import torch

import regraft
from tests.frontends.samples import check, onnx_model, slow
from tests.support import floats, ints

pytestmark = pytest.mark.filterwarnings("ignore")


def exported_bag(dynamo, inputs, **options):
    bag, tensors = torch.nn.EmbeddingBag(9, 20, **options).eval(), tuple(map(torch.tensor, inputs))
    names = ["ids", "offsets", "weights"][: len(inputs)]
    if dynamo:
        sizes = [{0: torch.export.Dim.AUTO}] * len(inputs)
        return torch.onnx.export(bag, tensors, dynamic_shapes=sizes, verbose=False).model_proto
    file, axes = io.BytesIO(), {name: {0: f"{name}_count"} for name in names}
    torch.onnx.export(bag, tensors, file, dynamo=False, input_names=names, dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


def bags(count, *offsets):
    return np.arange(count) * 5 % 9, ints(*offsets), floats(count)


def reads_the_table_by_segment(model):
    operations = regraft.explain(regraft.from_onnx(model)).operations
    return any("lift_take" in x.rules for x in operations if "segments into rows of 20" in x.kernel)


# The last two have offsets that ONNX's Slice clamps, and that go back.
CALLS = bags(40, 0, 0, 7, 8, 30), bags(3, 0, 3), bags(0, 0, 0), bags(9, 1, 50, 4), bags(9, -4, -1)


@pytest.mark.parametrize(
    ("dynamo", "mode", "has_last"),
    [
        (False, "sum", False),
        (False, "max", True),
        (True, "mean", True),
        *(slow(False, "mean", last) for last in (False, True)),
        *(slow(True, mode, last) for mode in ("sum", "max") for last in (False, True)),
        slow(True, "mean", False),
    ],
)
def test_a_symbolic_number_of_bags(dynamo, mode, has_last):
    calls = [each if mode == "sum" else each[:2] for each in CALLS]
    model = exported_bag(dynamo, calls[0], mode=mode, include_last_offset=has_last)
    assert check(model, *calls).count("cls.reduce_slices") == 1
    assert reads_the_table_by_segment(model)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_padding(mode):
    calls = [each[:2] for each in (*CALLS[:3], bags(9, 0, 6, 7))]
    check(exported_bag(True, calls[0], mode=mode, padding_idx=3), *calls)


@pytest.mark.slow
def test_padding_in_a_table_of_symbolic_width():
    class Bags(torch.nn.Module):
        def forward(self, ids, offsets, table):
            return torch.nn.functional.embedding_bag(ids, table, offsets, padding_idx=3)

    calls = [(*CALLS[0][:2], floats(9, width)) for width in (20, 3)]
    sizes = [{axis: torch.export.Dim.AUTO} for axis in (0, 0, 1)]
    example = tuple(map(torch.tensor, calls[0]))
    program = torch.onnx.export(Bags(), example, dynamic_shapes=sizes, verbose=False)
    check(program.model_proto, *calls)


@pytest.mark.parametrize("dynamo", [False, slow(True)])
def test_bags_of_one_length(dynamo):
    calls = [(np.arange(count * 5).reshape(count, 5) % 9,) for count in (3, 1, 8)]
    check(exported_bag(dynamo, calls[0], mode="mean"), *calls)


def loop_of(body, shape="float[bags, 2]"):
    return f"""
    (float[n, 2] x, int64[bags] starts) => ({shape} out)
    <bool yes = {{1}}, int64 one = {{1}}, int64[1] first = {{0}}, float two = {{2}}> {{
        count = Size(starts)
        length = Shape<end = 1>(x)
        out = Loop(count, yes) <body = g (int64 i, bool going) => (bool on, float[] item) {{
            on = Identity(going)
            start = Gather(starts, i)
            begin = Unsqueeze(start, first)
            next = Add(i, one)
            has_next = Less(next, count)
            end = If(has_next) <
                then_branch = a () => (int64[1] loaded) {{
                    stop = Gather(starts, next)
                    loaded = Unsqueeze(stop, first)
                }},
                else_branch = b () => (int64[1] last) {{ last = Identity(length) }}
            >
            number = Squeeze(end)
            again = Unsqueeze(number, first)
            rows = Slice(x, begin, again)
            {body}
        }}>
    }}
    """


def test_another_spelling_reads_only_in_the_arm_that_is_taken():
    body = """
        squares = Mul(rows, rows)
        total = ReduceSum<keepdims = 0>(squares, first)
        least = ReduceMin<keepdims = 0>(rows, first)
        item = Min(total, least)
    """
    check(loop_of(body), (floats(9, 2), ints(0, 2, 2, 5)), (floats(4, 2), ints(1)))


@pytest.mark.parametrize(
    "body",
    [
        "item = ReduceSum<keepdims = 0>(rows)",
        "m = ReduceMax(rows, first) d = Sub(rows, m) item = ReduceSum<keepdims = 0>(d, first)",
        "d = Mul(rows, x) item = ReduceSum<keepdims = 0>(d, first)",
    ],
)
def test_a_loop_that_does_more_needs_a_count(body):
    with pytest.raises(regraft.ModelError, match="known only when the model runs"):
        regraft.from_onnx(onnx_model(loop_of(body)))
