"""What the bounds of a fold make of it: a scan, or a loop over segments."""

from dataclasses import dataclass

from regraft.indexing.access import Load, Offsets, extents
from regraft.indexing.caching import cached_on_first
from regraft.indexing.integers.algebra import Loop, atoms, loops_in, product
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.nests import likely_length
from regraft.indexing.operations import Gather, Operation
from regraft.indexing.scalars import Fold, Scalar, accesses_in, at_iteration, folds_in, integer


@dataclass(frozen=True)
class Scan:
    """Folds that run up to and including the counter of `loop`, a loop of the nest.

    Each iteration of `loop` can then go on from the state that the one before it left.
    """

    loop: Loop
    folds: tuple[Fold, ...]

    def items_of(self, fold: Fold) -> list[Scalar]:
        """What `fold` takes in at one iteration of `loop`."""
        return [at_iteration(item, {fold.loop: self.loop}) for item in fold.items]


@cached_on_first
def scan_in(operation: Operation) -> Scan | None:
    if not isinstance(operation, Gather):
        return None
    folds = [x.fields[0] for x in folds_in(operation.body) if isinstance(x, Fold) and x.bounds]
    for loop in operation.loops:
        if along := [x for x in dict.fromkeys(folds) if _is_scan(x, loop, operation)]:
            return Scan(loop, tuple(along))
    return None


def _is_scan(fold: Fold, loop: Loop, operation: Operation) -> bool:
    return (
        fold.bounds == (integer(0), integer(loop + 1))
        and at_most(loop.extent, fold.loop.extent)
        and fold.free_loops <= set(operation.loops)
        and all(loop not in each.free_loops for each in (*fold.initial, *fold.items))
    )


def independent_loops(operation: Operation) -> list[Loop]:
    """The loops of a gather whose iterations need nothing from each other."""
    scan = scan_in(operation)
    return [loop for loop in operation.loops if scan is None or loop != scan.loop]


def segment_loops(root: Scalar) -> list[Fold]:
    """The folds in `root` whose bounds are loaded."""
    return [x for x in folds_in(root) if isinstance(x, Fold) and _segment_count(x)]


def likely_steps(fold: Fold) -> float:
    """How many iterations `fold` takes, for choices that affect only speed.

    Segments share the extent of their loop among them, so it may be less than one.
    """
    return likely_length(fold.loop.extent) / max(_segment_count(fold), 1)


def _segment_count(fold: Fold) -> int:
    reads = [access for bound in fold.bounds for access in accesses_in(bound)]
    offsets = (access.offset for access in reads if isinstance(access.tensor, Offsets))
    loads = [atom for atom in atoms(*offsets) if isinstance(atom, Load)]
    return max((likely_length(product(extents(loops_in(x)))) for x in loads), default=0)
