"""Rules and patterns that the user wrote, in files or on the command line."""

import builtins
import contextlib
import runpy
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from regraft import matcher
from regraft.graph.operators import unknown_name
from regraft.matcher import Declined, Match, Pattern, Rule, find
from regraft.matcher.search import Program, matches_at
from regraft.rewrites.rules import RULES


def definitions_in(path: Path) -> dict[str, Any]:
    try:
        return runpy.run_path(str(path), run_name=path.stem)
    except (Exception, SystemExit) as error:  # Or sys.exit(0) would pass for a success.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise ValueError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error


def rules_in(paths: Iterable[Path]) -> list[Rule]:
    """In the order of their definition. A built-in rule that a file imports is not its own."""
    found: dict[Rule, None] = {}
    for path in paths:
        defined = [each for each in definitions_in(path).values() if isinstance(each, Rule)]
        if not (own := [rule for rule in defined if RULES.get(rule.name) is not rule]):
            raise ValueError(f"{path}: it defines no rule; put @regraft.rule(pattern) above one")
        found |= dict.fromkeys(own)
    return list(found)


class _Names(dict[str, Any]):
    """A name that means nothing else is a capture."""

    def __missing__(self, name: str) -> Any:
        if name == "_":
            return matcher.wildcard()
        return getattr(builtins, name) if name in _BUILT_INS else matcher.capture(name)


_BUILT_INS = ("len", "list", "range", "tuple")


def parse_pattern(text: str, paths: Iterable[Path]) -> Pattern | Rule:
    known = {name: getattr(matcher, name) for name in matcher.__all__}
    for path in paths:
        known |= definitions_in(path)
    if text.strip().isidentifier() and text.strip() not in known:
        example = "a pattern looks like op.add(x, y)"
        raise ValueError(f"{unknown_name('pattern or rule', text.strip(), known)} ({example})")
    try:
        sought = eval(text.strip(), known, _Names(known))
    except Exception as error:
        raise ValueError(f"the pattern is invalid: {type(error).__name__}: {error}") from error
    if not isinstance(sought, Pattern | Rule):
        raise ValueError(f"the pattern is invalid: it is of type {type(sought).__name__}")
    return sought


def matches_of(sought: Pattern | Rule, program: Program) -> list[Match]:
    """For a rule, only those at which it would fire."""
    if not isinstance(sought, Rule):
        return find(sought, program)
    firing = (_first_to_fire(sought, found) for found in find(sought.pattern, program))
    return list(filter(None, firing))


def _first_to_fire(rule: Rule, found: Match) -> Match | None:
    for match in matches_at(rule.pattern, found.root, is_strict=True, function=found.function):
        with contextlib.suppress(Declined):
            rule.replacements(match)
            return match
    return None
