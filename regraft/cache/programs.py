"""Describes an exported program, with all that PyTorch looks at when it traces that again."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from regraft.frontends.interface.nesting import torch_nesting
from regraft.frontends.torch import translate  # noqa: F401  (converters)
from regraft.frontends.torch.registry import converter_of
from regraft.indexing.reference import Array

_OWN_NAMESPACES = ("aten", "prims", "higher_order")
_OWN_MODULES = ("_operator", "math", "builtins", "torch")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Part = str | Callable[[], Array]


def described(program: torch.export.ExportedProgram) -> Iterator[Part]:
    """Raises a LookupError at anything whose meaning lies outside the program."""
    yield repr((torch.__version__, torch.version.git_version, _modes()))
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


def _modes() -> tuple[Any, ...]:
    defaults = torch.get_default_dtype(), torch.get_default_device()
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    modes = torch.are_deterministic_algorithms_enabled(), torch.is_inference_mode_enabled()
    attention = torch.backends.cuda
    kernels = attention.flash_sdp_enabled(), attention.math_sdp_enabled()
    return defaults, autocast, modes, kernels, attention.fp16_bf16_reduction_math_sdp_allowed()


def _target(node: Node) -> str:
    """A custom operator may have a definition of the user's, which tracing would follow."""
    target = node.target
    if isinstance(target, str):
        return target
    if isinstance(target, torch._ops.OperatorBase):
        if target.namespace in _OWN_NAMESPACES or converter_of(target):
            return f"{target.namespace} {target}"
    elif getattr(target, "__module__", None) in _OWN_MODULES:
        return f"{target.__module__}.{target.__name__}"
    raise LookupError(f"{target} is not PyTorch's")


def _traced(value: Any, storages: dict[int, int]) -> Any:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__, str(value)
    if value.layout != torch.strided:
        raise LookupError("a sparse tensor")
    storage = storages.setdefault(value.untyped_storage()._cdata, len(storages))
    return _layout(value), value.storage_offset(), storage


def _layout(tensor: torch.Tensor) -> Any:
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
