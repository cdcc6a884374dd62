"""The last stage for an NPU: kernels that the table accepts become calls of aclnn operators.

It keeps the order of the bindings and each decision to write in place, so it adds no aliasing
that `UseInPlace` has not already allowed.
"""

from collections.abc import Sequence
from contextlib import suppress

import tvm
import tvm_ffi
from tvm import relax

from regraft.kernels.ascend.calls import CallWriter
from regraft.kernels.ascend.runtime import npu, shim_call
from regraft.kernels.ascend.table import Plan, Unsupported, can_run, choose
from regraft.kernels.ascend.transfers import Transfers
from regraft.kernels.recipe import Recipe, recipes_in, without_unused_kernels
from regraft.kernels.targets import NPU_CHIPS, TargetLike, npu_chip, resolve_target
from regraft.tvm_helpers import donation
from regraft.tvm_helpers.expressions import bindings_of, has_effects, take_apart, typed
from regraft.tvm_helpers.modules import map_functions, module_pass

OFFLOADED = "regraft.npu"
"""A function attribute, and part of format 1: the chip for which its calls were chosen."""


def Offload(target: TargetLike = None, donate: donation.Donation = ()) -> tvm.transform.Pass:
    """Move kernels to the NPU, if `target` is one. Runs after `UseInPlace(donate)` and fusion."""
    wanted = donation.as_list(donate)

    def offload(mod: tvm.IRModule) -> tvm.IRModule:
        if (chip := npu_chip(resolve_target(target))) is None:
            return mod
        mod = relax.transform.ToNonDataflow()(mod)
        offloader, entries = Offloader(mod, chip), donation.entry_points(mod)
        requested = donation.requested(entries, wanted)

        def place(name: str, function: relax.Function) -> relax.Function:
            if OFFLOADED in (function.attrs or {}):
                return function
            if name not in entries:
                return offloader.inner(function)
            return offloader.entry(function, requested[name] | donation.declared(function))

        return without_unused_kernels(offloader.with_index_kernels(map_functions(mod, place)))

    return module_pass("regraft.Offload", offload)


def LoadRuntime() -> tvm.transform.Pass:
    """Loads the shim, since a virtual machine looks up its functions as soon as it is made."""

    def load(mod: tvm.IRModule) -> tvm.IRModule:
        npu()
        return mod

    return module_pass("regraft.LoadRuntime", load)


