"""Every operator that can be generated has a reference, which reads its attributes as TVM does."""

import contextlib
from random import Random

import numpy as np
import pytest
import tvm

from regraft.graph.operators import DESCRIBED
from regraft.rewrites import Lower
from regraft.rewrites.tvm_repairs.passes.empty_library import with_placeholder_kernel
from regraft.testing.running import Runner
from regraft.testing.soundness.graphs.choices import Choices, Invalid
from regraft.testing.soundness.graphs.draws import Draws, Hints
from regraft.testing.soundness.graphs.generator import Generator
from regraft.testing.soundness.inputs import Domain
from regraft.testing.soundness.operator_set import ERRORS
from regraft.testing.soundness.relax.calls import SIGNATURES
from regraft.testing.soundness.relax.operators import Relax
from regraft.testing.soundness.relax.spellings import any_call_of
from regraft.testing.soundness.standard import Standard

RELAX = Relax()


def cases(name, count, given=()):
    """Programs of one operator, with inputs on which they have a meaning and their results."""
    random, arrays = Random(0), np.random.default_rng(0)
    for _ in range(20 * count):
        with contextlib.suppress(Invalid, *ERRORS):
            draws = Draws(Choices(dict(given), random), Hints())
            program = Generator(any_call_of(name), RELAX, draws).program()
            graph = RELAX.runnable(RELAX.built(program))
            inputs = Domain(graph, program.sizes).drawn(arrays, "positive", (), Standard())
            yield program, inputs, graph.run(inputs).outputs
            if not (count := count - 1):
                return
    raise AssertionError(f"hardly any graph of {name} has a meaning")


@pytest.mark.parametrize("name", [*SIGNATURES, *sorted(DESCRIBED)])
def test_the_printed_graph_is_the_one_that_was_run(name):
    for program, inputs, outputs in cases(name, 2):
        imports, lines = RELAX.source(program)
        exec("\n".join([*imports, *lines]), names := {"np": np})
        pasted = RELAX.runnable(names["graph"])
        for new, old in zip(pasted.run(inputs).outputs, outputs, strict=True):
            np.testing.assert_array_equal(new, old, strict=True)


# TVM compiles no call of the first three, and the runner takes a shape for several results.
NOT_COMPILED = {"ewise_fma", "wrap_param", "nn.pixel_shuffle", "shape_of"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(SIGNATURES.keys() - NOT_COMPILED))
def test_the_reference_agrees_with_compiled_code_on_ordinary_inputs(name):
    plain = {"dtype": "float32", "sizes": "small", ":symbolic": (), ":others": 0, "weights": False}
    compared = 0
    for program, inputs, wanted in cases(name, 6, plain):
        try:
            mod = Lower("llvm", dense=name == "clip")(RELAX.built(program))
            executable = tvm.compile(with_placeholder_kernel(mod), "llvm")
        except tvm.error.InternalError:  # It lacks some layouts and dtypes.
            continue
        got = Runner(executable, "main", tvm.cpu()).run(list(inputs.values()))
        for new, old in zip(got, wanted, strict=True):
            source = "\n".join(RELAX.source(program)[1])
            np.testing.assert_allclose(new, old, 1e-3, 1e-4, err_msg=source)
        compared += 1
    assert compared
