"""Turns terms into the operators of one opset, with their sizes and axes as inputs."""

import functools
from collections.abc import Callable, Container, Sequence

from regraft.graph.onnx.schemas import Version, operator_of
from regraft.indexing.integers.algebra import Index
from regraft.indexing.tensors.layouts import unchecked
from regraft.onnx_rewriting.emit import runtimes, terms
from regraft.onnx_rewriting.emit.terms import (
    CONSTANT,
    EXISTING,
    SIZES,
    Term,
    Unwritable,
    constant,
    sizes,
    term,
)

_LAST = 2**63 - 1


class Lowering:
    """Lowers terms to one opset. `size_of` gives a symbolic size as a vector of one element.

    An operator needs a kernel in ONNX Runtime, unless it is `present` with that dtype already.
    """

    def __init__(
        self, opset: int, size_of: Callable[[Index], Term], present: Container[tuple[str, str]]
    ) -> None:
        self._opset, self._size_of, self._present = opset, size_of, present
        self._lowered: dict[Term, Term] = {}

    def __call__(self, root: Term) -> Term:
        for each in () if root in self._lowered else terms.subterms(root):
            if each not in self._lowered:
                inputs = [self._lowered[x] for x in each.inputs]
                self._lowered[each] = self._lower(each, inputs)
        return self._lowered[root]

    def _lower(self, old: Term, inputs: list[Term]) -> Term:
        if old.op in (EXISTING, CONSTANT):
            return old
        if old.op == SIZES:
            parts = (
                sizes([n]) if isinstance(n, int) else self._size_of(n) for n in old["elements"]
            )
            return self(terms.concat(list(parts), 0))
        if not self._has_kernel(old):
            return self._in_other_dtype(old)
        if old.op == "Reshape":
            return self._reshape(old, inputs[0])
        if old.op == "Expand":
            return self._expand(old, inputs[0])
        if old.op == "Flip":
            return self._node("Slice", old, inputs, [-1], [-_LAST], [old["axis"]], [-1])
        if old.op == "Slice":
            axis, start, step = old["axis"], old["start"], old["step"]
            stop = unchecked(start) + old.shape[axis] * step
            stop = _LAST if stop == old.inputs[0].shape[axis] else stop
            return self._node("Slice", old, inputs, [start], [stop], [axis], [step])
        attrs = dict(old.attrs)
        if "axes" in attrs:
            return self._with_axes(old.op, old, inputs[0], **attrs)
        return self._node(old.op, old, inputs, **attrs)

    def _has_kernel(self, old: Term) -> bool:
        dtype, reduction = _operand_dtype(old), dict(old.attrs).get("reduction")
        is_present = not reduction and (old.op, dtype) in self._present
        return is_present or runtimes.has_kernel(old.op, dtype, reduction)

    def _in_other_dtype(self, old: Term) -> Term:
        dtype = _operand_dtype(old)
        if (other := runtimes.stand_in_dtype(old.op, dtype)) is None:
            raise Unwritable(f"ONNX Runtime has no such {old.op} of {dtype}")
        first = int(old.op == "Where")
        inputs = [*old.inputs[:first], *(terms.cast(x, other) for x in old.inputs[first:])]
        return self(terms.cast(term(old.op, inputs, old.shape, other), dtype))

    def _reshape(self, old: Term, x: Term) -> Term:
        shape = list(old.shape)
        symbolic = [at for at, size in enumerate(shape) if not isinstance(size, int)]
        if 0 not in shape:
            if len(symbolic) <= 1:
                return self._node("Reshape", old, [x], _with(-1, shape, symbolic))
            if all(x.shape[at : at + 1] == (shape[at],) for at in symbolic):
                return self._node("Reshape", old, [x], _with(0, shape, symbolic))
        if (units := _added_units(x.shape, shape)) is not None:
            return self._with_axes("Unsqueeze", old, x, units)
        if (units := _added_units(shape, x.shape)) is not None:
            return self._with_axes("Squeeze", old, x, units)
        if self._opset < 14:
            raise Unwritable("before opset 14, Reshape takes a size of zero for something else")
        return self._node("Reshape", old, [x], shape, allowzero=1)

    def _expand(self, old: Term, x: Term) -> Term:
        if x.array is not None and x.array.size == 1 and x.dtype != "bfloat16":
            fill = terms.reshape(x, [1])
            return self._node("ConstantOfShape", old, [], old.shape, value=fill)
        own = (*[1] * (len(old.shape) - len(x.shape)), *x.shape)
        wanted = [1 if size == has else size for size, has in zip(old.shape, own, strict=True)]
        return self._node("Expand", old, [x], wanted)

    def _with_axes(self, op: str, old: Term, x: Term, axes: Sequence[int], **attrs: object) -> Term:
        if "axes" in _version(op, self._opset).positions:
            return self._node(op, old, [x], axes, **attrs)
        return self._node(op, old, [x], axes=tuple(axes), **attrs)

    def _node(
        self, op: str, old: Term, inputs: Sequence[Term], *vectors: Sequence[Index], **attrs: object
    ) -> Term:
        inputs = [*inputs, *(self(sizes(each)) if each else constant([]) for each in vectors)]
        version = _version(op, self._opset)
        if unknown := attrs.keys() - version.attributes.keys():
            raise Unwritable(f"in opset {self._opset}, {op} has no `{min(unknown)}`")
        for formal, x in zip(version.formals, inputs, strict=False):
            if x.dtype not in formal.dtypes:
                raise Unwritable(f"in opset {self._opset}, {op} does not take {x.dtype}")
        return term(op, inputs, old.shape, old.dtype, **attrs)


def _operand_dtype(old: Term) -> str:
    return old.inputs[old.op == "Where"].dtype


def _with(code: int, shape: Sequence[Index], axes: Sequence[int]) -> list[Index]:
    return [code if axis in axes else size for axis, size in enumerate(shape)]


def _added_units(short: Sequence[Index], long: Sequence[Index]) -> list[int] | None:
    """The axes of length one that turn `short` into `long`, if that is all they differ in."""
    left, units = list(short), []
    for axis, size in enumerate(long):
        if left[:1] == [size]:
            del left[0]
        else:
            units.append(axis)
    return units if not left and all(long[axis] == 1 for axis in units) else None


@functools.cache
def _version(op: str, opset: int) -> Version:
    if (version := operator_of(op, "").version(opset)) is None:
        raise Unwritable(f"opset {opset} has no {op}")
    return version
