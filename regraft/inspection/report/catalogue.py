"""The rules, as `regraft rules` and the manual list them."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass

from regraft.matcher import Rule
from regraft.rewrites.rules import NEED_FINITE_VALUES, SKIP_MASKED_KEYS, STAGES, Stage


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    """Before -> after."""
    notes: str
    enabled: bool
    """Whether it runs without being asked for."""


def catalogue(own: Sequence[Rule] = ()) -> dict[str, list[Entry]]:
    """The rules of each stage, by its purpose, in the order in which they run."""
    stages = (Stage("Your own", tuple(own)), *STAGES)
    listed = {stage.purpose: list(map(_entry, stage.rules)) for stage in stages if stage.rules}
    skipping = "softmax(scores + mask) @ v -> the same over the keys that the mask lets through"
    return listed | {
        "Changing sizes, which no rule can do": [Entry(SKIP_MASKED_KEYS, skipping, "", False)]
    }


def _entry(rule: Rule) -> Entry:
    _, _, notes = (inspect.getdoc(rule.function) or "").partition("\n\n")
    return Entry(
        rule.name, rule.summary, " ".join(notes.split()), rule.name not in NEED_FINITE_VALUES
    )
