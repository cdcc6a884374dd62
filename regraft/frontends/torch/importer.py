"""Gives the `main` of a torch.export program its parameters and results."""

from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch
import tvm
from tvm import IRModule, relax

from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, Size, with_name
from regraft.frontends.errors import ModelError, blaming
from regraft.frontends.interface.nesting import torch_nesting, with_nesting
from regraft.frontends.interface.sizes import Sizes, chosen_sizes
from regraft.frontends.interface.state import with_state
from regraft.frontends.torch.converters import scalars
from regraft.frontends.torch.decompose import decomposed
from regraft.frontends.torch.guards import require_guards
from regraft.frontends.torch.registry import dtype_named
from regraft.frontends.torch.signature import Argument, flattened, names_of_sizes, refuse_overlaps
from regraft.frontends.torch.sparse import without_sparse_tensors
from regraft.frontends.torch.translate import constant_from, translate

_SYMBOLIC = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def import_program(program: torch.export.ExportedProgram, sizes: Sizes) -> IRModule:
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(
            f"from_torch takes the result of torch.export.export, not {type(program).__name__}"
        )
    with ThreadPoolExecutor(1) as copier:
        return with_nesting(_Importer(program, copier).module(sizes), torch_nesting(program))


class _Importer:
    def __init__(self, program: torch.export.ExportedProgram, copier: Executor) -> None:
        self.b = Builder()
        self.ranges, self.guards = program.range_constraints, program._guards_code
        module, arguments = flattened(program)
        self.input_names = [each.name for each in arguments if each.stored is None]
        self.arguments = without_sparse_tensors(module, arguments)
        self.names = names_of_sizes(self.arguments)
        stored = (each for each in self.arguments if each.stored is not None)
        self.constants = {each: copier.submit(constant_from, each.stored) for each in stored}
        """They are copied while the program is traced, which keeps only one core busy."""
        self.traced, mutated = decomposed(module, [each.example for each in self.arguments])
        self.mutated = [self.arguments[position] for position in mutated]
        refuse_overlaps(self.mutated, self.arguments)
        self.symbols: dict[str, Size] = {}
        self.params: dict[Argument, relax.Var] = {}
        self.positions: dict[Argument, int] = {}
        """Where the new value of each mutated argument is among the results."""

    def module(self, sizes: Sizes) -> IRModule:
        inputs = [
            x for x in self.arguments if x.stored is None and isinstance(x.example, _SYMBOLIC)
        ]
        buffers = [x for x in self.arguments if x.stored is not None and x in self.mutated]
        self._declare(inputs + buffers, sizes)
        mod = self.b.build(self._body)
        mod["main"] = with_state(
            mod["main"],
            {
                x.name: self.positions[each]
                for each, x in self.params.items()
                if each in self.mutated
            },
            {self.params[each].name: self.constants[each].result() for each in buffers},
        )
        return mod

    def _declare(self, arguments: list[Argument], sizes: Sizes) -> None:
        signature = {
            each.name: [self._described(n) for n in getattr(each.example, "shape", ())]
            for each in arguments
        }
        self.symbols.update(chosen_sizes(signature, self._renamed(sizes)))
        for each in arguments:
            shape = [self._size(size) for size in signature[each.name]]
            self.params[each] = self.b.parameter(each.name, shape, _dtype_of(each.example))

    def _described(self, size: int | torch.SymInt) -> int | str:
        if isinstance(size, int) or size.node.expr.is_number:
            return size if isinstance(size, int) else int(size.node.expr)
        return self._name_of(size.node.expr)

    def _name_of(self, symbol: object) -> str:
        return self.names.get(str(symbol), str(symbol))

    def _renamed(self, sizes: Sizes) -> Sizes:
        """`sizes`, with PyTorch's own symbols replaced by the names that they have here."""
        return {self._name_of(name): size for name, size in sizes.items()}

    def _size(self, size: int | str) -> Size:
        """A size such as `2*s0` gets a symbol of its own, as Relax cannot solve for `s0`."""
        if isinstance(size, int):
            return size
        if size not in self.symbols:
            self.symbols[size] = self.b.symbol(size)
        return self.symbols[size]

    def _body(self) -> list[Expr]:
        nodes = self.traced.graph.find_nodes(op="placeholder")
        given = dict(zip(self.arguments, map(self._value, self.arguments, nodes), strict=True))
        self._require_ranges(given)
        require_guards(self.b, self.guards, _inputs_by_name(given, self.input_names))
        values = translate(self.b, self.traced, list(given.values()))
        if not (results := self._results(values)):
            raise ModelError("the program returns no tensor and mutates none")
        return results

    def _results(self, values: list[Any]) -> list[Expr]:
        """The outputs, then the new value of each mutated argument that is not among them."""
        nodes, count = self.traced.graph.output_node().args[0], len(self.mutated)
        new = dict(zip(self.mutated, values[:count], strict=True))
        owners = dict(zip(nodes[:count], self.mutated, strict=True))
        results: list[Expr] = []
        for node, value in zip(nodes[count:], values[count:], strict=True):
            if node in owners:
                self.positions.setdefault(owners[node], len(results))
            if value is not None and not isinstance(value, str):
                results.append(self._tensor(value))
        for each in self.params:
            if each in new and each not in self.positions:
                self.positions[each] = len(results)
                results.append(new[each])
        return results

    def _require_ranges(self, given: dict[Argument, Any]) -> None:
        """Checks the ranges that the program was traced for, outside which it may be wrong."""
        integers = {
            self._described(each.example): x
            for each, x in given.items()
            if isinstance(each.example, torch.SymInt)
        }
        for symbol, bounds in self.ranges.items():
            name = self._name_of(symbol)
            if (size := self.symbols.get(name, integers.get(name))) is None:
                continue
            with blaming(f"the size {name} must be in [{bounds.lower}, {bounds.upper}]"):
                if bounds.lower > 2:  # Tracing assumes 2 where PyTorch accepts 0 and 1 as well.
                    self.b.require(size >= int(bounds.lower))
                if bounds.upper < 2**62:
                    self.b.require(size <= int(bounds.upper))

    def _value(self, argument: Argument, node: torch.fx.Node) -> Any:
        if argument not in self.params:
            if argument.stored is None:
                return argument.example
            return with_name(self.constants[argument].result(), argument.name)
        param = self.params[argument]
        is_tensor = isinstance(argument.example, torch.Tensor)
        return param if is_tensor else scalars.item(self.b, node, param)

    def _tensor(self, x: Any) -> Expr:
        return x if arrays.is_tensor(x) else arrays.cast(self.b, x, _dtype_of(x))


def _inputs_by_name(given: dict[Argument, Any], names: list[str]) -> dict[str, Any]:
    """The inputs by name, and by position as the guards of a strict export name them."""
    inputs = {each.name: x for each, x in given.items() if each.stored is None}
    return {f"flat_args_{at}": inputs.get(name) for at, name in enumerate(names)} | inputs


def _dtype_of(x: Any) -> str:
    if isinstance(x, torch.Tensor):
        return dtype_named(x.dtype)
    if tvm.ir.is_prim_expr(x):
        return str(x.ty.dtype)
    if isinstance(x, bool | torch.SymBool):
        return "bool"
    return "int64" if isinstance(x, int | torch.SymInt) else "float64"
