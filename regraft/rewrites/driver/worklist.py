"""Applies rules to a graph until none applies, looking again only where something changed."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from tvm import relax

from regraft.graph.graph import Graph, ValueGraph
from regraft.graph.value import History, Value
from regraft.graph.writing import edit_function, everywhere, schedule
from regraft.matcher import Declined, Match, Rule, RuleError
from regraft.matcher.rules import NothingToDo, TooManyOffers
from regraft.rewrites.aliasing import is_exposed
from regraft.rewrites.driver import replacing
from regraft.rewrites.driver.rule_set import RuleSet
from regraft.rewrites.journal import journal

__all__ = ["Driver", "Firing", "RuleSet", "rewrite_function"]

# No rule waits for a value with more users than this to lose one.
_FEW_USERS = 8
# Rules may look at all users of a value. With more than this, it waits until they have all changed.
_MANY_USERS = 64

# Rules that get anywhere keep reaching values that no rule has seen. So a line of rewrites, each
# of the last one's result, may be this long, and longer for each such value.
_STEPS = 1000
_STEPS_PER_VALUE = 10


def rewrite_function(function: relax.Function, edit: Callable[[Graph], None]) -> relax.Function:
    """Apply `edit` to each graph in `function`, each knowing if its result may be overwritten."""
    return edit_function(function, everywhere(edit, is_exposed))


class Firing(NamedTuple):
    """One rewrite."""

    rule: str
    replaced: Sequence[Value]
    removed: Sequence[Value]
    added: Sequence[Value]


class _Revisits(NamedTuple):
    """What deserves another look after a rewrite."""

    operands: list[Value]
    """What the new values read."""
    alone: list[Value]
    with_users: list[Value]
    handed_on: list[Value]
    """Replacements that have other users than before, but no fewer."""


class _Worklist:
    """Where each rank of rules is still to be tried: the lowest rank first, from the inputs on."""

    def __init__(self, rules: RuleSet, values: Sequence[Value]) -> None:
        self._rules = rules
        self._places = {value: at for at, value in enumerate(values)}
        self._furthest = -1
        # For each rank a stack, which says of each value whether this is its first turn.
        self._pending: dict[int, dict[Value, bool]] = defaultdict(dict)
        self._postponed: dict[Value, None] = {}
        for value in reversed(values):
            for rank in rules.ranks_at(value):
                self._pending[rank][value] = True

    def __iter__(self) -> Iterator[tuple[Value, Sequence[Rule]]]:
        yield from self._until_empty()
        while self._postponed:
            self._push(list(self._postponed))
            self._postponed.clear()
            yield from self._until_empty()

    def _until_empty(self) -> Iterator[tuple[Value, Sequence[Rule]]]:
        while self._pending:
            stack = self._pending[rank := min(self._pending)]
            value, is_first_turn = stack.popitem()
            if not stack:
                del self._pending[rank]
            if is_first_turn and self._places[value] > self._furthest:
                self._furthest = self._places[value]
            if value.is_live:
                yield value, self._rules.ranks_at(value)[rank]

    def revisit(self, revisits: _Revisits) -> None:
        # With ranks, a rule that cares who the users are is asked again in a later sweep.
        changed = revisits.with_users + ([] if self._rules.has_ranks else revisits.handed_on)
        crowded = dict.fromkeys(filter(self._can_wait, revisits.operands))
        self._postponed |= crowded
        operands = [value for value in revisits.operands if value not in crowded]
        self._push([*operands, *revisits.alone, *self._downstream(changed)])

    def _can_wait(self, value: Value) -> bool:
        return len(value.readers) > _MANY_USERS and not self._rules.has_ranks

    def _push(self, values: Sequence[Value]) -> None:
        for value in reversed(values):
            for rank in self._rules.ranks_at(value):
                stack = self._pending[rank]
                if not stack.get(value):
                    stack.pop(value, None)
                    stack[value] = False

    def _downstream(self, values: Sequence[Value]) -> list[Value]:
        """`values`, and the users that a pattern could reach them from, if any rule got so far."""
        found = dict.fromkeys(filter(self._is_behind, values))
        frontier, depth = list(found), self._rules.depth
        while frontier and depth:
            users = (user for value in frontier for user in value.users if user not in found)
            reached = dict.fromkeys(filter(self._is_behind, users))
            found |= reached
            frontier, depth = list(filter(self._leads_on, reached)), depth - 1
        return list(found)

    def _is_behind(self, value: Value) -> bool:
        return self._places.get(value, -1) <= self._furthest

    def _leads_on(self, value: Value) -> bool:
        """An earlier rank has been everywhere, so only the patterns can keep the walk short."""
        return not self._rules.has_ranks or value.op in self._rules.operators


class Driver:
    """One graph being rewritten.

    `admit` sees each match, `vet` each new value and `check` each set of replacements. Any of them
    may decline the rewrite.
    """

    def __init__(
        self,
        graph: ValueGraph,
        vet: Callable[[Value], None] | None = None,
        check: Callable[[replacing.Changes], None] | None = None,
        admit: Callable[[Match], None] | None = None,
    ) -> None:
        self.graph = graph
        self.refusals: dict[Value, dict[str, str]] = {}
        """For each value, the rules that matched at the last look and gave a reason to decline."""
        self.fired: Counter[str] = Counter()
        self.firings: list[Firing] = []
        self._vet, self._check, self._admit = vet, check, admit
        self._value_count = len(values := graph.values)
        self._unreached = set(values)
        self._journal = journal()
        self._has_declined = False

    def run(self, rules: RuleSet) -> bool:
        """Rewrite to a fixed point. Returns whether anything changed."""
        is_changed = self._sweep(rules)
        while is_changed and self._may_have_missed(rules) and self._sweep(rules):
            pass
        return is_changed

    def _may_have_missed(self, rules: RuleSet) -> bool:
        """A rewrite can complete a match far from it: as a second root, by a use count, or by
        changing the mind of an earlier rule that looks further than its pattern."""
        return rules.looks_sideways or (rules.has_ranks and self._has_declined)

    def _sweep(self, rules: RuleSet) -> bool:
        values = schedule(self.graph) if self.graph.is_changed else self.graph.values
        worklist, is_changed = _Worklist(rules, values), False
        for value, candidates in worklist:
            if revisits := self._rewrite_at(value, candidates):
                is_changed = True
                worklist.revisit(revisits)
        return is_changed

    def _rewrite_at(self, value: Value, rules: Sequence[Rule]) -> _Revisits | None:
        for rule in rules:
            if value in self.refusals:
                self.refusals[value].pop(rule.name, None)
            if not rule.pattern.node.may_match(value):
                continue
            try:
                for match in rule.offers(value):
                    if revisits := self._attempt(rule, match):
                        return revisits
            except TooManyOffers as reason:
                self.refusals.setdefault(value, {})[rule.name] = str(reason)
        return None

    def _attempt(self, rule: Rule, match: Match) -> _Revisits | None:
        try:
            return self._fire(rule, match)
        except NothingToDo:
            pass
        except Declined as reason:
            self.refusals.setdefault(match.root, {})[rule.name] = str(reason)
        self._has_declined = True
        return None

    def _fire(self, rule: Rule, match: Match) -> _Revisits:
        if self._admit:
            self._admit(match)
        changes = replacing.with_fields(rule.replacements(match))
        changes = replacing.with_old_sizes(self.graph, changes)
        fresh = replacing.fresh_values(changes)
        replacing.check(rule.name, self.graph, changes, fresh)
        if self._check:
            self._check(changes)
        if self._vet:
            for value in fresh:
                self._vet(value)
        users = [user for old in changes for user in old.users]
        operands = [each for value in fresh for each in value.operands if each.is_live]
        self._unreached.difference_update(match.calls, changes, changes.values(), operands)
        counts = {new: len(new.readers) for new in changes.values()}
        relieved = replacing.apply(self.graph, changes, fresh)
        absorbed = [
            each for each in match.root.operands if not (each.is_live or match.root.history)
        ]
        involved = [*match.roots, *match.calls, *changes, *absorbed]
        history = self._extend_history(rule, match.root, involved)
        for value in (*fresh, *changes):
            value.history = history
        removed = [each for each in dict.fromkeys([*match.calls, *changes]) if not each.is_live]
        self.firings.append(Firing(rule.name, list(changes), removed, fresh))
        self.fired[rule.name] += 1
        self._journal.fired[rule.name] += 1
        self._journal.made += fresh
        nearly_alone = [value for value in relieved if len(value.readers) <= _FEW_USERS]
        handed_on = [each for each in nearly_alone if len(each.readers) >= counts.get(each, inf)]
        with_fewer_users = [each for each in nearly_alone if each not in handed_on]
        return _Revisits(operands, [*fresh, match.root], [*users, *with_fewer_users], handed_on)

    def _extend_history(self, rule: Rule, root: Value, involved: Sequence[Value]) -> History:
        histories = [value.history for value in involved if value.history]
        earlier = max(histories, key=lambda history: history.length, default=None)
        history = History(rule.name, earlier, earlier.length + 1 if earlier else 1)
        reached = self._value_count - len(self._unreached)
        if history.length > _STEPS + _STEPS_PER_VALUE * reached:
            names = sorted(set(itertools.islice(history, 100)))
            raise RuleError(
                f"rewriting does not end at {root}: after {history.length} steps, "
                f"{' and '.join(names)} still appl{'y' if len(names) > 1 else 'ies'}"
            )
        return history
