"""Where the rules on dense operators, and the search for attention, have to stop."""

import math

import pytest
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft.matcher.search import graphs_of
from regraft.rewrites.journal import recording
from regraft.rewrites.masked_keys import attentions_in
from tests.support import const, emit, floats, module, stated

N = tirx.Var("n", "int64")
KEYS = 128
VAGUE = relax.TensorType(ndim=2, dtype="float32")


def number(value, dtype="float32"):
    return const(value, dtype)


def fired(body, **types):
    with recording() as journal:
        regraft.Lower("cpu", dense=True)(module(body, **types))
    return journal.fired


TABLE = number(floats(4))


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (lambda x, y: R.exp(TABLE), 1),
        (lambda x, y: R.concat([TABLE, y]), 0),
        (lambda x, y: R.sum(R.broadcast_to(number([1]), (N,))), 0),
        (lambda x, y: R.take(TABLE, const([3, 0, 4]), 0), 0),
    ],
    ids=["constants", "an input among them", "a symbolic size", "a bad index"],
)
def test_what_is_folded(body, count):
    assert fired(body, x=(N,), y=(1,))["fold_constants"] == count


@pytest.mark.parametrize(("rows", "count"), [(5, 1), (N, 0)])
def test_a_read_is_not_moved_out_of_a_loop_that_may_be_empty(rows, count):
    def body(x, y, i):
        return R.exp(R.broadcast_to(R.take(x, i, 0), y.ty.shape))

    assert fired(body, x=(9,), y=(rows, 64), i=((64,), "int64"))["compute_once"] == count


def test_a_reshape_needs_no_kernel():
    assert not fired(lambda x: R.reshape(x, (24,)), x=(4, 6))["lift_dense"]


def hidden(scores, seen, fill=-math.inf):
    return R.where(seen, scores, number(fill))


def attentions(weights, mask=(KEYS, KEYS), values=(KEYS, 8)):
    def body(q, k, v, seen, bias):
        return R.matmul(weights(emit(R.matmul(q, k)), seen, bias), v)

    seen = ((KEYS, KEYS), "bool")
    mod = module(body, q=(KEYS, 8), k=(8, KEYS), v=values, seen=seen, bias=mask)
    [(_, graph)] = graphs_of(mod)
    return list(attentions_in(graph))


softmax = R.nn.softmax
ZERO = number(0)

NOT_SKIPPED = {
    "another axis": lambda s, seen, _: softmax(hidden(s, seen), 0),
    "weights that are not zero there": lambda s, seen, _: R.exp(softmax(hidden(s, seen))),
    "a fill that shows": lambda s, seen, _: softmax(hidden(s, seen, -5)),
    "a mask that is scaled away": lambda s, seen, bias: softmax(hidden(s, seen) * bias),
    "a mask that is not scaled alone": lambda s, seen, _: softmax(R.abs(hidden(s, seen))),
    "scores that are added to scores": lambda s, seen, _: softmax(hidden(s, seen) + s),
    "scores that are doubled": lambda s, seen, _: softmax((x := emit(hidden(s, seen))) + x),
    "scores that pass through float16": lambda s, seen, _: softmax(
        R.astype(R.astype(hidden(s, seen), "float16"), "float32")
    ),
    "keys that are regrouped": lambda s, seen, _: R.reshape(
        softmax(R.reshape(hidden(s, seen), (KEYS // 2, 2 * KEYS))), (KEYS, KEYS)
    ),
}


def test_masked_attention_is_found():
    assert attentions(lambda s, seen, _: softmax(hidden(s, seen)))
    assert attentions(lambda s, seen, bias: R.where(seen, ZERO, softmax(s + bias)))


@pytest.mark.parametrize("name", NOT_SKIPPED)
def test_its_keys_are_not_skipped(name):
    assert not attentions(NOT_SKIPPED[name])


def test_weights_that_are_regrouped_or_repeated_are_not_narrowed():
    def regrouped(s, seen, _):
        return R.reshape(softmax(hidden(s, seen)), (2 * KEYS, KEYS // 2))

    def repeated(s, seen, _):
        return R.where(R.stack([seen, seen]), ZERO, softmax(hidden(s, seen)))

    assert not attentions(regrouped, values=(KEYS // 2, 8))
    assert not attentions(repeated)


def test_sizes_that_are_not_known_stop_the_search():
    def stated_sum(s, seen, bias):
        return softmax(stated(hidden(s, seen) + bias, s.ty))

    def stated_view(s, seen, bias):
        return stated(R.astype(softmax(s + bias), "float32"), s.ty)

    for weights in (stated_sum, stated_view, lambda s, _, bias: softmax(s + bias)):
        assert not attentions(weights, mask=VAGUE)
