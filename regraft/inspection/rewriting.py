"""One run of the pipeline over a module, stopped where it can be reported on and saved."""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm.ir.transform import Sequential
from tvm.target import Target

from regraft.rewrites import Rewrite, Simplify
from regraft.rewrites.journal import Journal, recording
from regraft.rewrites.options import Options
from regraft.rewrites.pipeline import compiling_stages, repairs, rewriting_stages
from regraft.runtime.compiled import Compiled, loaded_module


@dataclass(frozen=True)
class Rewriting:
    target: Target
    options: Options
    before: tvm.IRModule
    lowered: tvm.IRModule
    """The module before `UseInPlace`. The journal's variables are bound here."""
    after: tvm.IRModule
    journal: Journal
    own_rules: Sequence[str] = ()
    """The names of the user's rules, with any that ran before the import."""

    def for_stock_tvm(self) -> tvm.IRModule:
        """The module to save, with the repairs that later stages make to TVM's own operators."""
        if self.target is None:
            return self.after
        return Sequential(repairs())(self.after)

    def finished(self) -> tvm.IRModule:
        """Runs the remaining stages."""
        with self.target:
            return Sequential(compiling_stages(self.target, self.options))(self.after)

    def compiled(self) -> Compiled:
        """The code, ready for a `Model`."""
        return loaded_module(self.finished(), self.target)


def rewrite(mod: tvm.IRModule, target: Target | None, options: Options) -> Rewriting:
    """Runs the rewriting stages, and keeps their journal. No target means plain Relax."""
    if target is None:
        simplify = Simplify(assume_finite=options.assume_finite, skip=options.skip)
        stages = [Rewrite(options.rules), simplify, Sequential([]), Sequential([])]
    else:
        stages = rewriting_stages(target, options)
    with recording() as journal:
        lowered = Sequential(stages[:-2])(mod)
        return Rewriting(target, options, mod, lowered, Sequential(stages[-2:])(lowered), journal)
