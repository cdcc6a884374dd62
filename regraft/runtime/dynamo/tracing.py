"""From Dynamo's graph to functional ones, or back to PyTorch if the whole call belongs there."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import ParamAOTInput, PlainAOTInput
from torch._guards import TracingContext
from torch.fx import GraphModule

from regraft.cache.traces import Slot, Trace
from regraft.frontends.torch.decompose import keeping_what_may_raise
from regraft.frontends.torch.registry import name_of
from regraft.kernels.cpu.threads import thread_count
from regraft.kernels.targets import resolve_target
from regraft.rewrites.options import Keywords, Options
from regraft.runtime.dynamo import corrections, saving
from regraft.runtime.dynamo.assembly import Assembler
from regraft.runtime.dynamo.bare import is_bare, without_autograd
from regraft.runtime.dynamo.freezing import Specializer
from regraft.runtime.dynamo.overlap import OverlapCheck
from regraft.runtime.dynamo.partition import addresses_storage, log, mutations, obstacle
from regraft.runtime.dynamo.report import Fallback, GraphReport
from regraft.runtime.dynamo.second_order import twice_differentiable
from regraft.runtime.dynamo.session import session

Function = Callable[..., Any]

_OPTIONS = {"freezing", "target", "threads", *Keywords.__annotations__} - {"donate"}
_SETTINGS = {
    # A backward graph that may overwrite what was saved could not run twice.
    "donated_buffer": False,
    # In the strides of a result whose elements overlap, gradients would overwrite one another.
    "guess_tangent_strides_as_outputs": False,
}
_OVERLAPS = "it mutates an input that overlaps another"
_HAS_OFFSET = "it addresses an input's storage, and an input starts in the middle of its own"


class _LeaveToPyTorch(Exception):
    """Stops tracing. The message says why."""


class _KeepWhole(Exception):
    """Stops tracing, so that it can start again without decomposing some operators."""


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Function:
    """`options` are `freezing`, and those of `Model` but for `donate` and the ones for files."""
    if mode is not None:
        raise ValueError(f"regraft has no modes such as {mode!r}; use options=")
    tracer = _Tracer(examples, **_checked(options or {}))
    try:
        compiled = tracer.compiled(module, examples)
    except _LeaveToPyTorch as reason:
        log.debug("A whole graph runs in PyTorch: %s", reason)
        return tracer.uncompiled(module, str(reason))
    except TorchDynamoException:  # Such as a request to trace again.
        raise
    except Exception as error:
        log.warning("A whole graph runs in PyTorch: tracing it failed with %.200r", error)
        return tracer.uncompiled(module, f"tracing it failed with {error!r:.200}")
    if tracer.is_training:
        compiled = twice_differentiable(compiled, module.forward, tracer.mutated, tracer.is_random)
    tensors = [at for at, each in enumerate(examples) if isinstance(each, torch.Tensor)]
    hazards: dict[str, Callable[[Sequence[Any]], bool]] = {}
    if tracer.mutated and len(tensors) > 1:
        hazards[_OVERLAPS] = OverlapCheck(tensors, tracer.mutated)
    if tracer.addresses_storage:
        hazards[_HAS_OFFSET] = _has_offset
    return _guarded(compiled, module.forward, hazards) if hazards else compiled


def _guarded(compiled: Function, eager: Function, hazards: Mapping[str, Function]) -> Function:
    """Each hazard tests the arguments for something that tracing assumed and Dynamo leaves open."""

    def run(*args: Any) -> Any:
        for reason, applies in hazards.items():
            if applies(args):
                log.debug("A call runs in PyTorch: %s", reason)
                return eager(*args)
        return compiled(*args)

    return run


def _has_offset(args: Sequence[Any]) -> bool:
    return any(isinstance(each, torch.Tensor) and each.storage_offset() for each in args)


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - _OPTIONS):
        known = ", ".join(sorted(_OPTIONS))
        raise ValueError(f"regraft has no option {', '.join(unknown)}; it has {known}")
    own = {"freezing": False, "target": "cpu", "threads": torch.get_num_threads()}
    checked = Options(**{name: value for name, value in options.items() if name not in own})
    settings: dict[str, Any] = own | dict(options) | {"rules": checked.rules, "skip": checked.skip}
    resolve_target(settings["target"])
    thread_count(settings["threads"])
    return settings


class _Tracer:
    def __init__(self, examples: Sequence[Any], freezing: bool, **options: Any) -> None:
        self._freezing, self._options = freezing, options
        # The backward graph keeps this object, which must not keep the first call's tensors.
        self._input_count, self._has_offset = len(examples), _has_offset(examples)
        kinds = enumerate(isinstance(each, torch.nn.Parameter) for each in examples)
        self._parameters = {at for at, is_parameter in kinds if is_parameter}
        needs_gradients = any(getattr(each, "requires_grad", False) for each in examples)
        needs_gradients &= torch.is_grad_enabled()
        self._table = corrections.decompositions_for(needs_gradients)
        self._may_be_kept = not (needs_gradients or torch._C._is_any_autocast_enabled())
        self._slot: Slot | None = None
        self._while_tracing = contextlib.ExitStack()
        self._kept_whole: dict[str, str] = {}
        """Why each of some operators is not decomposed."""
        code = TracingContext.get().traced_code[0]
        self._name = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
        self.mutated: set[int] = set()
        """Positions among the inputs of Dynamo's graph."""
        self.is_training = self.is_random = self.addresses_storage = False

    def compiled(self, module: GraphModule, examples: Sequence[Any]) -> Function:
        if reason := corrections.untraceable_write(module.graph):
            raise _LeaveToPyTorch(reason)
        if self._may_be_kept:
            self._slot = Slot.of(module, examples, *sorted(map(str, self._table)))
        if self._slot and (found := self._slot.read()):
            return self._resumed(found)
        while True:
            trace = aot_autograd(
                inference_compiler=self._inference,
                partition_fn=self._split,
                fw_compiler=self._forward,
                bw_compiler=self._backward,
                decompositions=dict(self._table),
                keep_inference_input_mutations=True,
            )
            with (
                self._while_tracing as changes,
                contextlib.suppress(_KeepWhole),
                config.patch(_SETTINGS),
            ):
                changes.enter_context(corrections.eager_dropout())
                changes.enter_context(keeping_what_may_raise())
                return trace(module, examples)  # type: ignore[no-any-return]

    def uncompiled(self, module: GraphModule, reason: str) -> Function:
        count = sum(node.op.startswith("call") for node in module.graph.nodes)
        kind = "forward" if torch.is_grad_enabled() else "inference"
        whole = Fallback("the whole graph", "", reason)
        session().graphs.append(GraphReport(self._name, kind, count, fallbacks=[whole]))
        return module.forward  # type: ignore[no-any-return]

    def _inference(self, module: GraphModule, _: Sequence[Any]) -> Function:
        self._finish_tracing(module)
        changed, facts = self._inspect(module), TracingContext.get().fw_metadata
        inputs = enumerate(module.graph.find_nodes(op="placeholder"))
        given = ((at, x.meta["desc"]) for at, x in inputs if at not in changed)
        weights = [at for at, source in given if self._is_parameter(source)]
        if self._slot and is_bare(facts, self._input_count):
            versioned = facts.mutated_graph_handled_indices_seen_by_autograd
            notes = weights, versioned, self.mutated, self.addresses_storage, self._kept_whole
            self._slot.write(Trace(module, notes))
        return self._function(module, "inference", weights)

    def _resumed(self, trace: Trace) -> Function:
        weights, versioned, self.mutated, self.addresses_storage, self._kept_whole = trace.notes
        return without_autograd(self._function(trace.module, "inference", weights), versioned)

    def _is_parameter(self, source: Any) -> bool:
        """Where Inductor's own freezing is on, Dynamo does not pass parameters as plain inputs."""
        is_passed = isinstance(source, PlainAOTInput) and source.idx in self._parameters
        return is_passed or isinstance(source, ParamAOTInput)

    def _split(self, joint: GraphModule, *inputs: Any, **options: Any) -> Any:
        self._finish_tracing(joint)
        return saving.split(joint, *inputs, **options)

    def _forward(self, module: GraphModule, _: Sequence[Any]) -> Function:
        self._inspect(module)
        self.is_training, self.is_random = True, any(map(_is_random, module.graph.nodes))
        return self._function(module, "forward")

    def _backward(self, module: GraphModule, _: Sequence[Any]) -> Function:
        corrections.drop_discards(module.graph)
        return self._function(module, "backward")

    def _function(self, module: GraphModule, kind: str, weights: Sequence[int] = ()) -> Function:
        corrections.restore_casts(module.graph)
        assembler = Assembler(module, self._options, self._kept_whole, self._name, kind)
        return Specializer(assembler.assembled, weights if self._freezing else ())

    def _inspect(self, module: GraphModule) -> set[int]:
        """Notes what `module` assumes of its inputs. Returns the positions of the mutated ones."""
        inputs, facts = module.graph.find_nodes(op="placeholder"), TracingContext.get().fw_metadata
        sources = [each.meta["desc"] for each in inputs]
        given = [each.idx for each in sources if isinstance(each, PlainAOTInput)]
        if given != list(range(self._input_count)):
            raise _LeaveToPyTorch(f"{_OVERLAPS}, or takes a subclass")
        writes = mutations(module.graph)
        if odd := [x for x in module.graph.nodes if _is_mutation(x) and x not in writes]:
            raise _LeaveToPyTorch(f"it changes a tensor with {odd[0].target}")
        self.addresses_storage = any(map(addresses_storage, module.graph.nodes))
        if self.addresses_storage and self._has_offset:
            raise _LeaveToPyTorch(_HAS_OFFSET)
        changed = {at for at, each in enumerate(facts.input_info) if each.mutates_data}
        changed |= {inputs.index(each.args[0]) for each in writes}
        self.mutated = {sources[at].idx for at in changed if isinstance(sources[at], PlainAOTInput)}
        return changed

    def _finish_tracing(self, module: GraphModule) -> None:
        self._while_tracing.close()
        corrections.restore_casts(module.graph)
        self._require_good_pieces(module)
        corrections.keep_unused_checks(module.graph)

    def _require_good_pieces(self, module: GraphModule) -> None:
        """Keeps whole each operator with a piece that regraft cannot run: PyTorch is faster so.

        Likewise one whose backward operator PyTorch runs. That needs the true values of what was
        saved, where a decomposition may return anything: attention's gives no log-sum-exp.
        """
        # A node holds a copy of its original operator, which is equal to it only in name.
        known, count = {str(each): each for each in self._table}, len(self._table)
        for node in module.graph.nodes:
            if not (reason := obstacle(node)):
                continue
            origin, piece = str(node.meta.get("original_aten")), name_of(node.target)
            for whole in {origin, piece.replace("_backward", "")} & known.keys() - {piece}:
                self._kept_whole.setdefault(whole, f"it needs {piece}, and {reason}")
                self._table.pop(known[whole], None)
        if len(self._table) < count:
            raise _KeepWhole


def _is_mutation(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_random(node: torch.fx.Node) -> bool:
    """Any operator may be, unless it is one of PyTorch's own that is not tagged so."""
    if not isinstance(node.target, torch._ops.OperatorBase):
        return False
    return node.target.namespace != "aten" or torch.Tag.nondeterministic_seeded in node.target.tags
