"""A library's manifest, `regraft info`, and calling a library from `Model`, TVM and C++."""

import gzip
import json
import platform
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from click.testing import CliRunner
from tvm.relax import op

import regraft
from regraft.cli import main
from regraft.kernels.cpu import features
from regraft.runtime.tensors import address_of
from tests import needs
from tests.kernels.ascend.support import audited
from tests.releases.graphs import Step
from tests.runtime.models import Cache, exported, read_only, shifted
from tests.support import assert_same, floats, ints, module, to_numpy

ROOT = Path(__file__).parents[2]
DECODE = ROOT / "examples" / "decode.onnx"
ON_X86 = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux"
)


def info(path, *flags):
    result = CliRunner().invoke(main, ["info", str(path), *flags])
    assert result.exit_code == 0, result.output
    return re.sub(" +", " ", result.output)


def cache_program():
    return exported(Cache(), torch.tensor([0]), torch.ones(1, 3))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Saved after a call, which must not show in it."""
    model, path = regraft.Model(cache_program()), tmp_path_factory.mktemp("so") / "cache.so"
    model(ints(1), floats(1, 3))
    model.save(path)
    return path


@needs.CXX
def test_a_library_holds_its_first_state(library, tmp_path):
    regraft.Model(library).save(tmp_path / "copy.so")
    for path in (library, library, tmp_path / "copy.so"):
        model, eager = regraft.Model(path), Cache()
        for at in (4, 2):
            inputs = {"at": torch.tensor([at]), "new": torch.ones(1, 3)}
            assert torch.equal(model(**inputs), eager(**inputs))


@needs.CXX
def test_tvms_runtime_alone_reads_the_manifest_and_the_state(library):
    machine = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())
    manifest = json.loads(machine["regraft_manifest"]())
    assert manifest == json.loads(info(library, "--json"))
    rows, calls = manifest["state"]
    assert (rows["shape"], rows["dtype"], rows["initial"]) == ([8, 3], "float32", "zeros")
    assert machine[calls["initial"]]().numpy().tolist() == [10]
    assert [each["replaces"] for each in manifest["outputs"]] == [None, "rows", "calls"]
    assert manifest["build"]["versions"]["regraft"] == regraft.__version__


@needs.CXX
def test_info_on_a_library(library):
    shown = info(library)
    assert "Inputs at int64[1]\n new float32[1, 3]\n" in shown
    assert "rows float32[8, 3] starts as zeros\n calls int64[1] starts from a stored" in shown
    assert "new_rows float32[8, 3] replaces rows, in place" in shown
    assert "This CPU can run it" in shown and f"tvm {tvm.__version__}" in shown


def test_info_on_the_other_formats(tmp_path):
    torch.export.save(cache_program(), tmp_path / "cache.pt2")
    for name in ("cache.json", "cache.py"):
        regraft.save(regraft.from_torch(cache_program()), tmp_path / name)
    shown = {info(path, "--allow-code") for path in tmp_path.iterdir()}
    assert len(shown) == 1 and "new_calls int64[1] replaces calls\n" in shown.pop()
    assert info(DECODE).startswith("Inputs cache float32[1, 8, 4096, 128]\n pos int64[1]\n")


@needs.CXX
@ON_X86
def test_a_cpu_without_the_features_is_refused_and_a_portable_build_is_not(tmp_path, monkeypatch):
    mod, x = module(op.negative, x=(4,)), floats(4)
    regraft.save(mod, tmp_path / "wide.so", target={"kind": "llvm", "mcpu": "x86-64-v4"})
    regraft.save(mod, tmp_path / "portable.so", target="llvm")
    monkeypatch.setattr(features, "absent_features", lambda: {"avx512f", "avx512vl", "pku"})
    with pytest.raises(regraft.ModelError, match="needs avx512f, avx512vl, which this CPU lacks"):
        regraft.Model(tmp_path / "wide.so")
    assert "cannot run it: it lacks avx512f avx512vl" in info(tmp_path / "wide.so")
    assert_same(regraft.Model(tmp_path / "portable.so")(x), -x)
    monkeypatch.setattr(features, "this_architecture", lambda: "aarch64")
    with pytest.raises(regraft.ModelError, match="built for x86_64, and this machine is aarch64"):
        regraft.Model(tmp_path / "portable.so")


@needs.CXX
def test_a_library_that_is_written_again_is_loaded_again(tmp_path):
    path, x = tmp_path / "model.so", floats(4)
    for operator, expected in ((op.negative, -x), (op.abs, abs(x))):
        regraft.save(module(operator, x=(4,)), path)
        assert_same(regraft.Model(path)(x), expected)


@needs.CXX
def test_libraries_that_cannot_be_used(library, tmp_path):
    content = library.read_bytes()
    damaged = {
        "truncated": content[: len(content) // 2],
        "needs a later regraft": content.replace(b'manifest": 1', b'manifest": 2'),
        "built with TVM 0.26": content.replace(b'"tvm": "0.27', b'"tvm": "0.26'),
        "no compiled Relax model": Path(tvm_ffi.core.__file__).read_bytes(),
    }
    for message, changed in damaged.items():
        (tmp_path / "bad.so").write_bytes(changed)
        with pytest.raises(regraft.ModelError, match=rf"bad\.so: .*{message}"):
            regraft.Model(tmp_path / "bad.so")
    with pytest.raises(TypeError, match=r"donate: .* is compiled already"):
        regraft.Model(library, donate=["at"])
    with pytest.raises(regraft.ModelError, match="not for gpu"):
        regraft.Model(library, "gpu")
    with pytest.raises(regraft.ModelError, match=r"must end in \.so"):
        regraft.Model(library).save(tmp_path / "model.json")


@ON_X86
@pytest.mark.parametrize(
    "folder", sorted({x.parent for x in ROOT.glob("tests/releases/*/*.so.gz")})
)
def test_the_libraries_of_a_release_still_load(folder, tmp_path):
    path = tmp_path / "in_place.so"
    path.write_bytes(gzip.decompress((folder / "in_place.so.gz").read_bytes()))
    is_first = folder.name == "0317489"  # It has no manifest, and needs 64-byte alignment.
    if is_first:
        assert "has no manifest" in CliRunner().invoke(main, ["info", str(path)]).output
    else:
        assert re.match(r"Inputs cache float32\[2, 4, 3\].*\n slots int64\[\w+\]", info(path))
    model, arrays = regraft.Model(path), (floats(2, 4, 3), ints(6, 1, 3), floats(3, 3))
    expected = to_numpy(Step()(*map(torch.tensor, arrays)))
    aligned = [shifted(each, 0) for each in arrays]
    cases = [
        (aligned, True),
        ([shifted(x, 8) for x in arrays], not is_first),
        (map(read_only, arrays), False),
    ]
    for given, in_place in cases:
        cache, slots, rows = given
        results = model(cache, rows=rows, slots=slots)
        assert_same(results, expected)
        assert (address_of(results[0]) == address_of(cache)) == in_place
    refusal = "param=slots" if is_first else r"`slots` must be int64\[\w+\], not float32"
    with pytest.raises(ValueError if is_first else TypeError, match=refusal):
        model(cache, rows, rows)


@needs.CXX
def test_state_stays_on_an_npu_between_calls():
    with audited():
        model, eager = regraft.Model(cache_program(), "npu"), Cache()
        for at in (4, 2):
            inputs = torch.tensor([at]), torch.ones(1, 3)
            assert torch.equal(model(*inputs), eager(*inputs))
        assert np.array_equal(model.state["rows"].numpy(), eager.rows)
        model.reset()
        assert not model.state["rows"].numpy().any()
        del model


class Weighty(torch.nn.Module):
    """Large weights that are packed, shared, read in a branch, returned, and the first state."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(160, 160)
        self.register_buffer("table", torch.randn(256, 160).bfloat16())
        self.register_buffer("total", torch.randn(128, 160))

    def forward(self, at):
        x = self.layer(self.table[at].float())
        self.total[at] = x
        picked = torch.cond(at[0] > 2, lambda: self.table[at + 1], lambda: self.table[at + 2])
        return x, picked, self.total.sum(0), self.table.clone()


@needs.CXX
@torch.no_grad()
def test_large_weights_are_read_from_the_file(tmp_path):
    eager, path = Weighty(), tmp_path / 'it\'s "odd".so'
    regraft.Model(exported(eager, torch.tensor([3]))).save(path)
    model = regraft.Model(path)
    for at in map(torch.tensor, ([3], [1])):
        torch.testing.assert_close(results := model(at), eager(at), atol=1e-4, rtol=0)
        results[-1].zero_()
    fetch = tvm.runtime.load_module(str(path)).get_function("regraft_weight", query_imports=True)
    assert mapped_file(fetch(0).data_ptr()) == path


def mapped_file(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= address < end:
            return Path(line[line.find("/") :])
    return None


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    for name in ("CXX", "CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(regraft.ModelError, match=r"exp\.so: .* needs a C\+\+ compiler"):
        regraft.save(module(op.exp, x=(4,)), tmp_path / "exp.so")
