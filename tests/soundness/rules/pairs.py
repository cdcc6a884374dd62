"""Wrong rules, each with its corrected twin."""

import functools
from dataclasses import dataclass
from typing import Any

import regraft
from regraft.matcher import Rule, require


@dataclass(frozen=True)
class Pair:
    wrong: Rule
    right: Rule
    options: dict[str, Any]
    """For `verify`, on both."""


def pair(pattern, **options):
    """Two rules from one function, whose first parameter says whether it is to be right."""

    def make(function):
        def twin(is_right):
            bound = functools.partial(function, is_right)
            bound.__name__ = function.__name__
            return regraft.rule(pattern)(bound)

        return Pair(twin(False), twin(True), options)

    return make


def guard(is_right, condition):
    """The condition that the wrong rule leaves out."""
    require(not is_right or condition, "it would be wrong")


def pairs_in(module):
    return {name: each for name, each in vars(module).items() if isinstance(each, Pair)}
