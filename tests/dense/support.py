"""A Relax program compiled whole, against the same program in PyTorch."""

import numpy as np
import torch
import tvm
from tvm import relax

import regraft
from regraft.kernels.recipe import STRATEGY, Recipe
from tests.kernels.cpu.harness import fenced_machine
from tests.support import module


def on_a_device(shape):
    return relax.TensorType(shape, "float32", relax.VDevice("llvm"))


def kernels_of(mod, **options):
    """The description and the strategy of each kernel. No operator may be left to TVM."""
    lowered = regraft.Lower("cpu", dense=True, **options)(mod)
    functions = (each for _, each in sorted(lowered.functions_items(), key=lambda x: str(x[0])))
    return [(Recipe.of(f).operation, str(f.attrs[STRATEGY])) for f in functions if Recipe.of(f)]


def agrees(body, meaning, types=None, options=None, **inputs):
    """`meaning` runs in float64. Returns the module."""
    mod = module(body, **inputs | (types or {}))
    tensors = [
        torch.tensor(x, dtype=torch.float64 if x.dtype.kind == "f" else None)
        for x in inputs.values()
    ]
    expected = meaning(*tensors).numpy()
    main = fenced_machine(regraft.compile(mod, **options or {}))
    got = main(*map(tvm.runtime.tensor, inputs.values())).numpy()
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=3e-6 * scale)
    return mod
