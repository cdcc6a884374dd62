"""The folder that `prepare` writes, as it is read on a machine that has only TVM's runtime."""

import ctypes
import functools
import hashlib
import json
import os
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[2]
"""A bundle holds a copy of this package."""

BOUNDS = {"regraft": "error", "unchecked": "drop"}
"""The builds of each workload."""


def cubin_of(source: str, folder: Path = FOLDER) -> Path:
    return folder / "cubins" / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.cubin"


def library_of(name: str, build: str, folder: Path = FOLDER) -> Path:
    return folder / f"{name}.{build}.so"


@functools.cache
def plan() -> dict:
    return json.loads((FOLDER / "plan.json").read_text())


@functools.cache
def device():
    """Loads TVM's runtime, so call it before importing `tvm`."""
    os.environ["TVM_USE_RUNTIME_LIB"] = "1"
    import torch  # noqa: F401  (first, so that it gets its own CUDA runtime)
    import tvm

    return _cuda_device(plan()["target"]) if plan()["device"] == "cuda" else tvm.cpu()


def _cuda_device(target: str):
    """Without its compiler, TVM neither loads its CUDA library nor can compile source."""
    import tvm

    try:
        ctypes.CDLL(str(Path(tvm.__path__[0], "lib", "libtvm_runtime_cuda.so")))
    except OSError as error:
        sys.exit(f"TVM needs NVIDIA's driver and the runtime of CUDA 13: {error}")
    tvm.register_global_func(
        "tvm_callback_cuda_compile", lambda source: cubin_of(source).read_bytes(), override=True
    )
    if not (found := tvm.cuda()).exist:
        sys.exit("this folder was compiled for a CUDA device, and there is none")
    major, minor = found.compute_version.split(".")
    if target[:-1] != f"sm_{major}" or target[-1] > minor:
        sys.exit(f"this folder was compiled for {target}; use --target sm_{major}{minor}")
    return found


def compiled(name: str, build: str):
    """The main function of one build of a workload."""
    place = device()
    from tvm.runtime import load_module, vm

    return vm.VirtualMachine(load_module(str(library_of(name, build))), place)["main"]
