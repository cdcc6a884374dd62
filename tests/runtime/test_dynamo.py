"""`torch.compile(..., backend="regraft")`, against eager mode."""

import contextlib
import copy
import logging
import tomllib
from importlib import metadata
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from regraft.kernels.cpu.threads import set_openmp
from regraft.runtime.dynamo import assembly, backend, backend_report, threads
from regraft.runtime.dynamo.freezing import FrozenWeightWarning
from tests.runtime.models import Cache, tiny_llama


@pytest.fixture(autouse=True)
def log(caplog):
    torch.compiler.reset()
    with caplog.at_level(logging.DEBUG, "regraft"), torch.no_grad():
        yield caplog
    assert [x.message for x in caplog.get_records("call") if x.levelno > logging.INFO] == []


@pytest.fixture
def models(monkeypatch):
    """Every `Model` that the back end makes."""
    made, make = [], assembly.Model

    def recording(*args, **options):
        made.append(make(*args, **options))
        return made[-1]

    monkeypatch.setattr(assembly, "Model", recording)
    return made


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend=backend, dynamic=dynamic, options=options)


def assert_as_eager(function, fast, make_inputs):
    ours, theirs = make_inputs(), make_inputs()
    assert_close(fast(*ours), function(*theirs), check_stride=True)
    assert_close(ours, theirs)


def test_the_entry_point_leads_to_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["regraft"]
    assert metadata.EntryPoint("regraft", value, "torch_dynamo_backends").load() is backend


def test_inputs_are_mutated_in_place_and_results_alias_as_in_eager(log, models):
    def step(cache, slots, rows, last):
        cache.view(-1, 4)[slots] = rows
        new = rows + 1
        last.copy_(new)
        last[1:] = 5
        return cache, cache[1], new, new.t(), rows.clone()

    def inputs():
        return torch.zeros(2, 3, 4), torch.tensor([4, 0]), torch.ones(2, 4), torch.zeros(4, 2).t()

    fast = compiled(step)
    assert_as_eager(step, fast, inputs)
    cache, _, rows, last = given = inputs()
    whole, row, new, turned, clone = fast(*given)
    assert whole is cache and row.data_ptr() == cache[1].data_ptr()
    assert turned.data_ptr() == new.data_ptr() != last.data_ptr()
    assert clone.data_ptr() != rows.data_ptr()
    [model] = models
    assert [each.in_place for each in model.manifest.outputs if each.replaces] == [1, 1]
    assert len(model.outputs) == 2 and "in PyTorch" not in log.text


@pytest.mark.parametrize("order", [(4, 2, 4), (2, 4)], ids=["apart first", "overlapping first"])
def test_overlapping_inputs(order):
    def bump(x, y):
        x.add_(1)
        return y * 2

    fast = compiled(bump)
    for start in order:

        def inputs(start=start):
            whole = torch.arange(8.0)
            return whole[:4], whole[start : start + 4]

        assert_as_eager(bump, fast, inputs)


def test_buffers_are_mutated_with_dynamic_shapes(models):
    ours, theirs = Cache(), Cache()
    fast = compiled(ours, dynamic=True)
    for count in (2, 5, 4):
        inputs = torch.arange(count), torch.randn(count, 3)
        assert_close(fast(*inputs), theirs(*inputs))
        assert_close(ours.state_dict(), theirs.state_dict())
    assert len(models) == 1


def test_weights_are_not_copied_and_a_change_is_seen(models):
    layer, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    fast = compiled(layer)
    for _ in range(2):
        assert_close(fast(x), layer(x))
        layer.weight.data.mul_(2)
    assert [len(each.inputs) for each in models] == [3]


