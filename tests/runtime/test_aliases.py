"""Arguments that share memory, and what autograd learns of a write."""

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op

import regraft
from tests.runtime.models import Cache, exported, read_only, shifted
from tests.support import module


def bump(a, b):
    a += 10
    return a * b


@pytest.fixture(scope="module")
def model():
    return regraft.Model(exported(bump, torch.ones(4), torch.ones(4)))


SHARING = {
    "the same strided view": lambda x: (x[::2], x[::2]),
    "only the mutated one is copied": lambda x: (x[::2], x[:4]),
    "only the other is copied": lambda x: (x[:4], x[::2]),
    "reversed": lambda x: (x[:4], np.asarray(x)[6:2:-1]),
    "read-only": lambda x: (read_only(np.asarray(x)[:4]), x[:4]),
    "broadcast": lambda x: (x[:4], np.broadcast_to(np.asarray(x)[2:3], 4)),
    "lazily negated": lambda x: (x[:4], torch._neg_view(torch.as_tensor(x))[:4]),
    "a TVM view": lambda x: (x[::2], tvm_ffi.from_dlpack(x)._create_view((4,), None, 8)),
}


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("views", SHARING.values(), ids=SHARING)
def test_overlap_with_a_mutated_input_is_refused_though_one_is_copied(model, views, kind):
    x = kind(np.arange(8, dtype="float32"))
    with pytest.raises(ValueError, match=r"`a`,? is (mutated|donated), and shares memory"):
        model(*views(x))
    assert x.tolist() == list(range(8))


def test_views_that_interleave_are_apart(model):
    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    assert torch.equal(model(ours[::2], ours[1::2]), bump(theirs[::2], theirs[1::2]))
    assert torch.equal(ours, theirs)


def test_a_mutated_input_that_overlaps_itself_is_refused():
    model = regraft.Model(exported(bump, torch.ones(2, 3), torch.ones(3)))
    x = torch.arange(8.0)
    for view in (x[:3].expand(2, 3), x.as_strided((2, 3), (2, 1))):
        with pytest.raises(ValueError, match="some of its elements share memory"):
            model(view, torch.ones(3))
    model(x.as_strided((2, 3), (3, 2)), torch.ones(3))
    assert x.tolist() == [10, 1, 12, 13, 14, 15, 6, 17]


@pytest.fixture(scope="module")
def cache():
    return regraft.Model(exported(Cache(), torch.tensor([0]), torch.ones(1, 3)))


def test_a_copied_view_of_the_state_is_refused(cache):
    column = np.from_dlpack(cache.state["rows"])[None, :3, 0]
    with pytest.raises(ValueError, match="`rows` is mutated, and shares memory with `new`"):
        cache(torch.tensor([0]), column)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tvm_view_with_a_byte_offset_is_used_where_it_lies(dtype):
    ones = torch.ones(4, dtype=getattr(torch, dtype))
    model = regraft.Model(exported(bump, ones, ones.clone()))
    whole = tvm.runtime.tensor(np.arange(12).astype(dtype))
    a, b = (whole._create_view((4,), None, at * ones.itemsize) for at in (1, 8))
    assert model(a, b).numpy().tolist() == [88, 108, 130, 154]
    assert whole.numpy().tolist() == [0, 11, 12, 13, 14, *range(5, 12)]


def assert_backward_notices(tensor, write):
    loss = (torch.ones_like(tensor, requires_grad=True) * tensor).sum()
    write()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_learns_of_a_mutation_and_of_nothing_else(model):
    b = torch.ones(4)
    for a in (torch.ones(4), torch.ones(8)[::2], torch.from_numpy(shifted(b.numpy(), 1))):
        assert_backward_notices(a, lambda a=a: model(a, b))
    with pytest.raises(ValueError, match="`a` must be"):
        model(wrong := torch.ones(5), b)
    assert b._version == wrong._version == 0
    with torch.inference_mode():
        assert model(torch.ones(4), b).tolist() == [11] * 4


def test_autograd_learns_of_a_write_into_a_donated_tensor():
    mod = module(op.scatter_elements, x=(4,), at=((1,), "int64"), new=(1,))
    model, x = regraft.Model(mod, donate=["x"]), torch.zeros(4)
    assert_backward_notices(x, lambda: model(x, torch.tensor([1]), torch.ones(1)))


def test_autograd_learns_of_a_write_into_state(cache):
    cache.state["rows"] = rows = torch.zeros(8, 3)
    assert_backward_notices(rows, lambda: cache(torch.tensor([1]), torch.ones(1, 3)))
    assert_backward_notices(rows, cache.reset)


@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_a_large_result_that_is_an_input_or_a_constant_is_copied_by_a_kernel(dtype):
    table = (np.arange(2**19 + 3) % 3).astype(dtype)
    mod = module(lambda x: relax.Tuple([x, relax.const(table)]), x=table)
    finished = regraft.pipeline("cpu")(mod)
    assert "TVMTensorCopyFromTo" not in finished["main"].script()
    model = regraft.Model(mod)
    for result in (*model(table), *model(table)):
        assert (result == table).all()
        result[:] = 0
    assert table.any()
