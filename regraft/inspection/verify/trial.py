"""Finds inputs that the original model accepts, and keeps its outputs to compare with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tvm import relax

from regraft.formats import initial_state
from regraft.indexing.operations import Operation
from regraft.indexing.reference import Array
from regraft.inspection.rewriting import Rewriting
from regraft.inspection.text import first_line
from regraft.inspection.verify.baseline import Baseline, IndexFault
from regraft.inspection.verify.npz import read_inputs
from regraft.testing.comparison import is_all_nan
from regraft.testing.inputs import accepted_runs
from regraft.testing.parameters import parameters_of
from regraft.testing.reference.table import is_float
from regraft.testing.running import CALL_ERRORS
from regraft.tvm_helpers.donation import entry_name


@dataclass(frozen=True)
class Trial:
    names: list[str]
    inputs: list[Array]
    outputs: list[Array]
    generated: list[str]
    """The names of the inputs that are random."""

    def by_name(self) -> dict[str, Array]:
        return dict(zip(self.names, self.inputs, strict=True))

    def shapes(self) -> dict[str, list[int]]:
        return {name: list(each.shape) for name, each in self.by_name().items()}


def trials(
    rewriting: Rewriting, baseline: Baseline, npz: Path | None, seed: int
) -> Iterator[Trial]:
    """The trials of a Relax module. Its state starts at the stored values."""
    mod, entry = rewriting.before, entry_name(rewriting.before)
    parameters, state = parameters_of(mod[entry]), initial_state(mod) if entry == "main" else {}
    given = {name: tensor.numpy() for name, tensor in state.items()}
    if npz is not None:
        given |= read_inputs(npz, parameters, unnamed=len(parameters) - len(state))

    def run(inputs: list[Array]) -> list[Array]:
        outputs, assigns_twice = baseline.run(inputs)
        if assigns_twice and rewriting.options.distinct:
            raise ValueError("an assignment names an element twice, despite --distinct")
        return outputs

    operations = [site.operation for site in rewriting.journal.sites if site.function == entry]
    return find_trials(run, mod[entry], [x.name for x in parameters], given, operations, seed)


def find_trials(
    run: Callable[[list[Array]], list[Array]],
    function: relax.Function,
    names: list[str],
    given: Mapping[str, Array],
    operations: Sequence[Operation],
    seed: int,
) -> Iterator[Trial]:
    """Yields the inputs of `function` that `run` accepts, and raises if there are none.

    `names` are what the user calls its parameters, which an importer may have renamed.
    """
    parameters = [str(each.name) for each in function.params]
    generated = [name for name, key in zip(names, parameters, strict=True) if key not in given]

    def trial(drawn: list[Array], indices: set[str]) -> Trial:
        inputs, outputs = drawn, run(drawn)
        is_free = [key not in given and key not in indices for key in parameters]
        for remedy in _NAN_REMEDIES if any(is_free) else ():
            if any(map(is_all_nan, outputs)):
                pairs = zip(drawn, is_free, strict=True)
                inputs = [np.asarray(remedy(x), x.dtype) if free else x for x, free in pairs]
                outputs = run(inputs)
        return Trial(names, inputs, outputs, generated)

    try:
        yield from accepted_runs(trial, function, given, operations, seed)
    except CALL_ERRORS as fault:
        raise _refusal(generated, fault) from fault


def _as_mask(array: Array) -> Array:
    """Ones and zeros, with a one first in each row, so that attention has something to look at."""
    mask = np.asarray(array.astype("float64") % 4 >= 1)
    mask[(..., slice(1))[: mask.ndim + 1]] = True
    return mask


_NAN_REMEDIES: Sequence[Callable[[Array], Array]] = (
    lambda x: x if is_float(x) else _as_mask(x),
    lambda x: abs(x) if is_float(x) else _as_mask(x),
    lambda x: 0.25 + x.astype("float64") % 0.5 if is_float(x) else np.ones_like(x),
    lambda x: 1 + abs(x) if is_float(x) else np.ones_like(x),
    np.ones_like,
)
"""Changes to the inputs other than indices, in the order to try while an output is all NaN.

The causes are masks with other values than 0 and 1, and functions such as `log` and `acos`.
"""


def _refusal(generated: list[str], fault: Exception) -> ValueError:
    behind, cause = fault.inputs if isinstance(fault, IndexFault) else (), first_line(fault)
    guessed = [name for name in behind if name in generated] if behind else generated
    given = ", ".join(f"`{name}`" for name in behind if name not in generated)
    if not guessed:
        source = f" (the index comes from {given})" if given else ""
        return ValueError(f"the model does not accept these inputs: {cause}{source}")
    beside = f" with the given {given}" if given else ""
    return ValueError(
        f"found no values for {', '.join(guessed)} that the model accepts{beside} "
        f"({cause}); give them with --inputs"
    )
