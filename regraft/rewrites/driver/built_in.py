"""Running the built-in rules on one graph, stage by stage."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvm import relax

from regraft.describing.indexed import Indexed
from regraft.graph.graph import Graph
from regraft.graph.value import Value
from regraft.graph.writing import schedule
from regraft.matcher import Rule, build, require
from regraft.ops.emit import emit_plain, is_plain
from regraft.rewrites import rules
from regraft.rewrites.checks.bounds_checks import BoundsChecks
from regraft.rewrites.driver import replacing
from regraft.rewrites.driver.worklist import Driver, RuleSet
from regraft.rewrites.journal import Refusal, Site, journal
from regraft.rewrites.options import Options, rule_list
from regraft.rewrites.rules import Stage
from regraft.rewrites.tvm_repairs.casts import pin_definitions_of_sizes


@dataclass(frozen=True)
class Absorber:
    """The built-in rules, without those in `skipped`."""

    skipped: frozenset[str]
    keeps_plain: bool
    """Whether every description has to be one that plain Relax can say."""
    own: Sequence[Rule] = ()
    """The user's rules. They see the gathers and scatters before anything is fused into those."""
    raises: bool = False
    """Whether an index out of range is an error, so that no bounds check may be lost."""

    @staticmethod
    def chosen(options: Options, keeps_plain: bool) -> "Absorber":
        unsafe = () if options.assume_finite else rules.NEED_FINITE_VALUES
        pointless = rules.NEED_A_KERNEL if keeps_plain else ()
        skipped = frozenset([*options.skip, *unsafe, *pointless])
        raises = not keeps_plain and options.bounds != "drop"
        return Absorber(skipped, keeps_plain, rule_list(options.rules), raises)

    def lift(self, graph: Graph) -> None:
        """Bring `graph` to the form in which users' rules see gathers and scatters."""
        lifter, driver = self._drivers(graph)
        lifter.run(self._rules(rules.SPELLINGS))
        lifter.run(self._rules(rules.LIFTS))
        while driver.run(self._rules(rules.STRUCTURE)):
            pass

    def absorb(
        self, function: str, graph: Graph, check: Callable[[replacing.Changes], None] | None = None
    ) -> None:
        """Make each indexed read and write of `graph` one gather or scatter."""
        if any(rule.needs_descriptions for rule in self.own):
            self.lift(graph)
            Driver(graph).run(RuleSet(self.own, ranked=True))
        lifter, driver = self._drivers(graph, check)
        lifter.run(self._rules(rules.SPELLINGS))
        lifter.run(self._rules(rules.LIFTS))
        driver.run(self._rules(rules.STRUCTURE))
        # These rules look along whole chains of views and writes, further than their patterns say.
        while driver.run(self._rules(rules.STRUCTURE, rules.OPERANDS)):
            pass
        _record(function, [*lifter.refusals.items(), *driver.refusals.items()])

    def fuse(self, function: str, graph: Graph, stages: Sequence[Stage]) -> None:
        """Run `stages` in turn. What stopped a fusion is recorded only beside indexed work."""
        _, driver = self._drivers(graph)
        has_changed = True
        for at, stage in enumerate(stages):
            # A stage comes again only for the sake of the one before it.
            if has_changed or stage not in stages[:at]:
                has_changed = driver.run(self._rules(stage))
        reported = {rule.name for rule in (*rules.FUSION.rules, *rules.GROUPS.rules)}
        for value, reasons in driver.refusals.items():
            _record(function, [(value, {x: reasons[x] for x in reasons.keys() & reported})])

    def _drivers(
        self, graph: Graph, check: Callable[[replacing.Changes], None] | None = None
    ) -> tuple[Driver, Driver]:
        """A driver for lifting, which nothing may stop, and one for the rules after it."""
        vet = _require_plain if self.keeps_plain else None
        check = BoundsChecks(graph).require_kept if self.raises else check
        return Driver(graph), Driver(graph, vet, check)

    def _rules(self, *stages: Stage) -> RuleSet:
        return _rule_set(stages, self.skipped)


def _record(function: str, refusals: Sequence[tuple[Value, Mapping[str, str]]]) -> None:
    journal().refusals += [
        Refusal(function, value.name, rule, reason)
        for value, reasons in refusals
        for rule, reason in reasons.items()
        if value.is_live
    ]


def descriptions_in(graph: Graph) -> list[Indexed]:
    """The gathers and scatters of `graph`, in order. The caller has to `finish` each."""
    found = [value for value in schedule(graph) if isinstance(value, Indexed)]
    if found:
        pin_definitions_of_sizes(graph)
    return found


@functools.lru_cache(maxsize=32)
def _rule_set(stages: Sequence[Stage], skipped: frozenset[str]) -> RuleSet:
    return RuleSet(rule for stage in stages for rule in stage.rules if rule.name not in skipped)


def _require_plain(value: Value) -> None:
    if isinstance(value, Indexed):
        require(is_plain(value.operation), "plain Relax cannot say the result; a kernel can")


def in_plain_relax(value: Indexed) -> Value:
    """`value` in plain Relax."""
    plain = emit_plain(value.operation)
    return build.reshape(plain, value.shape) if replacing.shares_too_much(value, plain) else plain


def finish(function: str, graph: Graph, old: Indexed, new: Value, strategy: str | None) -> None:
    """Replace a gather or scatter by what Relax has for it, and record that."""
    operation = old.operation
    changes: replacing.Changes = {old: _as_users_know_it(old, new)}
    made_by = tuple(dict.fromkeys(reversed(list(old.history or ()))))
    replacing.apply(graph, changes, replacing.fresh_values(changes))
    variable = old.var if new.var is None else new.var
    if operation.is_indexed or (operation.is_move and _was_indexed(made_by)):
        journal().sites.append(Site(function, variable, operation, made_by, strategy))


def _as_users_know_it(old: Indexed, new: Value) -> Value:
    """`new`, reshaped if TVM cannot prove its sizes to be those by which a user was typed."""
    for user, places in old.readers.items():
        for ty in (user.mentions[at].ty for at in places if user.expr is not None):
            if isinstance(ty, relax.TensorType) and not ty.is_base_of(new.ty):
                return build.reshape(new, ty.shape)
    return new


def _was_indexed(made_by: Sequence[str]) -> bool:
    return any(rule.name in made_by for rule in rules.LIFTS.rules)
