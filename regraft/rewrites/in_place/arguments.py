"""Makes a function refuse a donated argument that shares memory with another."""

import tvm
from tvm import relax

from regraft.kernels.cpu.overlap import overlap_check
from regraft.tvm_helpers import donation
from regraft.tvm_helpers.modules import module_pass


def CheckArguments() -> tvm.transform.Pass:
    """Runs after `RemovePurityChecking`, since the check is a call whose result nobody uses."""

    def add_checks(mod: tvm.IRModule) -> tvm.IRModule:
        builder = relax.BlockBuilder(mod)
        for name, function in donation.entry_points(mod).items():
            builder.update_func(mod.get_global_var(name), _checked(builder, function))
        return builder.get()

    return module_pass("regraft.CheckArguments", add_checks)


def _checked(builder: relax.BlockBuilder, function: relax.Function) -> relax.Function:
    tensors = {at: x for at, x in enumerate(function.params) if isinstance(x.ty, relax.TensorType)}
    declared = donation.declared(function)
    donated = {at: str(each.name) for at, each in tensors.items() if each in declared}
    if not donated or len(tensors) == 1:
        return function
    kernel = overlap_check(list(tensors), donated)
    callee = builder.add_func(kernel, "regraft_check_overlap")
    call = relax.Call(callee, [relax.Tuple(list(tensors.values()))], ret_ty=relax.TupleType([]))
    check = relax.BindingBlock([relax.VarBinding(relax.Var("_", call.ty), call)])
    body = builder.normalize(relax.SeqExpr([check, *function.body.blocks], function.body.body))
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
