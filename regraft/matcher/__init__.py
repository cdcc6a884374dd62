"""A pattern language for Relax and ONNX that compares attributes by meaning and explains misses."""

from regraft.graph.build import build
from regraft.graph.conditions import Size
from regraft.graph.folding import fold
from regraft.graph.value import Value
from regraft.matcher.arrays import by_rank, literally, moved_axis, subset_of, superset_of
from regraft.matcher.engine.attributes import one_of, satisfies
from regraft.matcher.engine.sequences import rest
from regraft.matcher.engine.state import Declined
from regraft.matcher.examples import by_example
from regraft.matcher.explain import why_not
from regraft.matcher.match import Match
from regraft.matcher.pattern import Pattern
from regraft.matcher.rules import Rule, RuleError, require, rule
from regraft.matcher.search import find
from regraft.matcher.vocabulary import (
    any_association,
    capture,
    is_call,
    is_const,
    is_op,
    is_shape,
    is_tuple,
    is_tuple_get_item,
    op,
    optional,
    repeated,
    together,
    wildcard,
)

__all__ = [
    "Declined",
    "Match",
    "Pattern",
    "Rule",
    "RuleError",
    "Size",
    "Value",
    "any_association",
    "build",
    "by_example",
    "by_rank",
    "capture",
    "find",
    "fold",
    "is_call",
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
