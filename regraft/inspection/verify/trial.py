"""Inputs that a model accepts, with its outputs as NumPy has them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm

from regraft.formats import initial_state
from regraft.indexing.reference import Array
from regraft.inspection.rewriting import Rewriting
from regraft.inspection.text import first_line
from regraft.inspection.verify.baseline import Baseline, IndexFault
from regraft.inspection.verify.npz import Parameter, parameters_of, read_inputs
from regraft.testing.comparison import is_all_nan, is_float
from regraft.testing.inputs import generators
from regraft.testing.running import CALL_ERRORS
from regraft.tvm_helpers.donation import entry_name


@dataclass(frozen=True)
class Trial:
    names: list[str]
    inputs: list[Array]
    outputs: list[Array]
    generated: list[str]
    """The names of the inputs that are random."""
    assigns_twice: bool
    baseline: Baseline

    def by_name(self) -> dict[str, Array]:
        return dict(zip(self.names, self.inputs, strict=True))

    def shapes(self) -> dict[str, list[int]]:
        return {name: list(each.shape) for name, each in self.by_name().items()}


def trials(rewriting: Rewriting, npz: Path | None, seed: int) -> Iterator[Trial]:
    """Runs the original on generated inputs, and yields those that it accepts. Raises if none."""
    mod, entry = rewriting.before, entry_name(rewriting.before)
    baseline, parameters = Baseline(mod), parameters_of(mod[entry])
    given = _given_inputs(mod, parameters, npz)
    names = [each.name for each in parameters]
    generated = [name for name in names if name not in given]

    def run(inputs: list[Array]) -> Trial:
        outputs, assigns_twice = baseline.run(inputs)
        if assigns_twice and rewriting.options.distinct:
            raise ValueError("an assignment names an element twice, despite --distinct")
        return Trial(names, inputs, outputs, generated, assigns_twice, baseline)

    def with_some_numbers(inputs: list[Array], free: set[str]) -> Trial:
        trial = run(inputs)
        for remedy in _NAN_REMEDIES:
            if any(map(is_all_nan, trial.outputs)):
                pairs = zip(names, inputs, strict=True)
                trial = run([np.asarray(remedy(x), x.dtype) if n in free else x for n, x in pairs])
        return trial

    faults: list[Exception] = []
    operations = [site.operation for site in rewriting.journal.sites if site.function == entry]
    for generator in generators(mod[entry], given, operations):
        has_any = False
        for inputs in generator.candidates(seed):
            try:
                trial = with_some_numbers(inputs, set(generated) - generator.indices)
            except CALL_ERRORS as fault:
                faults.append(fault)
            else:
                has_any = True
                yield trial
        if has_any:
            return
    raise _refusal(generated, faults[-1])


def _given_inputs(
    mod: tvm.IRModule, parameters: Sequence[Parameter], npz: Path | None
) -> dict[str, Array]:
    state = initial_state(mod) if entry_name(mod) == "main" else {}
    given = {name: tensor.numpy() for name, tensor in state.items()}
    if npz is not None:
        given |= read_inputs(npz, parameters, unnamed=len(parameters) - len(state))
    return given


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
