"""Calls a model as a decoding loop would, to find memory that one call shares with another."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from regraft.indexing.reference import Array
from regraft.inspection.verify.baseline import Baseline
from regraft.inspection.verify.calling import FlatModel
from regraft.inspection.verify.trial import Trial
from regraft.testing.comparison import Difference, difference, first_difference
from regraft.testing.running import CALL_ERRORS, flattened, leaves


@dataclass(frozen=True)
class Loop:
    """Repeated calls of the rewritten model, which start from the inputs of `trial`."""

    runner: FlatModel
    baseline: Baseline
    trial: Trial
    donated: Collection[str]
    updates: Mapping[str, int]
    """The result that replaces an input, where the model says so."""
    tolerance: float | None

    def differences(self, other: Trial, outputs: Sequence[Array]) -> Iterator[Difference | None]:
        """Makes a series of calls, the last of which has to give `outputs` again."""
        yield from self._feed_back(other)
        for inputs in (self.trial.inputs, other.inputs):
            yield from self._overwrite_results(inputs)
        yield from self._overwrite_results(_with_flags_flipped(self.trial), may_fail=True)
        yield first_difference(self.runner.run(self.trial.inputs), outputs, self.tolerance)

    def changed_inputs(
        self, arguments: Sequence[Any], inputs: Sequence[Array], label: str = "input"
    ) -> Iterator[Difference | None]:
        """Compares the arguments that were not donated with the `inputs` that they were made of."""
        for name, tensor, array in zip(self.trial.names, arguments, inputs, strict=True):
            if name not in self.donated:
                yield difference(f"{label} `{name}`", flattened(tensor)[0], array)

    def _feed_back(self, other: Trial) -> Iterator[Difference | None]:
        """Donate the results of one call to the next, which must not change the rest of them."""
        results = leaves(self.runner.call(*self.runner.arguments(self.trial.inputs)))
        before, inputs = flattened(results), list(other.inputs)
        arguments, fed = self.runner.arguments(inputs), self._replacements(before)
        for at, position in fed.items():
            inputs[at], arguments[at] = before[position], results[position]
        try:
            expected, _ = self.baseline.run(inputs)
        except CALL_ERRORS:  # These inputs do not go with that state.
            return
        yield first_difference(flattened(self.runner.call(*arguments)), expected, self.tolerance)
        for at, pair in enumerate(zip(flattened(results), before, strict=True)):
            if at not in fed.values():
                yield difference(f"after the next call, output {at}", *pair)

    def _replacements(self, outputs: Sequence[Array]) -> dict[int, int]:
        """For each donated input, its new value: the stated result, or else one of its type."""
        found = {at: self.updates[x] for at, x in enumerate(self.trial.names) if x in self.updates}
        for at, (name, x) in enumerate(zip(self.trial.names, self.trial.inputs, strict=True)):
            alike = (n for n, y in enumerate(outputs) if (y.shape, y.dtype) == (x.shape, x.dtype))
            if name in self.donated and (free := [n for n in alike if n not in found.values()]):
                found.setdefault(at, free[0])
        return found

    def _overwrite_results(
        self, inputs: Sequence[Array], may_fail: bool = False
    ) -> Iterator[Difference | None]:
        """Overwrites each result, as a donation may, and checks that nothing else changes."""
        arguments = self.runner.arguments(inputs)
        try:
            results = leaves(self.runner.call(*arguments))
        except CALL_ERRORS:
            if may_fail:  # The original model was never run on these inputs.
                return
            raise
        before = flattened(results)
        for at, (result, old) in enumerate(zip(results, before, strict=True)):
            subject = f"once others are overwritten, output {at}"
            yield difference(subject, flattened(result)[0], old)
            _overwrite(result, old)
        yield from self.changed_inputs(arguments, inputs, "once the outputs are overwritten, input")
        yield first_difference(self.runner.run(inputs), before, self.tolerance)


def _overwrite(result: Any, old: Array) -> None:
    new = np.asarray(old == 0).astype(old.dtype)
    if isinstance(result, np.ndarray):
        result[...] = new
    elif hasattr(result, "copyfrom") and old.size:
        result.copyfrom(new)


def _with_flags_flipped(trial: Trial) -> list[Array]:
    """The inputs with each boolean scalar negated, so that the other arm of an `if` runs too."""
    return [np.asarray(~x) if x.dtype == bool and x.size == 1 else x for x in trial.inputs]
