"""What a machine with a GPU needs: for a plain install, and for the benchmark's folder."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tvm

from regraft.kernels import backend_for
from regraft.kernels.gpu import toolkit
from regraft.kernels.targets import resolve_target
from tests import needs
from tests.kernels.gpu import standin

ROOT = Path(__file__).parents[3]
no_gpu = pytest.mark.skipif(tvm.cuda().exist, reason="this machine has a GPU")


@no_gpu
@pytest.mark.parametrize("target", ["gpu", "cuda", {"kind": "cuda"}, '{"kind": "cuda"}'])
def test_without_a_device_cuda_means_sm_80(target):
    assert resolve_target(target).attrs["arch"] == "sm_80"


@no_gpu
@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("libcuda.so.1", "NVIDIA's driver is not installed"),
        ("libcudart.so.13", r"the runtime of CUDA 13 .*regraft\[cuda\]"),
        ("libtvm_runtime_cuda.so", "TVM's CUDA library does not load"),
    ],
)
def test_a_missing_library_is_named(monkeypatch, missing, message):
    monkeypatch.setattr(toolkit, "_has_tvm_runtime", lambda: False)
    monkeypatch.setattr(toolkit, "_load", lambda name: name.endswith(missing) and "not found")
    with pytest.raises(ValueError, match=f"no cuda device .*{message}"):
        backend_for(resolve_target("gpu")).device()


@pytest.fixture
def install(monkeypatch):
    """Makes it look as if only the given parts of CUDA were installed."""

    def only(*parts):
        def version():
            if "nvrtc" not in parts:
                raise RuntimeError("no libnvrtc")

        def find_headers(name):
            return f"/{name}/include" if name in parts else None

        bindings = SimpleNamespace(nvrtcVersion=version, find_nvidia_header_directory=find_headers)
        monkeypatch.setattr(toolkit, "_optional", lambda _: "bindings" in parts and bindings)
        monkeypatch.setattr(toolkit.shutil, "which", lambda name: name in parts)
        monkeypatch.setattr(toolkit.os, "environ", {})

    return only


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "cuda-bindings"),
        (["bindings"], "the NVRTC library"),
        (["bindings", "nvrtc", "cccl"], "the headers of the CUDA runtime"),
        (["bindings", "nvrtc", "cudart"], "the headers of CCCL"),
    ],
)
def test_what_nvrtc_lacks_is_named_unless_there_is_nvcc(install, parts, message):
    install(*parts)
    with pytest.raises(ValueError, match=rf"{message}; run: pip install 'regraft\[cuda\]'"):
        toolkit.choose_compiler()
    install(*parts, "nvcc")
    assert toolkit.choose_compiler() == os.environ["TVM_CUDA_COMPILE_MODE"] == "nvcc"


def architecture_of(cubin: bytes) -> int:
    """From the flags of the ELF header."""
    assert cubin.startswith(b"\x7fELF")
    return cubin[49]


def python(*arguments, code=0, **environment) -> str:
    command, environment = [sys.executable, *arguments], os.environ | environment
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


COMPILE = """
import sys
sys.modules["torch"] = None  # TVM would spend seconds importing it.
import regraft
from tests.support import floats, ints, module
mod = module(regraft.ops.getitem, table=floats(9, 4).astype("float16"), at=ints(0, 1))
regraft.compile(mod, {"kind": "cuda", "arch": "sm_86"}).export_library(sys.argv[1])
"""


@pytest.mark.parametrize("compiler", [pytest.param("nvcc", marks=needs.NVCC), "nvrtc"])
@needs.CXX
def test_beside_a_device_kernels_are_compiled_for_the_target(tmp_path, compiler):
    if compiler == "nvrtc" and not importlib.util.find_spec("cuda"):
        pytest.skip("needs the `cuda` extra")
    environment = standin.installed().environment | {"TVM_CUDA_COMPILE_MODE": compiler}
    python("-c", COMPILE, tmp_path / "model.so", **environment)
    library = (tmp_path / "model.so").read_bytes()
    assert architecture_of(library[library.index(b"\x7fELF", 1) :]) == 86


def prepare(folder: Path, target: str) -> None:
    options = ["--target", target, "--scale", "0.01", "--names", "kv_decode", "histogram"]
    python("-m", "benchmarks.gpu.prepare", folder, *options)


@pytest.mark.slow
@needs.CXX
def test_the_benchmark_times_on_the_runtime_alone(tmp_path):
    prepare(tmp_path, "cpu")
    assert re.search(r"Geometric mean[ |]+[\d.]+x", python(tmp_path, "--eager-only"))


@pytest.mark.slow
@needs.CXX
@needs.NVCC
def test_the_benchmark_starts_on_a_gpu_with_no_compiler(tmp_path):
    prepare(tmp_path, "sm_90")
    stand_in = standin.installed()
    for source in (tmp_path / "cubins").glob("*.cu"):
        cubin = source.with_suffix(".cubin").read_bytes()
        assert architecture_of(cubin) == 90
        stand_in.add(source.read_text(), cubin)
    environment = stand_in.environment | {"PATH": "", "PYTHONPATH": ""}
    assert "2 of 2 workloads agree" in python(tmp_path, "--checks-only", **environment)
    assert "there is none" in python(tmp_path, code=1, CUDA_VISIBLE_DEVICES="", **environment)
