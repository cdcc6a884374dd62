"""Evaluating a graph of Relax values with the NumPy reference."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from regraft.describing.indexed import Indexed
from regraft.graph.graph import Graph, in_order
from regraft.graph.kernels import declared_kernel
from regraft.graph.operators import callee_name
from regraft.graph.sizes import Origin
from regraft.graph.value import INPUT, MATCH_CAST, OPERANDS_READ_AS_ATTRIBUTES, Value, plain
from regraft.indexing import reference
from regraft.indexing.integers.algebra import Expression, Index, Symbol
from regraft.indexing.operations import Operation, Scatter
from regraft.testing.parameters import parameters_of
from regraft.testing.reference import OPERATORS, indexed
from regraft.testing.reference.table import Array, Undefined, is_float
from regraft.testing.running import flattened, leaves, to_tensor
from regraft.testing.soundness.operator_set import Arithmetic, Inputs, Run, Unrunnable
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, LITERAL

_MOVES = """
    input constant literal alias tuple tuple_item match_cast broadcast_to concat expand_dims flatten
    flip nn.batch_flatten nn.pad nn.pixel_shuffle permute_dims repeat reshape split squeeze stack
    strided_slice tile tril triu where take gather_nd gather_elements index_tensor scatter_nd
    scatter_elements index_put slice_scatter zeros ones full zeros_like ones_like
"""
_INDEXED = frozenset([*indexed.OPERATORS, "nn.nll_loss", "reverse_sequence"])
_CALLS = ("call_tir", "call_dps_packed", "call_pure_packed")

# In microseconds.
_STEP, _DESCRIPTION, _COMPILATION = 15, 200, 100_000


@dataclass(frozen=True)
class _Step:
    """A value with its operands as they were, since a rewrite changes a graph in place."""

    value: Value
    operands: Sequence[Value]
    operation: Operation | None

    @property
    def only_moves(self) -> bool:
        value, operation = self.value, self.operation
        if not any("float" in each.dtype for each in (value, *self.operands)):
            return True
        if operation:
            return operation.is_move and (
                not isinstance(operation, Scatter) or operation.reduction == "update"
            )
        assigns = value.attrs.get("reduction", "update") == "update"
        return value.op in _MOVES.split() and assigns and not value.attrs.get("accumulate")


class RelaxGraph:
    """A snapshot of a graph, which the reference can evaluate.

    If it `is_original`, a run fails where a result has another shape than TVM inferred.
    """

    lifted: "RelaxGraph | None" = None
    """The graph with gathers and scatters. It runs first, to refuse an index that wraps twice."""

    def __init__(self, function: relax.Function, graph: Graph, is_original: bool) -> None:
        self._steps = [_step(each) for each in in_order(graph.result.operands, lambda _: False)]
        self._result = graph.result.operands[0]
        self._scope, self._is_original = graph.scope, is_original
        names = (step.value.leaf for step in self._steps if step.value.op == LITERAL)
        self._kernels = {x: declared_kernel(x) for x in names if isinstance(x, relax.GlobalVar)}
        self.parameters = parameters_of(function)
        self._shapes = {str(x.name): graph.scope.shape(x.ty) or () for x in function.params}
        self._arrays = {x.value: x.value.array for x in self._steps if x.value.op == CONSTANT}
        self.constants: list[Any] = list(self._arrays.values())
        self.operators = [step.value.op for step in self._steps]
        self.has_indices = not _INDEXED.isdisjoint(self.operators)
        self.cost = sum(_DESCRIPTION if step.operation else _STEP for step in self._steps)
        self.cost += _COMPILATION // 8 * self.operators.count("call_tir")

    @property
    def only_moves(self) -> bool:
        results = self._result.operands if self._result.op == "tuple" else [self._result]
        are_floats = all("float" in each.dtype for each in results)
        return are_floats and all(step.only_moves for step in self._steps)

    @np.errstate(all="ignore")
    def run(self, inputs: Inputs, arithmetic: Arithmetic = Arithmetic()) -> Run:  # noqa: B008
        if self.lifted and self.has_indices and arithmetic == Arithmetic():
            self.lifted.run(inputs)
        known: dict[Value, Any] = {}
        run, sizes = Run([], known.get), _Sizes()
        for name, shape in self._shapes.items():
            sizes.bind(shape, inputs[name].shape)
        for place, step in enumerate(self._steps):
            value, operands = step.value, [known[each] for each in step.operands]
            with run.watching_range(is_cast=value.op == "astype") as results:
                results.append(self._evaluate(step, operands, inputs, sizes))
            known[value] = self._in_type_of(results[0], value, run, arithmetic, place)
            if value.op in ("scatter_nd", "scatter_elements", "index_put"):
                run.writes.append((value.op, operands, dict(value.attrs)))
            inferred = value.known_shape if self._is_original else None
            if inferred is not None and known[value].shape != sizes.resolved(inferred):
                raise ValueError(f"{value} has another shape than TVM inferred")
        run.outputs = _as_declared(known[self._result], self._result.ty, arithmetic.is_wide)
        return run

    def _evaluate(self, step: _Step, operands: list[Any], inputs: Inputs, sizes: "_Sizes") -> Any:
        value = step.value
        if value.op == INPUT and value.name in inputs:
            return inputs[value.name]
        if value.op == CONSTANT:
            return self._arrays[value]
        if value.op in (LITERAL, INPUT):
            return sizes.resolved(plain(value.leaf, self._scope))
        if value.op == MATCH_CAST:
            sizes.bind(
                self._scope.shape(value.ty) or (), getattr(operands[0], "shape", operands[0])
            )
        if value.op in (ALIAS, MATCH_CAST):
            return operands[0]
        if step.operation:
            arrays: Any = {
                each: array.astype(each.dtype)
                for each, array in zip(step.operands, operands, strict=True)
            }
            return reference.evaluate(step.operation, arrays, sizes)
        if value.op in _CALLS:
            return self._called(step, operands, sizes)
        if value.op not in OPERATORS:
            raise Unrunnable(f"the reference has no {value.op}")
        count, _ = OPERANDS_READ_AS_ATTRIBUTES.get(value.op, (None, ()))
        attrs = {name: sizes.resolved(each) for name, each in value.attrs.items()}
        is_empty = any(isinstance(each, np.ndarray) and not each.size for each in operands)
        if is_empty and self._is_original and value.op in ("max", "min"):
            raise Undefined("NumPy, TVM and regraft each give another extreme of no elements")
        try:
            return OPERATORS[value.op](*operands[:count], **attrs)
        except NotImplementedError as error:
            raise Unrunnable(str(error)) from None
        except (ValueError, ZeroDivisionError):
            if is_empty and "." in value.op and not self._is_original:
                raise Unrunnable(f"the reference has no {value.op} of an empty tensor") from None
            raise

    def _in_type_of(self, result: Any, value: Value, run: Run, how: Arithmetic, place: int) -> Any:
        """`result` in the type of `value`, with floats rounded to it and then held in float64."""

        def convert(item: Any, dtype: str) -> Array:
            if "float" not in dtype:
                run.tensors.append(np.asarray(item, dtype))
                return run.tensors[-1]
            array = np.asarray(item, np.float64 if how.is_wide else dtype).astype(np.float64)
            run.tensors.append(array)
            return array if value.op == INPUT else how.disturbed(array, place)

        if isinstance(value.ty, relax.TensorType):
            return convert(result, value.dtype)
        if isinstance(value.ty, relax.TupleType) and value.operands and value.op != "tuple":
            types = value.ty.fields
            if all(isinstance(each, relax.TensorType) for each in types):
                return [convert(x, str(ty.dtype)) for x, ty in zip(result, types, strict=True)]
        return result

    def _called(self, step: _Step, operands: list[Any], sizes: "_Sizes") -> Any:
        """A kernel or a packed function is the rule's own code, so it is run as it is."""
        value, (callee, *arguments) = step.value, step.operands
        name = callee_name(callee)
        if isinstance(callee.leaf, relax.GlobalVar):
            function = _compiled(tvm_ffi.StructuralKey(self._kernels[callee.leaf]))
        elif not (function := tvm.get_global_func(name, allow_missing=True)):
            raise Unrunnable(f"no packed function is registered as {name!r}")
        tensors = [
            to_tensor(each, tvm.cpu())
            for item, argument in zip(operands[1:], arguments, strict=True)
            for each in _as_declared(item, argument.ty, is_wide=False)
        ]
        is_tuple = isinstance(value.ty, relax.TupleType)
        try:
            if value.op == "call_pure_packed":
                results = leaves(function(*tensors))
            else:
                # What a kernel leaves unwritten has to differ from what it should have written.
                results = [
                    to_tensor(
                        np.full(sizes.resolved(self._scope.shape(ty)), 77, str(ty.dtype)), tvm.cpu()
                    )
                    for ty in (value.ty.fields if is_tuple else [value.ty])
                ]
                function(*tensors, *results)
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"{name} raised: {error}") from error
        return flattened(results) if is_tuple else flattened(results)[0]


