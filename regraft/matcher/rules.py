"""A rule: a pattern, and a function from what it captures to a replacement."""

import inspect
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tvm_ffi

from regraft.graph.build import build
from regraft.graph.conditions import Inexpressible, proved
from regraft.graph.operators import DESCRIBED, unknown_name
from regraft.graph.value import Value, matched_root
from regraft.matcher.engine.calls import Call, operators_in
from regraft.matcher.engine.node import walk
from regraft.matcher.engine.state import Declined, Recorder
from regraft.matcher.engine.structure import Together
from regraft.matcher.match import Match
from regraft.matcher.pattern import Pattern, require_pattern
from regraft.matcher.search import matches_at

ROOT = "root"

# Among n siblings there are n ** 3 ways to choose three roots, and a rule may decline them all.
_MOST_OFFERS = 128

_USE_BUILD = "\nA rule gets Values: write regraft.matcher.build.add(x, y) for relax.op.add(x, y)."


class NothingToDo(Declined):
    """The rule gave no replacement and no reason."""


class TooManyOffers(Declined):
    """A rule with several roots declined so often that the search was given up."""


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

    @cached_property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    @property
    def summary(self) -> str:
        """The first paragraph of the docstring, which by custom reads "before -> after"."""
        return " ".join((inspect.getdoc(self.function) or "").split("\n\n")[0].split())

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def _required(self) -> list[str]:
        return [
            name
            for name, each in self.parameters.items()
            if each.default is each.empty and each.kind is not each.VAR_KEYWORD
        ]

    @cached_property
    def _takes_all(self) -> bool:
        return any(each.kind is each.VAR_KEYWORD for each in self.parameters.values())

    @cached_property
    def is_onnx(self) -> bool:
        """Whether it is for ONNX graphs, as it is if the pattern names an operator of `op.onnx`."""
        return self.pattern.is_onnx

    @cached_property
    def needs_descriptions(self) -> bool:
        """Whether the pattern names `gather` or `scatter`, which only the built-in rules make."""
        return not DESCRIBED.isdisjoint(operators_in(self.pattern.node))

    def offers(
        self, value: Value, recorder: Recorder | None = None, function: str = ""
    ) -> Iterator[Match]:
        """The matches at `value` to try in turn. Raises `TooManyOffers` if it gives up."""
        matches = matches_at(self.pattern, value, True, recorder, function)
        return _limited(matches) if self._has_several_roots else matches

    @cached_property
    def _has_several_roots(self) -> bool:
        return any(isinstance(each, Together) for each in walk(self.pattern.node))

    def replacements(self, match: Match) -> dict[Value, Value]:
        """What to replace with what. Raises `Declined` if there is nothing."""
        token = matched_root.set(match.root)
        try:
            result = proved(self.function, lambda: self._call(match), _is_given, (Declined,))
        except Inexpressible as error:
            raise Declined(str(error)) from None
        except Declined:
            raise
        except Exception as error:
            raise RuleError(self._failure(match, error)) from error
        finally:
            matched_root.reset(token)
        if result is None:
            raise NothingToDo("the rule returned None")
        changes = {old: new for old, new in self._pairs(match, result) if old is not new}
        if not changes:
            raise NothingToDo("the rule returned what it matched")
        return changes

    def _call(self, match: Match) -> Any:
        known = {ROOT: match.root, **match.captures}
        taken = known if self._takes_all else {x: known[x] for x in self.parameters if x in known}
        return self.function(**dict.fromkeys(self._required) | taken)

    def _failure(self, match: Match, error: Exception) -> str:
        """The message for a rule that raised. It has the line, since a TVM pass drops the cause."""
        frames = traceback.extract_tb(error.__traceback__)
        own = [each.name for each in frames].index(self._call.__name__) + 1
        where = "".join(traceback.format_list(frames[own : own + 1])).rstrip()
        is_mixed_up = isinstance(error, TypeError) and re.search("Value|PyObject", str(error))
        hint = _USE_BUILD if is_mixed_up and not self.is_onnx else ""
        kind = type(error).__name__
        return f"rule {self.name} raised {kind} at {match.root}: {error}\n{where}{hint}"

    def _pairs(self, match: Match, result: Any) -> list[tuple[Value, Value]]:
        if isinstance(result, Value):
            is_partial = match.root.is_onnx and match.root.is_tuple
            return _outputs(match.root, [result]) if is_partial else [(match.root, result)]
        if isinstance(result, Mapping):
            pairs = list(result.items())
        elif _are_fields(match, result):
            is_onnx = match.root.is_onnx
            pairs = _outputs(match.root, result) if is_onnx else [(match.root, build.tuple(result))]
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


def _is_given(result: Any) -> bool:
    return result is not None


def _limited(matches: Iterator[Match]) -> Iterator[Match]:
    yield from itertools.islice(matches, _MOST_OFFERS)
    if any(matches):
        raise TooManyOffers(
            f"it declined {_MOST_OFFERS} choices of the other roots, and got no more; "
            "a condition in the pattern has no such limit"
        )


def _outputs(node: Value, new: Sequence[Value]) -> list[tuple[Value, Value]]:
    """The outputs of an ONNX node that are used, each with its replacement."""
    used = [(each, each.attrs["index"]) for each in node.users]
    for each, index in used:
        require(index < len(new), f"its output `{each.name}` is used too")
    return [(each, new[index]) for each, index in used]


def _are_fields(match: Match, result: Any) -> bool:
    """Whether `result` lists the tensors that are to make up the one root, a tuple."""
    if not isinstance(result, list | tuple) or len(match.roots) > 1:
        return False
    are_values = all(isinstance(each, Value) for each in result)
    is_whole = len(result) == 1 and are_values and result[0].is_tuple
    return match.root.is_tuple and are_values and not is_whole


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
        for name in made._required:
            if name not in names:
                raise ValueError(f"rule {made.name}: {unknown_name('capture', name, names)}")
        for call in (each for each in walk(pattern.node) if isinstance(each, Call)):
            for name in call.unmentioned:
                if name not in call.operator.defaults:
                    raise ValueError(
                        f"rule {made.name}: {name} of {call.operator.name} has no default, so "
                        f"constrain it, capture it, or add .ignoring({name!r})"
                    )
        return made

    return decorate
