"""Compile the kernel tests and the workloads into a folder that runs on TVM's runtime alone.

This needs a CUDA compiler but no GPU. On the machine that has one, run `python FOLDER`.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import tvm
from tvm.support import nvcc
from tvm.target import Target

import regraft
from benchmarks import workloads
from benchmarks.gpu import bundle
from regraft.kernels import Kernel, build_kernel
from regraft.kernels.gpu.toolkit import choose_compiler
from regraft.kernels.settings import Settings
from regraft.kernels.targets import resolve_target
from tests.kernels.cases import FAULTY, VALID
from tests.kernels.fused_cases import FUSED
from tests.kernels.gpu.harness import Trial, cuda_target
from tests.kernels.gpu.tools import device_source
from tests.kernels.gpu.trials import TRIALS
from tests.kernels.ordering_cases import ORDERINGS

_BENCHMARKS = Path(__file__).parents[1]
_TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "cpu")
_MAIN = """from benchmarks.gpu.measure import main

if __name__ == "__main__":
    raise SystemExit(main())
"""
_RUNTIME = ("apache-tvm", "apache-tvm-ffi", "typing_extensions")
_CUDA_RUNTIME = "nvidia-cuda-runtime>=13,<14"
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux2014_x86_64")
_COMPILER_ONLY = (
    *("tvm/lib/libtvm_compiler.so", "tvm/lib64/", "tvm/include/"),
    *("tvm/src/", "tvm/web/", "tvm/3rdparty/"),
)


def main() -> None:
    options = parse_arguments()
    folder = options.folder
    (folder / "cubins").mkdir(parents=True, exist_ok=True)
    # So that a library holds source, which names its cubin, even if this machine has a GPU.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        checks = pool.submit(write_checks, folder, options.target)
        # The last take longest.
        written = {
            name: pool.submit(write_workload, folder, options.target, name, options.scale)
            for name in reversed(options.names)
        }
    failures = {name: error for name, each in written.items() if (error := each.exception())}
    plan = {
        "device": "cpu" if options.target == "cpu" else "cuda",
        "target": options.target,
        "scale": options.scale,
        "workloads": [x for x in options.names if x not in failures and written[x].result()],
        "checks": checks.result(),
    }
    (folder / "plan.json").write_text(json.dumps(plan, indent=1))
    (folder / "__main__.py").write_text(_MAIN)
    unneeded = shutil.ignore_patterns(".cache", "__pycache__")
    shutil.copytree(_BENCHMARKS, folder / "benchmarks", ignore=unneeded, dirs_exist_ok=True)
    if options.runtime:
        write_runtime(folder, options.runtime)
    print(f"Copy {folder} to the machine, and there run: python {folder.name}")
    if failures:
        raise ExceptionGroup(f"left out: {', '.join(failures)}", list(failures.values()))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.prepare", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", choices=_TARGETS, default="sm_90")
    parser.add_argument("--scale", type=float, default=4, help="multiplies the amount of work")
    names = list(workloads.WORKLOADS)
    parser.add_argument("--names", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--runtime", metavar="3.12", help="include TVM's runtime for this version of Python"
    )
    return parser.parse_args()


def _target(name: str) -> Target:
    return resolve_target("cpu") if name == "cpu" else cuda_target(int(name.removeprefix("sm_")))


def write_checks(folder: Path, target_name: str) -> dict[str, dict]:
    """One library of small kernels, with their inputs and NumPy's results."""
    target, functions, arrays, checks = _target(target_name), {}, {}, {}
    for name, trial, kernel in _kernels(target):
        case = trial.comparable_case
        functions[name] = kernel.function.with_attr("global_symbol", name)
        tensors = [*case.arrays, case.expected("drop")]
        # NumPy cannot store a bfloat16.
        arrays |= {
            f"{name}.{at}": each.view(f"u{each.itemsize}") for at, each in enumerate(tensors)
        }
        checks[name] = {
            "dtypes": [each.dtype.name for each in tensors],
            "sizes": case.sizes,
            "in_place": trial.in_place,
        }
    write_library(folder / "checks.so", tvm.compile(tvm.IRModule(functions), target), target)
    np.savez(folder / "checks.npz", **arrays)
    return checks


def _kernels(target: Target) -> Iterator[tuple[str, Trial, Kernel]]:
    catalogue = {name: Trial(case) for name, case in (VALID | FAULTY | FUSED | ORDERINGS).items()}
    for name, trial in (catalogue | TRIALS).items():
        if target.kind.name == "cuda":
            yield name, trial, trial.kernel(target)
        else:
            settings = Settings("drop", in_place=trial.in_place)
            yield name, trial, build_kernel(trial.case.operation, target, settings)


def write_workload(folder: Path, target_name: str, name: str, scale: float) -> bool:
    """Writes each build of a workload. False if PyTorch cannot export it."""
    torch.set_num_threads(1)
    target, workload = _target(target_name), workloads.make(name, scale)
    if not workload.is_exportable:
        return False
    module = regraft.from_torch(torch.export.export(workload.model, workload.inputs))
    for build, bounds in bundle.BOUNDS.items():
        executable = regraft.compile(module, target, bounds=bounds)
        write_library(bundle.library_of(name, build, folder), executable, target)
    return True


def write_library(path: Path, executable: tvm.runtime.Executable, target: Target) -> None:
    """The library, and beside it its kernels as a cubin."""
    executable.export_library(path)
    if source := device_source(executable.mod):
        cubin = bundle.cubin_of(source, path.parent)
        with target:
            cubin.write_bytes(nvcc.compile_cuda(source, "cubin", compiler=choose_compiler()))
        cubin.with_suffix(".cu").write_text(source)


def write_runtime(folder: Path, python_version: str) -> None:
    """The installed release of TVM and CUDA's runtime, for an x86-64 machine with no network."""
    with tempfile.TemporaryDirectory() as wheels:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += [f"--dest={wheels}", "--only-binary=:all:", f"--python-version={python_version}"]
        command += [f"--platform={platform}" for platform in _PLATFORMS]
        command += [_CUDA_RUNTIME, *(f"{name}=={version(name)}" for name in _RUNTIME)]
        subprocess.run(command, check=True)
        for wheel in Path(wheels).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                kept = [name for name in archive.namelist() if not name.startswith(_COMPILER_ONLY)]
                archive.extractall(folder, kept)
    # TVM's CUDA library looks beside itself. The rest would hide PyTorch's own `nvidia` packages.
    for library in (folder / "nvidia").rglob("libcudart.so.*"):
        library.replace(folder / "tvm" / "lib" / library.name)
    shutil.rmtree(folder / "nvidia")


if __name__ == "__main__":
    main()
