"""A failed `match_cast` says `input_shape[i] == reg (0 vs. 1)`, and names no input or condition.

So each cast that can fail is preceded by a host function that raises with both.
"""

import re
from collections.abc import Mapping

import tvm
import tvm_ffi
from tvm import relax, tirx

from regraft.graph.sizes import dimensions
from regraft.kernels.code import Expr
from regraft.kernels.cpu.stack import StackCode
from regraft.tvm_helpers.expressions import bindings_of, casts_in, parts_of, with_bindings_replaced
from regraft.tvm_helpers.modules import map_functions, module_pass

_LONGEST_TEXT = 300
_DIGITS = 20
# TIR cannot call a variadic function, which on some systems takes its arguments elsewhere.
_APPEND = """
declare i64 @strlen(ptr)
declare i32 @sprintf(ptr, ptr, ...)
define void @regraft_append(ptr %text, ptr %form, i64 %number) {
  %length = call i64 @strlen(ptr %text)
  %end = getelementptr i8, ptr %text, i64 %length
  call i32 (ptr, ptr, ...) @sprintf(ptr %end, ptr %form, i64 %number)
  ret void
}
"""


def ExplainSizeChecks() -> tvm.transform.Pass:
    """Adds the checks. It must follow `RemovePurityChecking`, since their results are unused."""

    def add_checks(mod: tvm.IRModule) -> tvm.IRModule:
        builder = relax.BlockBuilder()
        checked = map_functions(mod, lambda _, function: _explained(builder, function)).clone()
        checked.update(builder.get())
        return checked

    return module_pass("regraft.ExplainSizeChecks", add_checks)


def _explained(builder: relax.BlockBuilder, function: relax.Function) -> relax.Function:
    if not casts_in(function):
        return function
    bodies = parts_of(function, relax.SeqExpr)
    bound = {each.var: each.value for body in bodies for each in bindings_of(body)}
    origins = _origins(function)
    new: dict[relax.Var, list[relax.Binding]] = {}
    for body in bodies:
        known = set(origins)  # A cast defines any other symbol, and so cannot fail on it.
        for cast in (each for each in bindings_of(body) if isinstance(each, relax.MatchCast)):
            conditions = [x for x in _conditions(cast, bound) if known.issuperset(_symbols(x))]
            new[cast.var] = [*(_check(builder, each, origins) for each in conditions), cast]
            known.update(size for size in dimensions(cast.ty) or () if isinstance(size, tirx.Var))
    return with_bindings_replaced(function, new)


def _origins(function: relax.Function) -> dict[tirx.Var, str]:
    """Which input each symbol first appears in."""
    return {
        size: f" (axis {axis} of `{param.name}`)"
        for param in reversed(function.params)
        for axis, size in reversed(list(enumerate(dimensions(param.ty) or ())))
        if isinstance(size, tirx.Var)
    }


def _conditions(cast: relax.MatchCast, bound: Mapping[relax.Var, relax.Expr]) -> list[Expr]:
    """What has to hold for the cast to pass. An earlier one may have forgotten the sizes."""
    source = cast.value
    while dimensions(source.ty) is None and source in bound:
        source = bound[source]
    pairs = zip(dimensions(source.ty) or (), dimensions(cast.ty) or (), strict=False)
    conditions = (_agreement(found, wanted) for found, wanted in pairs)
    return [
        each for each in conditions if _symbols(each) and not tvm.sym.Analyzer().can_prove(each)
    ]


def _agreement(found: Expr, wanted: Expr) -> Expr:
    """The condition that two sizes match. Importers match `1 if condition else 0` against 1."""
    if isinstance(found, tirx.Select):
        match found.true_value, found.false_value, wanted:
            case tirx.IntImm(value=1), tirx.IntImm(value=0), tirx.IntImm(value=1):
                return found.condition
    return tirx.EQ(found, wanted)


def _symbols(condition: Expr) -> list[tirx.Var]:
    found: list[tirx.Var] = []
    tvm_ffi.structural_walk(condition, (tvm.ir.Var, found.append))
    return list(dict.fromkeys(found))


def _check(
    builder: relax.BlockBuilder, condition: Expr, origins: Mapping[tirx.Var, str]
) -> relax.Binding:
    symbols = _symbols(condition)
    forms = [f"{_plain(each.name)} = %lld{_plain(origins.get(each, ''))}" for each in symbols]
    kind = "size mismatch" if all(each in origins for each in symbols) else "invalid input"
    start = f"{kind}: the model needs {_plain(_text(condition))}, but "
    forms = [(", " if at else start) + form for at, form in enumerate(forms)]
    params = {each: tirx.Var(each.name, each.ty) for each in symbols}
    own = tvm_ffi.structural_map(condition, (tvm.ir.Var, params.__getitem__))
    kernel = _raising(own, dict(zip(params.values(), forms, strict=True)))
    callee = builder.add_func(kernel, "regraft_check_sizes")
    call = relax.Call(callee, symbols, ret_ty=relax.TupleType([]))
    return relax.VarBinding(relax.Var("_", call.ty), call)


def _raising(condition: Expr, forms: Mapping[tirx.Var, str]) -> tirx.PrimFunc:
    """A function that raises unless `condition` holds. `forms` has a C format for each size."""
    code = StackCode()
    with code.attribute("pragma_import_llvm", _APPEND), code.when(tirx.Not(condition)):
        buffer = code.local("text", "uint8", sum(len(form) + _DIGITS for form in forms.values()))
        code.store(buffer, 0, tirx.const(0, "uint8"))
        text = tirx.buffer_data(buffer)
        for size, form in forms.items():
            code.run(tirx.call_extern("void", "regraft_append", text, form, size.astype("int64")))
        code.run(tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", "RuntimeError", text))
        code.run(tirx.tvm_throw_last_error())
    function = tirx.PrimFunc(list(forms), code.finish())
    return function.with_attr({"s_tir": True, "tirx.is_host_func": True, "tirx.is_scheduled": True})


def _text(condition: Expr) -> str:
    """Prints a condition as Python, without the lines that declare its symbols."""
    line = str(condition).splitlines()[-1]
    return re.sub(r"T\.int64\((-?\d+)\)", r"\1", line).replace("T.", "")


def _plain(text: str) -> str:
    """Shortens and escapes text for a C format string."""
    return str(text)[:_LONGEST_TEXT].encode("ascii", "replace").decode().replace("%", "%%")
