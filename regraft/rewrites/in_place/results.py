"""Gives each result of a function memory of its own, so that the caller may donate it.

A result is copied if it may share memory with a constant, with an input that was not donated, or
with another result.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

import tvm
from tvm import relax, tirx

from regraft.graph.build import apply, build
from regraft.graph.graph import Graph
from regraft.graph.outlining import outline
from regraft.graph.value import FENCE, INPUT, Value
from regraft.graph.writing import edit_nested
from regraft.rewrites.aliasing import COPY, Aliases, Buffer, constants, has_kernel, is_exposed
from regraft.rewrites.in_place.grouping import element_count
from regraft.tvm_helpers.expressions import ALIAS, CALL, TUPLE
from regraft.tvm_helpers.modules import is_external


@dataclass
class _Output:
    """One tensor among the results."""

    value: Value
    origin: Buffer
    copy: Value | None = None


def separate_results(
    graph: Graph, mod: tvm.IRModule, owned: Collection[relax.Var], preferred: Collection[int] = ()
) -> set[relax.Var]:
    """Add the copies to `graph`, and return the inputs whose memory the results hold.

    Results may hold the `owned` inputs. Of two that share memory the later is copied, unless its
    position is among the `preferred`.
    """
    return _Separator(graph, mod, owned, frozenset()).separate(preferred)


class _Separator:
    def __init__(
        self,
        graph: Graph,
        mod: tvm.IRModule,
        owned: Collection[relax.Var],
        fixed: frozenset[relax.Var],
    ) -> None:
        self._graph, self._mod, self._owned = graph, mod, owned
        self._aliases, self._constants = Aliases(graph), constants(graph, fixed)
        self._taken: set[Buffer] = set()
        self._separated_branches: set[Value] = set()

    def separate(self, preferred: Collection[int]) -> set[relax.Var]:
        old = self._graph.result.inputs[0]
        outputs = list(self._outputs(old, None))
        # Branches come last, since they can return only what no other result holds.
        ranks = [(is_if(x.origin.maker), at not in preferred, at) for at, x in enumerate(outputs)]
        for *_, at in sorted(ranks):
            value = outputs[at].value
            if _can_be_copied(value) and not self._take(outputs[at].origin):
                outputs[at].copy = apply(relax.call_dps_packed, COPY, [value], value.ty)
        if any(each.copy for each in outputs):
            replace_result(self._graph, _assembled(old, iter(outputs)))
        return {each.maker.var for each in self._taken if each.maker.op == INPUT}

    def _outputs(self, value: Value, buffers: frozenset[Buffer] | None) -> Iterator[_Output]:
        if not isinstance(value.ty, relax.TupleType):
            held = self._aliases.buffers[value] if buffers is None else buffers
            yield _Output(value, self._origin(held or {Buffer(value)}))
            return
        for at, field in enumerate(fields_of(value)):
            is_known = field.is_live or buffers is not None
            yield from self._outputs(field, buffers if is_known else self._aliases.field(value, at))

    def _origin(self, buffers: Collection[Buffer]) -> Buffer:
        """Where a tensor's memory comes from. The newest of its buffers stands for the rest."""
        origin = max(buffers, key=lambda each: each.maker.serial)
        while operand := self._copied_by(origin.maker):
            origin = max(self._aliases.buffers[operand], key=lambda each: each.maker.serial)
        return origin

    def _copied_by(self, call: Value) -> Value | None:
        """The operand that `call` only copies, as `x * 1` does. TVM makes a view of such a call."""
        is_local = self._may_be_local(call)
        if not is_local or not (call.op == "call_tir" or has_kernel(call.op)):  # Only saves time.
            return None
        alike = self._operands_like(call)
        if alike and any(map(relax.analysis.has_reshape_pattern, self._kernels_of(call))):
            return next((x for x in alike if x.array is None), alike[0])
        return None

    def _may_be_local(self, value: Value) -> bool:
        """TVM's fusion takes back each output of a dataflow block that nothing outside reads."""
        if isinstance(value.var, relax.DataflowVar):
            return True
        result, blocks = self._graph.result.inputs[0], self._graph.blocks
        is_returned = value is result or (result.var is None and value in result.inputs)
        block = next((each for at, each in enumerate(blocks) if at == value.block), None)
        return isinstance(block, relax.DataflowBlock) and not is_returned

    def _operands_like(self, call: Value) -> list[Value]:
        """Those with the type and the number of elements of a result."""
        wanted = {(x.dtype, element_count(x)) for x in fields_of(call) or [call]}
        operands = (x for each in call.operands for x in fields_of(each) or [each])
        held = (x for x in operands if self._aliases.buffers.get(x))
        return [x for x in held if (x.dtype, element_count(x)) in wanted]

    def _kernels_of(self, call: Value) -> list[tirx.PrimFunc]:
        if call.op == "call_tir":
            return [self._mod[call.operands[0].leaf]]
        alone = tvm.IRModule({"alone": outline({call}, [call], {}, True)[0]})
        with suppress(tvm.error.InternalError, ValueError):  # Another back end may take the call.
            alone = relax.transform.LegalizeOps()(alone)
        return [each for each in alone.functions.values() if isinstance(each, tirx.PrimFunc)]

    def _take(self, origin: Buffer) -> bool:
        """Whether a result may keep `origin`, which no later one then may."""
        if is_if(origin.maker) and not (self._graph.has_effects and is_exposed(origin.maker)):
            self._separate_branches(origin.maker)
        claimed = self._may_hold(origin)
        if not all(map(self._is_free, claimed)):
            return False
        self._taken |= claimed
        return True

    def _may_hold(self, origin: Buffer) -> set[Buffer]:
        """The buffers that a tensor from `origin` may turn out to be."""
        return {origin, *self._handed_back(origin.maker)}

    def _handed_back(self, call: Value) -> Iterator[Buffer]:
        """A packed function may return an operand, instead of new memory."""
        if call.op in (CALL, "call_pure_packed") and isinstance(
            call.operands[0].leaf, relax.ExternFunc
        ):
            for operand in self._operands_like(call):
                origin = self._origin(self._aliases.buffers[operand])
                yield from (origin, *self._handed_back(origin.maker))

    def _is_free(self, origin: Buffer) -> bool:
        maker = origin.maker
        if origin in self._taken or (maker in self._constants and _may_be_folded(maker)):
            return False
        if maker.op == CALL and not isinstance(maker.operands[0].leaf, relax.ExternFunc):
            callee = dict(self._mod.functions_items()).get(maker.operands[0].leaf)
            return isinstance(callee, relax.Function) and is_external(callee)
        if is_if(maker):
            return maker in self._separated_branches
        return maker.op != INPUT or maker.var in self._owned

    def _separate_branches(self, branch: Value) -> None:
        if branch in self._separated_branches:
            return
        free = self._free_inputs(branch)
        fixed = frozenset(each.leaf for each in branch.inputs if each in self._constants)

        def separate(arm: Graph) -> None:
            for held in _Separator(arm, self._mod, free, fixed).separate(()):
                self._taken |= free[held]

        edit_nested(self._graph, branch, separate)
        self._separated_branches.add(branch)

    def _free_inputs(self, branch: Value) -> dict[relax.Var, set[Buffer]]:
        """The tensors that the arms of `branch` may return, and the memory that each may hold."""
        captured = (each for each in branch.inputs if isinstance(each.ty, relax.TensorType))
        origins = {self._origin(self._aliases.buffers[x] or {Buffer(x)}): x for x in captured}
        free: dict[relax.Var, set[Buffer]] = {}
        for origin, tensor in origins.items():
            claimed = self._may_hold(origin)
            if all(map(self._is_free, claimed)) and all(map(claimed.isdisjoint, free.values())):
                free[tensor.leaf] = claimed
        return free


def replace_result(graph: Graph, new: Value) -> None:
    old = graph.result.inputs[0]
    graph.attach(new, beside=graph.result)
    graph.replace(old, new, spare=old.readers.keys() - {graph.result})


def is_if(value: Value) -> bool:
    return isinstance(value.expr, relax.If)


def _can_be_copied(value: Value) -> bool:
    return value.known_shape is not None and 0 not in value.shape and bool(value.dtype)


def _may_be_folded(constant: Value) -> bool:
    return all(isinstance(size, int) for size in constant.known_shape or ())


def fields_of(values: Value) -> list[Value]:
    """The fields of a tuple, and none of anything else."""
    inner = values
    while inner.op in (ALIAS, FENCE):
        inner = inner.inputs[0]
    if inner.op == TUPLE:
        return inner.inputs
    return [build.tuple_item(values, at) for at in range(len(getattr(values.ty, "fields", ())))]


def _assembled(like: Value, outputs: Iterator[_Output]) -> Value:
    """The next outputs, nested as `like` is."""
    if isinstance(like.ty, relax.TupleType):
        return build.tuple([_assembled(field, outputs) for field in fields_of(like)])
    output = next(outputs)
    return output.copy or output.value
