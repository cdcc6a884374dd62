"""Values as Python source, for a counterexample that can be pasted."""

import json
import math
import string
from collections import Counter
from typing import Any

import numpy as np

from regraft.graph.value import INPUT
from regraft.testing.reference.table import Array, is_float
from regraft.testing.soundness.graphs.terms import Program, Term
from regraft.tvm_helpers.expressions import LITERAL, TUPLE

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


class Namer:
    """Gives a variable to each term that is used twice, or is too long to nest."""

    def __init__(self, program: Program) -> None:
        used = [each for term in program.terms for each in term.operands]
        self._counts, self._outputs = Counter([*used, *program.outputs]), program.outputs
        taken = {*(term.name for term in program.terms), *program.sizes}
        names = [*string.ascii_lowercase, *(f"t{at}" for at in range(len(program.terms)))]
        self._spare = (name for name in names if name not in taken)

    def bound(self, term: Term, text: str, lines: list[str]) -> str:
        """What stands for `term`. If that is a variable, its assignment is added to `lines`."""
        is_short = len(text) <= _LONGEST_INLINE or term in self._outputs
        if term.op in (INPUT, LITERAL, TUPLE) or (self._counts[term] == 1 and is_short):
            return text
        name = term.name or next(self._spare)
        lines.append(f"{name} = {text}")
        return name
