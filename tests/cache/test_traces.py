"""The back end skips AOTAutograd for a graph that it has traced before, and only for that."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import regraft
from regraft.cache import store
from regraft.runtime.dynamo import backend, tracing
from tests.cache.test_cache import opaque

X = torch.randn(4, 4)


@pytest.fixture(autouse=True)
def traces(tmp_path, monkeypatch):
    """Has an item for each time that AOTAutograd has run."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(store.SWITCH)
    done, trace = [], tracing.aot_autograd
    monkeypatch.setattr(tracing, "aot_autograd", lambda **how: done.append(1) or trace(**how))
    return done


def compiled_anew(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def test_a_kept_trace_gives_the_same_results_and_report(traces):
    def step(x, cache, at):
        cache[at] = x.t()[1:2] * torch.tensor([1.0, 2, 3, 4])
        x.index_select(0, at)
        return torch.linalg.det(cache), (cache + 1).t()

    reports, at = [], torch.tensor([2])
    for _ in range(2):
        traces.clear()
        ours, theirs, compiled = torch.eye(4), torch.eye(4), compiled_anew(step)
        assert_close(compiled(X, ours, at), step(X, theirs, at), check_stride=True)
        assert_close(ours, theirs)
        assert ours._version > 0
        reports.append(str(regraft.backend_report()))
    assert not traces and reports[0] == reports[1] and "test_traces.py" in reports[1]


def test_a_kept_trace_still_raises_for_an_unused_read(traces):
    def unused(x, at):
        x.index_select(0, at)
        return x + 1

    for _ in range(2):
        traces.clear()
        with pytest.raises(IndexError):
            compiled_anew(unused)(X, torch.tensor([4]))
    assert not traces


@torch.no_grad()
def test_a_trace_serves_other_weights_frozen_or_not(traces):
    for freezing in (False, True):
        layer = torch.nn.Linear(4, 4)
        compiled = compiled_anew(lambda x, f=layer: f(x), options={"freezing": freezing})
        assert_close(compiled(X), before := layer(X))
        layer.bias.data += 1
        assert_close(compiled(X), before if freezing else before + 1)
    assert len(traces) == 1


def test_whatever_differs_between_two_calls_is_traced_again(traces):
    def scaled(x, k):
        return (x * k).reshape(-1)

    calls = [(X, 0.0), (X, -0.0), (X, 0), (X.t(), 0), (X.long(), 0), (X[:2], 0), (X[2:], 0)]
    for x, k in calls:
        assert_close(1 / compiled_anew(scaled)(x, k), 1 / scaled(x, k))
    assert len(traces) == len(calls)


def test_a_result_that_is_a_view_of_an_input_stays_one(traces):
    for _ in range(2):
        view, _ = compiled_anew(lambda x: (x.t(), x + 1))(x := X.clone())
        assert view._base is x
    assert len(traces) == 2


@pytest.mark.parametrize(
    ("function", "x", "options"),
    [
        (lambda x: opaque(x, x), X, {}),
        (lambda x: x[1:] * 2, X, {"dynamic": True}),
        (lambda x: x * 2, X.clone().requires_grad_(), {}),
        (lambda x: x.sum() * torch.tensor([1.5] * 256), X, {}),
        (lambda x: torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y * 2, (x,)), X, {}),
    ],
    ids=["custom operator", "symbolic size", "gradients", "large constant", "branch"],
)
def test_other_graphs_are_traced_every_time(traces, function, x, options):
    for _ in range(2):
        traces.clear()
        assert_close(compiled_anew(function, **options)(x), function(x))
    assert traces


def test_a_function_that_has_replaced_pytorchs_is_traced_every_time(monkeypatch):
    for scale in (2, 3):
        replacement = functools.wraps(F.silu)(lambda x, scale=scale: x * scale)
        monkeypatch.setattr(F, "silu", torch.compiler.allow_in_graph(replacement))
        assert_close(compiled_anew(lambda x: F.silu(x))(X), X * scale)
