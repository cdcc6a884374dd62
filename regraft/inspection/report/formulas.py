"""The body of a description as a NumPy expression, such as `(x[src] * x[dst]).sum(-1)`."""

from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from regraft.indexing.access import Access, Number, Outside, Tensor, extents
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.scalars import Apply, Fold, Reduce, Scalar, nodes
from regraft.indexing.tensors.describe import format_shape

Axes: TypeAlias = tuple[Loop | None, ...]
"""The loop along each axis of an array; None for an axis of length one."""

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "power": "**",
    "equal": "==",
    "less": "<",
    "less_equal": "<=",
    "left_shift": "<<",
    "right_shift": ">>",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}
_METHODS = {"add": "sum", "mul": "prod", "min": "min", "max": "max"}


class Formulas:
    """Writes bodies as text.

    `leaf` writes an access, and `along_axes` gives a reduction one loop for each axis.
    """

    def __init__(
        self, leaf: Callable[[Access, Axes], str], along_axes: Callable[[Reduce], Reduce]
    ) -> None:
        self._leaf, self._along_axes = leaf, along_axes
        self._uses: Counter[Scalar] = Counter()
        self._names: dict[tuple[Scalar, Axes], str] = {}
        self.definitions: list[str] = []
        """Assignments that name the steps which are used twice."""

    def of(self, body: Scalar, axes: Axes) -> str:
        """Text that broadcasts to `axes`. It is in brackets if its last step is an operator."""
        self._uses.update(operand for node in nodes(body) for operand in node.operands)
        return self._text(body, axes)

    def _text(self, node: Scalar, axes: Axes) -> str:
        if isinstance(node, Access):
            return self._leaf(node, axes)
        if (node, axes) in self._names:
            return self._names[node, axes]
        if isinstance(node, Apply):
            text = self._step(node, axes)
        else:
            text = self._fold(node, axes) if isinstance(node, Fold) else self._reduction(node, axes)
        if self._uses[node] < 2:
            return text
        name = self._names[node, axes] = f"_{len(self._names)}"
        self.definitions.append(f"{name} = {unbracketed(text)}")
        return name

    def _step(self, node: Apply, axes: Axes) -> str:
        if node.function == "where" and _only_checks(node.operands[0]):
            return self._text(node.operands[1], axes)
        operands = [self._text(each, axes) for each in node.operands]
        if node.function in _OPERATORS:
            return f"({f' {_OPERATORS[node.function]} '.join(operands)})"
        if node.function == "astype":
            return f"np.asarray({unbracketed(operands[0])}, '{node.dtype}')"
        if node.function == "bitcast":
            return f"{operands[0]}.view('{node.dtype}')"
        module = "scipy.special" if node.function == "erf" else "np"
        return f"{module}.{node.function}({', '.join(map(unbracketed, operands))})"

    def _reduction(self, node: Reduce, axes: Axes) -> str:
        node = self._along_axes(node)
        text = self._text(node.body, (*axes, *node.loops))
        if not node.body.free_loops.issuperset(node.loops):
            text = f"({text} * np.ones({format_shape(extents(node.loops))}, '{node.dtype}'))"
        last = tuple(range(-len(node.loops), 0))
        return f"{text}.{_METHODS[node.reduction]}({last if len(last) > 1 else -1})"

    def _fold(self, node: Fold, axes: Axes) -> str:
        """NumPy has no such function. It runs along the last axis of the items."""
        items = [unbracketed(self._text(item, (*axes, node.loop))) for item in node.items]
        initial = ", ".join(unbracketed(self._text(each, axes)) for each in node.initial)
        ends = [unbracketed(self._text(bound, axes)) for bound in node.bounds]
        bounds = [f"{name}={end}" for name, end in zip(("start", "stop"), ends, strict=False)]
        is_tuple = len(node.initial) > 1
        start = f"initial=({initial})" if is_tuple else f"initial={initial}"
        text = f"fold({', '.join([node.combiner.name, *items, *bounds, start])})"
        return f"{text}[{node.field}]" if is_tuple else text


def _only_checks(condition: Scalar) -> bool:
    """Whether `condition` says that indices are in range, as NumPy requires anyway."""
    if not isinstance(condition, Access) or not isinstance(condition.tensor, Number):
        return False
    is_strict = all(guard.outside is Outside.FAULT for guard in condition.guards)
    return is_strict and bool(condition.tensor.value)


def literal(number: Tensor) -> str:
    if number.dtype == "bool":
        return str(number.name == "1")
    text = number.name.replace("inf", "np.inf").replace("nan", "np.nan")
    return f"({text})" if text.startswith("-") else text


def unbracketed(text: str) -> str:
    """`text` without a pair of brackets that encloses all of it."""
    depth = 0
    for at, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < at == len(text) - 1 else text
    return text
