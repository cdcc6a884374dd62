"""Rewrites each graph of a model, round after round, until a round finds nothing."""

import os
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.values import require_whole
from regraft.graph.graph import Graph
from regraft.graph.onnx.inference import why_invalid
from regraft.graph.operators import unknown_name
from regraft.matcher import Rule
from regraft.onnx_rewriting.analysis.lifting import Lifted, lift
from regraft.onnx_rewriting.analysis.recognition import recognise
from regraft.onnx_rewriting.analysis.regions import has_seeds, region_around, seeds_of
from regraft.onnx_rewriting.analysis.relax_rules import RelaxRuleResults
from regraft.onnx_rewriting.editing import Editor
from regraft.onnx_rewriting.emit.terms import CONSTANT, EXISTING, subterms
from regraft.onnx_rewriting.leftovers import refuse_avoided, warn_of_races
from regraft.onnx_rewriting.liveness import Plan
from regraft.onnx_rewriting.nodes import describe
from regraft.onnx_rewriting.opsets import opset_of, raise_opset
from regraft.onnx_rewriting.own_rules import OwnRewrite, with_own_rules
from regraft.onnx_rewriting.planning import Planner
from regraft.onnx_rewriting.writer import Facts
from regraft.rewrites.journal import Refusal, recording
from regraft.rewrites.options import Options, rule_list
from regraft.rewrites.own.onnx_rules import Applied

AVOIDABLE = ("ScatterND", "ScatterElements", "GatherND", "GatherElements", "NonZero")

_MOST_ROUNDS = 8
_FIRST_OPSET = 11
"""Earlier opsets have no ScatterND, and no negative indices."""


class UnwrittenRuleWarning(UserWarning):
    """A rule of the user's applies, but its result cannot be written as ONNX."""


@dataclass(frozen=True)
class Settings:
    opset: int | None = None
    avoid: Collection[str] = ()
    options: Options = field(default_factory=Options)
    folder: Path | None = None
    """Where the external weights are."""

    def __post_init__(self) -> None:
        for name in self.avoid:
            if name not in AVOIDABLE:
                raise ValueError(unknown_name("operator to avoid", name, AVOIDABLE))


@dataclass(frozen=True)
class Change:
    facts: Facts
    plan: Plan

    @property
    def added(self) -> list[str]:
        """The operators of the new nodes."""
        made = subterms(*self.plan.replacements.values())
        return [each.op for each in made if each.op not in (EXISTING, CONSTANT)]


@dataclass
class ModelRewrite:
    """A model before and after, and what was done in between."""

    before: onnx.ModelProto
    after: onnx.ModelProto
    rules: Sequence[str]
    """The names of the user's rules."""
    own: OwnRewrite
    """What the user's rules on ONNX's operators did."""
    changes: list[Change] = field(default_factory=list)
    kept: dict[ir.Node, str] = field(default_factory=dict)
    """The nodes that the rules know but that stay, each with the reason."""
    in_relax: list[RelaxRuleResults] = field(default_factory=list)
    """What the user's rules on Relax did to each graph."""

    @property
    def applied(self) -> Sequence[Applied]:
        return self.own.applied

    @property
    def computed_anew(self) -> set[str]:
        """The names that the old model has too, but for the output of another node."""
        sites = (site for change in self.changes for site in change.plan.replacements)
        return {site.name or "" for site in sites}.union(*(each.outputs for each in self.applied))

    def fired(self) -> set[str]:
        """The user's rules that fired."""
        return {each.rule for each in self.applied}.union(*(each.fired for each in self.in_relax))

    def near_misses(self) -> list[Refusal]:
        """Where the user's rules declined, and why those that never matched did not."""
        misses = [miss for each in self.in_relax for miss in each.misses]
        reported = self.fired() | {each.rule for each in misses if each.value}
        idle = {x.rule: x for x in reversed(misses) if x.rule not in reported}
        declined = (each for each in misses if each.value)
        return list(dict.fromkeys([*self.own.near_misses(), *declined, *reversed(idle.values())]))


