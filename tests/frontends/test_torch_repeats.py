"""Layers that a model repeats are traced once, and mean what they do in eager."""

import copy

import pytest
import torch
import tvm_ffi

import regraft
from regraft.frontends.torch import decompose

LAYERS = 5


def busy(x, scale=0.5):
    for _ in range(8):
        x = torch.sin(x) * scale
    return x


class Layer(torch.nn.Module):
    def __init__(self, step, number):
        super().__init__()
        self.step, self.number = step, number
        self.register_buffer("held", torch.randn(4, 4))

    def forward(self, x):
        return self.step(self, x)


class Stack(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.layers = torch.nn.Sequential(*(Layer(step, at) for at in range(LAYERS)))

    def forward(self, x):
        return self.layers(x + 1)


def plain(layer, x):
    return busy(x @ layer.held).reshape(x.shape[0], 2, 2).flatten(1)


def writes_through_a_view(layer, x):
    row, y = layer.held[1], busy(x)
    row.add_(y.sum(0))
    return y + layer.held[1]


def writes_through_an_undeclared_view(layer, x):
    turned, y = torch.einsum("ij->ji", layer.held), busy(x)
    turned.add_(y)
    return y + layer.held


def writes_into_one_of_two_results(layer, x):
    y = busy(x)
    row = y[0]
    row.add_(layer.held[0])
    return y


def sees_beyond_a_result(layer, x):
    row = busy(x)[1]
    layer.held.add_(1)
    return row.as_strided((4, 4), (4, 1), 0) + layer.held


def differs_in_a_number(layer, x):
    return busy(x, 0.5 if layer.number < 3 else 0.25)


def differs_in_its_operands(layer, x):
    y = busy(x)
    return (y - x if layer.number < 3 else x - y) * layer.held


@pytest.mark.parametrize(
    "step",
    [
        plain,
        writes_through_a_view,
        writes_through_an_undeclared_view,
        writes_into_one_of_two_results,
        sees_beyond_a_result,
        differs_in_a_number,
        differs_in_its_operands,
    ],
)
def test_results_are_those_of_eager(step):
    eager, x = Stack(step), torch.randn(4, 4)
    model = regraft.Model(torch.export.export(copy.deepcopy(eager), (x,)))
    for _ in range(2):
        torch.testing.assert_close(model(x), eager(x))


@pytest.mark.parametrize("step", [plain, writes_through_a_view])
def test_one_layer_is_traced_and_the_module_is_the_same(step, monkeypatch):
    sizes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(Stack(step), (torch.randn(3, 4),), dynamic_shapes=sizes)
    trace, sines = decompose._traced, []

    def counting(module, examples):
        sines.extend(x for x in module.graph.nodes if x.target is torch.ops.aten.sin.default)
        return trace(module, examples)

    monkeypatch.setattr(decompose, "_traced", counting)
    by_layers = regraft.from_torch(program)
    assert len(sines) <= 2 * 8  # The first layer may also ask for a size.
    monkeypatch.setattr(decompose, "traced_by_layers", lambda *given: trace(*given[:2]))
    assert tvm_ffi.structural_equal(by_layers, regraft.from_torch(program))


def test_an_unused_read_still_checks_its_indices():
    def step(layer, x):
        layer.held[x.long()]
        return busy(x)

    model = regraft.Model(torch.export.export(Stack(step), (torch.zeros(4, 4),)))
    with pytest.raises(IndexError):
        model(torch.full((4, 4), 9.0))
