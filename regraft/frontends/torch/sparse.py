"""Rewrites the products of sparse matrices as gathers and sums over their dense components.

Each sparse tensor of a graph becomes a `Matrix`, and each operator on one becomes a function of
this file. So when the graph is traced again, only dense tensors are left.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from regraft.frontends.errors import ModelError
from regraft.frontends.torch.registry import Node, name_of
from regraft.frontends.torch.signature import Argument
from regraft.tvm_helpers.manifest import SPARSE_COMPONENTS

aten = torch.ops.aten

_COUNTS_NO_ENTRIES = "torch.export traces a sparse tensor as if it had no entries"


@dataclass(frozen=True)
class Matrix:
    """Entry e has `values[e]` at `rows[e]` and `columns[e]`."""

    shape: tuple[int, int]
    rows: Tensor
    columns: Tensor
    values: Tensor
    row_offsets: Tensor | None = None
    """Where each row's entries start, if they are in the order of their rows."""
    column_offsets: Tensor | None = None
    may_repeat: bool = False
    """Whether several entries may stand for their sum."""

    def t(self) -> "Matrix":
        return replace(
            self,
            shape=(self.shape[1], self.shape[0]),
            rows=self.columns,
            columns=self.rows,
            row_offsets=self.column_offsets,
            column_offsets=self.row_offsets,
        )


def without_sparse_tensors(
    module: torch.fx.GraphModule, arguments: list[Argument]
) -> list[Argument]:
    """Changes `module`, and returns its new arguments. A sparse one becomes its components."""
    graph = module.graph
    for node in graph.nodes:
        _rewrite(node)
    for inner in module.children():
        _refuse_sparse_tensors_in(inner)
    pairs = zip(graph.find_nodes(op="placeholder"), arguments, strict=True)
    arguments = [part for node, each in pairs for part in _taken_apart(node, each)]
    module.recompile()
    return arguments


def _is_sparse(node: Node) -> bool:
    examples = tree_leaves(node.meta.get("val"))
    return any(isinstance(x, Tensor) and x.layout != torch.strided for x in examples)


def _rewrite(node: Node) -> None:
    operands = [x for x in node.all_input_nodes if _is_sparse(x)]
    if node.op == "output" and operands:
        raise ModelError("the program returns a sparse tensor")
    if node.op != "placeholder" and (operands or _is_sparse(node)):
        node.target = _replacement(node, operands)
    if _is_sparse(node) and not _is_matrix(node.meta["val"]):
        raise ModelError(f"{node.name!r} is sparse, and not a COO, CSR or CSC matrix of numbers")


def _is_matrix(x: Tensor) -> bool:
    return _layout(x) in SPARSE_COMPONENTS and x.ndim == 2 and x.dense_dim() == 0


def _layout(x: Tensor) -> str:
    return str(x.layout).removeprefix("torch.")


def _replacement(node: Node, operands: list[Node]) -> Any:
    packet = getattr(node.target, "overloadpacket", None)
    if node.target is aten.sparse_coo_tensor.indices_size:
        return _built
    if packet in _OF_ONE_MATRIX and operands:
        return _OF_ONE_MATRIX[packet]
    if packet in _PRODUCTS and not _is_sparse(node):
        factors = node.args[1:3] if _PRODUCTS[packet] is _add_product else node.args[:2]
        if [x for x in factors if x in operands] == operands and len(operands) == 1:
            return _PRODUCTS[packet]
    reason = _COUNTS_NO_ENTRIES if packet in _COMPONENTS else "only products with dense ones are"
    raise ModelError(f"{name_of(node.target)} of a sparse tensor is not supported: {reason}")


def _refuse_sparse_tensors_in(module: torch.nn.Module) -> None:
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule) and any(map(_is_sparse, each.graph.nodes)):
            raise ModelError("a sparse tensor inside a branch or a block is not supported")


def _taken_apart(node: Node, whole: Argument) -> list[Argument]:
    """Replaces the placeholder of a sparse argument by those of its components."""
    if not _is_sparse(node):
        return [whole]
    if not all(isinstance(size, int) for size in whole.example.shape):
        raise ModelError(f"the sparse matrix {whole.name!r} has a symbolic shape")
    graph, layout = node.graph, _layout(whole.example)
    if whole.stored is None:
        parts = _input_components(whole)
    else:
        layout = "sparse_csc" if layout == "sparse_csc" else "sparse_csr"
        parts = _stored_components(whole, layout)
    with graph.inserting_before(node):
        nodes = [graph.placeholder(f"{node.name}_{at}") for at in range(len(parts))]
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        matrix = graph.call_function(_ASSEMBLERS[layout], (tuple(whole.example.shape), *nodes))
    node.replace_all_uses_with(matrix)
    graph.erase_node(node)
    return parts


def _input_components(whole: Argument) -> list[Argument]:
    """The components of a sparse input. Its number of entries is a symbol, so that it may vary."""
    mode, parts = whole.example.fake_mode, []
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols():
        count = mode.shape_env.create_unbacked_symint()
        torch._check(count >= 0)
        for name in SPARSE_COMPONENTS[_layout(whole.example)]:
            traced = getattr(whole.example, name)()
            example = torch.empty([size or count for size in traced.shape], dtype=traced.dtype)
            parts.append(Argument(f"{whole.name}_{name.lstrip('_')}", example, None))
    return parts