class Offloader:
    def __init__(self, mod: tvm.IRModule, chip: str) -> None:
        self._builder, self._chip = relax.BlockBuilder(mod), chip
        self._recipes = recipes_in(mod)
        self._plans: dict[Recipe, Plan] = {}
        for recipe in self._recipes.values():
            with suppress(Unsupported):
                self._plans[recipe] = choose(recipe.operation, recipe.settings, chip)

    def with_index_kernels(self, mod: tvm.IRModule) -> tvm.IRModule:
        functions = dict(self._builder.get().functions_items()) | dict(mod.functions_items())
        return tvm.IRModule(functions, mod.attrs, mod.global_infos)

    def entry(self, function: relax.Function, donated: set[relax.Var]) -> relax.Function:
        """Offloads an entry point. Inputs may be on either side, and new state stays on the NPU."""
        body = Transfers(self._builder)
        if self._plans:
            able = "".join(f"{chip} " for chip in NPU_CHIPS if self._runs_on(chip))
            body.emit(shim_call("require_chip", self._chip, able), "_")
        parameters = [
            body.receive(each) if isinstance(each.ty, relax.TensorType) else each
            for each in function.params
        ]
        bindings = bindings_of(function.body)
        self._place(bindings, body)
        # A saved module has lost its `donate` option, but not what was written in place.
        written = {body.resolved(base) for each in bindings for base in self._overwritten_by(each)}
        state = [each.ty for each in function.params if each in donated | written]
        result = body.result(function.body.body, lambda ty: _is_among(ty, state))
        if state and any(self._recipe_of(each) in self._plans for each in bindings):
            body.emit(shim_call("wait"), "_")  # So that a fault is raised by the call it is in.
        return self._function(function, parameters, _sequence(body, result))

    def _runs_on(self, chip: str) -> bool:
        plans = self._plans.items()
        return all(can_run(chip, plan, each.operation, each.settings) for each, plan in plans)

    def inner(self, function: relax.Function) -> relax.Function:
        """Offloads a function that CPU code calls, so it takes and returns tensors on the host."""
        return self._function(function, function.params, self._on_host(function.body))

    def _on_host(self, sequence: relax.SeqExpr) -> relax.SeqExpr:
        body = Transfers(self._builder)
        self._place(bindings_of(sequence), body)
        return _sequence(body, body.on_host(sequence.body))

    def _place(self, bindings: Sequence[relax.Binding], body: Transfers) -> None:
        # A call that we know nothing of may change one copy of a tensor, and not the other.
        allows_copies = not any(map(self._may_change_tensors, bindings))
        for binding in bindings:
            if not allows_copies:
                body.leave_device()
            if (on_device := self._on_device(binding, body)) is not None:
                body.produce(binding.var, on_device)
            else:
                body.keep(self._with_insides_placed(binding))

    def _on_device(self, binding: relax.Binding, body: Transfers) -> relax.Expr | None:
        """Compute the value of `binding` on the NPU, if that is its place."""
        op, operands = take_apart(binding.value)
        if (recipe := self._recipe_of(binding)) and recipe in self._plans:
            writer = CallWriter(body, recipe.operation, recipe.settings, list(operands[1].fields))
            return writer.write(self._plans[recipe])
        is_view = op == "reshape" and isinstance(binding, relax.VarBinding)
        if is_view and body.is_only_on_device(operands[0]):
            arguments = body.on_device(operands[0]), operands[1]
            return body.emit(shim_call("reshape", *arguments, result=binding.var.ty), "view")
        return None

    def _with_insides_placed(self, binding: relax.Binding) -> relax.Binding:
        value = binding.value
        if isinstance(value, relax.If):
            branches = map(self._on_host, (value.true_branch, value.false_branch))
            placed = typed(relax.If(value.cond, *branches, value.span), value.ty)
        elif isinstance(value, relax.Function):
            placed = self.inner(value)
        else:
            return binding
        if isinstance(binding, relax.MatchCast):
            return relax.MatchCast(binding.var, placed, binding.ty)
        return relax.VarBinding(binding.var, placed)

    def _recipe_of(self, binding: relax.Binding) -> Recipe | None:
        op, operands = take_apart(binding.value)
        is_call = op in ("call_tir", "call_tir_inplace") and isinstance(binding, relax.VarBinding)
        return self._recipes.get(operands[0]) if is_call else None

    def _overwritten_by(self, binding: relax.Binding) -> list[relax.Expr]:
        recipe = self._recipe_of(binding)
        return [binding.value.args[1].fields[0]] if recipe and recipe.settings.in_place else []

    def _may_change_tensors(self, binding: relax.Binding) -> bool:
        op = take_apart(binding.value)[0]
        is_harmless = op in ("assert_op", "print") or self._recipe_of(binding)
        return not is_harmless and has_effects(op, binding.value)

    def _function(
        self, old: relax.Function, parameters: Sequence[relax.Var], body: relax.SeqExpr
    ) -> relax.Function:
        new = relax.Function(parameters, body, old.ret_ty, old.is_pure, old.attrs, old.span)
        purity = {"relax.force_pure": True} if old.is_pure else {}
        return new.with_attr({OFFLOADED: self._chip, **purity})


def _sequence(body: Transfers, result: relax.Expr) -> relax.SeqExpr:
    return typed(relax.SeqExpr([relax.BindingBlock(body.bindings)], result), result.ty)


def _is_among(ty: relax.Type, types: Sequence[relax.Type]) -> bool:
    return any(tvm_ffi.structural_equal(ty, each) for each in types)
