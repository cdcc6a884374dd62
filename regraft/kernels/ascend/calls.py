"""A plan as Relax calls: index kernels on the host, then the shim's functions on the NPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import relax

from regraft.indexing.access import Tensor, extents
from regraft.indexing.analysis.dependence import colliding_loops
from regraft.indexing.integers.algebra import Index, Shape, linear_form, product
from regraft.indexing.operations import Operation, Scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.ascend.indices import Locate
from regraft.kernels.ascend.layouts import Loops, View
from regraft.kernels.ascend.runtime import shim_call
from regraft.kernels.ascend.table import Plan, Step
from regraft.kernels.ascend.transfers import Transfers
from regraft.kernels.settings import Settings


@dataclass(frozen=True)
class _Values:
    """What each iteration reads: the element of a tensor on the NPU at a linear `offset`."""

    tensor: relax.Expr
    offset: Index

    def seen_by(self, loops: Loops) -> View:
        """A view with an axis for each loop, of length one if the values do not depend on it."""
        steps, start = linear_form(self.offset)
        shape = tuple(loop.extent if loop in steps else 1 for loop in loops)
        return View(shape, tuple(steps.get(loop, 0) for loop in loops), start)


class CallWriter:
    """Writes one operation. `args` are its tensors, then its symbols."""

    def __init__(
        self, body: Transfers, operation: Operation, settings: Settings, args: Sequence[relax.Expr]
    ) -> None:
        count = len(operation.tensors)
        self._body, self._operation, self._settings = body, operation, settings
        self._tensors: Mapping[Tensor, relax.Expr] = dict(
            zip(operation.tensors, args[:count], strict=True)
        )
        self._symbols = list(args[count:])
        self._sizes = Scope({}, dict(zip(operation.symbols, self._symbols, strict=True)))

    def write(self, plan: Plan) -> relax.Expr:
        """Emit the calls, and return the result, which is on the NPU."""
        # Both are checked before anything is written, the target first as on the CPU.
        targets, sources = self._indices(plan.write), self._indices(plan.read)
        values = self._read(plan.read, sources)
        operation = self._operation
        if isinstance(operation, Scatter):
            assert plan.write is not None
            result = self._scatter(operation, plan.write, targets, values)
            return self._view(result, View.dense(operation.shape))
        if sources is None:  # A view of the operand would change when the operand does.
            return self._copied(values, operation.loops, operation.shape)
        return self._dense(values, operation.loops, operation.shape)

    def _indices(self, step: Step | None) -> relax.Expr | None:
        if step is None or not step.layout.coordinates:
            return None
        locate = Locate.of(step, self._operation)
        kernel = self._body.add_kernel(locate.kernel(self._settings.bounds), "npu_indices")
        tensors = [self._body.on_host(self._tensors[tensor]) for tensor in locate.tensors]
        result = relax.TensorType(self._shape(locate.shape), locate.dtype)
        call = relax.call_tir(kernel, relax.Tuple([*tensors, *self._symbols]), result)
        return self._body.emit(call, "indices")

    def _read(self, step: Step, indices: relax.Expr | None) -> _Values:
        source, layout = self._body.on_device(self._tensors[step.access.tensor]), step.layout
        if indices is None:
            return _Values(source, step.access.offset)
        data, out = self._view(source, layout.view), self._empty(layout.shape)
        axis = [] if step.operator.function == "gather_nd" else [layout.axis]
        self._run(step.operator.function, data, *axis, indices, out)
        return _Values(out, layout.wanted)

    def _scatter(
        self, scatter: Scatter, step: Step, indices: relax.Expr | None, values: _Values
    ) -> relax.Expr:
        function, layout = step.operator.function, step.layout
        result = self._start(scatter)
        data = self._view(result, layout.view)
        if indices is None:
            self._run(function, data, self._view(values.tensor, values.seen_by(layout.order)))
            return result
        updates = self._dense(values, layout.order, layout.shape)
        distinct = not colliding_loops(scatter)
        if function == "scatter_nd":
            result = self._empty(scatter.shape)
            self._run(function, data, indices, updates, distinct, self._view(result, layout.view))
        elif function == "index_add":
            self._run(function, data, indices, updates, self._settings.deterministic)
        elif scatter.reduction != "update":
            self._run(function, data, indices, updates)
        else:
            self._run(function, data, indices, updates, distinct)
        return result

    def _start(self, scatter: Scatter) -> relax.Expr:
        """A tensor on the NPU that holds the base, and may be overwritten."""
        if scatter.base is None:
            return self._empty(scatter.shape)
        base = self._tensors[scatter.base]
        if self._settings.in_place:
            return self._body.on_device(base)
        if scatter.copies_base:
            return self._body.copy_on_device(base)
        filled = self._empty(scatter.shape)
        whole, one = View.dense((product(scatter.shape),)), View.dense((1,))
        self._run("copy", self._view(filled, whole), self._view(self._body.on_device(base), one))
        return filled

    def _dense(self, values: _Values, order: Loops, shape: Shape) -> relax.Expr:
        """`values` as a contiguous tensor of `shape`, copied only if they do not already lie so."""
        view = values.seen_by(order)
        if view != View.dense(extents(order), view.offset):
            return self._copied(values, order, shape)
        return self._view(values.tensor, View.dense(shape, view.offset))

    def _copied(self, values: _Values, order: Loops, shape: Shape) -> relax.Expr:
        copy = self._empty(shape)
        source = self._view(values.tensor, values.seen_by(order))
        self._run("copy", self._view(copy, View.dense(extents(order))), source)
        return copy

    def _empty(self, shape: Shape) -> relax.Expr:
        arguments = self._shape(shape), self._operation.dtype
        return self._body.emit(shim_call("empty", *arguments, result=self._type(shape)), "empty")

    def _view(self, tensor: relax.Expr, view: View) -> relax.Expr:
        ty = self._type(view.shape)
        if view == View.dense(view.shape) and tvm_ffi.structural_equal(tensor.ty, ty):
            return tensor
        parts = self._shape(view.shape), self._shape(view.strides), self._sizes.value(view.offset)
        return self._body.emit(shim_call("view", tensor, *parts, result=ty), "view")

    def _run(self, function: str, *arguments: Any) -> None:
        self._body.emit(shim_call(function, *arguments), "_")

    def _shape(self, shape: Shape) -> relax.ShapeExpr:
        return relax.ShapeExpr([self._sizes.value(size) for size in shape])

    def _type(self, shape: Shape) -> relax.TensorType:
        return relax.TensorType(self._shape(shape), self._operation.dtype)
