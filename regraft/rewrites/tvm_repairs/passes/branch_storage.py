"""Keeps TVM's memory planner away from the functions that have an `if`."""

import tvm
from tvm import relax

from regraft.tvm_helpers.expressions import bindings_of
from regraft.tvm_helpers.modules import map_functions, module_pass

_PLANNER = "StaticPlanBlockMemory"


def sparing_branches(stage: tvm.transform.Pass) -> tvm.transform.Pass:
    """Makes `stage` skip the functions that have an `if`, if it is TVM's memory planner.

    The planner reuses, after an `if`, storage that only one arm allocates. Taking the other arm
    then crashes.
    """
    if stage.info.name != _PLANNER:
        return stage

    def plan(mod: tvm.IRModule) -> tvm.IRModule:
        def unless_branching(name: str, planned: relax.Function) -> relax.Function:
            return mod[name] if _has_a_branch(planned) else planned

        return map_functions(stage(mod), unless_branching)

    return module_pass(_PLANNER, plan)


def _has_a_branch(function: relax.Function) -> bool:
    return any(isinstance(each.value, relax.If) for each in bindings_of(function.body))
