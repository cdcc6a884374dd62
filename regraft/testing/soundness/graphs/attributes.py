"""Drawing an attribute, or a shape, that a pattern for it matches."""

from collections.abc import Callable, Sequence
from typing import Any

from regraft.matcher.engine.attributes import Array, AttributePattern, Equal, OneOf
from regraft.matcher.engine.captures import Capture
from regraft.matcher.engine.sequences import Rest
from regraft.matcher.engine.sizes import Size
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import Draws

Draw = Callable[[], Any]


def fitted(
    pattern: AttributePattern | None, draw: Draw, draws: Draws, names: dict[str, Any]
) -> Any:
    """What `pattern` states, with the rest from `draw`. What it captures is added to `names`.

    A test cannot be solved for, so it is left to the matcher.
    """
    match pattern:
        case Equal(wanted):
            return wanted
        case OneOf(choices):
            return fitted(choices[draws.pick("one of", range(len(choices)))], draw, draws, names)
        case Capture(name, inner):
            if name not in names:
                names[name] = fitted(inner, draw, draws, names)
            return names[name]
        case Array(items):
            drawn = draw()
            listed = drawn if isinstance(drawn, tuple) else () if drawn is None else (drawn,)
            return _array(items, listed, draws, names)
        case Size():
            return _size(pattern, draw(), draws, names)
    return draw()


def _array(
    items: Sequence[AttributePattern | Rest],
    drawn: Sequence[Any],
    draws: Draws,
    names: dict[str, Any],
) -> tuple[Any, ...]:
    """The items take the elements that were drawn, aligned at the end as shapes broadcast."""
    rests = [item for item in items if isinstance(item, Rest)]
    free = [each for each in rests if each.name not in names]
    known = sum(len(names[each.name]) for each in rests if each.name in names)
    stated = len(items) - len(rests) + known
    spare = max(len(drawn) - stated, 0) if free else 0
    supply = [*draws.sizes(max(stated - len(drawn), 0)), *drawn][-(stated + spare) :]
    result: list[Any] = []

    def element(pattern: AttributePattern | None) -> None:
        at = len(result)
        result.append(fitted(pattern, lambda: supply[at], draws.within(at), names))

    for item in items:
        if not isinstance(item, Rest):
            element(item)
        elif item.name in names:
            result += names[item.name]
        else:
            start = len(result)
            count = spare if item is free[-1] else draws.pick(f"rest {start}", range(spare + 1))
            spare -= count
            for _ in range(count):
                element(item.each)
            names |= {item.name: tuple(result[start:])} if item.name else {}
    return tuple(result)


def _size(pattern: Size, drawn: Any, draws: Draws, names: dict[str, Any]) -> Any:
    """The value of a formula, which is the size that was drawn if one name can be chosen so."""
    unknown = sorted(pattern.names() - names.keys())
    names |= {name: draws.size(name) for name in unknown}
    try:
        for size in range(drawn + 1) if unknown and isinstance(drawn, int) else ():
            if pattern.formula.evaluate(names | {unknown[0]: size}) == drawn:
                names[unknown[0]] = size
                break
        return pattern.formula.evaluate(names)
    except ZeroDivisionError:
        raise Invalid(f"{pattern} divides by zero") from None
