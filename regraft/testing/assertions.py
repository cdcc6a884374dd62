"""Assertions on what a pattern matches, and on what a rule makes of a module."""

import difflib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import relax
from tvm.ir.transform import Pass

from regraft.indexing.operations import Operation
from regraft.indexing.reference import Array
from regraft.matcher import Match, Pattern, Rule
from regraft.matcher.search import Program, as_module, is_onnx_model
from regraft.rewrites import Lower, Rewrite
from regraft.rewrites.journal import recording
from regraft.rewrites.options import rule_list
from regraft.rewrites.own.relax_rules import find, why_not
from regraft.rewrites.tvm_repairs.passes.empty_library import with_placeholder_kernel
from regraft.testing.comparison import difference, is_all_nan
from regraft.testing.inputs import accepted_runs
from regraft.testing.running import Runner

__tracebackhide__ = True  # pytest then shows the failing test, not this file.

_Rules: TypeAlias = Rule | Iterable[Rule] | Pass

_SIZE = 5
_INTEGERS = (*range(-99, 0), *range(1, 100))


def assert_matches(pattern: Pattern, program: Program, count: int | None = None) -> list[Match]:
    """Assert that `pattern` matches, just `count` times if that is given. Returns the matches."""
    matches = find(pattern, program)
    if not matches and count != 0:
        raise AssertionError(f"no match: {why_not(pattern, program)}")
    if count not in (None, len(matches)):
        roots = ", ".join(str(match.root) for match in matches)
        raise AssertionError(f"expected {count} matches, found {len(matches)}: {roots}")
    return matches


def assert_no_match(sought: Pattern | Rule, program: Program, because: str = "") -> None:
    """Assert that a pattern or rule finds nothing, for a reason that contains `because`."""
    reason = why_not(sought, program)
    if reason is None:
        pattern = sought.pattern if isinstance(sought, Rule) else sought
        roots = ", ".join(str(match.root) for match in find(pattern, program))
        raise AssertionError(f"expected no match, but the pattern matches {roots}")
    if because not in reason:
        raise AssertionError(f"no match, but not because of {because!r}: {reason}")


def assert_rewrites(rules: _Rules, before: Program, expected: Program) -> None:
    """Assert that rules, or a pass, give `expected`.

    The names of variables make no difference, and neither does a binding such as `a = b`, or in
    ONNX the spelling of an attribute.
    """
    rewrite = _Rewriting.of(rules, before)
    if is_onnx_model(before):
        got, wanted = rewrite.after, expected
        is_same = _text(got) == _text(wanted)
    else:
        got, wanted = _without_aliases(rewrite.after), _without_aliases(as_module(expected))
        is_same = tvm_ffi.structural_equal(got, wanted)
    if not is_same:
        raise AssertionError(f"the result differs\n{_diff(wanted, got)}\n{rewrite.why_idle()}")


def assert_keeps_values(
    rules: _Rules,
    program: Program,
    inputs: Mapping[str, Any] | None = None,
    *,
    function: str = "main",
    seed: int = 0,
    rtol: float = 0,
    atol: float = 0,
) -> None:
    """Assert that rules, or a pass, change `program` but not what it computes on this CPU.

    `inputs` gives parameters and symbolic sizes by name; the rest are drawn from `seed`. The
    tolerances are for floats; without them, even the sign of a zero must stay.
    """
    rewrite, given = _Rewriting.of(rules, program), inputs or {}
    sides = _onnx_sides(rewrite, given) if is_onnx_model(program) else _sides(rewrite, function)

    def run(arguments: list[Any], _: object) -> tuple[list[Any], list[Array]]:
        return arguments, sides.before(arguments)

    arguments, wanted = next(
        accepted_runs(run, sides.signature, given, sides.operations, seed, _SIZE, _INTEGERS)
    )
    got = sides.after(arguments)
    if len(got) != len(wanted):
        raise AssertionError(f"there are {len(got)} outputs, and were {len(wanted)}")
    is_random = any(param.name not in given for param in sides.signature.params)
    for at, (new, old) in enumerate(zip(got, wanted, strict=True)):
        if is_random and is_all_nan(old):
            raise AssertionError(f"output {at} is NaN throughout on random values; pass `inputs`")
        if found := difference(f"output {at}", new, old, rtol, atol):
            change = f"is {found.actual}, and was {found.expected}"
            if found.index is not None:
                count = f"{found.count} of {new.size} elements"
                change = f"differs in {count}: at {found.index} it {change}"
            raise AssertionError(
                f"output {at} {change}\n{_diff(rewrite.before, rewrite.after, 'before')}"
            )


