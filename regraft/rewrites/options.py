"""The options of the pipeline, which every entry point takes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TypedDict, get_args

from regraft.indexing.reference import Bounds
from regraft.matcher import Rule
from regraft.rewrites.rules import checked_names
from regraft.tvm_helpers.donation import Donation, as_list


class Keywords(TypedDict, total=False):
    """`Options`, as keyword arguments."""

    donate: Donation
    bounds: Bounds | None
    distinct: bool
    deterministic: bool
    assume_finite: bool
    skip: Collection[str]
    rules: Rule | Iterable[Rule]
    dense: bool


@dataclass
class Options:
    """Checked when made, so that a mistake shows before any work is done."""

    donate: Donation = ()
    """Parameters, by name or position, that the function may overwrite."""
    bounds: Bounds | None = None
    """What an index out of range does. None is the back end's default."""
    distinct: bool = False
    """A promise that no assignment names an element twice."""
    deterministic: bool = False
    """Makes reductions on a device repeat bit for bit."""
    assume_finite: bool = False
    """Allows the rules that hold only without infinities and NaN."""
    skip: Collection[str] = ()
    """Names of built-in rules to leave out."""
    rules: Rule | Iterable[Rule] = ()
    """The user's own. They run first, but for those that match gathers and scatters."""
    dense: bool = True
    """Whether a back end that has kernels for dense operators uses them, instead of TVM's."""

    def __post_init__(self) -> None:
        if self.bounds not in (None, *get_args(Bounds)):
            raise ValueError(f"bounds must be 'error' or 'drop', not {self.bounds!r}")
        self.donate, self.rules = as_list(self.donate), rule_list(self.rules)
        self.skip = checked_names([self.skip] if isinstance(self.skip, str) else self.skip)


def rule_list(rules: Rule | Iterable[Rule]) -> list[Rule]:
    listed = [rules] if isinstance(rules, Rule) else list(rules)
    for each in listed:
        if not isinstance(each, Rule):
            raise TypeError(f"{each!r} is not a rule; put @regraft.rule(pattern) above it")
    return listed
