"""A pattern language for Relax that understands array attributes and explains its misses."""

from regraft.graph.build import build
from regraft.graph.value import Value
from regraft.matcher.attributes import (
    by_rank,
    literally,
    moved_axis,
    one_of,
    satisfies,
    subset_of,
    superset_of,
)
from regraft.matcher.calls import is_op, is_tuple, is_tuple_get_item, op
from regraft.matcher.constants import is_const, is_shape
from regraft.matcher.explain import why_not
from regraft.matcher.pattern import Pattern, capture, wildcard
from regraft.matcher.rules import Declined, Rule, RuleError, require, rule
from regraft.matcher.search import Match, find
from regraft.matcher.sequences import rest
from regraft.matcher.structure import optional, repeated, together

__all__ = [
    "Declined",
    "Match",
    "Pattern",
    "Rule",
    "RuleError",
    "Value",
    "build",
    "by_rank",
    "capture",
    "find",
    "is_const",
    "is_op",
    "is_shape",
    "is_tuple",
    "is_tuple_get_item",
    "literally",
    "moved_axis",
    "one_of",
    "op",
    "optional",
    "repeated",
    "require",
    "rest",
    "rule",
    "satisfies",
    "subset_of",
    "superset_of",
    "together",
    "why_not",
    "wildcard",
]
