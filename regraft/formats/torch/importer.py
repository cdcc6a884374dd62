"""Walks a torch.export program, and gives `main` its parameters and results."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import tvm
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from tvm import IRModule, relax

from regraft.formats import arrays
from regraft.formats.builder import Builder, Expr, Size, dims
from regraft.formats.errors import ModelError, blaming
from regraft.formats.sizes import Sizes, chosen_sizes
from regraft.formats.state import with_state
from regraft.formats.torch import (  # noqa: F401  (converters)
    elementwise,
    indexing,
    reductions,
    scalars,
    shapes,
    stock,
)
from regraft.formats.torch.decomposing import decomposed
from regraft.formats.torch.registry import CONVERTERS, Node, converter_of, dtype_named, name_of

_MUTATIONS = (
    OutputKind.USER_INPUT_MUTATION,
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
)


def import_program(program: torch.export.ExportedProgram, sizes: Sizes) -> IRModule:
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(
            f"from_torch takes the result of torch.export.export, not {type(program).__name__}"
        )
    return _Importer(decomposed(program)).module(sizes)


class _Importer:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self.b = Builder()
        self.program = program
        self.placeholders = {n.name: n for n in program.graph.find_nodes(op="placeholder")}
        self.specs = program.graph_signature.input_specs
        self.outputs = program.graph_signature.output_specs
        self.symbols: dict[str, Size] = {}
        self.params: dict[str, relax.Var] = {}

    def module(self, sizes: Sizes) -> IRModule:
        targets = {spec.target for spec in self.outputs if spec.kind in _MUTATIONS}
        mutated = [spec for spec in self.specs if (spec.target or spec.arg.name) in targets]
        buffers = [spec for spec in mutated if spec.kind is not InputKind.USER_INPUT]
        inputs = [
            spec
            for spec in self.specs
            if spec.kind is InputKind.USER_INPUT and not isinstance(spec.arg, ConstantArgument)
        ]
        self._declare([spec.arg.name for spec in inputs + buffers], sizes)
        order = [spec.target or spec.arg.name for spec in inputs + buffers if spec in mutated]
        mod = self.b.build(lambda: self._body(order))
        mod["main"] = with_state(
            mod["main"],
            [self.params[spec.arg.name].name for spec in inputs + buffers if spec in mutated],
            {self.params[spec.arg.name].name: self._stored(spec) for spec in buffers},
        )
        return mod

    def _declare(self, names: list[str], sizes: Sizes) -> None:
        examples = {name: self.placeholders[name].meta["val"] for name in names}
        shapes = {name: getattr(example, "shape", ()) for name, example in examples.items()}
        signature = {
            name: [n if isinstance(n, int) else _described(n) for n in shape]
            for name, shape in shapes.items()
        }
        # A size such as `2 * s0` gets a symbol of its own, as Relax cannot solve for `s0`.
        self.symbols.update(chosen_sizes(signature, sizes))
        for name, shape in signature.items():
            for size in shape:
                if isinstance(size, str) and size not in self.symbols:
                    self.symbols[size] = self.b.symbol(size)
            is_tensor = isinstance(examples[name], torch.Tensor)
            dtype = dtype_named(examples[name].dtype) if is_tensor else "int64"
            known = [self.symbols[n] if isinstance(n, str) else n for n in shape]
            self.params[name] = self.b.parameter(name, known, dtype)

    def _body(self, mutated: list[str]) -> list[Expr]:
        self._require_ranges()
        results = run(self.b, self.program.graph_module, [self._argument(s) for s in self.specs])
        pairs = list(zip(self.outputs, results, strict=True))
        outputs = [
            x if arrays.is_tensor(x) else arrays.cast(self.b, x, _dtype_of_number(x))
            for spec, x in pairs
            if spec.kind is OutputKind.USER_OUTPUT and x is not None and not isinstance(x, str)
        ]
        returned = {spec.arg.name for spec, _ in pairs if spec.kind is OutputKind.USER_OUTPUT}
        state = {
            spec.target: x
            for spec, x in pairs
            if spec.kind in _MUTATIONS and spec.arg.name not in returned
        }
        return outputs + [state[target] for target in mutated if target in state]

    def _require_ranges(self) -> None:
        """The program was traced for these ranges, and may be wrong outside them."""
        for symbol, bounds in self.program.range_constraints.items():
            if (size := self.symbols.get(str(symbol))) is None:
                continue
            with blaming(f"the size {symbol} must be in [{bounds.lower}, {bounds.upper}]"):
                # Tracing assumes 2 where PyTorch accepts 0 and 1 as well.
                if bounds.lower > 2:
                    self.b.require(size >= int(bounds.lower))
                if bounds.upper < 2**62:
                    self.b.require(size <= int(bounds.upper))

    def _argument(self, spec: Any) -> Any:
        if isinstance(spec.arg, ConstantArgument):
            return spec.arg.value
        if (param := self.params.get(spec.arg.name)) is None:
            return self._stored(spec)
        node = self.placeholders[spec.arg.name]
        return (
            param
            if isinstance(node.meta["val"], torch.Tensor)
            else scalars.item(self.b, node, param)
        )

    def _stored(self, spec: Any) -> Expr:
        tensor = self.program.state_dict.get(spec.target, self.program.constants.get(spec.target))
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            raise ModelError(f"the {spec.kind.name.lower()} {spec.arg.name!r} holds no tensor")
        # A copy, which later changes to the torch model cannot reach.
        content = tensor.detach().cpu().to_dense().reshape(-1).contiguous()
        elements = content.view(torch.uint8).numpy().view(dtype_named(tensor.dtype))
        return relax.const(tvm.runtime.tensor(elements.reshape(tensor.shape)))


def _described(size: torch.SymInt) -> int | str:
    expr = size.node.expr
    return int(expr) if expr.is_number else str(expr)


def _dtype_of_number(number: Any) -> str:
    if tvm.ir.is_prim_expr(number):
        return str(number.ty.dtype)
    return {bool: "bool", int: "int64", float: "float64"}[type(number)]


def run(b: Builder, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
    """Emit a graph, and return its results."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op == "call_function":
            with blaming(f"{name_of(node.target)} node {node.name!r}"):
                given = torch.fx.node.map_arg(_arguments(node), values.__getitem__)
                converter = converter_of(node.target)
                assert converter is not None
                values[node] = _as_traced(b, converter(b, node, *given), node.meta.get("val"))
    return list(torch.fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__))


def _arguments(node: Node) -> list[Any]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args)
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def _as_traced(b: Builder, result: Any, example: Any) -> Any:
    """A converter's result, emitted, with the type and the static sizes that PyTorch traced."""
    if isinstance(result, list):
        return [_as_traced(b, *pair) for pair in zip(result, example, strict=False)]
    if not isinstance(example, torch.Tensor):
        return result
    x = arrays.cast(b, b.shaped(b.emit(result)), dtype_named(example.dtype))
    pairs = zip(example.shape, dims(x), strict=True)
    return b.conform(x, [traced if isinstance(traced, int) else own for traced, own in pairs])


def _pick(b: Builder, node: Node, results: list[Any], position: int) -> Any:
    if position >= len(results):
        raise ModelError(f"result {position} of {name_of(node.args[0].target)} is not supported")
    return results[position]


def _cond(b: Builder, node: Node, condition: Any, yes: Any, no: Any, operands: Any) -> list[Any]:
    if isinstance(condition, bool):
        return run(b, yes if condition else no, operands)
    arms = (functools.partial(run, b, arm, operands) for arm in (yes, no))
    return b.branch(arrays.cast(b, condition, "bool"), *arms)


CONVERTERS.update(getitem=_pick, cond=_cond)
