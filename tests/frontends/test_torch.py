"""The torch.export importer against eager PyTorch."""

import importlib.util
import re

import numpy as np
import pytest
import torch
from torch.nn import functional

import regraft
from tests.frontends.programs import Function, check, exported
from tests.frontends.samples import assert_close, compiled
from tests.support import floats, ints

X, ROWS, AT = floats(4, 3), floats(5, 3), ints(3, 0, 3, 1, 0)
EACH = ints(*[3, 0, 1] * 2, *[0, 0, 2] * 3).reshape(5, 3)


def test_reads():
    def reads(x, at, each):
        return (
            x[:, -1],
            x[at - 4, None, 1:],
            x.view(2, 2, 3)[:, at // 2, at % 3],
            x.index_select(0, at),
            x.gather(0, each),
            torch.take_along_dim(x, each[:, :1], 0),
            (at - 2) // 3 + (at - 2) % -3,
        )

    check(reads, (X, AT, EACH))


def test_writes():
    def writes(x, at, rows, each):
        return (
            x.index_put((at,), rows, accumulate=True),
            x.put(at, rows[:, 0], accumulate=True),
            x[0, 0].index_reduce(0, at[1:2], rows[0, 0], "amax"),
            x.index_copy(0, at[:2], rows[:2]),
            x.index_add(0, at, rows, alpha=2),
            x.index_fill(1, at[3:], -1.5),
            x.scatter(0, each[:1], rows),
            x.scatter(0, each, 2.0),
            x.scatter_add(0, each, rows),
            x.select_scatter(rows[0], 0, -1),
            x.slice_scatter(rows[:2], 0, -4, None, 2),
        )

    check(writes, (X, AT, ROWS, EACH))


@pytest.mark.parametrize("reduction", ["sum", "prod", "mean", "amax", "amin"])
def test_scatter_reduce(reduction):
    def both(x, each, rows):
        return [x.scatter_reduce(0, each, rows, reduction, include_self=i) for i in (True, False)]

    check(both, (X, EACH, ROWS))


def test_writes_under_a_mask_have_static_shapes():
    def writes(x, limit, source):
        filled, rows = x.clone(), x.clone()
        filled[x > limit] = 0.5
        rows[x[:, 0] > limit] = source[0]
        return filled, rows, x.masked_scatter(x > limit, source)

    mod = check(writes, *((X, np.float32(limit)[...], ROWS) for limit in (0, -9, 9)))
    assert "match_cast" not in mod.script()


def test_shapes_that_depend_on_the_data():
    check(lambda x: (x.clamp(min=0).nonzero(), x[x[:, 0] > 0]), (X,), (-abs(X),))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode):
    def bags(table, at, offsets):
        return functional.embedding_bag(at, table, offsets, mode=mode, padding_idx=1)

    check(bags, (X, AT, ints(0, 2, 2)))


def test_symbolic_sizes():
    def function(x, at):
        return torch.cat([x[at, 1:], x[-1:, :-1]]) * x.shape[0]

    check(function, (X, AT), (floats(7, 5), ints(6, -7)), dynamic=True)


def test_guards_that_join_conditions():
    def function(cache, at, k):
        return cache.clone().index_copy_(2, at, k)

    check(function, (floats(1, 2, 6, 3), ints(4, 1), floats(1, 2, 2, 3)), dynamic=True)


def test_a_write_in_place_of_rows_whose_width_has_another_name():
    check(lambda x, at, rows: (x * 2).index_add(0, at, rows), (X, AT, ROWS), dynamic=True)


def test_a_branch_on_a_size_is_guarded():
    def function(x):
        return x + 1 if x.shape[0] > x.shape[1] else x - 1

    mod = check(function, (X,), (floats(9, 2),), dynamic=True)
    with pytest.raises(RuntimeError, match="mismatch"):
        compiled(mod)(floats(2, 9))


@pytest.mark.parametrize("strict", [False, True])
def test_guards_on_inputs_of_any_name_and_on_fractions(strict):
    class Branching(torch.nn.Module):
        def forward(self, input, other):
            return -input if input.shape[0] % 2 and other.shape[0] / 2 > 2 else input

    inputs, shapes = (torch.zeros(3), torch.zeros(5)), [{0: torch.export.Dim.AUTO}] * 2
    program = torch.export.export(Branching(), inputs, dynamic_shapes=shapes, strict=strict)
    function = compiled(regraft.from_torch(program))
    assert_close(function(floats(5), floats(6)), [-floats(5)])
    for first, second in (4, 6), (5, 4):
        with pytest.raises(RuntimeError, match="mismatch"):
            function(floats(first), floats(second))


