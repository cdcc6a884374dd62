"""Symbolic sizes as ONNX: read from the shape of a value that has them, or computed from those."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from regraft.frontends.builder import Size, prim
from regraft.graph.sizes import sum_of_products
from regraft.indexing.access import Coordinate
from regraft.indexing.integers import algebra
from regraft.indexing.integers.algebra import Atom, Index, Shape, Symbol, substitute
from regraft.indexing.integers.nonlinear import Binary, maximum
from regraft.onnx_rewriting.analysis.lifting import Lifted
from regraft.onnx_rewriting.emit import terms
from regraft.onnx_rewriting.emit.reads import arithmetic
from regraft.onnx_rewriting.emit.terms import Term, Unwritable, elementwise, term
from regraft.tvm_helpers.expressions import identity


class SizeWriter:
    def __init__(self, lifted: Lifted) -> None:
        self._lifted = lifted
        self.shapes = {value: self.shape(x.shape) for value, x in lifted.imported.items()}
        self._axes: dict[Index, tuple[ir.Value, int]] = {}
        for value, shape in self.shapes.items():
            for axis, size in enumerate(shape):
                self._axes.setdefault(size, (value, axis))
        self._elements: dict[Index, tuple[ir.Value, int]] = {}
        self._definitions = {self.index(a): self.index(b) for a, b in lifted.sizes.aliases.items()}
        self._define_elements()

    def index(self, size: Size) -> Index:
        return size if isinstance(size, int) else self._lifted.graph.scope.index(prim(size))

    def shape(self, sizes: list[Size]) -> Shape:
        return tuple(map(self.index, sizes))

    def _define_elements(self) -> None:
        """Defines the `plus` and `minus` of each integer that the importer read from a tensor."""
        known = reversed(self._lifted.imported.items())
        holders = {identity(x.expr): value for value, x in known if x.expr is not None}
        for tensor, elements in self._lifted.sizes.reads:
            for position, element in enumerate(elements if identity(tensor) in holders else ()):
                whole = Symbol("element", (identity(tensor), position), is_size=False)
                self._elements[whole] = holders[identity(tensor)], position
                for (symbol,), sign in algebra.terms(self.index(element)):
                    self._definitions[symbol] = maximum(-whole, 0) + (whole if sign > 0 else 0)

    def vector(self, size: Index, existing: Callable[[ir.Value], Term]) -> Term:
        """`size` as one int64. `existing` raises `Unwritable` for a value that cannot be used."""

        def defined(atom: Atom) -> Index | None:
            found = self._definitions.get(atom)
            return None if found is None else substitute(found, defined)

        def computed(index: Index) -> Term:
            add, multiply = partial(elementwise, "Add"), partial(elementwise, "Mul")
            built: Term = sum_of_products(index, factor, lambda n: terms.sizes([n]), add, multiply)
            return built

        def factor(atom: Atom) -> Term:
            if isinstance(atom, Binary):
                return arithmetic(atom, computed)
            if isinstance(atom, Coordinate):
                return terms.gather(terms.ramp(atom.size), computed(atom.index), 0)
            if atom not in self._elements:
                return from_shape(atom)
            value, position = self._elements[atom]
            flat = terms.reshape(existing(value), [algebra.product(self.shapes[value])])
            return terms.cast(terms.sliced(flat, 0, position, 1), "int64")

        def from_shape(index: Index) -> Term:
            if index not in self._axes:
                raise Unwritable(f"no tensor has the size {index}")
            value, axis = self._axes[index]
            shape = term("Shape", [existing(value)], [len(self.shapes[value])], "int64")
            return terms.sliced(shape, 0, axis, 1)

        try:
            return computed(substitute(size, defined))
        except Unwritable:
            return from_shape(size)
