"""Inputs that a model accepts, with its outputs as NumPy has them."""

from dataclasses import dataclass
from pathlib import Path

from regraft.formats import initial_state
from regraft.indexing.reference import Array
from regraft.inspection.baseline import Baseline
from regraft.inspection.inputs import Generator, parameters_of, read_inputs
from regraft.inspection.rewriting import Rewriting
from regraft.inspection.running import entry_name


@dataclass(frozen=True)
class Trial:
    names: list[str]
    inputs: list[Array]
    outputs: list[Array]
    generated: list[str]
    """The names of the inputs that are random."""
    assigns_twice: bool

    def shapes(self) -> dict[str, list[int]]:
        return {name: list(each.shape) for name, each in zip(self.names, self.inputs, strict=True)}


def make_trial(rewriting: Rewriting, npz: Path | None, seed: int) -> Trial:
    mod = rewriting.before
    baseline, entry = Baseline(mod), entry_name(mod)
    parameters = parameters_of(mod[entry])
    state = initial_state(mod) if entry == "main" else {}
    given = {name: tensor.numpy() for name, tensor in state.items()}
    if npz is not None:
        given |= read_inputs(npz, parameters, unnamed=len(parameters) - len(state))
    names = [each.name for each in parameters]
    generated = [name for name in names if name not in given]
    faults: list[Exception] = []
    for inputs in Generator(parameters, given, rewriting.journal.sites).candidates(seed):
        try:
            outputs, assigns_twice = baseline.run(inputs)
        except (IndexError, ValueError, RuntimeError) as fault:
            faults.append(fault)
            continue
        if not (assigns_twice and rewriting.options.distinct):
            return Trial(names, inputs, outputs, generated, assigns_twice)
        faults.append(ValueError("an assignment names an element twice, despite --distinct"))
    cause = str(faults[0]).strip().splitlines()[0]
    if not generated:
        raise ValueError(f"the model does not accept these inputs: {cause}")
    raise ValueError(
        f"found no values for {', '.join(generated)} that the model accepts ({cause}); "
        "give them with --inputs"
    )