def _step(value: Value) -> _Step:
    return _Step(value, value.operands, value.operation if isinstance(value, Indexed) else None)


def _as_declared(item: Any, ty: relax.Type, is_wide: bool) -> list[Any]:
    """The tensors in `item`, with floats back in their own types unless they are to stay wide."""
    if isinstance(ty, relax.TupleType):
        parts = zip(item, ty.fields, strict=True)
        return [each for part in parts for each in _as_declared(*part, is_wide)]
    if not isinstance(ty, relax.TensorType):
        return [np.asarray(item) if isinstance(item, tuple) else item]
    return [item if is_wide and is_float(item) else item.astype(str(ty.dtype))]


@functools.lru_cache(maxsize=256)
def _compiled(kernel: tvm_ffi.StructuralKey) -> Any:
    return tvm.tirx.build(kernel.key.with_attr("global_symbol", "kernel"), "llvm")["kernel"]


class _Sizes(dict[Symbol, int]):
    """The lengths for which the symbols stand in one run."""

    def bind(self, shape: Sequence[Index], lengths: Sequence[int]) -> None:
        self |= {
            n: length for n, length in zip(shape, lengths, strict=False) if isinstance(n, Symbol)
        }

    def __missing__(self, symbol: Symbol) -> int:
        """A symbol may also stand for an expression that only TVM can evaluate."""
        assert isinstance(symbol.origin, Origin)
        lengths: Mapping[Any, int] = {each.origin.expr: n for each, n in self.items()}  # type: ignore[attr-defined]
        replace = tvm.tirx.Var, lambda var: tvm.tirx.IntImm("int64", lengths[var])
        number = tvm.sym.Analyzer().simplify(tvm_ffi.structural_map(symbol.origin.expr, replace))
        self[symbol] = int(number)
        return self[symbol]

    def resolved(self, item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(self.resolved, item))
        return int(self._nest.value(item)) if isinstance(item, Expression) else item

    @functools.cached_property
    def _nest(self) -> reference.Nest:
        return reference.Nest((), {}, self)
