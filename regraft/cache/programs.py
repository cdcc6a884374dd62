"""Describes an exported program or a graph of Dynamo's, with all that tracing it looks at."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import BuiltinFunctionType, EllipsisType, FunctionType, MethodDescriptorType, NoneType
from typing import Any

import torch
from torch._functorch import config
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from regraft.frontends.interface.nesting import torch_nesting
from regraft.frontends.torch import translate  # noqa: F401  (converters)
from regraft.frontends.torch.registry import converter_of
from regraft.indexing.reference import Array

_OWN_NAMESPACES = ("aten", "prims", "higher_order")
_OWN_MODULES = {
    *("_operator", "math", "builtins", "torch", "torch.functional", "torch.nn.functional"),
    *("torch._C", "torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"),
    "torch.amp.autocast_mode",
}
_LITERALS = {
    *(bool, int, float, complex, str, NoneType, EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Part = str | Callable[[], Array]


def described(program: torch.export.ExportedProgram) -> Iterator[Part]:
    """Raises a LookupError at anything whose meaning lies outside the program."""
    yield repr(_settings())
    yield repr((program.graph_signature, program.range_constraints, program._guards_code))
    yield torch_nesting(program).to_json()
    stored = {**program.constants, **program.state_dict}
    storages: dict[int, int] = {}
    environments: dict[int, Any] = {}
    for name, module in program.graph_module.named_modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            values = tree_leaves(node.meta.get("val"))
            yield repr((name, node.op, node.name, _target(node), node.args, dict(node.kwargs)))
            yield repr([_traced(each, storages) for each in values])
            environments |= {id(x.node.shape_env): x.node.shape_env for x in _symbols_in(values)}
            held = node.op == "get_attr" and torch.fx.graph_module._get_attr(module, node.target)
            if held is not False and not isinstance(held, GraphModule):
                stored[f"{name}.{node.target} of the graph"] = held
    yield from map(_facts, environments.values())
    yield from _stored(stored)


def described_call(module: GraphModule, examples: Sequence[Any]) -> Iterator[str]:
    """Like `described`, for a graph of Dynamo's. A symbolic size is a LookupError too."""
    if not all(map(_is_plain, examples)):
        raise LookupError("an input is a symbolic size, or no plain tensor on the CPU")
    yield repr((_settings(), torch.is_grad_enabled(), config.save_config()))
    storages: dict[int, int] = {}
    yield repr([(_traced(x, storages), x.requires_grad, x.is_leaf) for x in examples])
    yield repr([(type(x), x.is_inference(), x.is_conj()) for x in examples])
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            raise LookupError(f"it holds {node.target}")
        if _symbols_in(values := tree_leaves(node.meta.get("example_value"))):
            raise LookupError("a size is symbolic")
        map_aggregate((node.args, node.kwargs), _require_literal)
        yield repr((node.op, node.name, _target(node), node.args, dict(node.kwargs)))
        yield repr([_layout(each) for each in values if isinstance(each, torch.Tensor)])
        yield node.meta.get("stack_trace") or ""


def _require_literal(argument: Any) -> None:
    if not isinstance(argument, Node) and type(argument) not in _LITERALS:
        raise LookupError(f"an argument is a {type(argument).__name__}")


def _settings() -> tuple[Any, ...]:
    version = torch.__version__, torch.version.git_version
    defaults = torch.get_default_dtype(), torch.get_default_device()
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    modes = torch.are_deterministic_algorithms_enabled(), torch.is_inference_mode_enabled()
    attention = torch.backends.cuda
    kernels = attention.flash_sdp_enabled(), attention.math_sdp_enabled()
    choices = attention.fp16_bf16_reduction_math_sdp_allowed(), torch.backends.mkldnn.enabled
    return version, defaults, autocast, modes, kernels, choices


def _target(node: Node) -> str:
    """A custom operator may have a definition of the user's, which tracing would follow."""
    target = node.target
    if isinstance(target, str):
        if node.op != "call_method" or _has_own_code(getattr(torch.Tensor, target, None)):
            return target
    elif isinstance(target, torch._ops.OperatorBase):
        if target.namespace in _OWN_NAMESPACES or converter_of(target):
            return f"{target.namespace} {target}"
    elif _has_own_code(target) and _is_known_by_name(target):
        return f"{target.__module__}.{target.__name__}"
    raise LookupError(f"{target} is not PyTorch's")


def _has_own_code(function: Any) -> bool:
    """A user's wrapper may have taken the name and the place of PyTorch's function."""
    if isinstance(function, FunctionType):
        return function.__code__.co_filename.startswith(torch.__path__[0] + os.sep)
    return isinstance(function, BuiltinFunctionType | MethodDescriptorType)


def _is_known_by_name(function: Any) -> bool:
    home = getattr(function, "__module__", None)
    return home in _OWN_MODULES and getattr(sys.modules[home], function.__name__, None) is function


def _traced(value: Any, storages: dict[int, int]) -> Any:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__, str(value)
    layout = _layout(value)
    storage = storages.setdefault(value.untyped_storage()._cdata, len(storages))
    return layout, value.storage_offset(), storage


def _layout(tensor: torch.Tensor) -> Any:
    if tensor.layout != torch.strided:
        raise LookupError("a sparse tensor")
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_neg()


def _symbols_in(values: list[Any]) -> list[Any]:
    sizes = (size for x in values for size in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return [size for size in sizes if isinstance(size, _SYMBOLIC)]


def _facts(shapes: Any) -> str:
    """What tracing knows of the symbolic sizes, and what it calls them."""
    sources = {symbol: [x.name for x in each] for symbol, each in shapes.var_to_sources.items()}
    guards = [each.expr for each in shapes.guards]
    asserts = [x.expr for each in shapes.deferred_runtime_asserts.values() for x in each]
    tables = shapes.replacements, shapes.var_to_range, shapes.backed_var_to_val
    sets = sorted(map(str, shapes.divisible)), sorted(map(str, shapes.size_like))
    return repr((sources, shapes.source_name_to_debug_name, guards, asserts, tables, sets))


def _stored(tensors: dict[str, Any]) -> Iterator[Part]:
    """With the distance of each from any that it overlaps, since tied weights become one."""
    if not all(_is_plain(each) for each in tensors.values()):
        raise LookupError("not a plain tensor on the CPU")
    first, start, end, places = "", 0, 0, {}
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if not tensor.numel():
            continue
        if tensor.data_ptr() >= end:
            first, start = name, tensor.data_ptr()
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        end = max(end, tensor.data_ptr() + (last + 1) * tensor.element_size())
        places[name] = first, tensor.data_ptr() - start
    for name, tensor in tensors.items():
        yield repr((name, _layout(tensor), places.get(name)))
        yield partial(_elements, tensor)


def _elements(tensor: torch.Tensor) -> Array:
    flat = tensor.detach().resolve_neg().resolve_conj().contiguous()
    return flat.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()  # type: ignore[no-any-return]


def _is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or type(value.data) is not torch.Tensor:
        return False
    return value.is_cpu and value.layout == torch.strided and not value.is_quantized
