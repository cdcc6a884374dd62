"""If, Loop and Scan. Most loops are unrolled, and then their count must be known at import."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import numpy as np
import onnx
from tvm import relax

from regraft import ops
from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, Size, dims, dtype_of, same
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.converters.recurrences import Recurrence, invariants_of, is_elementwise
from regraft.frontends.onnx.converters.segment_loops import over_segments
from regraft.frontends.onnx.values import Converted, Node, Run, Value

Control = Callable[[Node, Run], Sequence[Converted]]

_MOST_ITERATIONS = 4096
# So few are unrolled in any case, and then fuse with what is around them.
_FEW_ITERATIONS = 4
_RUNS: ContextVar[Iterator[int]] = ContextVar("runs")


def branch(node: Node, run: Run) -> Sequence[Converted]:
    def arm(name: str) -> list[Expr]:
        return [x.tensor(node.b) for x in run(node.attrs[name], [])]

    if (condition := node.value(0).constant) is not None:
        return run(node.attrs["then_branch" if condition.item() else "else_branch"], [])
    return node.b.branch(node.tensor(0), lambda: arm("then_branch"), lambda: arm("else_branch"))


def loop(node: Node, run: Run) -> Sequence[Converted]:
    count = _known(node.value(0).constant) if node.has(0) else np.inf
    going = node.value(1) if node.has(1) else Value.known(np.True_, "bool")
    carried = [node.value(position) for position in range(2, len(node.inputs))]
    rounds: list[list[Value]] = []
    # ONNX Runtime obeys the body's condition even if the node is given none to start with.
    while len(rounds) < count and _known(going.constant):
        number = Value.known(np.int64(len(rounds)), "int64")
        going, *results = run(node.attrs["body"], [number, going, *carried])
        carried = results[: len(carried)]
        rounds.append(results[len(carried) :])
    return [*carried, *(_stacked(node, each, 0) for each in _by_output(node, carried, rounds))]


def scan(node: Node, run: Run) -> Sequence[Converted]:
    if node.opset < 9:
        raise ModelError("the batched form from before opset 9 is not supported")
    first = len(node.inputs) - node.attrs["num_scan_inputs"]
    if (as_folds := _as_folds(node, run, first)) is not None:
        return as_folds
    carried = [node.value(position) for position in range(first)]
    inputs = [
        _unstacked(node, node.value(first + at), *_axis_and_step(node, "input", at))
        for at in range(len(node.inputs) - first)
    ]
    rounds = []
    for items in zip(*inputs, strict=True):
        results = run(node.attrs["body"], [*carried, *items])
        carried = results[:first]
        rounds.append(results[first:])
    outputs = []
    for at, items in enumerate(_by_output(node, carried, rounds)):
        axis, step = _axis_and_step(node, "output", at)
        outputs.append(_stacked(node, items[::step], axis))
    return [*carried, *outputs]


def _as_folds(node: Node, run: Run, states: int) -> list[Expr] | None:
    """The outputs of a long Scan whose body is elementwise, on floats of one shape."""
    b, body, dtype = node.b, node.attrs["body"], node.value(0).dtype
    if dtype not in ("float32", "float64") or not is_elementwise(body):
        return None
    sequences = [
        _steps_first(b, node.tensor(states + at), *_axis_and_step(node, "input", at))
        for at in range(len(node.inputs) - states)
    ]
    length, *item = shape = dims(sequences[0])
    if b.proves(length <= _FEW_ITERATIONS) or arrays.is_empty(item):
        return None
    initial = [node.tensor(at) for at in range(states)]
    invariants = [x.tensor(b) for x in run(invariants_of(body), [])]
    tensors = [*initial, *sequences, *invariants]
    fit = [
        *(_is_shaped(x, item) for x in initial),
        *(_is_shaped(x, shape) for x in sequences),
        *(_is_shaped(x, item, may_broadcast=True) for x in invariants),
        *(dtype_of(x) == dtype for x in tensors),
    ]
    if not all(fit) or not (recurrence := Recurrence.of(body, len(sequences), dtype)):
        return None
    describers = (functools.partial(recurrence.output, at) for at in range(len(body.output)))
    outputs = [b.emit_loops("scan", describe, *tensors) for describe in describers]
    stacked = enumerate(outputs[states:])
    return outputs[:states] + [
        _steps_at(b, x, *_axis_and_step(node, "output", at)) for at, x in stacked
    ]


def _is_shaped(x: Expr, shape: Sequence[Size], may_broadcast: bool = False) -> bool:
    pairs = zip(reversed(dims(x)), reversed(shape), strict=False)
    has_rank = x.ty.ndim <= len(shape) if may_broadcast else x.ty.ndim == len(shape)
    return has_rank and all(same(a, n) or (may_broadcast and arrays.is_one(a)) for a, n in pairs)


def _steps_first(b: Builder, x: Expr, axis: int, step: int) -> Expr:
    x = arrays.move_axis(b, x, axis, 0)
    return x if step > 0 else b.emit(relax.op.flip(x, 0))


def _steps_at(b: Builder, x: Expr, axis: int, step: int) -> Expr:
    x = x if step > 0 else b.emit(relax.op.flip(x, 0))
    return arrays.move_axis(b, x, 0, axis)


def _by_output(
    node: Node, carried: list[Value], rounds: list[list[Value]]
) -> list[tuple[Value, ...]]:
    """For each output that is stacked, its value in every iteration."""
    if not rounds and any(node.proto.output[len(carried) :]):
        raise ModelError("it runs no iterations, so the shapes of its stacked outputs are unknown")
    return list(zip(*rounds, strict=True))


def _axis_and_step(node: Node, side: str, at: int) -> tuple[int, int]:
    """The axis of one of a Scan's inputs or outputs, and its direction as 1 or -1."""
    axes, directions = (node.attrs.get(f"scan_{side}_{name}") for name in ("axes", "directions"))
    return axes[at] if axes else 0, -1 if directions and directions[at] else 1


def _unstacked(node: Node, value: Value, axis: int, step: int) -> list[Value]:
    axis = arrays.axis_of(axis, len(value.shape))
    length = value.shape[axis]
    _check_count(count := _known(length if isinstance(length, int) else None))
    items = (ops.getitem(value.tensor(node.b), arrays.along(axis, at)) for at in range(count))
    return [Value.of(node.b.emit(item)) for item in items][::step]


def _stacked(node: Node, items: Sequence[Value], axis: int) -> Expr:
    return arrays.stack(node.b, [x.tensor(node.b) for x in items], axis)


def _known(number: object) -> int:
    if number is None:
        raise ModelError("the number of iterations is known only when the model runs")
    return int(np.asarray(number).item())


def _check_count(count: int) -> None:
    if count > _MOST_ITERATIONS:
        raise ModelError(
            f"it runs more than the limit of {_MOST_ITERATIONS} times, counting nested loops"
        )


def _limited(unroll: Control) -> Control:
    """`unroll`, counting each run of a body. Nested loops share the limit of the outermost."""

    def limited(node: Node, run: Run) -> Sequence[Converted]:
        runs = _RUNS.get(None) or itertools.count(1)

        def counted(body: onnx.GraphProto, arguments: list[Value]) -> list[Value]:
            _check_count(next(runs))
            return run(body, arguments)

        outer = _RUNS.set(runs)
        try:
            return unroll(node, counted)
        finally:
            _RUNS.reset(outer)

    return limited


CONTROL_FLOW: dict[str, Control] = {
    "If": branch,
    "Loop": lambda node, run: over_segments(node, run) or _limited(loop)(node, run),
    "Scan": _limited(scan),
}
