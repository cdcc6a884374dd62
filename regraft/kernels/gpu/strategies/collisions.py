"""Classifies a scatter's loops by whether they can make it write one element twice."""

from dataclasses import dataclass, replace

from tvm import tirx

from regraft.indexing.access import Access, extents, flatten
from regraft.indexing.analysis.dependence import colliding_loops, index_loops
from regraft.indexing.integers.algebra import Index, Loop, product, stride_of
from regraft.indexing.operations import Scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Expr
from regraft.kernels.gpu.code import GpuCode, count_of
from regraft.kernels.gpu.widths import width


@dataclass(frozen=True)
class Collisions:
    """In `x[b, index[b, i], :] = v`, `b` is a group, `i` a colliding loop, and the last a window.

    A point is one iteration of the groups and the colliding loops. It writes one row, which the
    windows span. Two rows are the same or disjoint, so a decision for a point holds for its row.
    """

    scatter: Scatter
    groups: tuple[Loop, ...]
    """The target's indices depend on them, yet different groups never meet."""
    colliding: tuple[Loop, ...]
    """The loops that may collide. The later iteration comes last."""
    windows: tuple[Loop, ...]

    @staticmethod
    def of(scatter: Scatter) -> "Collisions":
        colliding = colliding_loops(scatter)
        indexed = index_loops(replace(scatter, body=scatter.target))
        others = [loop for loop in scatter.loops if loop not in colliding]
        groups = tuple(loop for loop in others if loop in indexed)
        return Collisions(scatter, groups, colliding, tuple(o for o in others if o not in indexed))

    @property
    def points(self) -> tuple[Loop, ...]:
        return self.groups + self.colliding

    @property
    def point_count(self) -> Index:
        return count_of(self.points)

    @property
    def point(self) -> Index:
        """The number of the current point. Within a group, it grows with time."""
        return flatten(self.points, extents(self.points))

    @property
    def key_type(self) -> str:
        return width(product(self.scatter.shape))

    def key(self, code: GpuCode, scope: Scope) -> Expr:
        """Where the current point's row starts, or -1 if it is not written."""
        target = self.scatter.target
        within_row = sum(loop * stride_of(target.offset, loop) for loop in self.windows)
        start = Access(target.tensor, target.offset - within_row, target.guards)
        scope = code.with_indices(scope, start.indices)
        offset = scope.value(start.offset).astype(self.key_type)
        return tirx.Select(scope.is_valid(start), offset, tirx.IntImm(self.key_type, -1))

    def key_of(self, code: GpuCode, point: Expr) -> Expr:
        return code.keep("key", self.key(code, code.at(code.scope, self.points, point)))
