"""Reads a manifest off a module, and as the pipeline's last stage stores it in the executable."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.target import Target

from regraft._versions import VERSION
from regraft.kernels.cpu.features import architecture_of, features_of, llvm_host
from regraft.rewrites.tvm_repairs.passes.alignment import alignment_of
from regraft.tvm_helpers import donation, manifest
from regraft.tvm_helpers.caches import APPEND, ROOM, caches_of
from regraft.tvm_helpers.defaults import OVERRIDING, defaults_of, fixed_inputs
from regraft.tvm_helpers.expressions import all_bindings, bindings_of, parts_of
from regraft.tvm_helpers.manifest import (
    Appending,
    Buffer,
    Build,
    Input,
    Manifest,
    Nesting,
    Output,
    Tree,
)
from regraft.tvm_helpers.modules import map_functions, module_pass

_READING_SIZES = ("vm.builtin.tensor_to_shape", "relax.run.")
"""The names of the functions that make a size out of a tensor's elements begin with these."""

_SIZES_FOLLOW = "regraft.sizes_follow_from_arguments"
_KEEPING_MEMORY = ("vm.builtin.reshape", "vm.builtin.copy")


def NoteKnownSizes() -> tvm.transform.Pass:
    """Marks each function whose tensors all have sizes that follow from its arguments' shapes.

    It may still read a tensor's elements as sizes, to check them. Later passes erase the types.
    """

    def noted(_: str, function: relax.Function) -> relax.Function:
        return function.with_attr(_SIZES_FOLLOW, True) if _sizes_follow(function) else function

    return module_pass("regraft.NoteKnownSizes", lambda mod: map_functions(mod, noted))


def _sizes_follow(function: relax.Function) -> bool:
    symbols_in = relax.analysis.tir_vars_in_type
    given = {symbol for parameter in function.params for symbol in symbols_in(parameter.ty)}
    tensors = (x.var.ty for x in all_bindings(function) if isinstance(x.var.ty, relax.TensorType))
    return all(
        isinstance(ty.shape, relax.ShapeExpr) and given.issuperset(symbols_in(ty)) for ty in tensors
    )


def AttachManifest(target: Target) -> tvm.transform.Pass:
    """Stores the manifest, the initial state and the defaults, as functions returning constants."""

    def attach(mod: tvm.IRModule) -> tvm.IRModule:
        try:
            donation.entry_name(mod)
        except ValueError:  # Such a module is a collection of functions, not one model.
            return mod
        found = replace(manifest_of(mod), build=_build(mod, target))
        constants = _getters(found.state, _initial_state(mod[found.function]))
        if found.overriding:
            constants |= _getters(found.overriding.defaults, defaults_of(mod[OVERRIDING]))
        constants[manifest.FUNCTION] = tvm.ir.StringImm(json.dumps(found.to_dict()))
        mod = mod.clone()
        for name, value in constants.items():
            body = relax.BlockBuilder().normalize(relax.SeqExpr([], value))
            mod[name] = relax.Function([], body).with_attr("global_symbol", name)
        return mod

    return module_pass("regraft.AttachManifest", attach)


def _getters(buffers: Sequence[Buffer], values: Mapping[str, relax.Expr]) -> dict[str, relax.Expr]:
    return {x.initial: values[x.name] for x in buffers if x.initial != manifest.ZEROS}


def manifest_of(mod: tvm.IRModule) -> Manifest:
    """The manifest of a module at any stage, without what only a build can say."""
    found = _described(mod, name := donation.entry_name(mod))
    if APPEND in mod and name == "main":
        found = _with_appending(found, mod)
    fixed = fixed_inputs(mod[name])
    if OVERRIDING not in mod or name != "main":
        return replace(found, fixed_inputs=fixed)
    general = _described(mod, OVERRIDING)
    overriding = replace(general, defaults=_defaults(mod[OVERRIDING]), fixed_inputs=fixed)
    return replace(found, overriding=overriding, fixed_inputs=fixed)


