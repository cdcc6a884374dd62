"""Writes values and programs as Python source, for a counterexample that can be pasted."""

import json
import math
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from regraft.graph.value import ABSENT
from regraft.testing.reference.table import Array, is_float
from regraft.testing.soundness.graphs.terms import Program, Term
from regraft.tvm_helpers.expressions import CONSTANT, LITERAL, TUPLE, TUPLE_ITEM

_LONGEST_INLINE = 40


def literal_source(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return array_source(item)
    if isinstance(item, list):
        return f"[{', '.join(map(literal_source, item))}]"
    if isinstance(item, tuple):
        return f"({', '.join(map(literal_source, item))}{',' * (len(item) == 1)})"
    if isinstance(item, float) and not math.isfinite(item):
        return str(item).replace("inf", "np.inf").replace("nan", "np.nan")
    return json.dumps(item) if isinstance(item, str) else repr(item)


def array_source(array: Array) -> str:
    dtype = literal_source(str(array.dtype))
    # Through text, a float32 gets no more digits than it needs.
    items = array.astype(str).astype(float) if array.dtype.kind == "f" else array
    items = items.astype(float) if is_float(items) else items
    if not array.size:
        return f"np.zeros({array.shape}, {dtype})"
    if array.size > 4 and array.tobytes() == array.flat[:1].tobytes() * array.size:
        return f"np.full({array.shape}, {literal_source(items.flat[0].item())}, {dtype})"
    return f"np.array({literal_source(items.tolist())}, {dtype})"


def function_source(
    program: Program,
    parameters: Mapping[Term, str],
    source_of: Callable[[Term, list[str]], str],
    first: Sequence[str] = (),
) -> list[str]:
    """The lines of a function `before` that computes `program`, and starts with the lines `first`.

    `source_of` writes a term, given the text of its operands. A term gets a variable if it is used
    twice, or is too long to nest.
    """
    uses = Counter([*(each for term in program.terms for each in term.operands), *program.outputs])
    taken = {*(term.name for term in program.terms), *program.sizes}
    names = [*string.ascii_lowercase, *(f"t{at}" for at in range(len(program.terms)))]
    spare = (name for name in names if name not in taken)
    texts, lines = dict(parameters), list(first)
    for term in (each for each in program.terms if each not in parameters):
        operands = [texts[each] for each in term.operands]
        is_item = term.op == TUPLE_ITEM
        text = f"{operands[0]}[{term.attrs['index']}]" if is_item else source_of(term, operands)
        is_short = len(text) <= _LONGEST_INLINE or term in program.outputs
        if term.op in (ABSENT, LITERAL, TUPLE) or (uses[term] == 1 and is_short):
            texts[term] = text
        else:
            texts[term] = term.name or next(spare)
            lines.append(f"{texts[term]} = {text}")
    lines.append(f"return {', '.join(texts[each] for each in program.outputs)}")
    return [f"def before({', '.join(parameters.values())}):", *(f"    {x}" for x in lines), ""]


def parameters_source(program: Program, parameters: Mapping[Term, str]) -> str:
    """The keywords that describe `parameters` to `module` or `onnx_model`, each after a comma."""

    def described(leaf: Term) -> Any:
        if leaf.op == CONSTANT:
            return leaf.value
        shape = program.written(leaf.shape)
        return shape if leaf.dtype == "float32" else (shape, leaf.dtype)

    return "".join(f", {name}={literal_source(described(x))}" for x, name in parameters.items())
