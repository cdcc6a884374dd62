"""Reshapes and transposes around a write. ONNX can only index leading axes, so it has many."""

from dataclasses import replace

from regraft.describing.indexed import Indexed, scatter, tensor_of
from regraft.describing.views import ANY_VIEW, VIEW, origin, view_of, viewed, views_behind
from regraft.describing.writes import old_element, writes_into
from regraft.graph.value import Value
from regraft.indexing.access import Access, Result
from regraft.indexing.analysis.composition import Inverse, is_in_order, through
from regraft.indexing.operations import Gather, Scatter
from regraft.matcher import build, capture, op, require, rule
from regraft.ops.emit import emit_plain
from regraft.ops.shaping import reshaped
from regraft.rewrites.rules.common import no_slower

Axes = tuple[int, ...]


@rule(op.permute_dims(op.permute_dims(capture("x"), axes=capture("inner")), axes=capture("outer")))
def merge_permutes(x: Value, inner: Axes | None, outer: Axes | None) -> Value:
    """permute(permute(x, p), q) -> one permute, or none"""
    require(inner is not None and outer is not None, "the rank is not known")
    axes = [(inner or ())[axis] for axis in outer or ()]
    return x if axes == sorted(axes) else build.permute_dims(x, axes)


@rule(VIEW.where(lambda view: isinstance(origin(view), Indexed), "viewing a gather or scatter"))
def cancel_views(root: Value) -> Value | None:
    """views that undo each other, over a gather or scatter -> a reshape, or nothing"""
    shortest = None
    for depth, view in enumerate(views_behind(root)):
        if is_in_order(view) and (depth > 0 or view.source.tensor.shape == root.shape):
            shortest = tensor_of(view.source)
    return None if shortest is None else reshaped(shortest, root.shape)


@rule(scatter("write", ANY_VIEW.named("base"), ...))
def hoist_view(root: Value, write: Scatter, base: Value) -> Value | None:
    """write(permute(x)) -> permute(write(x)), if the result is rearranged again

    The two views then meet and cancel, and the write lands in x itself. If there is no second
    view, the first is a buffer that the write can use, and moving it would add a copy.
    """
    view = view_of(base)
    if not write.copies_base or view is None:
        return None
    if not _is_rearrangement(view) or not _is_rearranged_later(root, is_in_order(view)):
        return None
    target = through(old_element(write), view)
    x = tensor_of(target)
    target = replace(target, tensor=Result(x.shape, x.dtype))
    written = no_slower(replace(write, shape=x.shape, base=x, target=target), write)
    return emit_plain(replace(view, body=Access(written, view.source.offset)))


def _is_rearrangement(view: Gather) -> bool:
    return Inverse.of(view.source, view.loops) is not None


def _is_rearranged_later(written: Value, counts_reshapes: bool) -> bool:
    reached = [written]
    for value in reached:
        reached += writes_into(value)
        for user in value.users:
            if viewed(user) is value and (view := view_of(user)) and _is_rearrangement(view):
                if counts_reshapes or not is_in_order(view):
                    return True
                reached.append(user)
    return False


RULES = (merge_permutes, cancel_views, hoist_view)
