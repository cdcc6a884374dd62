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
from regraft.matcher import Pattern, Rule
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


def named_rules_in(path: Path) -> dict[str, Rule]:
    """The rules that a file defines, by their variables, without built-in ones that it imports."""
    found = {name: each for name, each in definitions_in(path).items() if isinstance(each, Rule)}
    if not (own := {name: x for name, x in found.items() if RULES.get(x.name) is not x}):
        raise ValueError(f"{path}: it defines no rule; put @regraft.rule(pattern) above one")
    return own


def rules_in(paths: Iterable[Path]) -> list[Rule]:
    return list(dict.fromkeys(rule for path in paths for rule in named_rules_in(path).values()))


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
