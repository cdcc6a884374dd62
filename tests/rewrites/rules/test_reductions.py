"""Reductions that are shared out among threads, or stored for the rows that share them."""

import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.relax import op as R

import regraft
from regraft.rewrites.journal import recording
from tests.dense.support import agrees, kernels_of
from tests.kernels.cpu.harness import fenced_machine
from tests.support import assert_same, floats, module

N, M = tirx.Var("n", "int64"), tirx.Var("m", "int64")


def fired(rule, mod):
    with recording() as journal:
        regraft.Lower("cpu", dense=True)(mod)
    return journal.fired[rule]


SPLIT = {
    "whole": (R.sum, lambda x: x.sum(), (301, 1001)),
    "extreme": (R.min, lambda x: x.min(), (2**18,)),
    "columns": (lambda x: R.mean(x, 0), lambda x: x.mean(0), (5001, 37)),
    "channels": (lambda x: R.sum(x, [0, 2]), lambda x: x.sum((0, 2)), (2, 3, 70_001)),
    "position": (R.argmax, lambda x: x.argmax(), (301, 1001)),
    "positions": (lambda x: R.argmin(x, 1), lambda x: x.argmin(1), (2, 70_001)),
    "softmax": (R.nn.softmax, lambda x: x.softmax(-1), (2**20 + 5,)),
    "nested": (
        lambda x: R.sum(R.square(x - R.max(x))),
        lambda x: (x - x.max()).square().sum(),
        (200_001,),
    ),
}


@pytest.mark.parametrize("name", SPLIT)
def test_a_long_reduction_to_few_results_is_split(name):
    body, meaning, shape = SPLIT[name]
    mod = agrees(body, meaning, x=floats(*shape) + 1)
    assert fired("split_reduction", mod)
    assert any("threads take" in strategy for _, strategy in kernels_of(mod))


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (R.sum, (1000,)),
        (lambda x: R.sum(x, 1), (1000, 4096)),
        (lambda x: R.sum(x, 1), (N, 4096)),
        (lambda x: R.sum(R.astype(x, "int64")), (N,)),
        (lambda x: R.sum(R.ones_like(x)), (N,)),
    ],
    ids=["short", "many results", "symbolic results", "a count", "equal terms"],
)
def test_it_is_left_whole(body, x):
    assert not fired("split_reduction", module(body, x=x))


def test_a_symbolic_length_is_split_and_may_be_short():
    mod = module(R.sum, x=(N,))
    assert fired("split_reduction", mod) == 1
    main = fenced_machine(regraft.compile(mod))
    for length in (0, 1, 4095, 4096, 100_003):
        x = np.arange(length, dtype="float32") % 7
        assert_same(main(tvm.runtime.tensor(x)).numpy(), np.asarray(x.sum()))


@pytest.mark.parametrize("special", [9.0, np.nan])
@pytest.mark.parametrize("places", [(7, 150_000), (200_002, 200_000), (199_999, 200_001)])
def test_of_several_extremes_in_different_parts_the_first_is_found(special, places):
    x = np.zeros(200_003, "float32")
    x[list(places)] = special
    assert regraft.Model(module(R.argmax, x=(N,)))(x) == min(places)


def test_the_sum_does_not_depend_on_the_threads():
    x = floats(10**6)
    sums = {float(regraft.Model(module(R.sum, x=x), threads=count)(x)) for count in (1, 2, 3)}
    assert len(sums) == 1


@pytest.mark.parametrize("types", [None, {"x": (2, N, M)}])
def test_a_softmax_down_columns_computes_each_total_once(types):
    mod = agrees(lambda x: R.nn.softmax(x, 1), lambda x: x.softmax(1), types, x=floats(2, 33, 99))
    assert fired("store_shared_reduction", mod) == 2


def test_a_softmax_along_rows_keeps_its_totals():
    assert not fired("store_shared_reduction", module(R.nn.softmax, x=(300, 1000)))


def test_a_long_sum_of_checked_reads_is_split():
    mod = module(lambda x, i: R.sum(R.take(x, i, 0)), x=(99,), i=((2**20,), "int64"))
    assert fired("split_reduction", mod)
