"""A saved library in other processes, on other CPUs and on other systems."""

import gc
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import tvm
import tvm_ffi
from tvm.relax import op
from tvm.target import Target, codegen

import regraft
from regraft.formats import library, linking
from regraft.kernels.cpu import features
from regraft.kernels.targets import resolve_target
from tests import needs
from tests.kernels.ascend.support import audited, cann
from tests.runtime.models import exported
from tests.support import assert_same, const, floats, ints, module

ROOT = Path(__file__).parents[2]
DECODE = ROOT / "examples" / "decode.onnx"
ON_X86 = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux"
)
# qemu has no AVX-512, as if a hypervisor hid it.
WITHOUT_AVX_512 = ["qemu-x86_64", "-cpu", "Skylake-Server"]


def lookup(table):
    return module(lambda at: op.take(const(table, "float32"), at, axis=0), at=((2,), "int64"))


def mapped(folder):
    return set(re.findall(rf"{re.escape(str(folder))}.*", Path("/proc/self/maps").read_text()))


@needs.CXX
@ON_X86
def test_a_library_is_unloaded_with_its_last_model(tmp_path):
    path, table = tmp_path / "model.so", floats(300, 100)
    for version in range(2):
        regraft.save(lookup(table + version), path)
        first, second = regraft.Model(path), regraft.Model(path)
        assert mapped(tmp_path) == {str(path)}
        del first
        result = second(ints(5, 7))
        del second
        assert not mapped(tmp_path)
        assert_same(result, table[[5, 7]] + version)


@needs.CXX
def test_an_npu_gives_back_the_constants_of_a_model_that_is_gone():
    mod, table = lookup(floats(300, 100)), floats(300, 100)
    with audited():
        before = cann().count("bytes")
        first, second = (regraft.Model(mod, "npu") for _ in range(2))
        assert_same(first(ints(5, 7)), table[[5, 7]])
        assert cann().count("bytes") >= before + table.nbytes
        del first
        gc.collect()
        assert cann().count("bytes") == before
        assert_same(second(ints(5, 7)), table[[5, 7]])


WITH_TVM_ALONE = """
import os, sys, threading, time, numpy as np, tvm, tvm_ffi
def count():
    time.sleep(0.1)
    return len(os.listdir("/proc/self/task"))
x, cores = np.ones((512, 512), "float32"), len(os.sched_getaffinity(0))
before, loaded = count(), tvm_ffi.load_module(sys.argv[1], keep_module_alive=False)
main = tvm.runtime.vm.VirtualMachine(loaded, tvm.cpu())["main"]
def call():
    assert (main(tvm.runtime.tensor(x)).numpy() == -1).all()
for _ in range(10):
    (thread := threading.Thread(target=call)).start()
    thread.join()
call()
assert count() == before + cores - 1
if not os.fork():
    call()
    os._exit(count())
assert os.waitstatus_to_exitcode(os.wait()[1]) == cores
before = count()
call()
del main, loaded
assert count() == before - (cores - 1) and "regraft" not in sys.modules
"""


