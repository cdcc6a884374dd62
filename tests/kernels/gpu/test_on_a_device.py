"""What only a real GPU shows: races among many threads, streams, and PyTorch's tensors on it."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import regraft
from regraft.runtime.dynamo import backend
from tests.frontends.programs import Function
from tests.kernels.gpu.harness import REAL

pytestmark = pytest.mark.skipif(
    not (REAL and torch.cuda.is_available()), reason="needs a GPU, and a PyTorch that can use it"
)
MANY = 2_000_000


def exported(function, *inputs):
    return torch.export.export(Function(function), inputs)


def on_gpu(function, *inputs, **options):
    return regraft.Model(exported(function, *inputs), "gpu", **options)


def cuda(*tensors):
    return [each.cuda() for each in tensors]


def targets(rows, count, is_skewed):
    """Skewed ones name the first row half of the time, as padding does."""
    at = torch.randint(rows, (count,))
    return at * (torch.rand(count) < 0.5) if is_skewed else at


@pytest.mark.parametrize("is_skewed", [False, True])
@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize(
    ("rows", "count", "width"), [(50, 3000, 1024), (10**5, MANY, 1), (999, MANY, 12)]
)
def test_the_last_of_many_writers_wins(rows, count, width, is_in_place, is_skewed):
    def write(x, at, new):
        return x.index_put_((at,), new) if is_in_place else x.index_put((at,), new)

    x, at, new = (
        torch.randn(rows, width),
        targets(rows, count, is_skewed),
        torch.randn(count, width),
    )
    expected = x.numpy().copy()
    expected[at.numpy()] = new.numpy()
    model = on_gpu(write, x.clone(), at, new)
    for _ in range(5):
        np.testing.assert_array_equal(model(*cuda(x, at, new)).cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int8], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "amax", "amin"])
@pytest.mark.parametrize(("rows", "width"), [(8, 1), (5000, 8)])
def test_no_update_is_lost(rows, width, reduction, dtype):
    def reduce(x, at, new):
        return x.scatter_reduce(0, at[:, None].expand_as(new), new, reduction)

    at, most = targets(rows, MANY // width, is_skewed=True), 3 if reduction == "sum" else 120
    x, new = (torch.randint(-most, most, (n, width)).to(dtype) for n in (rows, len(at)))
    assert on_gpu(reduce, x, at, new)(*cuda(x, at, new)).cpu().equal(reduce(x, at, new))


@pytest.mark.parametrize("is_skewed", [False, True])
def test_deterministic_sums_are_numpys(is_skewed):
    x, at = torch.randn(3000, 16), targets(3000, 200_000, is_skewed)
    new, expected = torch.randn(len(at), 16), x.numpy().copy()
    np.add.at(expected, at.numpy(), new.numpy())
    model = on_gpu(lambda x, at, new: x.index_add(0, at, new), x, at, new, deterministic=True)
    np.testing.assert_array_equal(model(*cuda(x, at, new)).cpu(), expected)


@pytest.mark.parametrize("shape", [(1, MANY), (37, 50_021), (70_000, 5), (300, 1500)], ids=str)
def test_long_sorts_and_scans(shape):
    def order(x):
        return x.argsort(dim=1, stable=True), x.topk(3).values, x.cumsum(1), x[x > 900]

    x = torch.randint(1000, shape, dtype=torch.int32)
    for got, expected in zip(on_gpu(order, x)(x.cuda()), order(x), strict=True):
        assert got.cpu().equal(expected)


def test_the_first_of_many_bad_indices_is_named():
    table, at = torch.randn(1000, 4), torch.randint(1000, (MANY,))
    model = on_gpu(lambda table, at: table[at], table, at)
    bad = at.clone()
    bad[MANY // 2 :] = torch.arange(5000, 5000 + MANY // 2)
    for _ in range(3):
        with pytest.raises(IndexError, match="index 5000 is out of bounds"):
            model(*cuda(table, bad))
    assert model(*cuda(table, at)).cpu().equal(table[at])


def test_a_model_that_was_exported_on_the_gpu():
    layers = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 3)).cuda().eval()
    ids = torch.randint(50, (4, 7), device="cuda")
    program = torch.export.export(layers, (ids,))
    torch.testing.assert_close(regraft.Model(program, "gpu")(ids), layers(ids))
    torch.testing.assert_close(regraft.Model(program)(ids.cpu()), layers(ids).cpu())


def test_the_cache_takes_a_model_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("REGRAFT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    ids = torch.randint(5000, (4, 7), device="cuda")
    for _ in range(2):
        layer = torch.nn.Embedding(5000, 64).cuda()
        assert regraft.Model(torch.export.export(layer, (ids,)), "gpu")(ids).equal(layer(ids))


def test_a_slice_is_written_where_it_lies():
    def step(cache, at, new):
        cache[at] = new
        return cache.sum(0)

    whole, at, new = cuda(torch.zeros(9, 5), torch.tensor([6, 1]), torch.ones(2, 5))
    total = on_gpu(step, whole[1:].clone(), at, new)(whole[1:], at, new)
    assert whole.sum(1).tolist() == [0, 0, 5, 0, 0, 0, 0, 5, 0]
    assert total.is_cuda and total.tolist() == [2] * 5


@pytest.mark.parametrize("bounds", ["error", "drop"])
def test_a_call_keeps_its_place_in_pytorchs_stream(bounds):
    table, at = cuda(torch.zeros(10**5, 256), torch.randint(10**5, (10**6,)))
    model = on_gpu(lambda table, at: table[at], table, at, bounds=bounds)
    model(table, at)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1, 2, 3):
            torch.cuda._sleep(10**7)
            assert model(table.fill_(value), at)[-1, -1].item() == value


def test_pytorch_cannot_capture_a_call():
    [x] = cuda(torch.randn(8))
    model = on_gpu(torch.exp, x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capture a"):
        model(x + 1)


def test_a_saved_library_runs(tmp_path):
    table, at = torch.randn(90, 8), torch.randint(90, (700,))
    on_gpu(lambda table, at: table[at].sum(0), table, at).save(tmp_path / "model.so")
    model = regraft.Model(tmp_path / "model.so", allow_code=True)
    np.testing.assert_allclose(model(table.numpy(), at.numpy()), table[at].sum(0), 1e-4, 1e-4)


def test_a_cuda_graph_is_replayed_on_new_inputs():
    def step(x, at, new):
        return (x.exp().index_put((at.abs(),), new + new).cumsum(1) + 1).softmax(1)

    def inputs():
        return torch.randn(40, 4), torch.randint(40, (40,)), torch.randn(40, 4)

    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        executable = regraft.compile(regraft.from_torch(exported(step, *inputs())), "gpu")
    main = relax.VirtualMachine(executable, tvm.cuda())["main"]
    for given in (inputs() for _ in range(4)):
        result = main(*map(tvm.runtime.from_dlpack, cuda(*given)))
        torch.testing.assert_close(torch.from_dlpack(result).cpu(), step(*given))


def test_the_back_end_leaves_a_model_on_the_gpu_to_pytorch():
    table, at = cuda(torch.randn(90, 8), torch.randint(90, (700,)))
    look_up = torch.compile(lambda table, at: table[at] * 2, backend=backend)
    assert look_up(table, at).equal(table[at] * 2)
