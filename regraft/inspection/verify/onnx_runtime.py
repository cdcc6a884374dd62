"""Runs a model under ONNX Runtime, and finds the first node at which regraft differs from it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from regraft.formats import from_onnx
from regraft.formats.onnx_file import read_model
from regraft.indexing.reference import Array
from regraft.inspection.onnx_route.files import read
from regraft.inspection.text import first_line
from regraft.runtime.model import Model
from regraft.testing.comparison import first_difference
from regraft.testing.onnx_runtime import Session, arrays_in
from regraft.testing.running import flattened
from regraft.tvm_helpers.defaults import feeding, overridable_in
from regraft.tvm_helpers.names import parameter_named


def prepare(path: Path, inputs: Mapping[str, Array]) -> Callable[[], Any]:
    """A call of the file with ONNX Runtime's default settings."""
    return _bound(Session(read(path), path.parent, is_optimised=True), inputs)


def run(path: Path, inputs: Mapping[str, Array]) -> list[Array]:
    return arrays_in(_bound(Session(read(path), path.parent), inputs)())


def _bound(session: Session, inputs: Mapping[str, Array]) -> Callable[[], Any]:
    """A call of `session`. The required inputs go by position, since the importer renames them."""
    overriding = list(inputs)[len(session.required) :]
    names = session.required + [x for x in session.optional if parameter_named(x, overriding)]
    return partial(session.call, dict(zip(names, inputs.values(), strict=True)))


def diagnose(path: Path, inputs: Mapping[str, Array], tolerance: float | None) -> str:
    """Where the first difference arises, and how far ONNX Runtime differs from itself."""
    try:
        return f"{_locate(path, inputs, tolerance)}; {_own_spread(path, inputs, tolerance)}"
    except Exception as error:  # The difference stands, whatever ONNX Runtime raises here.
        return f"its cause could not be traced ({first_line(error)})"


def _locate(path: Path, inputs: Mapping[str, Array], tolerance: float | None) -> str:
    """Runs both sides again, with every value as an output."""
    model = read_model(path)
    nodes = {name: node for node in model.graph.node for name in node.output[:1] if name}
    _set_outputs(model, list(nodes))
    theirs = dict(zip(nodes, _bound(Session(model, path.parent), inputs)(), strict=True))
    tensors = [name for name, value in theirs.items() if isinstance(value, np.ndarray)]
    _set_outputs(model, tensors)
    mod = from_onnx(model)
    mod = feeding(mod, inputs.keys() & overridable_in(mod))
    ours = flattened(Model(mod)(*inputs.values()))
    for name, value in zip(tensors, ours, strict=True):
        if found := first_difference([value], [theirs[name]], tolerance):
            node, gap = nodes[name], _largest_gap([value], [theirs[name]])
            is_flip = "int" in str(value.dtype) and gap == 1
            amount = (
                "by one, as when a rounding falls the other way"
                if is_flip
                else f"by up to {gap:.3g}"
            )
            place = f"the {node.op_type} node {node.name or name!r}"
            share = f"{found.count} of {value.size} elements"
            return f"it first arises at {place}, where {share} differ {amount}"
    return "no node differs on its own, with default options and no rules of yours"


def _set_outputs(model: onnx.ModelProto, names: Sequence[str]) -> None:
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)


def _own_spread(path: Path, inputs: Mapping[str, Array], tolerance: float | None) -> str:
    plain, optimised = run(path, inputs), arrays_in(prepare(path, inputs)())
    if first_difference(optimised, plain, tolerance) is None:
        return "ONNX Runtime agrees with itself, optimised or not"
    gap = _largest_gap(optimised, plain)
    return f"ONNX Runtime differs from itself by up to {gap:.3g} once it optimises the graph"


def _largest_gap(ones: Sequence[Array], others: Sequence[Array]) -> float:
    pairs = zip(ones, others, strict=True)
    gaps = (abs(x.astype("float64") - y) if x.shape == y.shape else np.inf for x, y in pairs)
    with np.errstate(invalid="ignore"):
        return max(float(np.fmax.reduce(np.ravel(each), initial=0)) for each in gaps)
