"""Where each idiom stops being recognised. The rules' tests show where it is."""

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

from regraft.describing.indexed import Indexed, described
from regraft.describing.indices import MOST_ATOMS, expanded
from regraft.describing.selections import pick_of
from regraft.describing.uniform import is_filled
from regraft.describing.views import is_reshape, is_view, traced, view_of
from regraft.indexing.access import Access, Load, loops_over
from regraft.indexing.integers.algebra import Loop, Symbol, atoms, substitute
from regraft.indexing.operations import Scatter
from regraft.indexing.tensors import describe
from regraft.matcher.search import graphs_of
from tests.support import const, emit, module, stated

n, m = tirx.Var("n", "int64"), tirx.Var("m", "int64")
INDICES = ((4,), "int64")


def result_of(body, **params):
    [(_, graph)] = graphs_of(module(body, **params))
    return graph.result.operands[0]


@pytest.mark.parametrize(
    ("body", "params"),
    [
        (lambda x: R.astype(x, "int64"), {"x": (4,)}),
        (lambda x: R.concat(x), {"x": relax.TupleType([relax.TensorType(*INDICES)] * 2)}),
        (lambda x: R.concat(R.split(x, 2), 1), {"x": ((2, 2), "int64")}),
        (lambda x: R.floor_divide(x, const(0)), {"x": INDICES}),
        (lambda x, y: R.floor_divide(x, R.maximum(y, const(1))), {"x": INDICES, "y": INDICES}),
        (lambda x: R.clip(x, 0, 300), {"x": ((4,), "int8")}),
        (lambda x: R.clip(x, 2.5, 2.5), {"x": INDICES}),
        (lambda x: R.clip(x, 3, 1), {"x": INDICES}),
        (lambda x: R.arange(250, 260, 1, "uint8"), {"x": INDICES}),
        (
            lambda x, y: stated(R.add(x, y), x.ty),
            {"x": ((n,), "int64"), "y": ((m,), "int64")},
        ),
    ],
    ids=[
        *("cast from float", "concat of an opaque tuple", "concat of a split"),
        *("division by zero", "division by data"),
        *("narrow clip", "float bounds", "crossed bounds", "narrow arange", "unproved broadcast"),
    ],
)
def test_an_element_that_is_not_understood_is_loaded(body, params):
    load = Load(result_of(body, **params), 0)
    assert expanded(load) == load


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (lambda x, y: R.minimum(x, const(2, "int32")), ((4,), "int32")),
        (lambda x, y: R.where(x < const(0), x + R.arange(n - 1, n, 1, "int64"), x), INDICES),
    ],
    ids=["narrow minimum", "wrap by what may be negative"],
)
def test_an_element_that_cannot_overflow_is_understood(body, x):
    value = result_of(body, x=x, y=(n,))
    loaded = {
        atom.tensor.name for atom in atoms(expanded(Load(value, 0))) if isinstance(atom, Load)
    }
    assert loaded == {"x"}


def test_expansion_stops_before_an_index_grows_large():
    def body(x, y):
        for _ in range(10):
            x = emit(R.maximum(x + y, R.floor_divide(x, const(3))))
        return x

    assert (
        1 < len(list(atoms(expanded(Load(result_of(body, x=INDICES, y=INDICES), 0))))) <= MOST_ATOMS
    )


def tuple_of(*numbers):
    return relax.Tuple([relax.prim_value(each) for each in numbers])


def slice_with(x, begin, end, strides, ty):
    arguments = [x, tuple_of(*range(x.ty.ndim)), begin, end, strides]
    return stated(relax.Call(R.strided_slice(x, [0], [0], [1]).op, arguments, _ATTRS), ty)


_ATTRS = R.strided_slice(relax.Var("x", relax.TensorType((4,))), [0], [0], [1]).attrs
TWO = relax.TensorType((2,), "float32")
BOUNDS = relax.TupleType([relax.prim_value(0).ty])


