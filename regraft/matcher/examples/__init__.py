"""A rule given by example: a program to look for, and one to put in its place."""

import functools
from typing import TYPE_CHECKING, Any, TypeAlias

from regraft.graph.value import INPUT, Value
from regraft.matcher.examples.relax import Function, RelaxExample
from regraft.matcher.pattern import Pattern
from regraft.matcher.rules import Rule, rule
from regraft.matcher.search import is_onnx_model
from regraft.matcher.vocabulary import together
from regraft.tvm_helpers.expressions import CONSTANT

if TYPE_CHECKING:
    from regraft.matcher.examples.onnx import OnnxExample

_Example: TypeAlias = "RelaxExample | OnnxExample"


def by_example(before: Function, after: Function, /, **params: Any) -> Rule:
    """A rule that replaces what `before` computes by what `after` does. It is named after `after`.

    Each is a Relax function, or a Python function on Relax expressions whose `params` are as for
    `testing.module`. A parameter matches any value of its type, and a symbolic size any size.
    Both may also be ONNX models, and then it is a rule on ONNX's operators.
    """
    if is_onnx_model(before) and is_onnx_model(after):
        from regraft.matcher.examples.onnx import OnnxExample  # onnx is slow to import.

        return _rule(OnnxExample(before), OnnxExample(after))  # type: ignore[arg-type]
    old, new = RelaxExample(before, params), RelaxExample(after, params)
    new.require_kernels()
    return _rule(old, new, *new.sizes)


def _rule(old: _Example, new: _Example, *sizes: str) -> Rule:
    """The rule from `old` to `new`. `sizes` are the symbolic sizes that a match has to give it."""
    if old.types != new.types:
        raise ValueError(f"the examples take different parameters: {old.types} and {new.types}")
    needed = [*old.parameters, *sizes]
    if len(set(needed)) < len(needed):
        raise ValueError("each parameter and symbolic size of an example needs a name of its own")
    pattern = _pattern_of(old)
    if unused := [name for name in needed if name not in pattern.names()]:
        raise ValueError(f"the example does not use {unused[0]!r}, so nothing would match it")

    def replace(**captures: Any) -> Any:
        arguments = [captures[name] for name in old.parameters]
        return new.instantiate(*arguments, **{name: captures[name] for name in sizes})

    replace.__name__, replace.__doc__ = new.name, f"{old.name} -> {new.name}"
    return rule(pattern)(replace)


def _pattern_of(example: _Example) -> Pattern:
    if any(root.op in (INPUT, CONSTANT) for root in example.results):
        raise ValueError("an example to look for has to compute each of its results")

    @functools.cache  # A value with several users needs one pattern object.
    def visit(value: Value) -> Any:
        return example.pattern_for(value, visit)

    roots: list[Pattern] = list(map(visit, example.results))
    return together(*roots) if len(roots) > 1 else roots[0]
