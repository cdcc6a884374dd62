"""Making a counterexample small, and writing it as Python."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from regraft.testing.reference.table import Array, is_float
from regraft.testing.soundness.graphs.choices import Choices, Invalid
from regraft.testing.soundness.graphs.terms import Program
from regraft.testing.soundness.operator_set import Inputs
from regraft.testing.soundness.source import array_source, literal_source
from regraft.testing.soundness.subject import Attempt, Subject
from regraft.testing.soundness.verdict import Counterexample

_MOST_GRAPHS, _MOST_ELEMENTS, _INPUTS = 400, 64, 24
_OPTIONS_TRIED = 3


def shrunk(
    subject: Subject,
    make: Callable[[Choices], Program],
    choices: Choices,
    attempt: Attempt,
    random: np.random.Generator,
) -> Counterexample:
    """Takes simpler choices for as long as the graph gets no larger and still refutes the rule."""
    program = make(choices := Choices(choices.taken, bound=choices.bound))
    seen, earlier = {program.key}, None
    while earlier is not program:
        earlier = program
        for label in list(choices.taken):
            for option in choices.simpler(label)[:_OPTIONS_TRIED]:
                simpler = Choices(choices.taken | {label: option}, bound=choices.bound)
                with contextlib.suppress(Invalid):
                    smaller = make(simpler)
                    is_worth_it = smaller.weight <= program.weight and len(seen) < _MOST_GRAPHS
                    if not is_worth_it or smaller.key in seen:
                        continue
                    seen.add(smaller.key)
                    if found := _refuting(subject, smaller, attempt.inputs, random):
                        choices, program, attempt = simpler, smaller, found
                        break
    return counterexample(subject, attempt, *subject.operators.source(program))


def _refuting(
    subject: Subject, program: Program, earlier: Inputs, random: np.random.Generator
) -> Attempt | None:
    attempt = subject.apply(subject.operators.built(program))
    if attempt.before:
        # What was wrong may show only on a rare value, which the earlier inputs have.
        cases = (
            case
            for inputs, domain in subject.drawn(attempt, program.sizes, random, _INPUTS)
            for case in ((_seeded(inputs, earlier, random), domain), (inputs, domain))
        )
        subject.compare(attempt, cases)
    return attempt if attempt.fault else None


def _seeded(inputs: Inputs, earlier: Inputs, random: np.random.Generator) -> Inputs:
    """`inputs`, with the elements of the `earlier` ones where name and dtype agree."""

    def like(array: Array, old: Array | None) -> Array:
        if old is None or not old.size or old.dtype != array.dtype:
            return array
        return (
            old if old.shape == array.shape else np.asarray(random.choice(old.ravel(), array.shape))
        )

    return {name: like(array, earlier.get(name)) for name, array in inputs.items()}


def counterexample(
    subject: Subject, attempt: Attempt, imports: Sequence[str], lines: Sequence[str]
) -> Counterexample:
    """Simplifies the inputs of `attempt`, and writes it out. `lines` build its graph."""
    for name in attempt.inputs:
        size = attempt.inputs[name].size
        for key in [slice(None), *range(size if size <= _MOST_ELEMENTS else 0)]:
            attempt = _with_simpler(subject, attempt, name, key)
    given = (f"{literal_source(name)}: {array_source(x)}" for name, x in attempt.inputs.items())
    assumed = sorted(subject.standard.assumed)
    options = (
        ", exact=True" * subject.standard.exact
        + f", assume={literal_source(assumed)}" * bool(assumed)
    )
    code = [
        "import numpy as np",
        *imports,
        "",
        *lines,
        f"inputs = {{{', '.join(given)}}}",
        f"assert_sound_on({subject.name}, graph, inputs{options})",
    ]
    return Counterexample(attempt.fault, attempt.graph, attempt.inputs, "\n".join(code))


def _with_simpler(subject: Subject, attempt: Attempt, name: str, key: slice | int) -> Attempt:
    """`attempt` with a simpler value at `key` of an input, if it still refutes the rule."""
    array = attempt.inputs[name]
    with np.errstate(all="ignore"):
        rounded = [np.round(array.flat[key], digits) for digits in (0, 1, 2) if is_float(array)]
    for simpler in itertools.chain(
        (0, 1, -1, 2) if array.dtype.kind not in "ub" else (0, 1), rounded
    ):
        changed = array.copy()
        changed.flat[key] = simpler
        if changed.tobytes() == array.tobytes():
            break
        trial = replace(attempt, fault="" if attempt.after else attempt.fault)
        subject.compare(trial, [subject.case(attempt, {**attempt.inputs, name: changed})])
        if trial.fault:
            return trial
    return attempt
