"""The buffers that a `Model` keeps, and what it does about threads and memory."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import regraft
from tests.runtime.models import Cache, exported


def cache_model(count):
    return regraft.Model(exported(Cache(), torch.arange(count), torch.ones(count, 3)))


@pytest.fixture(scope="module")
def compiled():
    return cache_model(1)


@pytest.fixture
def decode(compiled):
    compiled.reset()
    return compiled


def call(model, *positions):
    return model(torch.tensor(positions), torch.full((len(positions), 3), positions[0] + 1.0))


def test_buffers_are_kept_in_place_until_a_reset(decode):
    assert [each.name for each in (*decode.inputs, *decode.outputs)] == ["at", "new", "output"]
    rows = decode.state["rows"]
    for _ in range(2):
        eager = Cache()
        for at in (5, 2, 5):
            assert torch.equal(call(decode, at), call(eager, at))
        assert np.array_equal(rows.numpy(), eager.rows) and decode.state["calls"].numpy() == 13
        decode.reset()


def test_prefill_and_decode_share_one_cache(decode):
    prefill = cache_model(3)
    decode.state = prefill.state
    for _ in range(2):
        eager = Cache()
        assert torch.equal(call(prefill, 0, 1, 2), call(eager, 0, 1, 2))
        assert torch.equal(call(decode, 3), call(eager, 3))
        assert torch.equal(call(prefill, 4, 5, 6), call(eager, 4, 5, 6))
        prefill.reset()


def test_a_buffer_can_live_in_the_callers_tensor(decode):
    decode.state["rows"] = mine = torch.ones(8, 3)
    call(decode, 6)
    assert mine[:, 0].tolist() == [1, 1, 1, 1, 1, 1, 7, 1]
    with pytest.raises(KeyError, match="no buffer 'row'; those it mutates are rows, calls"):
        decode.state = {"rows": torch.ones(8, 3), "row": mine}
    with pytest.raises(ValueError, match=r"`rows` must be float32\[8, 3\], not float32\[3, 8\]"):
        decode.state["rows"] = mine.t()
    with pytest.raises(ValueError, match="contiguous"):
        decode.state["rows"] = torch.ones(3, 8).t()
    assert decode.state["rows"].data_ptr() == mine.data_ptr()


def test_calls_from_several_threads_take_turns(decode):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: int(call(decode, 0)[0]), range(400))
        assert sorted(results) == list(range(11, 411))


def resident_megabytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.parametrize("by_mask", [False, True], ids=["by shape", "by data"])
def test_memory_stays_bounded_as_sizes_vary(by_mask):
    """The results add up to 490 MB."""
    table, every = torch.ones(500, 1024), torch.arange(500)
    example, sizes = (every < 9, None) if by_mask else (every, {0: torch.export.Dim("count")})
    model = regraft.Model(exported(lambda x, i: x[i], table, example, dynamic_shapes=(None, sizes)))
    before = resident_megabytes()
    for count in range(500):
        assert len(model(table, every < count if by_mask else every[:count])) == count
    assert resident_megabytes() - before < 60


def test_a_value_that_is_only_checked_is_no_size():
    def checked(x, limit):
        torch._check(limit.item() > 0)
        return x + 1

    x, limit = torch.ones(4), torch.tensor(3)
    model = regraft.Model(exported(checked, x, limit))
    with pytest.raises(RuntimeError):
        model(x, -limit)
    assert not model.manifest.sizes_depend_on_data
    assert regraft.Model(exported(lambda x: x[x > 0].sum(), x)).manifest.sizes_depend_on_data
