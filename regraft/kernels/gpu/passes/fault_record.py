"""Makes the kernels of a module share one fault record, so that a call waits for them only once.

The record is a constant: each virtual machine has a copy on the device, at an address that a
CUDA graph can capture.
"""

import json
from dataclasses import dataclass
from functools import cache

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.target import Target

from regraft.indexing.reference import OUT_OF_RANGE
from regraft.kernels.addressing import Scope
from regraft.kernels.gpu.checks import checks_of
from regraft.kernels.gpu.code import GpuCode, host_function
from regraft.kernels.gpu.device import Device
from regraft.kernels.gpu.kernel import build_recording
from regraft.kernels.gpu.passes.calls import Extended, with_extended_kernels
from regraft.kernels.gpu.record import Record
from regraft.kernels.recipe import Recipe, recipes_in
from regraft.tvm_helpers.expressions import CALL, bindings_of, has_effects, parts_of, take_apart
from regraft.tvm_helpers.modules import map_functions

_STORED_GETTER = "regraft_fault_record"
_STORED_NO_FAULT = (0, -1, int.from_bytes(b"regraft"), int.from_bytes(b"no fault"))


@cache
def _record() -> relax.Expr:
    """The shared record. TVM merges equal constants, so it must not look like any of a model's."""
    fields = [0, int.from_bytes(b"regraft"), int.from_bytes(b"a fault")]
    return relax.const(np.array(fields), "int64")


def _recording(mod: tvm.IRModule, target: Target) -> dict[relax.GlobalVar, Recipe]:
    """The kernels that use the record. In a module for several devices, each keeps its own."""
    recipes = {} if "vdevice" in mod.global_infos else recipes_in(mod)
    own = {x: r for x, r in recipes.items() if json.loads(r.target)["kind"] == target.kind.name}
    if not any(map(_messages, own.values())):
        return {}
    return {name: each for name, each in own.items() if each.settings.in_place or _messages(each)}


def _messages(recipe: Recipe) -> list[str]:
    return [each.message for each in checks_of(recipe.operation, recipe.settings)]


def with_reports(mod: tvm.IRModule, target: Target, device: Device) -> tvm.IRModule:
    """`mod`, which has no dataflow blocks, with calls that clear and read the record."""
    if not (kernels := _recording(mod, target)):
        return mod
    builder, record = relax.BlockBuilder(mod), Record.parameter()
    clearing = GpuCode(device, Scope({}, {}), "int64")
    record.clear(clearing)
    reporting = record.report(each for recipe in kernels.values() for each in _messages(recipe))
    clear, report = (
        builder.add_func(host_function([record.buffer], body), name)
        for name, body in (("regraft_clear", clearing.finish()), ("regraft_report", reporting))
    )
    reporter = _Reporter(builder, kernels, clear, report)
    return map_functions(builder.get(), lambda _, function: reporter.function(function))


@dataclass(frozen=True)
class _Reporter:
    builder: relax.BlockBuilder
    kernels: dict[relax.GlobalVar, Recipe]
    clear: relax.GlobalVar
    report: relax.GlobalVar

    def function(self, function: relax.Function) -> relax.Function:
        """Adds the reports, and clears the record first: the last call may have left a fault."""
        if not any(each in self.kernels for each in relax.analysis.all_global_vars(function)):
            return function
        body = tvm_ffi.structural_map(function.body, (relax.SeqExpr, self._reporting))
        start = relax.BindingBlock([_calling(self.clear, _record())])
        body = self.builder.normalize(relax.SeqExpr([start, *body.blocks], body.body))
        return relax.Function(
            function.params, body, function.ret_ty, function.is_pure, function.attrs
        )

    def _reporting(self, body: relax.SeqExpr) -> relax.SeqExpr:
        """Reports at the end, and before any effect that the record does not hold back."""
        bindings, is_pending = [], False
        for binding in bindings_of(body):
            if is_pending and self._needs_report(binding.value):
                bindings += self._report()
                is_pending = False
            bindings.append(binding)
            recipe = self._recipe_of(binding.value)
            is_pending |= bool(recipe and _messages(recipe))
        bindings += self._report() if is_pending else []
        return self.builder.normalize(relax.SeqExpr([relax.BindingBlock(bindings)], body.body))

    def _recipe_of(self, value: relax.Expr) -> Recipe | None:
        op, operands = take_apart(value)
        return self.kernels.get(operands[0]) if op in ("call_tir", "call_tir_inplace") else None

    def _needs_report(self, value: relax.Expr) -> bool:
        """Whether `value` has side effects, or calls a function, which would clear the record."""
        calls = (each for each in parts_of(value, relax.Call) if not self._recipe_of(each))
        return any(has_effects(op := take_apart(x)[0], x) or op == CALL for x in calls)

    def _report(self) -> list[relax.Binding]:
        """Calls the report on a built-in's result, of which TVM captures no use in a CUDA graph."""
        same = relax.Call(relax.ExternFunc("vm.builtin.copy"), [_record()], ty_args=[_record().ty])
        record = relax.VarBinding(relax.Var("fault", _record().ty), self.builder.normalize(same))
        return [record, _calling(self.report, record.var)]


def _calling(callee: relax.GlobalVar, record: relax.Expr) -> relax.Binding:
    call = relax.Call(callee, [record], ret_ty=relax.TupleType([]))
    return relax.VarBinding(relax.Var("_", call.ty), call)


def with_recording_kernels(mod: tvm.IRModule, target: Target, device: Device) -> tvm.IRModule:
    """`mod`, which has been through `CallTIRRewrite`, with kernels that take the record."""
    kernels = {
        name: Extended(x.attached_to(build_recording(x.operation, device, x.settings)), [_record])
        for name, x in _recording(mod, target).items()
    }
    return with_extended_kernels(mod, kernels, "_checked")


def records_faults(machine: relax.VirtualMachine) -> bool:
    """Whether `machine` runs a library of an earlier release, whose calls do not raise."""
    return bool(machine.module.implements_function(_STORED_GETTER))


def check_indices(machine: relax.VirtualMachine) -> None:
    """Raise an `IndexError` for the first bad index that a stored library has recorded.

    Only a GPU library that an earlier release built with `bounds="error"` needs this. In any
    other module the call itself raises, and this does nothing.
    """
    if not records_faults(machine):
        return
    record = machine[_STORED_GETTER]()
    _, axis, index, size = record.numpy()
    if axis >= 0:
        record.copyfrom(np.array(_STORED_NO_FAULT, "int64"))
        raise IndexError(OUT_OF_RANGE.format(index=index, axis=axis, size=size))
