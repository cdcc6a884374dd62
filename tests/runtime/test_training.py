"""Gradients through `torch.compile(..., backend="regraft")`, against eager mode."""

import copy
import gc
import re
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from regraft.runtime.dynamo import backend, backend_report

NODES, EDGES, WIDTH = 12, 90, 8


@pytest.fixture(autouse=True)
def _fresh(caplog):
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    assert [x.message for x in caplog.get_records("call") if x.name.startswith("regraft")] == []


class Messages(nn.Module):
    def __init__(self, after=None):
        super().__init__()
        self.linear, self.after = nn.Linear(WIDTH, WIDTH), after or nn.Tanh()

    def forward(self, x, edges):
        h = self.linear(x)
        weights = (h[edges[0]] * h.index_select(0, edges[1])).sum(1, keepdim=True).sigmoid()
        return self.after(torch.zeros_like(h).index_add(0, edges[1], h[edges[0]] * weights))


def graph(nodes=NODES, edges=EDGES):
    return torch.randn(nodes, WIDTH, requires_grad=True), torch.randint(nodes, (2, edges))


def one_step(function, inputs):
    (result := function(*inputs)).float().square().sum().backward()
    return result


def assert_trains_as_eager(model, batches, step=one_step, dynamic=None, **tolerances):
    """Gradients accumulate over the `batches`."""
    outcomes = []
    for is_compiled in (True, False):
        own, given = copy.deepcopy((model, batches))
        function = torch.compile(own, backend=backend, dynamic=dynamic) if is_compiled else own
        torch.manual_seed(1)
        results = [step(function, each) for each in given]
        leaves = [*own.parameters(), *(x for each in given for x in each)]
        outcomes.append((results, [each.grad for each in leaves], own.state_dict()))
    assert_close(*outcomes, **({"rtol": 1e-4, "atol": 1e-4} | tolerances))
    return outcomes[0]


def shares():
    return [(each.kind, each.share) for each in backend_report().graphs]


def test_both_directions_are_compiled_and_repeat_bit_for_bit():
    model, batches = Messages(), [graph(), graph()]
    first = assert_trains_as_eager(model, batches)
    assert shares() == [("forward", 1), ("backward", 1)]
    assert_close(assert_trains_as_eager(model, batches), first, rtol=0, atol=0)


def test_gathered_rows_are_not_saved():
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
        torch.compile(Messages(), backend=backend)(*graph())
    assert sizes and max(sizes) <= 2 * EDGES


@pytest.mark.slow
def test_sizes_may_change():
    assert_trains_as_eager(Messages(), [graph(), graph(7, 31), graph(20, 5)], dynamic=True)
    assert shares() == [("forward", 1), ("backward", 1)]


def backward_twice(function, inputs):
    loss = function(*inputs).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return loss


def with_penalty(function, inputs):
    result = function(*inputs)
    [slope] = torch.autograd.grad(result.square().sum(), inputs[0], create_graph=True)
    (slope.square().mean() + result.sum()).backward()
    return slope


def under_autocast(function, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        result = function(*inputs)
    result.float().sum().backward()
    return result


def test_a_second_backward_and_a_gradient_penalty_with_dropout_and_running_statistics():
    model = Messages(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)))
    for step in (backward_twice, with_penalty):
        assert_trains_as_eager(model, [graph(), graph()], step, rtol=1e-3, atol=1e-3)
    assert all(share > 0.8 for _, share in shares())


@pytest.mark.slow
def test_a_gradient_penalty_of_a_linear_function_is_not_lost():
    """AOTAutograd would return a slope that depends on nothing."""

    class Square(nn.Module):
        def forward(self, x, _):
            return (x + 1).square()

    def step(function, inputs):
        [slope] = torch.autograd.grad(function(*inputs).sum(), inputs[0], create_graph=True)
        (slope.sum() + inputs[0].sum()).backward()
        return slope

    assert_trains_as_eager(Square(), [graph()], step)


@pytest.mark.slow
def test_autocast():
    model = nn.Sequential(nn.Embedding(9, WIDTH), nn.Linear(WIDTH, 4), nn.Tanh())
    assert_trains_as_eager(model, [(torch.randint(9, (5,)),)], under_autocast, atol=0.05)


@pytest.mark.parametrize(
    "table",
    [
        nn.Embedding(9, 4, sparse=True),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                nn.Embedding(9, 4, padding_idx=2),
                nn.Embedding(9, 4, scale_grad_by_freq=True),
                nn.Embedding(9, 4, max_norm=1.0),
                nn.EmbeddingBag(9, 4, mode="mean"),
                nn.EmbeddingBag(9, 4, mode="max"),
                nn.EmbeddingBag(9, 4, mode="sum", sparse=True),
            )
        ),
    ],
    ids=str,
)
def test_embeddings(table):
    model = nn.Sequential(table, nn.Tanh())
    assert_trains_as_eager(model, [(torch.tensor([[2, 8, 2], [0, 2, 5]]),)] * 2)


@pytest.mark.slow
def test_a_convolution_and_a_transformer_layer():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2)
    encoder = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    model = nn.Sequential(*layers, encoder, nn.Linear(4, 1))
    assert_trains_as_eager(model, [(torch.randn(3, 2, 6, 6),)])


@pytest.mark.slow
def test_checkpointing():
    class Checkpointed(Messages):
        def forward(self, *inputs):
            return torch.utils.checkpoint.checkpoint(super().forward, *inputs, use_reentrant=False)

    assert_trains_as_eager(Checkpointed(nn.Dropout(0.5)), [graph()])


def test_a_weight_that_changes_before_backward_is_an_error():
    layer = nn.Linear(3, 3)
    result = torch.compile(layer, backend=backend)(torch.ones(2, 3, requires_grad=True))
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_penalty_reaches_the_layers_before_and_an_unused_graph_is_freed():
    fast, weight = torch.compile(lambda h: h.tanh() * h, backend=backend), torch.randn(3)
    found = []
    for function in (fast, lambda h: h.tanh() * h):
        own = weight.clone().requires_grad_()
        [slope] = torch.autograd.grad(function(own.exp()).sum(), own, create_graph=True)
        found.append(torch.autograd.grad(slope.sum(), own))
    assert_close(*found)

    h = own * 2
    h += torch.compile(lambda h: h + 1, backend=backend)(h)
    storage = weakref.ref(h.untyped_storage())
    del h
    gc.collect()
    assert storage() is None


def test_the_example_learns_as_eager_does(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train.py"), run_name="__main__")
    printed = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\S+) compiled", printed))
    assert last < first / 10 and shares() == [("forward", 1), ("backward", 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["GraphSAGE", "GAT", "GCN", "GIN", "EdgeCNN"], ids=lambda name: name.lower()
)
def test_the_networks_of_torch_geometric(name):
    import torch_geometric.nn

    model = getattr(torch_geometric.nn, name)(WIDTH, WIDTH, 2, 4, dropout=0.2)
    assert_trains_as_eager(model, [graph(), graph(20, 70)], rtol=1e-3, atol=1e-3)
    assert sum(each.compiled for each in backend_report().graphs if each.kind == "backward")


class Frames(nn.Module):
    def forward(self, x):
        return x.exp().unfold(1, 3, 2)


def test_the_gradient_of_a_result_whose_elements_overlap():
    def step(function, inputs):
        result = function(*inputs)
        result.backward(torch.arange(result.numel()).view(result.shape).float())
        return result

    assert_trains_as_eager(Frames(), [(torch.randn(2, 9, requires_grad=True),)], step)