def rewrite_onnx(
    model: onnx.ModelProto,
    *,
    opset: int | None = None,
    avoid: Collection[str] = (),
    rules: Rule | Iterable[Rule] = (),
    skip: Collection[str] = (),
    distinct: bool = False,
    base_dir: str | os.PathLike[str] | None = None,
) -> onnx.ModelProto:
    """A copy of `model` with its indexed reads and writes in the cheapest standard ONNX.

    All other nodes stay as they are. `opset` raises the model's own. `avoid` names operators that
    the result must not hold; if one has to stay, a ModelError says why. `rules`, `skip` and
    `distinct` are as for `compile`. `base_dir` is the model's file or folder, for external
    weights that have not been loaded: only tables of indices, and what a rule asks for, are read.
    """
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"rewrite_onnx takes an onnx.ModelProto, not {type(model).__name__}")
    options = Options(distinct=distinct, skip=skip, rules=rules)
    avoided = [avoid] if isinstance(avoid, str) else list(avoid)
    folder = None if base_dir is None else Path(base_dir)
    return rewrite_model(model, Settings(opset, avoided, options, folder)).after


def rewrite_model(model: onnx.ModelProto, settings: Settings) -> ModelRewrite:
    require_whole(model)
    rules = rule_list(settings.options.rules)
    (copy := onnx.ModelProto()).CopyFrom(model)
    if settings.opset is not None:
        raise_opset(copy, settings.opset)
    own = with_own_rules(copy, rules, settings.folder)
    result = ModelRewrite(model, own.after, [rule.name for rule in rules], own)
    on_relax = [rule for rule in rules if not rule.is_onnx]
    if on_relax or has_seeds(result.after):
        _rewrite_in_rounds(result, _with_rules(settings, on_relax))
    if result.changes or settings.opset is not None:
        require_valid(result)
    return result


def _with_rules(settings: Settings, rules: Sequence[Rule]) -> Settings:
    return replace(settings, options=replace(settings.options, rules=rules))


def _rewrite_in_rounds(result: ModelRewrite, settings: Settings) -> None:
    for _ in range(_MOST_ROUNDS):
        editor = Editor(result.after)
        if not _round(editor, result, settings):
            break
        editor.write_back()
        # What a user's rule built may import as the very thing that it matched.
        settings = _with_rules(settings, ())
    refuse_avoided(editor.model, settings.avoid, result.kept)
    warn_of_races(editor.model)


def require_valid(result: ModelRewrite) -> None:
    """Raises if the rewrite made onnx's checker fail. A model that failed before may still run."""
    if (fault := why_invalid(result.after)) and not why_invalid(result.before):
        raise ModelError(f"the result would fail onnx's checker: {fault}")


def _round(editor: Editor, result: ModelRewrite, settings: Settings) -> bool:
    """Rewrites each graph once, and returns whether anything changed."""
    opset, options, count = opset_of(result.after), settings.options, len(result.changes)
    result.kept.clear()
    for graph in editor.protos:
        facts = _analysed(editor, graph, settings)
        result.in_relax.append(facts.found.own)
        if opset < _FIRST_OPSET:
            result.kept |= dict.fromkeys(graph, f"nothing is rewritten before opset {_FIRST_OPSET}")
            continue
        planner = Planner(facts, opset, settings.avoid, options.distinct)
        plans = planner.plans()
        result.changes += [Change(facts, plan) for plan in plans]
        result.kept |= planner.reasons
        freed = {node for plan in plans for node in plan.freed}
        for node in facts.found.own.replaced & planner.reasons.keys() - freed:
            message = f"{describe(node)} stays, although a rule applies: {planner.reasons[node]}"
            warnings.warn(message, UnwrittenRuleWarning, 5)
        replacements = {value: new for plan in plans for value, new in plan.replacements.items()}
        editor.replace(graph, {x: replacements[x] for x in sorted(replacements, key=facts.place)})
    return len(result.changes) > count


def _lifted(editor: Editor, graph: ir.Graph, folder: Path | None, whole: bool) -> Lifted:
    opsets = {**editor.model.opset_imports, "": opset_of(editor.proto)}
    region = None if whole else region_around(graph, seeds_of(editor.protos[graph]))
    return lift(graph, opsets, folder, region)


def _analysed(editor: Editor, graph: ir.Graph, settings: Settings) -> Facts:
    lifted = _lifted(editor, graph, settings.folder, whole=bool(settings.options.rules))
    with recording():
        return Facts(graph, lifted, recognise(lifted, settings.options))


def facts_of(model: onnx.ModelProto, folder: Path | None) -> Facts:
    """The analysis of the main graph as it stands."""
    editor = Editor(model)
    return _analysed(editor, editor.model.graph, Settings(folder=folder))


def lifted_graphs(model: onnx.ModelProto, folder: Path | None) -> list[tuple[str, Graph]]:
    """Each graph of `model`, as the user's rules on Relax see it."""
    require_whole(model)
    editor = Editor(model)
    return [("main", _lifted(editor, graph, folder, whole=True).graph) for graph in editor.protos]
