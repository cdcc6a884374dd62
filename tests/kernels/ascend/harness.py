"""One description as a module of its own, to run on the NPU against the reference."""

import tvm
from tvm import relax, tirx

import regraft
from regraft.indexing.storage.serial import to_json
from regraft.kernels import Settings
from regraft.kernels.addressing import Scope
from regraft.kernels.recipe import Recipe
from regraft.kernels.targets import resolve_target
from regraft.rewrites.kernel_registry import KernelRegistry
from tests.kernels.cases import Case, assert_same_bits
from tests.support import machine


def as_module(case: Case, settings: Settings) -> tvm.IRModule:
    """`main` takes the values of the symbols as a shape, then the tensors."""
    recipe = Recipe(to_json(case.operation), str(resolve_target("npu")), settings)
    operation, kernels = recipe.operation, KernelRegistry(tvm.IRModule())
    sizes = {f"s{at}": tirx.Var(f"s{at}", "int64") for at in range(len(case.sizes))}
    scope = Scope({}, {symbol: sizes[symbol.name] for symbol in operation.symbols})

    def type_of(tensor):
        return relax.TensorType([scope.value(size) for size in tensor.shape], tensor.dtype)

    in_order = sorted(operation.tensors, key=lambda tensor: tensor.position)
    tensors = [relax.Var(tensor.name, type_of(tensor)) for tensor in in_order]
    arguments = [*(tensors[each.position] for each in operation.tensors), *scope.known.values()]
    name = kernels.name(recipe)
    builder = relax.BlockBuilder(kernels.added_to(tvm.IRModule()))
    with builder.function(
        "main", [relax.Var("sizes", relax.ShapeType([*sizes.values()])), *tensors]
    ):
        if settings.in_place:
            call = relax.call_tir_inplace(name, arguments, [0], type_of(operation))
        else:
            call = relax.call_tir(name, arguments, type_of(operation))
        builder.emit_func_output(call)
    return builder.get()


def caller(case: Case, target: str = "npu", **settings):
    """A function that runs `case` on tensors."""
    main = machine(regraft.compile(as_module(case, Settings(**settings)), target))
    return lambda *tensors: main(tvm.runtime.ShapeTuple(case.sizes), *tensors)


def tensors_of(case: Case, device=None) -> list[tvm.runtime.Tensor]:
    return [tvm.runtime.tensor(array, device or tvm.cpu()) for array in case.arrays]


def check(case: Case, target: str = "npu", device=None, **settings) -> None:
    """The result is the reference's, and no operand has changed but one written in place."""
    tensors = tensors_of(case, device)
    result = caller(case, target, **settings)(*tensors)
    assert_same_bits(result.numpy(), case.expected(settings.get("bounds", "error")))
    for tensor, array in list(zip(tensors, case.arrays, strict=True))[
        settings.get("in_place", 0) :
    ]:
        assert_same_bits(tensor.numpy(), array)
