"""Builds the shim on first use, loads it and calls it. The shim finds CANN only when it runs."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

PREFIX = "regraft.ascend."
"""The start of the name of every function that the shim registers."""

_SOURCES = Path(__file__).parent / "shim"
_DEVICE_API = "device_api.ext_dev"


def npu() -> tvm.runtime.Device:
    """The NPU as a TVM device. Also loads the shim, which modules built for the NPU call."""
    _load_shim()
    return tvm.device("ext_dev", 0)


def shim_call(function: str, *arguments: Any, result: relax.Type | None = None) -> relax.Call:
    """A call of the shim. It is impure, so that no pass of TVM's merges, moves or drops it."""
    result = relax.TupleType([]) if result is None else result
    leaves = map(relax.utils.convert_to_expr, arguments)
    return relax.Call(relax.ExternFunc(PREFIX + function), list(leaves), None, [result])


def release_caches() -> None:
    """Frees the NPU's copies of constants, and its pooled memory. A call sends what it needs."""
    tvm_ffi.get_global_func(f"{PREFIX}release_caches")()


@functools.cache
def _load_shim() -> ctypes.CDLL:
    is_ours = tvm_ffi.get_global_func(f"{PREFIX}wait", allow_missing=True)
    if tvm_ffi.get_global_func(_DEVICE_API, allow_missing=True) and not is_ours:
        raise RuntimeError("the NPU needs TVM's `ext_dev` device, which another library has taken")
    return ctypes.CDLL(str(build_shim()))


def build_shim() -> Path:
    """The shim's library, compiled unless the cache has it for these sources and this TVM."""
    library = _cache_directory() / f"ascend-{_fingerprint()}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        # Renamed when whole, since other processes may be looking for it or building it too.
        with tempfile.TemporaryDirectory(dir=library.parent) as staging:
            built = Path(staging) / library.name
            _compile(built)
            built.replace(library)
    return library


def _cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "regraft"


def _fingerprint() -> str:
    sources = sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")])
    system = tvm.__version__, tvm_ffi.__version__, platform.machine(), platform.libc_ver()
    content = repr(system).encode() + b"".join(map(Path.read_bytes, sources))
    return hashlib.sha256(content).hexdigest()[:16]


def _compile(library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    homes = [Path(package.__path__[0]) for package in (tvm, tvm_ffi)]
    command = [
        *(*compiler, "-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"),
        *(flag for home in homes for flag in (f"-I{home / 'include'}", f"-L{home / 'lib'}")),
        *(str(_SOURCES / "operators.cc"), "-o", str(library), "-ltvm_runtime", "-ltvm_ffi", "-ldl"),
    ]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise RuntimeError(
            f"the NPU's run time is built on first use, which needs a C++17 compiler, and "
            f"{compiler[0]!r} was not found; install one, or name it in CXX"
        ) from None
    except subprocess.CalledProcessError as error:
        raise RuntimeError(
            f"could not build the NPU's run time with `{shlex.join(command)}`:\n{error.stderr}"
        ) from None
