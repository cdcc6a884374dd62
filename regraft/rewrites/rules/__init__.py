"""The built-in rules, one file for each family, and the order in which they run."""

from collections.abc import Collection
from dataclasses import dataclass

from regraft.graph.operators import unknown_name
from regraft.matcher import Rule
from regraft.rewrites.rules import (
    concats,
    empties,
    exporters,
    indices,
    lifting,
    masks,
    operands,
    selects,
    updates,
    views,
)


@dataclass(frozen=True)
class Stage:
    purpose: str
    rules: tuple[Rule, ...]


SPELLINGS = Stage(
    "Spellings that have to be seen before their parts are lifted",
    (
        empties.drop_empty_work,
        *exporters.RULES,
        *masks.RULES,
        lifting.take_with_nan,
        lifting.scatter_mean,
    ),
)
LIFTS = Stage("Lifting the indexed operators", lifting.RULES)
STRUCTURE = Stage(
    "Finding what is indexed, and by what",
    (*indices.RULES, *views.RULES, *updates.RULES, *concats.RULES, *selects.RULES),
)
FUSION = Stage(
    "Absorbing the operands. This hides views that the rules above look for, so it comes last",
    operands.RULES,
)
STAGES = (SPELLINGS, LIFTS, STRUCTURE, FUSION)

RULES = {rule.name: rule for stage in STAGES for rule in stage.rules}

NEED_FINITE_VALUES = frozenset([selects.blend_one_hot.name])
NEED_A_KERNEL = frozenset(
    rule.name for rule in (concats.copy_shifted_parts, concats.split_rotation)
)
"""Plain Relax could only say these by indexing each row, which is slower than what they replace."""


def check_names(names: Collection[str]) -> None:
    for name in names:
        if name not in RULES:
            raise ValueError(unknown_name("rule", name, RULES))