def _stored_components(whole: Argument, layout: str) -> list[Argument]:
    """The components of a stored matrix in a compressed layout, then its offsets as indices."""
    assert whole.stored is not None
    matrix = whole.stored.detach().to_sparse(layout=getattr(torch, layout))
    offsets, *_ = tensors = [getattr(matrix, name)() for name in SPARSE_COMPONENTS[layout]]
    tensors.append(torch.repeat_interleave(offsets.diff()))
    names = (f"{whole.name}.{name}" for name in (*SPARSE_COMPONENTS[layout], "indices"))
    with whole.example.fake_mode:
        examples = [torch.empty(x.shape, dtype=x.dtype) for x in tensors]
    return list(map(Argument, names, examples, tensors))


def _coo(shape: Any, indices: Tensor, values: Tensor) -> Matrix:
    return Matrix(shape, indices[0], indices[1], values, may_repeat=True)


def _csr(
    shape: Any, offsets: Tensor, columns: Tensor, values: Tensor, rows: Tensor | None = None
) -> Matrix:
    if rows is None:
        rows = torch.repeat_interleave(offsets.diff(), output_size=values.shape[0])
    return Matrix(shape, rows, columns, values, offsets)


def _csc(shape: Any, *components: Tensor) -> Matrix:
    return _csr(shape[::-1], *components).t()


def _built(indices: Tensor, values: Tensor, size: Any, **options: Any) -> Matrix:
    return _coo(size, indices, values.to(options.get("dtype") or values.dtype))


def _same(matrix: Matrix, *_: Any, **options: Any) -> Matrix:
    return matrix


def _copied(matrix: Matrix, *_: Any, **options: Any) -> Matrix:
    """Copies the components, since the program may write those that it built a matrix from."""
    rows, columns, values = (x.clone() for x in (matrix.rows, matrix.columns, matrix.values))
    return replace(matrix, rows=rows, columns=columns, values=values)


def _transposed(matrix: Matrix, first: int = 0, second: int = 1) -> Matrix:
    return matrix if first % 2 == second % 2 else _copied(matrix).t()


def _product(left: Any, right: Any, reduce: str = "sum") -> Tensor:
    """`left @ right`, one of which is a `Matrix`. Halves are combined in float32."""
    if isinstance(right, Matrix):
        return _product(right.t(), left.movedim(-1, 0)).movedim(0, -1).contiguous()
    wide = torch.promote_types(right.dtype, torch.float32)
    rows = right.to(wide if right.is_floating_point() else right.dtype)
    terms = _per_row(left.values, rows) * rows.index_select(0, left.columns)
    return _by_row(left, terms, reduce.replace("am", "m")).to(right.dtype)


def _per_row(vector: Tensor, like: Tensor) -> Tensor:
    return vector[(..., *[None] * (like.ndim - 1))]


def _by_row(matrix: Matrix, terms: Tensor, reduce: str) -> Tensor:
    """Combines the terms of each row's entries. A row that has none gives zeros."""
    if matrix.may_repeat and reduce != "sum":
        raise ModelError(f"the {reduce} of a row needs a CSR matrix, as COO's entries may repeat")
    if matrix.row_offsets is not None:
        combined = torch.segment_reduce(terms, reduce, offsets=matrix.row_offsets)
        has_entries = _per_row(matrix.row_offsets.diff() > 0, terms)
        return combined if reduce == "sum" else combined.where(has_entries, 0)
    zeros = terms.new_zeros(matrix.shape[0], *terms.shape[1:])
    if reduce == "sum":
        return zeros.index_add(0, matrix.rows, terms)
    how = "mean" if reduce == "mean" else f"a{reduce}"
    return zeros.index_reduce(0, matrix.rows, terms, how, include_self=False)


def _add_product(bias: Tensor, left: Any, right: Any, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * bias + alpha * left @ right`. A `beta` of zero leaves out even the NaNs of `bias`."""
    product = _product(left, right) if alpha == 1 else _product(left, right) * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


def _linear(x: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    product = _product(x, weight.t())
    return product if bias is None else product + bias


_ASSEMBLERS: dict[str, Callable[..., Matrix]] = {
    "sparse_coo": _coo,
    "sparse_csr": _csr,
    "sparse_csc": _csc,
}
_OF_ONE_MATRIX: dict[Any, Any] = {
    **dict.fromkeys([aten.t, aten.transpose, aten.numpy_T, aten.mT], _transposed),
    aten.permute: lambda matrix, axes: _transposed(matrix, 0, axes[0]),
    **dict.fromkeys([aten.detach, aten.to_sparse], _same),
    **dict.fromkeys([aten.clone, aten.coalesce, aten.to_sparse_csr, aten.to_sparse_csc], _copied),
}
_PRODUCTS: dict[Any, Any] = {
    **dict.fromkeys([aten.matmul, aten.mm, aten.mv, aten._sparse_mm], _product),
    **dict.fromkeys([aten.addmm, aten.addmv, aten._sparse_addmm], _add_product),
    aten.linear: _linear,
}
_COMPONENTS = {
    getattr(aten, name) for names in SPARSE_COMPONENTS.values() for name in (*names, "indices")
}