@pytest.mark.parametrize(
    ("body", "params"),
    [
        (lambda x, y: R.broadcast_to(x, (m,)), {"x": (n,), "y": (m,)}),
        (lambda x, y: R.strided_slice(x, [0], [0], [4], [n]), {"x": (4,), "y": (n,)}),
        (lambda x: R.strided_slice(x, [0], [2], [9], assume_inbound=True), {"x": (4,)}),
        (lambda x, b: slice_with(x, b, tuple_of(2), tuple_of(1), TWO), {"x": (4,), "b": BOUNDS}),
        (
            lambda x, b: slice_with(x, b, tuple_of(2, 2), tuple_of(1, 1), x.ty),
            {"x": (2, 2), "b": relax.TupleType([*BOUNDS.fields] * 2)},
        ),
        (lambda x: slice_with(x, tuple_of(0.5), tuple_of(2), tuple_of(1), TWO), {"x": (4,)}),
        (lambda x: emit(R.split(x, [3, 1]))[2], {"x": (4,)}),
    ],
    ids=[
        *("unproved broadcast", "symbolic step", "broken promise"),
        *("opaque bounds", "opaque bounds of two axes", "float bounds", "cuts out of order"),
    ],
)
def test_a_view_that_is_not_understood(body, params):
    assert view_of(result_of(body, **params)) is None


@pytest.mark.parametrize(
    ("begin", "end", "is_promised", "start"),
    [(-3, n, False, 0), (-3, n, True, -1), (1, n, True, 1)],
)
def test_only_a_promise_spares_a_slice_its_clamp(begin, end, is_promised, start):
    body = lambda x: R.strided_slice(x, [0], [begin], [end], assume_inbound=is_promised)  # noqa: E731
    offset = view_of(result_of(body, x=(n,))).source.offset
    assert substitute(offset, lambda atom: {Symbol: 2, Loop: 0}.get(type(atom))) == start


def test_a_start_that_is_known_is_clamped_despite_a_promise():
    body = lambda x, y: R.strided_slice(x, [0], [-9], [n], assume_inbound=True)  # noqa: E731
    view = view_of(result_of(body, x=(4,), y=(n,)))
    assert view.source.offset == view.loops[0]


def test_a_view_needs_both_shapes():
    assert not is_view(result_of(R.flatten, x=relax.TensorType(None, "float32", ndim=2)))


def test_a_transpose_is_no_reshape():
    assert not is_reshape(result_of(R.permute_dims, x=(2, 3)))


def test_one_element_is_no_fill():
    assert is_filled(result_of(lambda x: R.broadcast_to(x, (2,)), x=(1,)))
    assert not is_filled(result_of(lambda x: R.reshape(x, (1, 1)), x=(1,)))


def test_a_gather_that_reads_an_index_is_no_view():
    x, i = result_of(lambda x, i: R.take(x, i, 0), x=(4,), i=INDICES).operands
    gather = Indexed(describe.take(x, i, 0).read())
    assert not is_view(gather)
    assert described(gather, Scatter) is None
    assert traced(Access(gather, 0)).tensor is gather


def at(pos, length=5):
    return R.equal(R.arange(0, length, 1), pos)


POSITION = ((1,), "int64")


@pytest.mark.parametrize(
    ("body", "pos"),
    [
        (lambda pos: R.equal(R.arange(0, 5, 1, "float32"), pos), (1,)),
        (lambda pos: at(pos, 4), POSITION),
        (lambda pos: R.equal(R.arange(0, 10, 2), pos), POSITION),
        (lambda pos: R.equal(R.reshape(pos, ()), const(1)), POSITION),
        (lambda pos: R.ewise_fma(pos, const([1] * 5), const([0] * 5)), ((5,), "int64")),
        (lambda pos: R.clip(pos, 1, 0), ((5,), "int64")),
    ],
    ids=["floats", "another length", "every other", "no range", "three operands", "two levels"],
)
def test_a_mask_that_picks_no_position(body, pos):
    assert pick_of(result_of(body, pos=pos), (5,)) is None


def test_a_constant_too_large_for_differences_stays_a_table():
    table = np.array([2**63 - 1, -(2**63)])
    value = result_of(lambda x: R.negative(const(table)), x=(1,)).operands[0]
    load = Load(value, loops_over([2])[0])
    assert expanded(load) == load