@dataclass(frozen=True)
class _Sides:
    """A program before and after its rewrite, ready to run on a list of arguments."""

    signature: relax.Function
    before: Callable[[Sequence[Any]], list[Array]]
    after: Callable[[Sequence[Any]], list[Array]]
    operations: Sequence[Operation] = ()


def _sides(rewrite: "_Rewriting", function: str) -> _Sides:
    mod = rewrite.before
    if tvm_ffi.structural_equal(rewrite.after, mod):
        raise AssertionError(f"nothing was rewritten\n{rewrite.why_idle()}")
    if tvm_ffi.structural_equal(*(_run_by(each, function) for each in (mod, rewrite.after))):
        raise AssertionError(f"nothing that `{function}` runs was rewritten; pass `function`")
    with recording() as journal:
        before = _lowered(mod)
    operations = [site.operation for site in journal.sites if site.function == function]
    return _Sides(
        mod[function],
        _runner(before, function),
        _runner(_lowered(rewrite.after), function),
        operations,
    )


def _onnx_sides(rewrite: "_Rewriting", given: Mapping[str, Any]) -> _Sides:
    from regraft.testing import onnx_models, onnx_runtime  # onnx is slow to import.

    if not rewrite.fired:
        raise AssertionError(f"nothing was rewritten\n{rewrite.why_idle()}")
    signature = onnx_models.signature_of(rewrite.before, given)
    names = [str(each.name) for each in signature.params]

    def runner(model: Any) -> Callable[[Sequence[Any]], list[Array]]:
        session = onnx_runtime.Session(model)
        return lambda arguments: session.run(dict(zip(names, arguments, strict=True)))

    return _Sides(signature, runner(rewrite.before), runner(rewrite.after))


@dataclass(frozen=True)
class _Rewriting:
    before: Any
    after: Any
    rules: list[Rule]
    fired: Counter[str]

    @staticmethod
    def of(rules: _Rules, program: Program) -> "_Rewriting":
        if is_onnx_model(program):
            from regraft.rewrites.own.onnx_rules import apply_rules  # onnx is slow to import.

            outcome = apply_rules(program, listed := rule_list(rules))
            return _Rewriting(program, outcome.model, listed, outcome.fired)
        mod = as_module(program)
        if isinstance(rules, Pass):
            return _Rewriting(mod, rules(mod), [], Counter())
        listed, fired = rule_list(rules), Counter[str]()
        return _Rewriting(mod, Rewrite(listed, fired=fired)(mod), listed, fired)

    def why_idle(self) -> str:
        """A line for each rule that never fired."""
        lifted = "only the pipeline makes the gather or scatter that it matches"
        return "\n".join(
            f"{rule.name} did not apply: {why_not(rule, self.before, among=self.rules) or lifted}"
            for rule in self.rules
            if not self.fired[rule.name]
        )


def _run_by(mod: tvm.IRModule, function: str) -> list[tvm.ir.BaseFunc]:
    """`function`, and all that it calls."""
    names = [mod.get_global_var(function)]
    for name in names:
        if isinstance(mod[name], relax.Function):
            names += [x for x in relax.analysis.all_global_vars(mod[name]) if x not in names]
    return [mod[name] for name in names]


def _without_aliases(mod: tvm.IRModule) -> tvm.IRModule:
    return relax.transform.CanonicalizeBindings()(mod)


def _text(program: Any) -> str:
    if not is_onnx_model(program):
        return str(program.script(show_meta=False))
    from regraft.testing.onnx_models import text_of  # onnx is slow to import.

    return text_of(program)


def _diff(old: Program, new: Program, label: str = "expected") -> str:
    texts = [_text(each).splitlines() for each in (old, new)]
    lines = difflib.unified_diff(texts[0], texts[1], label, "rewritten", lineterm="")
    return "\n".join(lines) or "(the text is the same; a constant tensor differs)"


def _lowered(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod` with regraft's indexing kernels, since TVM's neither check nor wrap an index."""
    return with_placeholder_kernel(Lower("llvm")(mod))


def _runner(mod: tvm.IRModule, function: str) -> Callable[[Sequence[Any]], list[Array]]:
    """Runs on plain "llvm", where no fused multiply-add can change a last bit on one side only."""
    compiled = functools.cache(lambda: Runner(tvm.compile(mod, "llvm"), function, tvm.cpu()))
    return lambda arguments: compiled().run(arguments)