def _with_appending(found: Manifest, mod: tvm.IRModule) -> Manifest:
    """`found`, with the aliasing of the function that appends, which `main` only calls."""
    caches, inner = caches_of(mod[APPEND]), _outputs(mod[APPEND], {})
    grown = {each.output: found.inputs[each.input].name for each in caches}
    outputs = tuple(
        replace(own, replaces=grown.get(at, x.replaces), in_place=x.in_place and at not in grown)
        for at, (own, x) in enumerate(zip(found.outputs or (), inner, strict=False))
    )
    return replace(
        found,
        outputs=outputs,
        sizes_depend_on_data=_reads_sizes(mod, APPEND),
        appending=Appending(APPEND, ROOM, caches),
    )


def _defaults(function: relax.Function) -> tuple[Buffer, ...]:
    values = defaults_of(function)
    names = [str(each.name) for each in function.params if str(each.name) in values]
    return tuple(
        Buffer(name, *_type_of(values[name].ty), _getter(f"regraft_default_{at}", values[name]))
        for at, name in enumerate(names)
    )


def _described(mod: tvm.IRModule, name: str) -> Manifest:
    function = mod[name]
    initial, updates = _initial_state(function), donation.updates(function)
    donated = donation.declared(function)
    inputs, state = list[Input](), list[Buffer]()
    for parameter in function.params:
        port = (parameter_name := str(parameter.name), *_type_of(parameter.ty))
        if parameter_name in initial:
            getter = _getter(f"regraft_initial_{len(state)}", initial[parameter_name])
            state.append(Buffer(*port, getter))
        elif parameter_name in updates:
            inputs.append(Input(*port, "mutated"))
        else:
            inputs.append(Input(*port, "donated" if parameter in donated else "read"))
    nesting = _nesting(function, inputs, state)
    outputs = _outputs(function, _names_in(nesting.result))
    is_tuple = isinstance(function.ret_ty, relax.TupleType)
    reads_sizes = _reads_sizes(mod, name)
    return Manifest(name, tuple(inputs), tuple(state), outputs, is_tuple, nesting, reads_sizes)


def _build(mod: tvm.IRModule, target: Target) -> Build:
    host = llvm_host(target)
    versions = {"regraft": VERSION, "tvm": tvm.__version__, "tvm-ffi": tvm_ffi.__version__}
    needs = architecture_of(host), features_of(host), alignment_of(mod)
    return Build(versions, json.loads(str(target)), *needs)


def _initial_state(function: relax.Function) -> Mapping[str, relax.Expr]:
    initial: Mapping[str, relax.Expr] = (function.attrs or {}).get(manifest.INITIAL_STATE, {})
    return initial


def _getter(name: str, constant: relax.Expr) -> str:
    """`name`, or `ZEROS` if every bit is zero. An empty cache need not take up room."""
    return name if constant.value.numpy().reshape(-1).view(np.uint8).any() else manifest.ZEROS


def _type_of(ty: relax.Type) -> tuple[Any, str | None, Any]:
    """The kind, the element type and the shape of a `Port`."""
    if isinstance(ty, relax.TensorType):
        sizes = ty.shape.values if isinstance(ty.shape, relax.ShapeExpr) else None
        return "tensor", str(ty.dtype.dtype) if ty.dtype else None, _shape(sizes, ty.ndim)
    if isinstance(ty, relax.ShapeType):
        return "shape", None, _shape(ty.values, ty.ndim)
    return "tuple" if isinstance(ty, relax.TupleType) else "other", None, None


def _shape(sizes: Sequence[tvm.ir.Expr] | None, rank: int) -> tuple[int | str | None, ...] | None:
    if sizes is None:
        return None if rank < 0 else (None,) * rank
    return tuple(manifest.size_from_script(str(getattr(x, "name", x))) for x in sizes)


def _result_types(function: relax.Function) -> list[relax.Type]:
    ty = function.ret_ty
    return list(ty.fields) if isinstance(ty, relax.TupleType) else [ty]


