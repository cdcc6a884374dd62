"""The built-in rules, one file for each family, and the order in which they run."""

from collections.abc import Collection
from dataclasses import dataclass

from regraft.graph.operators import unknown_name
from regraft.matcher import Rule
from regraft.rewrites.rules import (
    concats,
    empties,
    exporters,
    indices,
    lifting,
    masks,
    operands,
    ordering,
    selects,
    updates,
    views,
)
from regraft.rewrites.rules.fusing import (
    convolutions,
    dense,
    functions,
    fusion,
    layouts,
    one_hot,
    reductions,
    segments,
    sparsity,
)


@dataclass(frozen=True)
class Stage:
    purpose: str
    rules: tuple[Rule, ...]


SPELLINGS = Stage(
    "Spellings that have to be seen before their parts are lifted",
    (
        empties.drop_empty_work,
        *exporters.RULES,
        *masks.RULES,
        lifting.take_with_nan,
        lifting.scatter_mean,
    ),
)
LIFTS = Stage("Lifting the indexed operators", lifting.RULES)
STRUCTURE = Stage(
    "Finding what is indexed, and by what",
    (*indices.RULES, *views.RULES, *updates.RULES, *concats.RULES, *selects.RULES),
)
OPERANDS = Stage(
    "Absorbing the operands. This hides views that the rules above look for, so it comes later",
    (*operands.RULES, indices.wrap_once),
)
PARTITIONS = Stage("Selecting by a mask on a GPU", (ordering.partition_by_scan,))
SORTED_VALUES = Stage(
    "Lifting the sorts that give values. `Simplify` stops before this",
    (ordering.sort_by_positions, ordering.lift_topk, ordering.lift_median),
)
PREFIXES = Stage("Sorting no more than is used", (ordering.sort_only_prefix,))
SORTS = Stage("Lifting the other sorts", (ordering.lift_argsort, ordering.write_by_permutation))
FUSION = Stage(
    "Fusing gathers and scatters with what is around them",
    (fusion.fuse_into_users, fusion.fuse_operand),
)
PADDING = Stage(
    "Preparing dense work. This and what follows is for a CPU, unless `dense=False`",
    (
        *functions.RULES,
        dense.join_in_groups,
        convolutions.pad_apart,
        convolutions.convolve_by_phase,
        convolutions.scatter_transposed,
    ),
)
VIEWS = Stage("Reading through views", (dense.fold_constants, fusion.fuse_view))
DENSE = Stage("Fusing dense work", (dense.compute_once, fusion.fuse_dense))
GROUPS = Stage(
    "Grouping indices, and skipping those that are missing",
    (segments.group_scatter, segments.read_at_row, sparsity.skip_missing_rows),
)
IN_ORDER = Stage("Keeping sums in order on a GPU, if `deterministic`", (segments.group_for_order,))
SCANS = Stage("Lifting scans, on a GPU", (dense.lift_scan,))
SIBLINGS = Stage("Sharing a fold among results", (dense.store_together,))
REST = Stage("Making kernels of what is left", (dense.lift_dense,))
FILLS = Stage("Clearing what is mostly zero", (one_hot.fill_then_write,))
SHARING = Stage(
    "Sharing out reductions", (reductions.store_shared_reduction, reductions.split_reduction)
)
LAYOUT = Stage(
    "Choosing layouts",
    (dense.store_as_computed, segments.order_indices, layouts.sample_channels_last),
)
STAGES = (
    SPELLINGS,
    LIFTS,
    STRUCTURE,
    OPERANDS,
    PARTITIONS,
    SORTED_VALUES,
    PREFIXES,
    SORTS,
    FUSION,
    PADDING,
    VIEWS,
    DENSE,
    GROUPS,
    IN_ORDER,
    REST,
    FILLS,
    SHARING,
    LAYOUT,
    SIBLINGS,
    SCANS,
)

# A slice of the sorted values has to become part of their gather before its length can be seen.
_SLICES = Stage("", (*SORTED_VALUES.rules, operands.absorb_result_view))
WITH_SORTS = (_SLICES, Stage("", (*PREFIXES.rules, views.cancel_views)), SORTS)
WITH_INDEXED_WORK = (FUSION,)
# `compute_once` can make a view of an index tensor.
_TOGETHER = Stage("", (*FUSION.rules, *DENSE.rules, indices.absorb_index_view))
WITHOUT_ATOMICS = (IN_ORDER, FUSION)
WITH_DENSE_WORK = (
    PADDING,
    VIEWS,
    _TOGETHER,
    GROUPS,
    _TOGETHER,
    GROUPS,
    REST,
    FILLS,
    SHARING,
    LAYOUT,
    SHARING,  # In another order of loops, other rows may share a reduction.
    SIBLINGS,
)
"""The order in which fusion runs."""

RULES = {rule.name: rule for stage in STAGES for rule in stage.rules}

NEED_FINITE_VALUES = frozenset([selects.blend_one_hot.name])
NEED_A_KERNEL = frozenset(
    rule.name for rule in (concats.copy_shifted_parts, concats.split_rotation)
)
"""Plain Relax could only say these by indexing each row, which is slower than what they replace."""


SKIP_MASKED_KEYS = "skip_masked_keys"
"""It changes sizes, which a rule cannot do, but is switched on and off like one."""
NAMES = (*RULES, SKIP_MASKED_KEYS)


def checked_names(names: Collection[str]) -> list[str]:
    """`names` as a list. Raises a `ValueError` if one is not the name of a built-in rule."""
    for name in names:
        if name not in NAMES:
            raise ValueError(unknown_name("rule", name, NAMES))
    return list(names)