@needs.CXX
@ON_X86
def test_a_library_brings_its_pool_to_a_process_without_regraft(tmp_path):
    regraft.save(module(op.negative, x=(512, 512)), tmp_path / "model.so")
    settings = {"TVM_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    command = [sys.executable, "-c", WITH_TVM_ALONE, tmp_path / "model.so"]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=300)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """examples/call_library.cc, built by the command in the manual."""
    folder, page = tmp_path_factory.mktemp("example"), (ROOT / "docs" / "model.md").read_text()
    [build] = re.findall(r"^c\+\+ .*?[^\\]$", page, re.MULTILINE | re.DOTALL)
    homes = {"TVM": tvm.__path__[0], "FFI": tvm_ffi.__path__[0]}
    (folder / "examples").symlink_to(ROOT / "examples")
    subprocess.run(build, shell=True, cwd=folder, env=os.environ | homes, check=True)
    return folder / "call_library"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


@needs.CXX
def test_the_cpp_example(example, tmp_path):
    regraft.Model(DECODE, donate=["cache"]).save(tmp_path / "decode.so")
    manifest, outcome = run(example, tmp_path / "decode.so").stdout.splitlines()
    assert json.loads(manifest)["outputs"][0]["replaces"] == "cache"
    assert outcome == "row 6 holds 0, row 7 holds 1.5, in place"


@needs.CXX
def test_a_library_that_sorts_runs_from_cpp(example, tmp_path):
    def step(cache, pos, k):
        cache[:, :, pos] = k.sort(-1).values + k.topk(1).values
        return cache

    inputs = torch.zeros(1, 8, 4096, 128), torch.tensor([7]), torch.ones(1, 8, 1, 128)
    regraft.Model(exported(step, *inputs)).save(tmp_path / "sorts.so")
    done = run(example, tmp_path / "sorts.so")
    assert "row 7 holds 3," in done.stdout, done.stderr


@needs.CXX
@needs.QEMU
@ON_X86
def test_from_cpp_a_library_refuses_a_cpu_that_lacks_its_features(example, tmp_path):
    mod, outcomes = regraft.load(DECODE), []
    for name in ("x86-64-v4", "x86-64-v3"):
        regraft.save(mod, tmp_path / "decode.so", target={"kind": "llvm", "mcpu": name})
        outcomes.append(run(*WITHOUT_AVX_512, example, tmp_path / "decode.so"))
    assert [each.returncode for each in outcomes] == [1, 0]
    assert "needs avx512f avx512bw avx512cd avx512dq avx512vl, which this" in outcomes[0].stderr


@needs.CXX
@ON_X86
def test_the_librarys_check_agrees_with_llvm_about_this_cpu(tmp_path, monkeypatch):
    names = ("diamondrapids", "znver5", "bdver4", "tigerlake")
    every = {x for n in names for x in features.features_of(Target({"kind": "llvm", "mcpu": n}))}
    source = Path(linking.__path__[0], "check_cpu.cc").read_text()
    assert every - set(re.findall(r'Note\("(.+?)"', source)) == {"sse", "sse2"}
    monkeypatch.setattr(linking, "features_of", lambda _: sorted(every))
    regraft.save(module(op.negative, x=(4,)), tmp_path / "model.so")
    with pytest.raises(RuntimeError, match="the model needs") as raised:
        regraft.Model(tmp_path / "model.so")(floats(4))
    missing = re.search("needs (.*?), which", str(raised.value))[1].split()
    assert sorted(missing) == features.missing_features(every)


@ON_X86
def test_cpu_means_the_features_that_this_cpu_has(monkeypatch):
    monkeypatch.setattr(codegen, "llvm_get_system_cpu", lambda: "skylake-avx512")
    monkeypatch.setattr(features, "_tested_features", lambda: {"avx512f": False, "gfni": True})
    found = features.features_of(resolve_target("cpu"))
    assert {"avx2", "gfni"} <= set(found) and not [x for x in found if x.startswith("avx512")]


HIDDEN = """
import numpy as np, regraft
from tests.support import module, relax
model = regraft.Model(module(relax.op.matmul, x=(64, 64), y=(64, 64)))
x = np.ones((64, 64), "float32")
assert (model(x, x) == 64).all()
build = model.manifest.build
assert build.target["mcpu"] == "skylake-avx512" and "avx512f" not in build.cpu_features
"""


@pytest.mark.slow
@needs.QEMU
@ON_X86
def test_a_model_runs_where_avx_512_is_hidden():
    script = f"import sys; sys.modules['torch'] = None; sys.path.append({str(ROOT)!r})" + HIDDEN
    done = run(*WITHOUT_AVX_512, sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr


def assert_whole_only(path, architecture):
    assert library.read_manifest(path).build.architecture == architecture
    assert floats(300, 100).tobytes() in path.read_bytes()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(regraft.ModelError, match="truncated"):
        regraft.Model(path)


@needs.ARM
def test_a_library_for_arm_is_linked_by_the_compiler_in_cxx(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", needs.ARM_COMPILER)
    target = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}
    regraft.save(lookup(floats(300, 100)), tmp_path / "model.so", target=target)
    assert_whole_only(tmp_path / "model.so", "aarch64")


@pytest.mark.slow
@needs.ZIG
def test_a_library_for_macos_links(tmp_path, monkeypatch):
    flags = "-target aarch64-macos -undefined dynamic_lookup"
    (compiler := tmp_path / "c++").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -m ziglang cc {flags} "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    target = {"kind": "llvm", "mtriple": "arm64-apple-macos13", "mcpu": "apple-m1"}
    regraft.save(lookup(floats(300, 100)), tmp_path / "model.so", target=target)
    assert (tmp_path / "model.so").read_bytes().startswith(b"\xcf\xfa\xed\xfe")
    assert_whole_only(tmp_path / "model.so", "aarch64")
