"""KernelRegistry on other CPUs, in an exported library, and on tensors past 2^31 elements."""

import mmap
import subprocess
import sys

import numpy as np
import pytest
import tvm

from regraft.indexing.access import Operand
from regraft.indexing.integers.algebra import Symbol
from regraft.indexing.tensors.keys import select
from regraft.kernels import Settings, cpu
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.targets import resolve_target
from tests import needs
from tests.kernels.cases import VALID
from tests.kernels.cpu.harness import EAGER, built, on_threads, shared_with_tvm

EVERY_STRATEGY = ("take_rows", "fill_rows", "fill_columns", "add_messages_float16")


def module_for(target, names):
    target = resolve_target(target)
    functions = {
        name: cpu.build(VALID[name].operation, target, Settings(), EAGER).function.with_attr(
            "global_symbol", name
        )
        for name in names
    }
    return tvm.tirx.build(tvm.IRModule(functions), target)


@pytest.mark.parametrize(
    ("triple", "cpu_name", "instructions"),
    [
        ("aarch64-linux-gnu", "neoverse-n1", ["stnp", "prfm"]),
        ("x86_64-linux-gnu", "haswell", ["vmovnt", "prefetcht1", "ymm"]),
    ],
)
def test_other_cpus_get_their_own_instructions(triple, cpu_name, instructions):
    target = {"kind": "llvm", "mtriple": triple, "mcpu": cpu_name}
    assembly = module_for(target, EVERY_STRATEGY).inspect_source("asm")
    assert [each for each in instructions if each not in assembly] == []
    assert "regraft_" not in "".join(
        line for line in assembly.splitlines() if line.split()[:1] in (["bl"], ["callq"])
    )


def test_stores_bypass_the_cache_only_where_they_can():
    risc_v = resolve_target({"kind": "llvm", "mtriple": "riscv64-linux-gnu"})
    assert Machine.of(risc_v).worth_streaming is None


LOADER = """
import sys, numpy as np, tvm
from tests import needs
take = tvm.runtime.load_module(sys.argv[1])["take_rows"]
data, out = np.arange(765, dtype="float32").reshape(17, 45), tvm.runtime.empty((4, 9, 45))
ids = np.arange(36).reshape(4, 9) % 17
take(tvm.runtime.tensor(data), tvm.runtime.tensor(ids), out)
assert (out.numpy() == data[ids]).all() and "regraft" not in sys.modules
take(tvm.runtime.tensor(data), tvm.runtime.tensor(ids + 1), out)
"""


@needs.CXX
def test_an_exported_library_needs_nothing_from_regraft(tmp_path):
    module_for("cpu", EVERY_STRATEGY).export_library(path := str(tmp_path / "kernels.so"))
    ran = subprocess.run([sys.executable, "-c", LOADER, path], capture_output=True, text=True)
    assert "IndexError: index 17 is out of bounds for axis 0 with size 17" in ran.stderr


@pytest.mark.parametrize("height", [2**26 + 3, Symbol("height")])
@pytest.mark.parametrize("machine", [Machine(), EAGER], ids=["small", "large"])
def test_offsets_past_32_bits(height, machine):
    """Pages that are never touched take no memory."""
    shape, sizes = (2**26 + 3, 70), [2**26 + 3] * isinstance(height, Symbol)
    memory = mmap.mmap(
        -1, shape[0] * shape[1], mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
    )
    data = np.frombuffer(memory, np.uint8).reshape(shape)
    rows = np.array([-1, 2**25, 5, 2**26], np.int32)
    values, read = np.arange(280).astype(np.uint8).reshape(4, 70), np.zeros((4, 70), np.uint8)

    selection = select(Operand(0, (height, 70), "uint8"), [Operand(2, (4,), "int32")])
    write = built(selection.write(Operand(1, (4, 70), "uint8")), machine, in_place=True)[1]
    gather = built(selection.read().abstract, machine)[1]
    tensors = [shared_with_tvm(array) for array in (data, values, rows, read)]
    on_threads(2, lambda: write(*tensors[:3], *sizes))
    on_threads(2, lambda: gather(tensors[0], tensors[2], *sizes, tensors[3]))
    np.testing.assert_array_equal(data[rows], values)
    np.testing.assert_array_equal(read, values)
