"""The converters of ATen's operators. Importing a module registers those that it holds."""

from regraft.frontends.torch.converters import (  # noqa: F401
    elementwise,
    indexing,
    layers,
    ranks,
    reductions,
    scalars,
    scatters,
    segments,
    shapes,
    special,
    strided,
)