def test_freezing_makes_constants_of_each_modules_own_weights(models):
    class Scaled(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.register_buffer("scale", torch.rand(3))

        def forward(self, x):
            return super().forward(x) * self.scale

    layers, x = [Scaled(), Scaled()], torch.randn(2, 4)
    fast = [compiled(each, freezing=True) for each in layers]
    for at in (0, 1, 0, 1):
        assert_close(fast[at](x), layers[at](x))
    layers[0].scale.add_(1)
    assert_close(fast[0](x), layers[0](x))
    assert [len(each.inputs) for each in models] == [2, 2]


def test_freezing_works_with_inductors_setting_on_too(models):
    layer, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    with torch._inductor.config.patch(freezing=True):
        assert_close(compiled(layer, freezing=True)(x), layer(x))
    assert [len(each.inputs) for each in models] == [1]


def fused_step(layer):
    for each in layer.parameters():
        each.grad = torch.ones_like(each)
    torch.optim.AdamW(layer.parameters(), 0.5, fused=True).step()


@pytest.mark.parametrize("is_noticed", [False, True])
def test_freezing_sees_no_change_to_a_parameter_until_a_reset(is_noticed):
    class Mixed(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.special.bessel_j0(self.bias)

    layer, x = Mixed(4, 3), torch.randn(2, 4)
    first, fast = copy.deepcopy(layer), compiled(layer, freezing=True)
    fast(x)
    layer.bias.add_(1) if is_noticed else fused_step(layer)
    with pytest.warns(FrozenWeightWarning) if is_noticed else contextlib.nullcontext():
        for rows in (x, x[:1]):  # The second is compiled after the change.
            assert_close(fast(rows), first(rows))
    torch.compiler.reset()
    assert_close(fast(x), layer(x))


def test_overlap_through_two_storages_runs_in_pytorch():
    def bump(x, y):
        x.add_(1)
        return y * 2

    fast = compiled(bump)
    for start in (2, 4, 2, 0):

        def inputs(start=start):
            whole = np.arange(8.0)
            return torch.from_numpy(whole[:4]), torch.from_numpy(whole[start : start + 4])

        assert_as_eager(bump, fast, inputs)


@torch.library.custom_op("regraft_tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


def by_custom_operator(x):
    x[0] = 5
    increment(x[:2, 1:])
    return x * 2


def by_strides(x):
    x[0] = 5
    return x.as_strided((2, 2), (x.stride(0), 1)) + 1


@pytest.mark.parametrize(
    ("function", "view", "dynamic"),
    [
        (by_custom_operator, lambda x: x[:, :3], False),
        (by_custom_operator, lambda x: x[1:, ::2], True),
        (by_custom_operator, lambda x: x.t(), False),
        (by_custom_operator, lambda x: x[1:], False),
        (by_strides, lambda x: x[:, 2:5], False),
    ],
)
def test_pytorch_gets_the_strides_that_it_traced(function, view, dynamic):
    ours, theirs = torch.arange(24.0).view(4, 6), torch.arange(24.0).view(4, 6)
    assert_close(compiled(function, dynamic)(view(ours)), function(view(theirs)))
    assert_close(ours, theirs)


@pytest.mark.parametrize("starts", [(0, 2), (2, 0)])
def test_an_input_may_move_within_its_storage(starts):
    fast = compiled(by_custom_operator)
    for start in starts:
        ours, theirs = torch.arange(24.0).view(4, 6), torch.arange(24.0).view(4, 6)
        window = slice(None), slice(start, start + 3)
        assert_close(fast(ours[window]), by_custom_operator(theirs[window]))
        assert_close(ours, theirs)


@pytest.mark.parametrize("channels", [3, 1])
def test_a_channels_last_result_is_no_view(channels):
    x = torch.randn(2, 4, 5, channels).permute(0, 3, 1, 2)
    y, trainable = compiled(lambda x: x.clone() * 2)(x), torch.ones(5, requires_grad=True)
    assert y.stride() == (x.clone() * 2).stride()
    with torch.enable_grad():
        y += trainable
        y.sum().backward()
    assert trainable.grad.tolist() == [8 * channels] * 5


def test_a_part_without_inputs_under_another_default_type(models):
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_as_eager(make := lambda: (torch.arange(4) / 2,), compiled(make), tuple)
    finally:
        torch.set_default_dtype(torch.float32)
    assert models


def test_a_dropout_that_drops_nothing_returns_its_operand():
    F = torch.nn.functional
    dropouts = [
        *(F.dropout, F.dropout1d, F.alpha_dropout, F.feature_alpha_dropout),
        *(torch.dropout, torch.feature_dropout),
    ]

    def aliased(x):
        results = []
        for at, (dropout, setting) in enumerate(product(dropouts, [(0.1, False), (0.0, True)])):
            h = x - at
            y = dropout(h, *setting)
            y += 1
            results.append(h * y)
        F.dropout(x, 0.5, False).mul_(2)
        return [*results, F.dropout(x.log() * 0, 1.0).isnan()]

    assert_as_eager(aliased, compiled(aliased), lambda: (torch.arange(8.0).view(2, 2, 2),))


def through_a_broadcast(x):
    y = x + 1
    y.expand(3, 4)[1] += 5
    return y


def through_an_unsafe_chunk(x):
    y = x + 1
    y.unsafe_chunk(2)[1].mul_(3)
    return y


@pytest.mark.parametrize("function", [through_a_broadcast, through_an_unsafe_chunk])
def test_a_write_that_tracing_gets_wrong_runs_in_pytorch(function):
    assert_as_eager(function, compiled(function), lambda: (torch.arange(4.0),))


def unused_rows(table, at, marks):
    table.index_select(0, at)
    marks[0] = 2
    return table + 1


def fails_in_pytorch(table, at, marks):
    factor = torch.linalg.cholesky(table - at)
    marks[0] = 2
    return factor


def entropy(table, at, marks):
    return torch.nn.functional.binary_cross_entropy(table * at / 2, table.detach())


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("function", [unused_rows, fails_in_pytorch, entropy])
def test_where_eager_raises_so_do_we_and_no_later_write_is_made(function, trains):
    fast, table = compiled(function), torch.eye(2, requires_grad=trains)
    with torch.enable_grad():
        assert_as_eager(function, fast, lambda: (table, torch.tensor([0]), torch.zeros(3)))
        with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|definite|between 0"):
            fast(table, torch.tensor([5]), marks := torch.zeros(3))
    assert not marks.any()


def test_the_report_gives_each_share_and_each_reason():
    norm, lstm = torch.nn.GroupNorm(2, 4), torch.nn.LSTM(3, 3)

    def mixed(x):
        y = torch.special.bessel_j0(norm(x)) + 1
        return lstm(y)

    assert_as_eager(mixed, compiled(mixed), lambda: (torch.arange(24.0).view(2, 4, 3),))
    [first] = (report := backend_report()).graphs
    [left], line = first.fallbacks, mixed.__code__.co_firstlineno
    why = "regraft does not import this operator"
    assert left == ("aten.special_bessel_j0.default", f"{__file__}:{line + 1}", why)
    assert (first.kind, first.parts, first.compiled) == ("inference", 2, first.operators - 1)
    assert 0.8 < first.share < 1 and str(left) in str(report)
    assert any(x.where == f"{__file__}:{line + 2}" and "RNN" in x.why for x in report.breaks)
    torch.compiler.reset()
    assert str(backend_report()) == "regraft has compiled no graph"


def test_what_cannot_be_imported_runs_in_pytorch_between_the_parts(log, models):
    def mixed(cache, at, x):
        cache[at] = x.sin()
        spectrum = torch.fft.rfft(cache).abs()
        noise = torch.nn.functional.dropout(spectrum + 1, 0.5)
        _, where = torch.nn.functional.max_pool1d(x[None], 2, return_indices=True)
        return noise.t() * x.shape[0], where

    def seeded(function):
        return lambda *inputs: (torch.manual_seed(0), function(*inputs))[1]

    fast = compiled(mixed, dynamic=True)
    for count in (2, 3):
        inputs = torch.zeros(5, 4), torch.arange(count), torch.randn(count, 4)
        assert_as_eager(seeded(mixed), seeded(fast), lambda x=inputs: copy.deepcopy(x))
    assert "_fft_r2c.default (_fft_r2c) runs in PyTorch: regraft does not import" in log.text
    assert len(models) == 3 and models[0].manifest.outputs[-1].in_place


def test_the_old_value_of_a_mutated_input_survives_for_a_later_stage():
    def late(x):
        old = x.clone()
        x.add_(1)
        return torch.special.bessel_j0(x) + old, torch.special.bessel_j0(old)

    assert_as_eager(late, compiled(late), lambda: (torch.arange(4.0),))


def test_a_graph_break_and_an_integer_argument(models):
    def broken(x, count):
        y = x * count
        return y + torch.arange(count).sum() if y.sum() > 0 else y

    fast = compiled(broken, dynamic=True)
    for count in (3, 4):
        assert_as_eager(broken, fast, lambda count=count: (torch.ones(5), count))
    assert len(models) == 2


def test_a_float_argument_that_changes(log):
    def scaled(x, scale):
        return x * scale + 1

    fast = compiled(scaled)
    for scale in (2.0, 3.0, 4.0):
        assert_as_eager(scaled, fast, lambda scale=scale: (torch.ones(5), scale))
    assert "in PyTorch" not in log.text


@pytest.mark.slow
def test_sizes_that_depend_on_data_and_branches(log):
    def picky(x):
        y = torch.cond(x.sum() > 0, torch.special.bessel_j0, torch.neg, (x + 1,))
        return y[x > 0] * 2, x.nonzero()

    fast = torch.compile(picky, backend=backend, fullgraph=True)
    for low in (-2.0, -9.0):
        assert_close(fast(x := torch.arange(low, low + 6).view(2, 3)), picky(x))
    assert "does not import aten.special_bessel_j0.default, in a branch" in log.text


@pytest.mark.slow
def test_channels_last_with_frozen_statistics_in_inference_mode(log, models):
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.MaxPool2d(2)
    net = torch.nn.Sequential(*layers).eval().to(memory_format=torch.channels_last)
    with torch.inference_mode():
        x = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
        assert_close(compiled(net, freezing=True)(x), net(x), check_stride=True)
    assert [[each.shape for each in model.inputs] for model in models] == [
        [(2, 8, 8, 3), (4,), (4,)]
    ]


def test_options():
    x, at = torch.ones(3), torch.tensor([1, 7])
    assert compiled(lambda x, at: x[at], bounds="drop")(x, at).tolist() == [1, 0]
    with pytest.raises(Exception, match="no option freeze; it has assume_finite"):
        compiled(lambda x: x + 1, freeze=True)(x)


def assert_generates_as_eager(model, prompt, **options):
    settings = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(prompt, **settings)
    model.forward = compiled(model.forward, **options)
    for _ in range(2):
        assert model.generate(prompt, **settings).tolist() == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("freezing", [False, True])
def test_generate_with_a_static_cache(log, models, freezing):
    assert_generates_as_eager(tiny_llama(), torch.tensor([[5, 9, 3]]), freezing=freezing)
    assert models and "in PyTorch" not in log.text


@pytest.mark.slow
def test_generate_with_a_pretrained_model(log, models):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode("The capital of France is")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_generates_as_eager(model.eval(), torch.tensor([prompt]))
    assert models and "in PyTorch" not in log.text


@pytest.mark.parametrize(
    ("slow", "what", "why"),
    [
        (lambda x: x.half().double(), "aten._to_copy.default", "plain loops for astype"),
        (torch.erf, "aten.erf.default", "no vector form of erf in float64"),
    ],
)
def test_what_regraft_would_run_slowly_stays_in_pytorch(slow, what, why):
    def function(x):
        return slow(x * 2) + 1

    for size, expected in ((5000, [what]), (9, [])):
        torch.compiler.reset()
        x = torch.randn(size, dtype=torch.float64)
        assert_as_eager(function, compiled(function), lambda x=x: [x])
        [graph] = backend_report().graphs
        assert [each.what for each in graph.fallbacks] == expected
        assert all(why in each.why for each in graph.fallbacks)


@pytest.mark.parametrize(("rows", "has_instructions"), [(32, True), (32, False), (4, True)])
def test_a_large_product_of_bfloat16_goes_to_the_faster(rows, has_instructions, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    x, w = torch.ones(rows, 8, dtype=torch.bfloat16), torch.ones(8, 4096, dtype=torch.bfloat16)
    assert_close(compiled(lambda x, w: x @ w + 1)(x, w), x @ w + 1)
    [graph] = backend_report().graphs
    assert len(graph.fallbacks) == (rows == 32 and has_instructions)


def test_on_pytorchs_threads_results_and_errors_are_those_of_the_pool(monkeypatch):
    requests, table, ids = [], torch.randn(999, 64), torch.randint(999, (9001,))
    monkeypatch.setattr(threads, "set_openmp", lambda x: (requests.append(x), set_openmp(x)))
    borrowing = compiled(lambda table, ids: table[ids].sum(1))
    with monkeypatch.context() as as_if_forked:
        as_if_forked.setattr(threads, "is_forked", lambda: True)
        on_the_pool = borrowing(table, ids)
    assert torch.equal(borrowing(table, ids), on_the_pool)
    ids[-1] = 999
    with pytest.raises(IndexError, match="999"):
        borrowing(table, ids)
    assert [bool(each) for each in requests] == [True, False] * 2
