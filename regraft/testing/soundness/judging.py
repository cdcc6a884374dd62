"""Whether a graph and its rewrite differ on one input, by more than rounding."""

import enum
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from regraft.matcher import Match, Value
from regraft.testing.comparison import unequal
from regraft.testing.reference.table import Array, is_float
from regraft.testing.soundness.inputs import Domain
from regraft.testing.soundness.operator_set import (
    ERRORS,
    Arithmetic,
    Inputs,
    Run,
    Runnable,
    Unrunnable,
)
from regraft.testing.soundness.standard import Standard

# The first three are in units of the last place. Constants and attributes are often written with
# no more digits than a float32 has, whatever the type of the tensors.
_OF_THE_RESULT, _OF_THE_LARGEST, _NOISE = 16, 8, 4
_FINEST, _DIGITS_WRITTEN = 2.0**-23, 1e-4
_NOISY_RUNS = 12


class Agreement(enum.Enum):
    SAME = enum.auto()
    ROUNDING = enum.auto()
    VOID = enum.auto()
    """The original has no meaning on this input, or an assumption excludes it."""


Judgement = Agreement | str
"""A string says how the two differ."""


def judge(
    before: Runnable,
    after: Runnable,
    match: Match,
    inputs: Inputs,
    domain: Domain,
    standard: Standard,
) -> Judgement:
    try:
        old = before.run(inputs)
    except IndexError as error:
        if standard.assumes_valid_indices or not _loses_index_error(
            before, after, match.root, inputs, domain
        ):
            return Agreement.VOID
        return f"the original raises an IndexError ({error}), and the rewritten graph gives a value"
    except ERRORS:
        return Agreement.VOID
    if not standard.admits(old, match):
        return Agreement.VOID
    try:
        new = after.run(inputs)
    except ERRORS as error:
        if isinstance(error, ArithmeticError) and not standard.exact and _wide(after, inputs):
            return Agreement.ROUNDING
        return f"the rewritten graph fails, and the original does not: {error}"
    if change := _change_of_type(old.outputs, new.outputs):
        wide = [_wide(each, inputs) for each in (before, after)]
        shapes = [[each.shape for each in run.outputs] for run in wide if run]
        are_alike = len(shapes) == 2 and shapes[0] == shapes[1]
        has_same_dtypes = [x.dtype for x in old.outputs] == [x.dtype for x in new.outputs]
        return Agreement.ROUNDING if are_alike and has_same_dtypes else change
    masks = [unequal(*pair, standard.exact) for pair in zip(old.outputs, new.outputs, strict=True)]
    if not any(each.any() for each in masks):
        return Agreement.SAME
    if not standard.exact:
        masks = _beyond_rounding(before, after, inputs, old, new)
    return _first_change(masks, old.outputs, new.outputs) or Agreement.ROUNDING


def _loses_index_error(
    before: Runnable, after: Runnable, root: Value, inputs: Inputs, domain: Domain
) -> bool:
    """Whether `after` accepts a bad index on which `root` depends. Others may go unreported."""
    try:
        after.run(inputs)
        one, other = (
            before.run(domain.repaired(inputs, end)).array_of(root) for end in (False, True)
        )
    except ERRORS:
        return False
    if not isinstance(one, np.ndarray) or not isinstance(other, np.ndarray):
        return False
    return one.shape != other.shape or bool(unequal(one, other).any())


def _wide(graph: Runnable, inputs: Inputs) -> Run | None:
    """The run in float64, or None if it fails."""
    try:
        return graph.run(inputs, Arithmetic(is_wide=True))
    except (*ERRORS, Unrunnable):
        return None


def _change_of_type(old: Sequence[Array], new: Sequence[Array]) -> str | None:
    if len(old) != len(new):
        return f"there are {len(new)} outputs, and were {len(old)}"
    for at, (one, other) in enumerate(zip(old, new, strict=True)):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return f"output {at} is {other.dtype} {other.shape}, and was {one.dtype} {one.shape}"
    return None


def _first_change(masks: Sequence[Array], old: Sequence[Array], new: Sequence[Array]) -> str | None:
    for at, differs in enumerate(masks):
        if differs.any():
            index = tuple(map(int, np.argwhere(differs)[0]))
            place = f"output {at} at {list(index)}" if index else f"output {at}"
            return f"{place} is {new[at][index]!s}, and was {old[at][index]!s}"
    return None


def _beyond_rounding(
    before: Runnable, after: Runnable, inputs: Inputs, old: Run, new: Run
) -> list[Array]:
    """The elements that differ in their own types and in float64, by more than noise moves them.

    A tolerance alone cannot tell: `floor` or a small divisor magnifies an error without limit.
    """
    floats = filter(is_float, [*inputs.values(), *before.constants, *old.outputs])
    unit = max([_FINEST, *(float(ml_dtypes.finfo(each.dtype).eps) for each in floats)])
    masks = _far_apart(old, new, unit, [0] * len(old.outputs))
    if not any(each.any() for each in masks):
        return masks
    wide_old, wide_new = _wide(before, inputs), _wide(after, inputs)
    if not wide_old or not wide_new or wide_old.leaves_range:
        return []
    if [x.shape for x in wide_old.outputs] != [x.shape for x in wide_new.outputs]:
        return []
    spreads = _spread(before, wide_old, inputs, unit), _spread(after, wide_new, inputs, unit)
    still = _far_apart(
        wide_old, wide_new, unit, [4 * (x + y) for x, y in zip(*spreads, strict=True)]
    )
    return [one & other for one, other in zip(masks, still, strict=True)]


def _far_apart(old: Run, new: Run, unit: float, slack: Sequence[Array | float]) -> list[Array]:
    """A sum that cancels keeps the error of its terms, so the largest float sets a floor."""
    sizes = (np.abs(each, dtype=np.float64) for each in old.floats)
    largest = max((each.max(initial=0, where=np.isfinite(each)) for each in sizes), default=0)
    found = []
    for one, other, more in zip(old.outputs, new.outputs, slack, strict=True):
        if is_float(one):
            size = np.nan_to_num(np.abs(one.astype(np.float64)), posinf=0)
            more = more + size * max(_OF_THE_RESULT * unit, _DIGITS_WRITTEN)
            more = more + _OF_THE_LARGEST * unit * largest
        found.append(unequal(one, other) & (_distance(one, other) > more))
    return found


def _distance(one: Array, other: Array) -> Array:
    """Infinite where only one is NaN. Integers that differ are at least one apart."""
    with np.errstate(all="ignore"):
        apart = np.nan_to_num(np.abs(one.astype(np.float64) - other), nan=np.inf, posinf=np.inf)
    least = 0 if is_float(one) else 1
    return np.where(unequal(one, other), np.maximum(apart, least), 0)


def _spread(graph: Runnable, plain: Run, inputs: Inputs, unit: float) -> list[Array]:
    """How far each element moves when what may have been rounded is disturbed."""
    spreads = [np.zeros(each.shape) for each in plain.outputs]
    for seed in range(_NOISY_RUNS):
        try:
            noisy = graph.run(inputs, Arithmetic(True, _NOISE * unit, seed)).outputs
        except ERRORS:
            continue
        if [x.shape for x in plain.outputs] == [x.shape for x in noisy]:
            spreads = list(map(np.maximum, spreads, map(_distance, plain.outputs, noisy)))
    return spreads
