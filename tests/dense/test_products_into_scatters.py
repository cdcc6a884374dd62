"""Products that read their rows by index, and write them by index."""

import numpy as np
import pytest
import torch
import tvm
from tvm import tirx
from tvm.relax import op as R

import regraft
from regraft import ops
from regraft.indexing.fusion import cost
from tests.dense.support import agrees, kernels_of
from tests.support import const, emit, floats, module

WEIGHTS = floats(48, 272)


@pytest.fixture(autouse=True)
def dear_calls(monkeypatch):
    """At these sizes the cost model would rather store the gathered rows."""
    monkeypatch.setattr(cost, "_CALL", 10**5)


def routed(reduction, weights=WEIGHTS):
    def body(y, x, src, dst):
        product = emit(R.matmul(emit(ops.take(x, src, 0)), const(weights, "float32")))
        return ops.setitem(y, dst, emit(R.abs(product)), reduction)

    return body


def meaning(reduction, y, x, src, dst):
    y, rows = y.clone(), (x[src] @ x.new_tensor(WEIGHTS[:, : y.shape[1]])).abs()
    combine = {"update": lambda old, new: new, "add": torch.add, "max": torch.maximum}[reduction]
    for at, row in zip(dst, rows, strict=True):
        y[at] = combine(y[at], row)
    return y


def inputs(count=37, width=272):
    src, dst = np.random.default_rng(count).integers([[0], [-9]], [[20], [9]], (2, count))
    return {"y": floats(9, width), "x": floats(20, 48), "src": src, "dst": dst}


@pytest.mark.parametrize("reduction", ["update", "add", "max"])
@pytest.mark.parametrize("count", [1, 37])
def test_it_is_one_tiled_kernel_that_keeps_the_order_of_duplicates(reduction, count):
    mod = agrees(routed(reduction), lambda *x: meaning(reduction, *x), **inputs(count))
    [(_, strategy)] = kernels_of(mod)
    assert strategy.startswith("copy, then product in tiles")


def test_the_result_does_not_depend_on_the_threads_or_on_donation():
    given = inputs(301)
    mod = module(routed("add"), **given)
    assert any("then product" in x and "threads take" in x for _, x in kernels_of(mod))
    models = [regraft.Model(mod, threads=n, donate=["y"] * (n == 5)) for n in (1, 3, 5)]
    assert len({model(**given | {"y": given["y"].copy()}).tobytes() for model in models}) == 1


def test_a_bad_index_raises_before_anything_is_written():
    given = inputs()
    given["dst"][-1], before = 9, given["y"].copy()
    with pytest.raises(IndexError, match="9"):
        regraft.Model(module(routed("add"), **given), donate=["y"])(**given)
    assert (given["y"] == before).all()


def test_a_symbolic_number_of_rows():
    count = tirx.Var("n", "int64")
    types = dict.fromkeys(["src", "dst"], tvm.relax.TensorType([count], "int64"))
    for length in (1, 14):
        agrees(routed("add"), lambda *x: meaning("add", *x), types, **inputs(length))


def test_narrow_rows_that_may_collide_are_not_tiled():
    body = routed("add", WEIGHTS[:, :32].copy())
    mod = agrees(body, lambda *x: meaning("add", *x), **inputs(301, 32))
    assert not any("then product" in strategy for _, strategy in kernels_of(mod))
