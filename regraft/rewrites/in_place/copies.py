"""Makes the large copies of results by kernels. TVM's own copy runs on one thread."""

from functools import cache

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.target import Target

from regraft.describing.dense.elements import NUMBERS
from regraft.graph.graph import Graph
from regraft.graph.value import Value
from regraft.graph.writing import edit_function, everywhere
from regraft.indexing.access import Access, loops_over
from regraft.indexing.fusion.cost import bytes_of
from regraft.indexing.integers.algebra import product
from regraft.indexing.operations import Gather
from regraft.kernels import Settings
from regraft.rewrites.aliasing import is_copy
from regraft.rewrites.driver import replacing
from regraft.rewrites.kernel_registry import KernelRegistry
from regraft.tvm_helpers.modules import map_functions, module_pass

_WORTH_THREADS = 512 << 10


def CopyByKernels(target: Target) -> Pass:
    """It has to follow TVM's folding, which would undo a kernel's copy of a constant."""

    def run(mod: tvm.IRModule) -> tvm.IRModule:
        kernels = cache(lambda: KernelRegistry(mod))  # It reads every kernel's description.

        def edit(graph: Graph) -> None:
            for old in list(filter(_is_large_copy, graph.values)):
                [source], loops = old.operands[1].operands, loops_over([product(old.shape)])
                copy = Gather(old.shape, loops, Access(source, loops[0]))
                changes = {old: kernels().call(copy, old.ty, target, Settings())[0]}
                replacing.apply(graph, changes, replacing.fresh_values(changes))

        def copy_in(name: str, function: relax.Function) -> relax.Function:
            return edit_function(function, everywhere(edit))

        edited = map_functions(mod, copy_in)
        return kernels().added_to(edited) if kernels.cache_info().currsize else edited

    return module_pass("regraft.CopyByKernels", run)


def _is_large_copy(value: Value) -> bool:
    if not is_copy(value) or value.ty.vdevice is not None or value.dtype not in NUMBERS:
        return False
    return value.known_shape is not None and bytes_of(value) >= _WORTH_THREADS
