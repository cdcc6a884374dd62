"""The compile cache: a hit gives what a build gives, and every change is a miss."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
import tvm
from onnx import helper, numpy_helper
from torch.export import Dim, export
from torch.testing import assert_close

import regraft
from regraft import ops
from regraft.cache import code, graphs, sources, store
from regraft.matcher import build, capture, op
from regraft.runtime.dynamo import backend
from tests import needs
from tests.support import floats, ints, module

X = torch.randn(3, 128)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(store.SWITCH)
    # Collecting the examples registers a back end, with which no graph is cached.
    built_in = [x for x in regraft.kernels._BACKENDS if x.__module__.startswith("regraft.")]
    monkeypatch.setattr(regraft.kernels, "_BACKENDS", built_in)
    return tmp_path / "regraft" / "compiled"


@pytest.fixture
def work(monkeypatch):
    """The costly steps that have run, by name."""
    done = set()

    def watch(home, name, label):
        original = getattr(home, name)
        monkeypatch.setattr(home, name, lambda *args: done.add(label) or original(*args))

    watch(regraft.formats.loading, "to_module", "import")
    watch(graphs, "_rewrite", "rewrite")
    watch(code, "_built", "code")
    return done


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(128, 1000)
        self.register_buffer("seen", torch.rand(3, 1000))

    def forward(self, x):
        return self.seen.add_(self.linear(x)).relu()


def assert_runs_as(net, **options):
    model = regraft.Model(export(net, (X,)), **options)
    with torch.no_grad():
        assert_close(model(X), (net.seen + net.linear(X)).relu())
    return model


def onnx_product(weights, transposed=False):
    nodes = [helper.make_node("Transpose", ["w"], ["t"])] if transposed else []
    nodes.append(helper.make_node("MatMul", ["x", "t" if transposed else "w"], ["y"]))
    x, y = (helper.make_tensor_value_info(name, 1, ["n", len(weights)]) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(weights, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def take():
    return module(ops.getitem, t=(9, 4), i=((2,), "int64"))


@needs.CXX
def test_a_second_build_repeats_no_work_and_no_weights_are_stored(folder, work, tmp_path):
    net = Net()
    first = assert_runs_as(net)
    assert work == {"import", "rewrite", "code"}
    work.clear()
    second = assert_runs_as(net)
    assert not work and second.manifest == first.manifest
    assert sum(each.stat().st_size for each in folder.iterdir()) < net.linear.weight.nbytes / 4
    assert {each.stat().st_mode & 0o077 for each in (folder, *folder.iterdir())} == {0}

    net.linear.weight.data[-1, -1] += 1
    assert_runs_as(net)
    assert work == {"import", "rewrite"}


@pytest.mark.slow
@needs.CXX
def test_a_model_from_the_cache_can_be_saved(tmp_path, work):
    assert_runs_as(net := Net())
    work.clear()
    model = assert_runs_as(net)
    model.save(tmp_path / "net.so")
    model.reset()
    assert_close(regraft.Model(tmp_path / "net.so")(X), model(X), rtol=0, atol=0)
    assert not work


def test_a_file_is_known_by_its_content(tmp_path, work):
    x, path = floats(2, 64), tmp_path / "model.onnx"
    for seed, is_new in ((0, True), (1, True), (0, False)):
        weights = np.random.default_rng(seed).normal(size=(64, 64)).astype("float32")
        onnx.save(onnx_product(weights), path, save_as_external_data=True, location=f"w{is_new}")
        work.clear()
        np.testing.assert_allclose(regraft.Model(path)(x), x @ weights, 1e-4, 1e-4)
        assert ("import" in work) == is_new
    assert regraft.Model(path, sizes={"n": 2}).inputs[0].shape == (2, 64)


def test_large_constants_that_the_import_computes_are_not_stored(folder, work):
    weights = floats(768, 768)
    for _ in range(2):
        work.clear()
        model = regraft.Model(onnx_product(weights, transposed=True))
        np.testing.assert_allclose(model(weights[:2]), weights[:2] @ weights.T, 1e-3, 1e-3)
    assert "rewrite" not in work
    assert sum(each.stat().st_size for each in folder.iterdir()) < weights.nbytes / 8


def test_options_and_the_target_are_in_the_key():
    table = floats(9, 4)
    with pytest.raises(IndexError):
        regraft.Model(take())(table, ints(0, 9))
    assert not regraft.Model(take(), bounds="drop")(table, ints(0, 9))[1].any()
    assert "mcpu" not in regraft.Model(take(), "llvm").manifest.build.target


def test_another_version_of_regraft_starts_afresh(monkeypatch, work):
    regraft.Model(take())
    work.clear()
    for home in (code, graphs):
        monkeypatch.setattr(home, "toolchain", lambda: "another")
    regraft.Model(take())
    assert work >= {"rewrite", "code"}


def test_a_users_rule_runs_every_time():
    factor = [2.0]

    @regraft.rule(op.exp(capture("x")))
    def scale(x):
        return build.multiply(x, build.const(factor[0], "float32"))

    for factor[0] in (2.0, 3.0):
        model = regraft.Model(module(tvm.relax.op.exp, x=(2,)), rules=scale)
        assert model(np.ones(2, "float32")).tolist() == 2 * factor


def test_a_warning_is_given_every_time():
    for _ in range(2):
        with pytest.warns(UserWarning, match="writes nothing in place"):
            regraft.Model(take(), donate=["t"])


class Pair(torch.nn.Module):
    def __init__(self, function=torch.add, is_tied=False):
        super().__init__()
        self.function = function
        self.register_buffer("a", torch.zeros(4))
        self.register_buffer("b", self.a if is_tied else torch.zeros(4))

    def forward(self, x):
        self.a.add_(1)
        return self.function(x, self.b)


@torch.library.custom_op("regraft_tests::opaque", mutates_args=[])
def opaque(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x + y


opaque.register_fake(torch.add)


def test_whatever_differs_between_two_programs_changes_the_digest():
    x = torch.ones(4, 4)
    programs = [
        export(Pair(), (x,)),
        export(Pair(is_tied=True), (x,)),
        export(Pair(), (x.t(),)),
        export(Pair(), (x.double(),)),
        export(Pair(lambda x, b: (x + b,)), (x,)),
        *(export(Pair(lambda x, b, k=k: x * k + b), (x,)) for k in (0.0, -0.0, 0, 1e-50)),
        *(export(Pair(lambda x, b, k=k: x + torch.tensor([k])), (x,)) for k in (1.0, 2.0)),
        *(
            export(Pair(), (x,), dynamic_shapes=[{0: each}])
            for each in (Dim("n"), Dim("m"), Dim("n", max=9))
        ),
    ]
    assert len({sources.of_model(each).digest for each in programs}) == len(programs)
    assert sources.of_model(export(Pair(), (x,))).digest == sources.of_model(programs[0]).digest
    assert sources.of_model(export(Pair(opaque), (x,))) is None


@pytest.mark.parametrize("damage", ["cut", "flip", "swap"])
def test_a_damaged_entry_is_built_again(folder, work, damage):
    regraft.Model(take())
    contents = {path: path.read_bytes() for path in folder.iterdir()}
    store.Store(folder).write("other", {})
    for path, content in contents.items():
        flipped = content[:-40] + bytes([content[-40] ^ 1]) + content[-39:]
        spoilt = {"cut": content[:99], "flip": flipped, "swap": (folder / "other").read_bytes()}
        path.write_bytes(spoilt[damage])
    for expected in (True, False):
        work.clear()
        table = floats(9, 4)
        assert (regraft.Model(take())(table, ints(8, 0)) == table[[8, 0]]).all()
        assert ("rewrite" in work) == expected


@pytest.mark.parametrize("trouble", ["off", "a file", "shared", "read-only", "no compiler"])
def test_a_cache_that_cannot_be_used_costs_only_a_build(folder, monkeypatch, work, trouble):
    def refuse(**_):
        raise PermissionError("read-only")

    match trouble:
        case "off":
            monkeypatch.setenv(store.SWITCH, "0")
        case "a file":
            folder.parent.touch()
        case "shared":
            folder.mkdir(parents=True), folder.chmod(0o777)
        case "read-only":  # The mode of a folder would not stop root.
            monkeypatch.setattr(store.tempfile, "mkstemp", refuse)
        case "no compiler":
            monkeypatch.setattr(code.cc, "get_cc", lambda: None)
    for _ in range(2):
        work.clear()
        table = floats(9, 4)
        assert (regraft.Model(take())(table, ints(8, 0)) == table[[8, 0]]).all()
    assert "code" in work and ("rewrite" in work) == (trouble != "no compiler")
    assert trouble == "no compiler" or not (folder.is_dir() and any(folder.iterdir()))


def test_the_entries_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 4000)
    own = store.Store.open()
    for age, key in enumerate("abc"):
        own.write(key, {"file": os.urandom(1000)})
        os.utime(own.folder / key, (age, age))
    own.read("a")
    own.write("d", {"file": os.urandom(1000)})
    assert sorted(each.name for each in own.folder.iterdir()) == ["a", "c", "d"]


def test_a_reader_never_sees_half_an_entry(caplog):
    own, entry = store.Store.open(), {"file": os.urandom(200_000)}
    own.write("key", entry)

    def rewrite_and_read(_):
        own.write("key", entry)
        return own.read("key")

    with ThreadPoolExecutor(4) as threads, caplog.at_level(logging.INFO, "regraft"):
        assert all(each == entry for each in threads.map(rewrite_and_read, range(40)))
    assert not caplog.records


@needs.CXX
def test_the_back_end_finds_both_directions_of_a_step(work):
    layer = torch.nn.Linear(128, 2)
    for _ in range(2):
        torch.compiler.reset(), work.clear(), layer.zero_grad()
        torch.compile(layer, backend=backend)(X).sum().backward()
        assert_close(layer.weight.grad, X.sum(0).expand(2, -1))
    assert not work & {"rewrite", "code"}


SCRIPT = """
import logging, torch, regraft
logging.basicConfig(), logging.getLogger("regraft").setLevel(logging.INFO)
torch.manual_seed(0)
net, x = torch.nn.Sequential(torch.nn.Embedding(90, 64), torch.nn.Linear(64, 64)), torch.arange(5)
model = regraft.Model(torch.export.export(net, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}]))
torch.testing.assert_close(model(x), net(x))
"""


@pytest.mark.slow
@needs.CXX
def test_processes_share_the_cache():
    def run(_):
        done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, range(2)))
    assert "Importing" not in (log := run(None)) and log.count("Found the code") >= 1