def _nesting(function: relax.Function, inputs: list[Input], state: list[Buffer]) -> Nesting:
    """The nesting that the importer recorded, or else a flat one that leaves out the new state."""
    updates, positions = donation.updates(function), range(len(_result_types(function)))
    if text := (function.attrs or {}).get(manifest.NESTING, None):
        recorded = Nesting(**json.loads(str(text)))
        taken = manifest.positions_in({"dict": recorded.arguments})
        given = {*manifest.positions_in(recorded.result), *updates.values()}
        # A pass may have changed the parameters or the results since.
        if sorted(taken) == list(range(len(inputs))) and given == set(positions):
            return recorded
    hidden = {updates.get(each.name) for each in state}
    own = [at for at in positions if at not in hidden] or list(positions)
    is_single = len(own) == 1 and (state or not isinstance(function.ret_ty, relax.TupleType))
    arguments: dict[str, Tree] = {each.name: at for at, each in enumerate(inputs)}
    return Nesting(arguments, own[0] if is_single else {"tuple": own})


def _names_in(tree: Tree, path: str = "") -> dict[int, str]:
    """A name for each output, from the keys that lead to it."""
    match tree:
        case int(at) | {"number": int(at)}:
            return {at: f"output{path}" if not path or path[1].isdigit() else path[1:]}
        case {"tuple": list(parts)} | {"list": list(parts)}:
            keyed = dict(enumerate(parts))
        case {"dict": dict(keyed)} | {"record": dict(keyed)}:
            pass
        case _:
            return {}
    named = (_names_in(part, f"{path}.{key}") for key, part in keyed.items())
    return {at: name for names in named for at, name in names.items()}


def _outputs(function: relax.Function, names: Mapping[int, str]) -> tuple[Output, ...]:
    updated = {at: name for name, at in donation.updates(function).items()}
    donated, origins = donation.declared(function), _Origins(function)
    is_tuple = isinstance(function.ret_ty, relax.TupleType)
    outputs = []
    for at, ty in enumerate(_result_types(function)):
        result = function.body.body
        origin = origins.of(relax.TupleGetItem(result, at) if is_tuple else result)
        holder = str(origin.name) if isinstance(origin, relax.Var) and origin in donated else None
        replaces = updated.get(at, None if holder in updated.values() else holder)
        name = names.get(at) or f"new_{replaces}"
        outputs.append(Output(name, *_type_of(ty), replaces, bool(holder) and holder == replaces))
    return tuple(outputs)


class _Origins:
    """Follows a value back to the one whose memory it has, as far as that is evident."""

    def __init__(self, function: relax.Function) -> None:
        self._bound = {each.var: each.value for each in bindings_of(function.body)}

    def of(self, expr: relax.Expr) -> relax.Expr:
        while (earlier := self._before(expr)) is not None:
            expr = earlier
        return expr

    def _before(self, expr: relax.Expr) -> relax.Expr | None:
        if isinstance(expr, relax.Var):
            return self._bound.get(expr)
        if isinstance(expr, relax.TupleGetItem):
            whole = self.of(expr.tuple_value)
            return whole.fields[expr.index] if isinstance(whole, relax.Tuple) else None
        if not isinstance(expr, relax.Call):
            return None
        if getattr(expr.op, "global_symbol", None) in _KEEPING_MEMORY:
            return expr.args[0]
        is_write = getattr(expr.op, "name", None) == "relax.call_tir_inplace"
        if is_write and isinstance(expr.ty, relax.TensorType):
            return relax.TupleGetItem(expr.args[1], int(expr.attrs.inplace_indices[0]))
        return None


def _reads_sizes(mod: tvm.IRModule, entry: str) -> bool:
    """Whether a call of `entry` may take the size of a tensor from the elements of another."""
    others = donation.entry_points(mod).keys() - {entry}
    reached = (each for name, each in mod.functions_items() if name.name_hint not in others)
    functions = (each for each in reached if isinstance(each, relax.Function))
    unknown = (each for each in functions if _SIZES_FOLLOW not in (each.attrs or {}))
    callees = (callee for each in unknown for callee in parts_of(each, relax.ExternFunc))
    return any(str(callee.global_symbol).startswith(_READING_SIZES) for callee in callees)
