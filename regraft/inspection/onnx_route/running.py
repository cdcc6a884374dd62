"""Runs a model before and after its rewrite under ONNX Runtime, to compare them or to time them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from tvm import relax

from regraft.indexing.reference import Array
from regraft.inspection.text import first_line
from regraft.inspection.verify.bench import Timing, medians
from regraft.inspection.verify.check import Comparison, against_original, failure
from regraft.inspection.verify.npz import names_in, parameters_of, read_inputs
from regraft.onnx_rewriting import Surgery
from regraft.onnx_rewriting.driver import facts_of
from regraft.onnx_rewriting.writer import Facts
from regraft.testing.comparison import is_all_nan
from regraft.testing.inputs import generators
from regraft.testing.onnx_runtime import arrays_in, session_for

_SUBJECT = "the model before, both under ONNX Runtime"


@dataclass(frozen=True)
class Trial:
    surgery: Surgery
    folder: Path
    inputs: dict[str, Array]
    generated: list[str]
    outputs: list[Array]
    """The original model's."""

    def comparison(self, tolerance: float | None) -> Comparison:
        try:
            session = session_for(self.surgery.after, self.folder, is_exact=True)
            outputs = arrays_in(session.run(None, self.inputs))
        except Exception as error:  # ONNX Runtime has classes of its own.
            return failure(_SUBJECT, error)
        return against_original(_SUBJECT, outputs, self.outputs, tolerance)

    def timing(self, seconds: float) -> Timing:
        sessions = [session_for(x, self.folder) for x in (self.surgery.before, self.surgery.after)]
        before, after = medians([partial(x.run, None, self.inputs) for x in sessions], seconds)
        return Timing(before, after)


def trial_of(surgery: Surgery, file: Path, npz: Path | None, seed: int) -> Trial:
    """Finds inputs that the model accepts, preferring those for which no output is all NaN."""
    folder = file.parent
    try:
        session = session_for(surgery.before, folder, is_exact=True)
    except Exception as error:
        raise ValueError(f"ONNX Runtime cannot load the model: {first_line(error)}") from error
    names = [each.name for each in session.get_inputs()]
    if npz:
        names += names_in(npz, [x.name for x in session.get_overridable_initializers()], names)
    found, cause = None, ""
    for inputs, generated in _candidates(facts_of(surgery.before, file), names, npz, seed):
        try:
            found = Trial(surgery, folder, inputs, generated, arrays_in(session.run(None, inputs)))
        except Exception as error:
            cause = first_line(error)
        if found and not any(map(is_all_nan, found.outputs)):
            break
    if found is None:
        raise ValueError(
            f"the model does not accept the inputs ({cause}); give others with --inputs"
        )
    return found


def _candidates(
    facts: Facts, names: list[str], npz: Path | None, seed: int
) -> Iterator[tuple[dict[str, Array], list[str]]]:
    known = {x.name: y.expr for x, y in facts.lifted.imported.items() if x.is_graph_input()}
    for name in names:
        if name not in known:
            raise ValueError(
                f"cannot make the input `{name}`: no tensor of numbers of a known rank"
            )
    function = relax.Function([known[name] for name in names], relax.Tuple([]), relax.TupleType([]))
    parameters = parameters_of(function)
    given = {} if npz is None else read_inputs(npz, parameters, len(parameters))
    generated = [name for name, x in zip(names, parameters, strict=True) if x.name not in given]
    choices = generators(function, given, facts.operations)
    for arrays in (arrays for each in choices for arrays in each.candidates(seed)):
        inputs = dict(zip(names, arrays, strict=True))
        yield inputs, generated
        if not generated:
            return
        yield inputs | {name: np.asarray(abs(inputs[name])) for name in generated}, generated
