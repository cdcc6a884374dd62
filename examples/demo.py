"""Rewrite a decode step's cache write, run it, and time it before and after.

decode.onnx is what PyTorch's exporter makes of this, for a cache of 4096 positions:

    def forward(self, cache, pos, k):
        cache[:, :, pos] = k
        return cache
"""

import sys
import timeit
from pathlib import Path

import numpy as np
import tvm
from tvm import relax

import regraft
from regraft.inspection.verify.stock import stock_executable

MODEL = Path(__file__).with_name("decode.onnx")


def example_inputs():
    random = np.random.default_rng(0)
    cache = random.standard_normal((1, 8, 4096, 128), "float32")
    k = random.standard_normal((1, 8, 1, 128), "float32")
    return cache, np.array([1000], "int64"), k


def try_out(label, executable):
    """Check one call against NumPy, and return the seconds that a call takes."""
    cache, pos, k = example_inputs()
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    arguments = [tvm.runtime.tensor(array) for array in (cache, pos, k)]
    result = np.from_dlpack(main(*arguments))
    cache[:, :, pos] = k
    if not np.array_equal(result, cache):
        sys.exit(f"{label} gives a different result from NumPy")
    is_in_place = np.shares_memory(result, np.from_dlpack(arguments[0]))

    calls, seconds = timeit.Timer(lambda: main(*arguments)).autorange()
    where = "the caller's own cache" if is_in_place else "a copy of the cache"
    print(f"{label:<10}{seconds / calls * 1e6:>9.1f} us a call; equal to NumPy; returns {where}")
    return seconds / calls


def main():
    mod = regraft.load(MODEL)
    print(regraft.explain(mod, donate=["cache"]), end="\n\n")

    before = try_out("Stock TVM", stock_executable(mod, "cpu"))
    after = try_out("regraft", regraft.compile(mod, donate=["cache"]))
    print(f"\n{before / after:,.0f} times as fast")


if __name__ == "__main__":
    main()
