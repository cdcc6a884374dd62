"""The inputs of a graph, for which arrays are read or generated."""

from dataclasses import dataclass

from tvm import relax

from regraft.graph.sizes import SizeContext
from regraft.indexing.reference import Array


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int | str, ...]
    """A string is a symbol, or a formula of symbols."""
    dtype: str

    def has_shape_of(self, array: Array) -> bool:
        sizes = zip(self.shape, array.shape, strict=False)
        fixed = (wanted == found for wanted, found in sizes if isinstance(wanted, int))
        return len(self.shape) == array.ndim and all(fixed)


def parameters_of(function: relax.Function) -> list[Parameter]:
    scope, found = SizeContext(each.ty for each in function.params), []
    for variable in function.params:
        is_tensor = isinstance(variable.ty, relax.TensorType) and variable.ty.dtype
        if not is_tensor or (shape := scope.shape(variable.ty)) is None:
            raise ValueError(
                f"the input `{variable.name}` has to be a tensor of a known rank and dtype, "
                f"not a {variable.ty}"
            )
        sizes = tuple(size if isinstance(size, int) else str(size) for size in shape)
        found.append(Parameter(str(variable.name), sizes, str(variable.ty.dtype)))
    return found
