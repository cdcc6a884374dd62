"""Digests of texts, of arrays, and of the software that compiles."""

import functools
import platform
import sys
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
import xxhash

from regraft.indexing.reference import Array
from regraft.kernels.cpu.features import this_cpu

_PACKAGE = Path(__file__).parents[1]


def digest_of(*parts: str | bytes) -> str:
    """128 bits that tell apart any two lists of parts that were not made to collide."""
    state = xxhash.xxh3_128()
    for part in parts:
        content = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        state.update(len(content).to_bytes(8))
        state.update(content)
    return state.hexdigest()


def bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_of_elements(array: Array) -> str:
    """Of the bytes alone, in row-major order."""
    return xxhash.xxh3_128_hexdigest(bytes_of(array).data)


@functools.cache
def toolchain() -> str:
    """Covers regraft's own source, since a checkout changes while its version does not."""
    files = sorted(each for each in _PACKAGE.rglob("*") if each.suffix in (".py", ".ll"))
    libraries = sorted(Path(tvm.__path__[0]).glob("lib/*"))
    facts = (
        (sys.version, platform.machine(), platform.libc_ver(), str(this_cpu())),
        (tvm.__version__, tvm_ffi.__version__, np.__version__),
        [(each.name, each.stat().st_size) for each in libraries],
    )
    return digest_of(repr(facts), *(each.read_bytes() for each in files))


def has_default_passes() -> bool:
    """Whether TVM's `PassContext` leaves every pass as it is, and watches none."""
    context = tvm.transform.PassContext.current()
    changes = context.config, context.disabled_pass, context.required_pass, context.instruments
    return context.opt_level == tvm.transform.PassContext().opt_level and not any(map(len, changes))
