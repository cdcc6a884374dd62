"""Takes a model through every stage, by way of the compile cache."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tvm import IRModule
from tvm.ir.transform import Sequential
from tvm.target import Target

from regraft.cache.graphs import rewritten
from regraft.formats import loading
from regraft.frontends.errors import blaming
from regraft.frontends.interface.sizes import Sizes
from regraft.rewrites.options import Options
from regraft.rewrites.pipeline import compiling_stages
from regraft.tvm_helpers.donation import entry_name
from regraft.tvm_helpers.modules import BUILDING, collector_paused
from regraft.tvm_helpers.progress import stage


def finished_module(
    source: Any,
    sizes: Sizes | None,
    allow_code: bool,
    target: Target,
    options: Options,
) -> IRModule:
    """`source` is a model, or the path of one."""
    file = Path(source) if isinstance(source, str | os.PathLike) else None

    def read() -> Any:
        if file is None:
            return source
        with stage("reading"):
            return loading.read(file, allow_code)

    def imported(model: Any) -> IRModule:
        with stage("importing"), blaming(file) if file else nullcontext():
            mod = loading.to_module(model, sizes)
        entry_name(mod)
        return mod

    with BUILDING, collector_paused():
        mod = rewritten(read, imported, sizes or {}, target, options)
        with stage("lowering"), target:
            return Sequential(compiling_stages(target, options))(mod)