def test_a_branch_on_an_integer_is_guarded():
    model, shapes = Function(lambda x, n: x + n if n > 3 else x), [(None, torch.export.Dim.AUTO)]
    program = torch.export.export(model, (torch.zeros(2), 4), dynamic_shapes=shapes)
    function = compiled(regraft.from_torch(program))
    assert_close(function(floats(2), np.array(5)), [floats(2) + 5])
    with pytest.raises(RuntimeError, match="the model needs"):
        function(floats(2), np.array(3))


def test_reductions_of_a_selection_that_turns_out_empty():
    def function(x):
        chosen = x[x > 0]
        return chosen.prod(), chosen[None] @ chosen[:, None], chosen.long().cumsum(0) + x.shape[0]

    check(function, (ROWS[:, 0],), (-abs(X[0]),), dynamic=True)


def test_coordinates_along_symbolic_axes():
    check(torch.nonzero, (X > 0,), (floats(0, 2) > 0,), dynamic=True)


def test_a_named_size_beside_operators_that_are_fused():
    check(lambda at: torch.bincount(at, minlength=3), (AT,), (ints(0, 0),), dynamic=True)


def test_a_strided_write_needs_no_cast_beyond_the_guard():
    def function(x, values):
        x = x.clone()
        x[1::2] = values
        return x

    mod = check(function, (floats(8), floats(4)), (floats(11), floats(5)), dynamic=True)
    assert not re.search(r"match_cast\(\w+, R.Tensor", mod.script())
    with pytest.raises(RuntimeError, match="mismatch"):
        compiled(mod)(floats(8), floats(3))


def test_a_write_through_strides():
    check(lambda x: x.t().clone().fill_diagonal_(7), (floats(3, 3),))


def test_a_nan_survives_what_holds_only_for_numbers():
    def function(x):
        return x != x, x != 0, (x >= x).int(), x.half().isfinite(), x * 0, x[0] / 0

    check(function, (np.array([np.nan, np.inf, 0, 2], "float32"),))


def test_fixed_sizes():
    mod = regraft.from_torch(exported(lambda x: x.t(), X, dynamic=True), sizes={"inputs_0": (5, 2)})
    assert [int(size) for size in mod["main"].ret_ty.shape] == [2, 5]


def test_a_slice_at_a_position_read_from_a_tensor():
    def function(x, start):
        at = start.item()
        torch._check(at >= 0)
        torch._check(at <= 2)
        return x.narrow(0, at, 2)

    check(function, (X, ints(1)), (X, ints(2)))


def test_branches():
    check(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (abs(X),), (-abs(X),))


def test_extremes_of_values_that_are_not_finite():
    x = np.array([[-np.inf] * 3, [1, np.nan, np.inf], [np.inf] * 3, [2, 7, 7]], "float32")
    check(lambda x: (*x.max(1), *x.min(1), (x > 9).int().argmax(1)), (x,))


def test_layers():
    def layers(x, weight, mean):
        y = functional.batch_norm(functional.conv2d(x, weight), mean, mean.abs())
        y = functional.instance_norm(functional.interpolate(y, scale_factor=1.5))
        return (
            functional.max_pool2d(functional.group_norm(y, 3), 2),
            functional.max_pool2d(y[0], 3, 2, 1, ceil_mode=True),
            functional.max_pool3d(y[None], 2, dilation=(1, 2, 2)),
        )

    check(layers, (floats(1, 2, 5, 5), floats(3, 2, 2, 2), floats(3)))


def test_attention_can_be_viewed_as_it_was_when_exported():
    def merged(x):
        heads = x.view(2, 5, 3, 4).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(heads, heads, heads)
        return attended.transpose(1, 2).reshape(2, 5, 12).view(10, 12)

    check(merged, [floats(2, 5, 12)])


def test_a_constant_can_be_resized():
    """TVM computes it while compiling, with the architecture's baseline instructions."""
    table, x = torch.randn(1, 64, 64, 64), torch.ones(1)

    def resized(x):
        return x + 1, functional.interpolate(table, scale_factor=2, mode="bilinear")

    torch.testing.assert_close(regraft.Model(exported(resized, x.numpy()))(x), resized(x))


def test_unique():
    def function(at):
        return torch.unique(at), *torch.unique(at, return_inverse=True, return_counts=True)

    check(function, (AT,), (ints(2, 2, 2, 2, 2),))


def test_grouped_matmul():
    def function(x, weights, ends):
        return functional.grouped_mm(x.bfloat16(), weights.bfloat16(), offs=ends).float()

    x, weights = floats(5, 8).round(), floats(3, 8, 8).round()
    check(function, (x, weights, ints(2, 2, 5, dtype="int32")))


def test_unsupported_operators_are_named_together():
    program = exported(lambda x: torch.fft.fft(x).real + torch.lgamma(x), X)
    with pytest.raises(regraft.ModelError, match=r"operators: aten._fft_r2c.*aten.lgamma"):
        regraft.from_torch(program)


def test_without_pytorch(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(regraft.ModelError, match=r'pip install "regraft\[torch\]"'):
        regraft.from_torch(None)
