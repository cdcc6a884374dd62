"""A Scan whose body is elementwise arithmetic, as a fold. It is not unrolled."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from regraft.describing.dense.elementwise import reciprocal, with_number
from regraft.indexing.access import Access, Tensor, broadcast_positions, loops_over
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.operations import Gather
from regraft.indexing.scalars import Combiner, Scalar, apply, folded, number

# A larger step takes long to compile, as its shared parts are written out.
_LARGEST_STEP = 256


def _chain(function: str) -> Callable[..., Scalar]:
    return lambda *operands: functools.reduce(functools.partial(apply, function), operands)


def _sigmoid(x: Scalar) -> Scalar:
    return reciprocal(with_number("add", apply("exp", apply("negative", x)), 1))


_SAME_NAME = "Abs Exp Log Log1p Sqrt Tanh Equal Less IsNaN Where"
_STEPS: dict[str, Callable[..., Scalar]] = {
    **{op: functools.partial(apply, op.lower()) for op in _SAME_NAME.split()},
    "And": _chain("bitwise_and"),
    "Or": _chain("bitwise_or"),
    "Not": functools.partial(apply, "invert"),
    "Greater": lambda x, y: apply("less", y, x),
    "IsInf": lambda x: with_number("equal", apply("abs", x), math.inf),
    "Identity": lambda x: x,
    **dict.fromkeys(("Add", "Sum"), _chain("add")),
    "Sub": _chain("subtract"),
    "Mul": _chain("multiply"),
    "Div": _chain("divide"),
    "Max": _chain("maximum"),
    "Min": _chain("minimum"),
    "Neg": functools.partial(apply, "negative"),
    "Relu": lambda x: with_number("maximum", x, 0),
    "Sigmoid": _sigmoid,
}


def _steps_of(body: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for node in body.node if node.op_type != "Constant"]


def is_elementwise(body: onnx.GraphProto) -> bool:
    is_known = (x.op_type in _STEPS and not x.domain and not x.attribute for x in _steps_of(body))
    return all(is_known)


def invariants_of(body: onnx.GraphProto) -> onnx.GraphProto:
    """A graph whose outputs are what `body` takes from its constants and from the scope around."""
    steps = _steps_of(body)
    own = {x.name for x in body.input}.union(*(node.output for node in steps))
    used = [*(name for node in steps for name in node.input), *(x.name for x in body.output)]
    outputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(used) if name not in own]
    constants = [node for node in body.node if node.op_type == "Constant"]
    return onnx.helper.make_graph(constants, "invariants", [], outputs, body.initializer)


@dataclass(frozen=True)
class Recurrence:
    """Its tensors are the initial `states`, the sequences with their steps first, and invariants.

    Each output of the body is a part of the fold's state, also one that is only stacked.
    """

    combiner: Combiner
    states: int
    sequences: int

    @staticmethod
    def of(body: onnx.GraphProto, sequences: int, dtype: str) -> "Recurrence | None":
        states, fields = len(body.input) - sequences, len(body.output)
        names = [x.name for x in (*body.input, *invariants_of(body).output)]

        def step(*arguments: Scalar) -> list[Scalar]:
            known = dict(zip(names, [*arguments[:states], *arguments[fields:]], strict=True))
            for node in _steps_of(body):
                known[node.output[0]] = _STEPS[node.op_type](*(known[x] for x in node.input))
            return [known[x.name] for x in body.output]

        combiner = Combiner.of("step", [dtype] * (fields + len(names) - states), step, False)
        is_usable = all(
            each.size <= _LARGEST_STEP and each.dtype == dtype for each in combiner.steps
        )
        return Recurrence(combiner, states, sequences) if is_usable else None

    def output(self, field: int, *tensors: Tensor) -> Gather:
        """A final state, or what the body gave at each step."""
        length, *item = tensors[self.states].shape
        is_stacked = field >= self.states
        loops = loops_over(shape := (length, *item) if is_stacked else tuple(item))
        place, varying = loops[is_stacked:], self.states + self.sequences

        def read(x: Tensor) -> Scalar:
            return Access.at(x, broadcast_positions(place, x.shape))

        def items(at: Loop) -> Sequence[Scalar]:
            steps = (Access.at(x, [at, *place]) for x in tensors[self.states : varying])
            return [*steps, *map(read, tensors[varying:])]

        unset = [number(0, tensors[0].dtype)] * (len(self.combiner.steps) - self.states)
        initial = [*map(read, tensors[: self.states]), *unset]
        bounds = [0, loops[0] + 1] if is_stacked else []
        return Gather(shape, loops, folded(self.combiner, initial, length, items, bounds)[field])
