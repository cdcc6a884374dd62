"""From the options on the command line to a rewritten module."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import tvm

from regraft.cli.options import RELAX, Request
from regraft.cli.terminal import Progress
from regraft.cli.user_code import rules_in
from regraft.formats import load
from regraft.graph.operators import unknown_name
from regraft.inspection.rewriting import Rewriting, rewrite
from regraft.inspection.text import first_line
from regraft.inspection.verify.npz import feeding_from
from regraft.kernels.targets import resolve_target
from regraft.matcher import Rule, RuleError
from regraft.rewrites.journal import journal, recording
from regraft.rewrites.options import Options, rule_list
from regraft.rewrites.rules import NAMES, NEED_FINITE_VALUES, SKIP_MASKED_KEYS
from regraft.tvm_helpers.donation import entry_points
from regraft.tvm_helpers.names import parameters_matching


def loaded(request: Request, progress: Progress) -> tvm.IRModule:
    progress("Reading the model")
    return load(request.model, sizes=dict(request.sizes), allow_code=request.allow_code)


def options_of(request: Request) -> Options:
    """The pipeline's options, without the donations, which depend on the model."""
    own = rules_in(request.rule_files)
    known = [*NAMES, *(rule.name for rule in own)]
    for name in (*request.enable, *request.skip):
        if name not in known:
            raise ValueError(unknown_name("rule", name, known))
    unsafe = {*NEED_FINITE_VALUES, SKIP_MASKED_KEYS}
    enabled = unsafe if request.assume_finite else unsafe.intersection(request.enable)
    left_off = sorted(unsafe - enabled) if enabled else ()
    return Options(
        bounds=request.bounds,
        distinct=request.distinct,
        deterministic=request.deterministic,
        assume_finite=bool(enabled),
        skip=[name for name in (*request.skip, *left_off) if name in NAMES],
        dense=not request.no_dense,
        rules=[rule for rule in own if rule.name not in request.skip],
    )


@contextlib.contextmanager
def blaming_rules(options: Options) -> Iterator[None]:
    """Reports a `RuleError` as regraft's own failure, unless the user gave rules."""
    try:
        yield
    except RuleError as error:
        if options.rules:
            raise
        raise RuntimeError(first_line(error)) from error


def rewritten(request: Request, progress: Progress, keeps_defaults_open: bool = False) -> Rewriting:
    """Reads and rewrites the model.

    An input with a default is fixed at that, unless --inputs gives it or `keeps_defaults_open`.
    """
    target = None if request.target == RELAX else resolve_target(request.target)
    options = options_of(request)
    rules = rule_list(options.rules)
    with recording() as earlier:
        mod = _imported(request, progress, rules)
    mod = mod if keeps_defaults_open else feeding_from(request.inputs, mod)
    donated = [each for text in request.donate for each in _parameters(mod, text)]
    on_relax = [rule for rule in rules if not rule.is_onnx]
    progress("Rewriting")
    with blaming_rules(options):
        chosen = dataclasses.replace(options, donate=donated, rules=on_relax)
        rewriting = rewrite(mod, target, chosen)
    rewriting.journal.fired.update(earlier.fired)
    rewriting.journal.refusals += earlier.refusals
    return dataclasses.replace(rewriting, own_rules=[rule.name for rule in rules])


def _imported(request: Request, progress: Progress, rules: Sequence[Rule]) -> tvm.IRModule:
    """The model, after the rules on ONNX's operators. The journal gets what those did."""
    if not any(rule.is_onnx for rule in rules):
        return loaded(request, progress)
    from regraft.formats.with_rules import import_with_rules  # onnx is slow to import.

    progress("Reading the model")
    mod, own = import_with_rules(request.model, rules, dict(request.sizes))
    with recording():
        misses = list(own.near_misses())
    journal().refusals += misses
    return mod


def _parameters(mod: tvm.IRModule, text: str) -> Sequence[str | int]:
    """What one --donate means. A name wins over a position: old exporters name inputs 0, 1..."""
    names = [str(each.name) for function in entry_points(mod).values() for each in function.params]
    return parameters_matching(text, names) or [int(text) if text.isdecimal() else text]
