"""A rule: a pattern, and a function from what it captures to a replacement."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tvm_ffi

from regraft.graph.operators import unknown_name
from regraft.graph.value import UnknownShape, Value
from regraft.matcher.calls import Call
from regraft.matcher.pattern import Pattern, require_pattern
from regraft.matcher.search import Match

ROOT = "root"

_USE_BUILD = "\nA rule gets Values: write regraft.matcher.build.add(x, y) for relax.op.add(x, y)."


class Declined(Exception):
    """Raised by a rule that does not apply after all. The message is the reason."""


class NothingToDo(Declined):
    """The rule gave no replacement and no reason."""


@tvm_ffi.register_error  # Or it would leave a TVM pass as a plain RuntimeError.
class RuleError(RuntimeError):
    """A rule failed, gave a replacement that does not fit, or never came to an end."""


def require(condition: object, reason: str) -> None:
    """Decline, for `reason`, unless `condition` holds."""
    if not condition:
        raise Declined(reason)


@dataclass(frozen=True, eq=False)
class Rule:
    pattern: Pattern
    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    @property
    def summary(self) -> str:
        """The first paragraph of the docstring, which by custom reads "before -> after"."""
        return " ".join((inspect.getdoc(self.function) or "").split("\n\n")[0].split())

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def replacements(self, match: Match) -> dict[Value, Value]:
        """What to replace with what. Raises `Declined` if there is nothing."""
        known = {ROOT: match.root, **match.captures}
        arguments = {
            name: known.get(name)
            for name, parameter in self.parameters.items()
            if name in known or parameter.default is parameter.empty
        }
        try:
            result = self.function(**arguments)
        except UnknownShape as error:
            raise Declined(str(error)) from None
        except Declined:
            raise
        except Exception as error:
            raise RuleError(self._failure(match, error)) from error
        if result is None:
            raise NothingToDo("the rule returned None")
        changes = {old: new for old, new in self._pairs(match, result) if old is not new}
        if not changes:
            raise NothingToDo("the rule returned what it matched")
        return changes

    def _failure(self, match: Match, error: Exception) -> str:
        """Says where in the rule it happened, since a TVM pass drops an error's cause."""
        frames = traceback.extract_tb(error.__traceback__)[1:2]
        where = "".join(traceback.format_list(frames)).rstrip()
        is_mixed_up = isinstance(error, TypeError) and re.search("Value|PyObject", str(error))
        hint = _USE_BUILD if is_mixed_up else ""
        kind = type(error).__name__
        return f"rule {self.name} raised {kind} at {match.root}: {error}\n{where}{hint}"

    def _pairs(self, match: Match, result: Any) -> list[tuple[Value, Value]]:
        if isinstance(result, Mapping):
            pairs = list(result.items())
        elif isinstance(result, Sequence) and len(result) == len(match.roots):
            pairs = list(zip(match.roots, result, strict=True))
        else:
            pairs = [(match.root, result)]
        if not all(isinstance(value, Value) for pair in pairs for value in pair):
            raise RuleError(
                f"rule {self.name} returned {type(result).__name__}; return a Value, which "
                "regraft.matcher.build makes, or one for each root"
            )
        return pairs


def rule(pattern: Pattern) -> Callable[[Callable[..., Any]], Rule]:
    """Make a function a rule. Its parameters name captures, or `root` for the matched value.

    It returns the replacement, one for each root, or a dict from old values to new ones. It
    declines by `require` or by returning None. An attribute that the pattern does not
    constrain, capture or ignore matches only its default.
    """
    if inspect.isfunction(pattern):
        raise TypeError("rule takes a pattern: write @rule(pattern) above the function")
    require_pattern(pattern)

    def decorate(function: Callable[..., Any]) -> Rule:
        made = Rule(pattern, function)
        names = {ROOT, *pattern.names()}
        for name, parameter in made.parameters.items():
            if name not in names and parameter.default is parameter.empty:
                raise ValueError(f"rule {made.name}: {unknown_name('capture', name, names)}")
        for call in (each for each in walk(pattern) if isinstance(each, Call)):
            for name in call.unmentioned:
                if name not in call.operator.defaults:
                    raise ValueError(
                        f"rule {made.name}: {name} of {call.operator.name} has no default, so "
                        f"constrain it, capture it, or add .ignoring({name!r})"
                    )
        return made

    return decorate


def walk(pattern: Pattern) -> Iterator[Pattern]:
    """`pattern` and every pattern in it, each once."""
    seen, pending = {pattern}, [pattern]
    while pending:
        yield (current := pending.pop())
        pending += [child for child in current.children() if child not in seen]
        seen.update(pending)
