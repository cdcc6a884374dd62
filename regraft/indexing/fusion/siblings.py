"""One nest with several stores, out of nests that run the same fold."""

from regraft.indexing.nests import canonical
from regraft.indexing.operations import Gather, Gathers
from regraft.indexing.scalars import Fold, Reduce, Scalar, folds_in, map_folds


def together(first: Gather, second: Gather) -> Gathers | None:
    """Both in one nest, if they have the same loops and then share a fold."""
    if (first.shape, first.loops) != (second.shape, second.loops):
        return None
    searches = [x for each in (first, second) for x in folds_in(each.body) if isinstance(x, Fold)]

    def reused(fold: Reduce | Fold) -> Scalar:
        return next((x.fields[0] for x in searches if _finds_the_extreme(x, fold)), fold)

    bodies = [map_folds(each.body, reused) for each in (first, second)]
    one, other = ({x.fields[0] if isinstance(x, Fold) else x for x in folds_in(b)} for b in bodies)
    return canonical(Gathers.of(first.shape, first.loops, bodies)) if one & other else None


def _finds_the_extreme(search: Fold, fold: Reduce | Fold) -> bool:
    """Whether `search` looks for the position of the maximum or minimum that `fold` takes."""
    if search.loops != fold.loops:
        return False
    if isinstance(fold, Reduce):
        is_alike = not search.bounds and search.items[0] == fold.body
        return is_alike and search.combiner.name == f"arg{fold.reduction}"
    parts = [(x.initial[:1], x.items[:1], x.bounds) for x in (search, fold)]
    return parts[0] == parts[1] and search.combiner.name == f"arg{fold.combiner.name}"
