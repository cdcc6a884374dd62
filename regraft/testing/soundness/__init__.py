"""Searches for a graph and inputs on which a rule changes a result.

`graphs/` makes graphs from the rule's pattern, in the vocabulary of an operator set. `subject`
applies the rule to each, and `judging` compares the two under a reference. `search` drives that,
and hands over to `shrinking` or to `proof`.
"""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from regraft.graph.operators import unknown_name
from regraft.matcher import Rule
from regraft.testing.soundness.operator_set import OperatorSet
from regraft.testing.soundness.relax.operators import Relax
from regraft.testing.soundness.search import Search
from regraft.testing.soundness.standard import Assumption, Standard
from regraft.testing.soundness.subject import Subject, is_by_example
from regraft.testing.soundness.verdict import Verdict

__all__ = ["Verdict", "assert_sound", "assert_sound_on", "verify"]

__tracebackhide__ = True  # pytest then shows the failing test, not this file.

Assumptions = Assumption | Iterable[Assumption]


def verify(
    rule: Rule,
    *,
    assume: Assumptions = (),
    exact: bool = False,
    examples: Any = (),
    seed: int = 0,
    effort: float = 1,
    name: str | None = None,
) -> Verdict:
    """Search for a graph and inputs on which `rule` changes a result.

    `assume` has names such as "finite", and conditions on the arrays of captures, such as
    `lambda x: x > 0`. With `exact`, rounding and the sign of a zero count too. `examples` are
    graphs to vary, besides those made from the pattern. `effort` multiplies the work, which is
    some seconds. `name` is the variable that holds the rule, for the counterexample.
    """
    subject = _subject(rule, name, assume, exact)
    listed = list(examples) if isinstance(examples, list | tuple) else [examples]
    if not effort > 0:
        raise ValueError(f"effort has to be positive, not {effort}")
    if not listed and (strays := subject.standard.names - rule.pattern.names()):
        raise ValueError(unknown_name("capture", min(strays), rule.pattern.names()))
    return Search(subject, listed, seed, effort).run()


def assert_sound(
    rule: Rule,
    *,
    assume: Assumptions = (),
    exact: bool = False,
    examples: Any = (),
    seed: int = 0,
    effort: float = 1,
) -> Verdict:
    """Assert that `rule` fires, and that `verify` cannot refute it. Prints what was tried.

    The `AssertionError` holds the smallest counterexample that was found, as Python.
    """
    verdict = verify(rule, assume=assume, exact=exact, examples=examples, seed=seed, effort=effort)
    if not verdict.passed:
        raise AssertionError(str(verdict))
    print(verdict)
    if verdict.unexercised:
        warnings.warn(str(verdict), stacklevel=2)
    return verdict


def assert_sound_on(
    rule: Rule,
    graph: Any,
    inputs: Mapping[str, Any],
    *,
    assume: Assumptions = (),
    exact: bool = False,
) -> None:
    """Assert that `rule` declines `graph`, or keeps what it gives for these inputs."""
    subject = _subject(rule, None, assume, exact)
    parameters = subject.operators.runnable(graph).parameters
    if set(inputs) != (names := {each.name for each in parameters}):
        raise ValueError(f"the graph takes {sorted(names)}, and was given {sorted(inputs)}")
    arrays = {each.name: np.asarray(inputs[each.name], each.dtype) for each in parameters}
    for each in parameters:
        if not each.has_shape_of(array := arrays[each.name]):
            raise ValueError(f"`{each.name}` has the shape {each.shape}, not {array.shape}")
    attempt = subject.apply(graph)
    if attempt.before is None:
        return
    subject.compare(attempt, [subject.case(attempt, arrays)])
    if attempt.fault:
        raise AssertionError(f"{subject.name} is refuted: {attempt.fault}")
    if attempt.obstacle:
        raise AssertionError(f"the graph cannot be compared, since {attempt.obstacle}")


def _subject(rule: Rule, name: str | None, assume: Assumptions, exact: bool) -> Subject:
    if not isinstance(rule, Rule):
        raise TypeError(f"expected a rule, not {type(rule).__name__}; see regraft.rule")
    return Subject(
        rule, name or _variable_of(rule), _operators_of(rule), Standard.of(assume, exact, rule)
    )


def _operators_of(rule: Rule) -> OperatorSet:
    if not rule.is_onnx:
        return Relax()
    from regraft.testing.soundness.onnx.operators import Onnx  # onnx is slow to import.

    return Onnx()


def _variable_of(rule: Rule) -> str:
    """The name under which a counterexample refers to `rule`.

    That is the rule's own, or else the caller's global variable that holds it. A rule by example
    needs the latter, since it is named after its replacement.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    names = [name for name, each in (frame.f_globals if frame else {}).items() if each is rule]
    is_own = rule.name.isidentifier() and not is_by_example(rule)
    return rule.name if is_own else next(iter(names), "rule")
