"""Runs a model before and after its rewrite under ONNX Runtime, to compare them or to time them."""

from functools import partial
from pathlib import Path

import onnx
from tvm import relax

from regraft.indexing.reference import Array
from regraft.inspection.text import first_line
from regraft.inspection.verify.bench import Timing, medians
from regraft.inspection.verify.check import Comparison, against_original, failure
from regraft.inspection.verify.npz import names_in, read_inputs
from regraft.inspection.verify.trial import Trial, find_trials
from regraft.onnx_rewriting import ModelRewrite
from regraft.onnx_rewriting.driver import facts_of
from regraft.testing.onnx_runtime import Session
from regraft.testing.parameters import parameters_of

_SUBJECT = "the model before, both under ONNX Runtime"


def trial_of(model: onnx.ModelProto, file: Path, npz: Path | None, seed: int) -> Trial:
    """Finds inputs that `model`, which was read from `file`, accepts."""
    try:
        session = Session(model, file.parent)
    except RuntimeError as error:
        raise ValueError(f"ONNX Runtime cannot load the model: {first_line(error)}") from error
    names = session.required + (names_in(npz, session.optional, session.required) if npz else [])
    facts = facts_of(model, file)
    known = {x.name: y.expr for x, y in facts.lifted.imported.items() if x.is_graph_input()}
    for name in names:
        if name not in known:
            raise ValueError(
                f"cannot make the input `{name}`: no tensor of numbers of a known rank"
            )
    function = relax.Function([known[name] for name in names], relax.Tuple([]), relax.TupleType([]))
    parameters = parameters_of(function)
    given = read_inputs(npz, parameters, len(parameters)) if npz else {}

    def run(inputs: list[Array]) -> list[Array]:
        return session.run(dict(zip(names, inputs, strict=True)))

    return next(find_trials(run, function, names, given, facts.operations, seed))


def comparison(
    result: ModelRewrite, folder: Path, trial: Trial, tolerance: float | None
) -> Comparison:
    try:
        outputs = Session(result.after, folder).run(trial.by_name())
    except RuntimeError as error:
        return failure(_SUBJECT, error)
    return against_original(_SUBJECT, outputs, trial.outputs, tolerance)


def timing(result: ModelRewrite, folder: Path, trial: Trial, seconds: float) -> Timing:
    sessions = (Session(x, folder, is_optimised=True) for x in (result.before, result.after))
    before, after = medians([partial(each.call, trial.by_name()) for each in sessions], seconds)
    return Timing(before, after)
