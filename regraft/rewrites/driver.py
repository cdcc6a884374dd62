"""Applies rules to a graph until none applies, looking again only where something changed."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from regraft.graph.graph import Graph
from regraft.graph.value import History, Value
from regraft.graph.writing import schedule
from regraft.matcher import Declined, Match, Rule, RuleError
from regraft.matcher.rules import NothingToDo, walk
from regraft.matcher.search import is_computed, matches_at
from regraft.matcher.structure import Together
from regraft.rewrites import replacing
from regraft.rewrites.report import journal

# No rule waits for a value with more users than this to lose one.
_FEW_USERS = 8


class RuleSet:
    """Rules, tried in their order, and indexed by the operator at the root of their patterns."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = list(rules)
        self._anywhere: list[Rule] = []
        self._by_root: dict[str, list[Rule]] = defaultdict(lambda: list(self._anywhere))
        for rule in self.rules:
            operators = rule.pattern.root_operators()
            for name in list(self._by_root) if operators is None else operators:
                self._by_root[name].append(rule)
            self._anywhere += [rule] if operators is None else []
        self.depth = max((rule.pattern.depth() for rule in self.rules), default=0)
        patterns = (each for rule in self.rules for each in walk(rule.pattern))
        self.has_several_roots = any(isinstance(pattern, Together) for pattern in patterns)

    def at(self, value: Value) -> Sequence[Rule]:
        return self._by_root.get(value.op) or (self._anywhere if is_computed(value) else ())


class Driver:
    """One graph being rewritten. `vet` sees each new value, and may decline the rewrite."""

    def __init__(self, graph: Graph, vet: Callable[[Value], None] | None = None) -> None:
        self.graph = graph
        self.refusals: dict[Value, dict[str, str]] = {}
        """For each value, the rules that matched at the last look and gave a reason to decline."""
        self._vet = vet
        self._longest_history = 1000 + 10 * len(graph.values)
        self._fired = journal().fired

    def run(self, rules: RuleSet) -> bool:
        """Rewrite to a fixed point. Returns whether anything changed."""
        is_changed = self._sweep(rules)
        # A new value may be the second root of a match whose first root is far from it.
        while is_changed and rules.has_several_roots and self._sweep(rules):
            pass
        return is_changed

    def _sweep(self, rules: RuleSet) -> bool:
        values = schedule(self.graph) if self.graph.is_changed else self.graph.values
        unvisited = set(values)
        pending = dict.fromkeys(reversed(values))
        is_changed = False
        while pending:
            value, _ = pending.popitem()
            unvisited.discard(value)
            if value.is_live and (rewrite := self._rewrite_at(value, rules)):
                is_changed = True
                near, touched = rewrite
                for each in reversed([*near, *_downstream(touched, rules.depth, unvisited)]):
                    if each not in unvisited:
                        pending.pop(each, None)
                        pending[each] = None
        return is_changed

    def _rewrite_at(self, value: Value, rules: RuleSet) -> tuple[list[Value], list[Value]] | None:
        for rule in rules.at(value):
            if value in self.refusals:
                self.refusals[value].pop(rule.name, None)
            for match in matches_at(rule.pattern, value, is_strict=True):
                try:
                    return self._fire(rule, match)
                except NothingToDo:
                    pass
                except Declined as reason:
                    self.refusals.setdefault(value, {})[rule.name] = str(reason)
        return None

    def _fire(self, rule: Rule, match: Match) -> tuple[list[Value], list[Value]]:
        """Returns the values to look at again, and those whose users deserve another look too."""
        changes = rule.replacements(match)
        fresh = replacing.fresh_values(changes)
        replacing.check(rule.name, changes, fresh)
        for value in fresh if self._vet else ():
            self._vet(value)  # type: ignore[misc]
        history = self._extend_history(rule, match)
        users = [user for old in changes for user in old.users]
        operands = [each for value in fresh for each in value.operands if each.is_live]
        relieved = replacing.apply(self.graph, changes, fresh)
        for value in (*fresh, *changes):
            value.history = history
        self._fired[rule.name] += 1
        nearly_alone = [value for value in relieved if len(value.readers) <= _FEW_USERS]
        return [*operands, *fresh, match.root], [*users, *nearly_alone]

    def _extend_history(self, rule: Rule, match: Match) -> History:
        histories = [value.history for value in (*match.roots, *match.calls) if value.history]
        earlier = max(histories, key=lambda history: history.length, default=None)
        history = History(rule.name, earlier, earlier.length + 1 if earlier else 1)
        if history.length > self._longest_history:
            names = sorted(set(itertools.islice(history, 100)))
            raise RuleError(
                f"rewriting does not end at {match.root}: after {history.length} steps, "
                f"{' and '.join(names)} still appl{'y' if len(names) > 1 else 'ies'}"
            )
        return history


def _downstream(values: Sequence[Value], depth: int, unvisited: set[Value]) -> list[Value]:
    """`values`, and the users that a pattern could reach them from. The rest is still to come."""
    found = dict.fromkeys(value for value in values if value not in unvisited)
    frontier = list(found)
    for _ in range(depth):
        users = (user for value in frontier for user in value.users)
        frontier = [user for user in users if user not in found and user not in unvisited]
        if not frontier:
            break
        frontier = list(dict.fromkeys(frontier))
        found |= dict.fromkeys(frontier)
    return list(found)
