"""A module as it was written, run without any of regraft's rules or kernels.

Stock TVM is wrong on some indexed operators and checks no index, so each of them becomes a call
of its NumPy meaning. The rest is TVM's plain build, with the repairs that keep its NaNs.
"""

import json
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from regraft.graph.sizes import SizeContext
from regraft.graph.value import plain
from regraft.indexing.reference import Array
from regraft.rewrites.kernel_registry import KernelRegistry
from regraft.rewrites.tvm_repairs.empty_slices import with_empty_slices_repaired
from regraft.rewrites.tvm_repairs.operators import RepairOperators
from regraft.rewrites.tvm_repairs.passes.empty_library import with_placeholder_kernel
from regraft.testing.reference.indexed import OPERATORS, NumpyOperators
from regraft.testing.running import Runner, to_tensor
from regraft.tvm_helpers.donation import entry_name
from regraft.tvm_helpers.modules import map_functions

_CALLBACK = "regraft.inspection.evaluate"
_operators: ContextVar[NumpyOperators] = ContextVar("operators")
_blamed: ContextVar[Sequence[str]] = ContextVar("blamed")


class Baseline:
    def __init__(self, mod: tvm.IRModule) -> None:
        if KernelRegistry(mod).has_any:
            raise ValueError(
                "this module already holds regraft's kernels, so there is no `before` to compare "
                "with; give the file that it was made from"
            )
        in_numpy = map_functions(
            mod, lambda _, function: _Replacer(mod).visit_expr(with_empty_slices_repaired(function))
        )
        executable = tvm.compile(with_placeholder_kernel(RepairOperators()(in_numpy)), "llvm")
        self._program = Runner(executable, entry_name(mod), tvm.cpu())

    def run(self, inputs: Sequence[Array], last_wins: bool = True) -> tuple[list[Array], bool]:
        """The outputs, and whether an assignment named an element twice."""
        _operators.set(operators := NumpyOperators(last_wins))
        _blamed.set(())
        try:
            return self._program.run(inputs), operators.has_assigned_twice
        except IndexError as error:  # Only its message comes out of the virtual machine.
            raise IndexFault(str(error), _blamed.get()) from None


class IndexFault(IndexError):
    """An index is out of range. It was computed from `inputs`."""

    def __init__(self, message: str, inputs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


@relax.expr_functor.mutator
class _Replacer(relax.PyExprMutator):  # type: ignore[misc]
    def _inputs_behind(self, expr: relax.Expr) -> list[str]:
        seen: set[relax.Var] = set()
        pending, inputs = [expr], []
        while pending:
            for variable in set(relax.analysis.free_vars(pending.pop())) - seen:
                seen.add(variable)
                if (bound := self.lookup_binding(variable)) is not None:
                    pending.append(bound)
                elif isinstance(variable.ty, relax.TensorType):
                    inputs.append(str(variable.name))
        return sorted(inputs)

    def visit_call_(self, call: relax.Call) -> Any:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        name = str(call.op.name).removeprefix("relax.") if isinstance(call.op, tvm.ir.Op) else None
        if name not in OPERATORS:
            return call
        fields = type(call.attrs).__tvm_ffi_type_info__.fields if call.attrs is not None else ()
        attrs = {
            str(each.name): plain(getattr(call.attrs, each.name), SizeContext()) for each in fields
        }
        request = json.dumps([name, attrs, self._inputs_behind(call.args[1])])
        return relax.call_pure_packed(_CALLBACK, request, *call.args, ty_args=call.ty)


@tvm_ffi.register_global_func(_CALLBACK, override=True)  # type: ignore[untyped-decorator]
def _evaluate(request: str, *operands: Any) -> tvm.runtime.Tensor:
    name, attrs, inputs = json.loads(str(request))
    try:
        result = getattr(_operators.get(), name)(*map(_to_numpy, operands), **attrs)
    except IndexError:
        _blamed.set(inputs)
        raise
    return to_tensor(result, tvm.cpu())


def _to_numpy(operand: Any) -> Any:
    if isinstance(operand, Sequence):
        return list(map(_to_numpy, operand))
    return operand.numpy() if hasattr(operand, "numpy") else operand
