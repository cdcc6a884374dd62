"""Ragged operators and scans, against PyTorch eager."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import tvm
from torch import randint, randn, tensor
from torch.export import Dim
from torch.utils._pytree import tree_map

import regraft
from regraft.indexing.operations import Gathers
from regraft.kernels.recipe import recipes_in
from tests import needs
from tests.kernels.gpu import pocl
from tests.support import machine, run_stock, to_numpy

TARGETS = ["cpu", pytest.param("opencl", marks=needs.OPENCL)]
NAN, INF = float("nan"), float("inf")


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, inputs, symbolic=False):
    sizes = tuple([Dim.AUTO] * x.ndim for x in inputs)
    return torch.export.export(
        Program(function), inputs, dynamic_shapes=(sizes,) if symbolic else None
    )


def built(program, target):
    if target == "cpu":
        return regraft.Model(program)
    main = machine(pocl.compile(regraft.from_torch(program)))

    def call(*inputs):
        results = to_numpy(main(*(tvm.runtime.tensor(each.numpy()) for each in inputs)))
        return tree_map(torch.from_numpy, results)

    return call


def agrees(model, function, *inputs):
    torch.testing.assert_close(
        model(*inputs), function(*inputs), equal_nan=True, check_device=False
    )


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def bag_inputs(count=40, offsets=(0, 0, 7, 8, 30)):
    return randn(9, 20), randint(9, (count,)), tensor(offsets, dtype=torch.int64), randn(count)


def bags(table, ids, offsets, weights, **options):
    weights = weights if options["mode"] == "sum" else None
    return F.embedding_bag(ids, table, offsets, per_sample_weights=weights, **options)


@pytest.mark.parametrize("target", TARGETS)
def test_bags_in_every_mode(target):
    def every_mode(*inputs):
        last = torch.cat([inputs[2], torch.full([1], inputs[1].shape[0])])
        return [
            bags(
                *inputs[:2],
                offsets,
                None,
                mode=mode,
                padding_idx=padding,
                include_last_offset=offsets is last,
            )
            for mode in ("sum", "mean", "max")
            for padding, offsets in ((None, inputs[2]), (3, last))
        ]

    model = built(exported(every_mode, bag_inputs(), symbolic=True), target)
    agrees(model, every_mode, *bag_inputs())
    agrees(model, every_mode, *bag_inputs(3, (0, 3, 3)))
    agrees(model, every_mode, *bag_inputs(0, (0, 0)))


@pytest.mark.parametrize("target", TARGETS)
def test_bad_offsets_are_named(target):
    model = built(exported(partial(bags, mode="sum"), bag_inputs()), target)
    agrees(model, partial(bags, mode="sum"), *bag_inputs())
    for offsets, blamed in [
        ((0, 9, 7, 8, 30), 9),
        ((0, 1, 2, 3, 41), 41),
        ((0, 1, -5, 3, 4), -5),
        ((2, 3, 4, 5, 6), 2),
    ]:
        with pytest.raises(IndexError, match=f"offset {blamed} is not in range"):
            model(*bag_inputs(offsets=offsets))
    table, ids, offsets, weights = bag_inputs()
    with pytest.raises(IndexError, match="index -1 is out of bounds"):
        model(table, ids.index_fill(0, tensor(5), -1), offsets, weights)


@pytest.mark.parametrize("place", [0, 7, 29, 30, 39])
@pytest.mark.parametrize("bad", [-1, 9, 2**62])
def test_a_bad_index_is_named_inside_a_bag_or_after_the_last(short_bags, place, bad):
    table, ids, offsets, weights = bag_inputs()
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        short_bags(table, ids.index_fill(0, tensor(place), bad), offsets, weights)


@pytest.fixture(scope="module")
def short_bags():
    total = partial(bags, mode="sum", include_last_offset=True)
    return regraft.Model(exported(total, bag_inputs()))


def test_only_a_sum_may_end_before_the_last_index():
    total, mean = (partial(bags, mode=x, include_last_offset=True) for x in ("sum", "mean"))
    agrees(regraft.Model(exported(total, bag_inputs())), total, *bag_inputs())
    with pytest.raises((RuntimeError, ValueError), match=r"before.the.end"):
        regraft.Model(exported(mean, bag_inputs()))(*bag_inputs())


def test_a_maximum_keeps_only_a_nan_that_comes_first():
    inputs = tensor([[NAN], [1.0], [2.0]]), tensor([0, 1, 1, 0, 2]), tensor([0, 2]), randn(5)
    pool = partial(bags, mode="max")
    agrees(regraft.Model(exported(pool, inputs)), pool, *inputs)


def test_a_bag_is_one_loop_over_its_offsets():
    mod = regraft.from_torch(exported(partial(bags, mode="sum"), bag_inputs()))
    kernels = [each.kernel for each in regraft.explain(mod).operations]
    assert len(kernels) == 2 and kernels[1].startswith("segments into rows of 20")


def test_stock_tvm_runs_an_embedded_description():
    def both(*inputs):
        return bags(*inputs, mode="mean").cummax(1).values

    inputs = bag_inputs()
    result = run_stock(regraft.from_torch(exported(both, inputs)), *(x.numpy() for x in inputs))
    torch.testing.assert_close(torch.from_numpy(result), both(*inputs))


@pytest.mark.parametrize("target", TARGETS)
def test_segments_along_any_axis(target):
    def reduce(x, lengths, offsets):
        inner = [
            torch.segment_reduce(x, how, lengths=lengths, axis=1) for how in ("sum", "mean", "max")
        ]
        return *inner, torch.segment_reduce(x, "prod", offsets=offsets, initial=2)

    inputs = randn(2, 6, 3), tensor([[1, 0, 5], [2, 2, 2]]), tensor([1, 1, 2])
    agrees(built(exported(reduce, inputs), target), reduce, *inputs)


@pytest.mark.parametrize("target", TARGETS)
def test_scans_and_positions(target):
    def scans(x):
        along = [
            (*x.cummax(at), *x.cummin(at), x.logcumsumexp(at), x.argmax(at), x.cumsum(at))
            for at in (0, 1)
        ]
        return [*along[0], *along[1], x.argmin()]

    x = randint(-3, 4, (5, 70)).float()
    x[1, 40:42], x[2, :3], x[3, 20], x[3, 50], x[4] = NAN, -INF, INF, INF, -INF
    agrees(built(exported(scans, (x,), symbolic=True), target), scans, x)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(randn(6, 72, 16), requires_grad=False)

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.weights.mT, ends)


def test_rows_times_the_matrices_of_their_groups():
    experts, ends = Experts(), tensor([3, 3, 4, 20, 20, 23], dtype=torch.int32)
    inputs = randn(23, 16), ends
    expected = experts(*inputs)
    program = torch.export.export(experts.bfloat16(), (inputs[0].bfloat16(), ends))
    model = regraft.Model(program)
    torch.testing.assert_close(
        model(inputs[0].bfloat16(), ends).float(), expected, atol=0.2, rtol=0.02
    )
    with pytest.raises(IndexError, match="offset 24 is not in range"):
        model(inputs[0].bfloat16(), ends + 1)


def test_an_extreme_and_its_position_are_one_kernel():
    def extremes(x):
        return *x.max(1), *x.cummin(1)

    x = randint(-3, 4, (40, 70)).float()
    x[1, 40:42] = NAN
    program = exported(extremes, (x,))
    agrees(regraft.Model(program), extremes, x)
    lowered = regraft.Lower("cpu", dense=True)(regraft.from_torch(program))
    assert [type(each.operation) for each in recipes_in(lowered).values()] == [Gathers, Gathers]


def test_explain_says_who_shares_a_grouping():
    def two_layers(x, src, dst):
        for _ in range(2):
            x = torch.zeros_like(x).index_add(0, dst, x[src]).relu()
        return x

    def report(edges):
        inputs = randn(100, 64), randint(100, (edges,)), randint(100, (edges,))
        return regraft.explain(regraft.from_torch(exported(two_layers, inputs)))

    operations = report(5000).operations
    [group] = [each for each in operations if each.kind == "ordering"]
    assert group.shared_by == [each.name for each in operations if "fold(add" in each.notation]
    assert len(group.shared_by) == 2
    assert "group_scatter: grouping the index would cost more" in str(report(10))


@pytest.mark.parametrize(
    ("left", "right", "ends"),
    [
        ((3, 8, 16), (16, 24), [8, 8, 24]),
        ((8, 24), (24, 8), [8, 8, 16]),
        ((3, 8, 16), (3, 16, 8), None),
    ],
)
def test_groups_of_columns_of_the_inner_axis_and_of_whole_matrices(left, right, ends):
    inputs = tuple(randint(-3, 4, shape).bfloat16() for shape in (left, right))
    inputs += (tensor(ends, dtype=torch.int32),) if ends else ()
    agrees(regraft.Model(exported(torch._grouped_mm, inputs, True)), torch._grouped_mm, *inputs)


def test_constant_offsets_are_checked_at_import_unless_they_are_bad():
    def pooled(offsets):
        function = partial(torch.segment_reduce, reduce="sum", offsets=tensor(offsets))
        return function, exported(function, (randn(6, 3),))

    function, program = pooled([0, 2, 2, 6])
    agrees(regraft.Model(program), function, randn(6, 3))
    assert "checked_offsets" not in regraft.from_torch(program).script()
    with pytest.raises(IndexError, match="offset 3 is not in range"):
        regraft.Model(pooled([0, 3, 2, 6])[1])(randn(6, 3))


def typed(weights, x, kinds):
    return torch.bmm(x[:, None], weights[kinds])[:, 0]


def test_a_matrix_that_does_not_exist_is_named_or_gives_zeros():
    function, x, kinds = partial(typed, randn(5, 16, 24)), randn(90, 16), randint(5, (90,))
    program, bad = exported(function, (x, kinds), True), kinds.index_fill(0, tensor(7), 6)
    model = regraft.Model(program)
    for count in (90, 1, 0):
        agrees(model, function, x[:count], kinds[:count])
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        model(x, bad)
    expected = function(x, kinds).index_fill(0, tensor(7), 0)
    torch.testing.assert_close(regraft.Model(program, bounds="drop")(x, bad), expected)
