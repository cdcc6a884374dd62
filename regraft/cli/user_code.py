"""Rules and patterns that the user wrote, in files or on the command line."""

import builtins
import contextlib
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from regraft import matcher, patterns
from regraft.graph.operators import unknown_name
from regraft.matcher import Declined, Match, Pattern, Rule, Value
from regraft.matcher.explain import first_match, pattern_of, roots_to_try
from regraft.matcher.search import Graphs, find_in
from regraft.rewrites.rules import RULES


def definitions_in(path: Path) -> dict[str, Any]:
    try:
        with _importing_from(path.resolve().parent):
            return runpy.run_path(str(path), run_name=path.stem)
    except (Exception, SystemExit) as error:  # A sys.exit(0) must not look like success.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise ValueError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Puts `folder` first on the path, and afterwards last, so that it shadows no later import."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def rules_in(paths: Iterable[Path]) -> list[Rule]:
    """The rules that the files define, in order, without built-in ones that they import."""
    found: dict[Rule, None] = {}
    for path in paths:
        defined = [each for each in definitions_in(path).values() if isinstance(each, Rule)]
        if not (own := [rule for rule in defined if RULES.get(rule.name) is not rule]):
            raise ValueError(f"{path}: it defines no rule; put @regraft.rule(pattern) above one")
        found |= dict.fromkeys(own)
    return list(found)


class _Names(dict[str, Any]):
    """The namespace of a pattern on the command line, in which an unknown name is a capture."""

    def __missing__(self, name: str) -> Any:
        if name == "_":
            return matcher.wildcard()
        return getattr(builtins, name) if name in _BUILT_INS else matcher.capture(name)


_BUILT_INS = ("len", "list", "range", "tuple")


def parse_pattern(text: str, paths: Iterable[Path]) -> Pattern | Rule:
    known = {name: getattr(matcher, name) for name in matcher.__all__} | {"patterns": patterns}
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


def matches_of(sought: Pattern | Rule, graphs: Graphs, at: str | None) -> list[Match]:
    """The matches of a pattern, or those at which a rule would fire."""
    pattern = pattern_of(sought)
    if not isinstance(sought, Rule) and at is None:
        return find_in(pattern, graphs)
    roots = set(roots_to_try(pattern, graphs, at))
    found: dict[frozenset[Value], Match] = {}
    for function, graph in graphs:
        for root in filter(roots.__contains__, graph.values):
            with contextlib.suppress(Declined):
                if match := first_match(sought, root, function=function):
                    found.setdefault(frozenset(match.roots), match)
    return list(found.values())
