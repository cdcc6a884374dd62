"""Patterns for attributes and shapes: what may stand inside `has_attr` and `has_shape`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from regraft.graph.attributes import Axis, Meaning, meaning_of
from regraft.graph.conditions import Inexpressible, for_user, proved
from regraft.graph.operators import unknown_name
from regraft.graph.sizes import SizeContext
from regraft.graph.value import Value, plain
from regraft.matcher.engine.sequences import Rest, match_in_any_order, match_in_order
from regraft.matcher.engine.state import State, States, show


@dataclass(frozen=True)
class Reading:
    """An attribute of one call, or one element of it, as written and by its meaning."""

    written: Any
    meaning: Meaning
    place: int | None = None
    """Which element this is, if it is not the whole attribute."""

    def normal(self, spelling: Any) -> Any:
        if self.place is None:
            return self.meaning.whole(spelling)
        return self.meaning.element(spelling, self.place)

    @property
    def value(self) -> Any:
        return self.normal(self.written)

    @property
    def elements(self) -> tuple[Any, ...] | None:
        """What an array holds. One axis counts as an array of one; any other number does not."""
        value = self.value
        if isinstance(value, tuple):
            return value
        return (value,) if value is not None and isinstance(self.meaning, Axis) else None

    def agrees_with(self, earlier: Any) -> bool:
        """Whether this is what a name captured before. One axis agrees with an array of it."""
        if isinstance(self.meaning, Axis):
            listed = earlier if earlier is None or isinstance(earlier, tuple) else (earlier,)
            return bool(self.elements == listed)
        return _are_equal(self.value, earlier)


def _are_equal(one: Any, other: Any) -> bool:
    """Compares attributes. A float also equals its rounding to float32, which ONNX stores."""
    if isinstance(one, np.generic) or isinstance(other, np.generic):
        one, other = plain((one, other), SizeContext())
    if one == other:
        return True
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if not isinstance(one, float) or not isinstance(other, float):
        return False
    limits = np.finfo("float32")
    is_in_range = all(float(limits.tiny) <= abs(each) <= float(limits.max) for each in (one, other))
    return is_in_range and (float(np.float32(one)) == other or float(np.float32(other)) == one)


class AttributeLike(ABC):
    """Something that a user may put in the place of an attribute."""

    @abstractmethod
    def for_attributes(self) -> "AttributePattern": ...


class AttributePattern(AttributeLike):
    def for_attributes(self) -> "AttributePattern":
        return self

    @abstractmethod
    def match_attribute(self, reading: Reading, state: State) -> States: ...

    def names(self) -> set[str]:
        return set()

    def options(self, reading: Reading) -> list[str]:
        """What would have matched, for a message."""
        return [str(self)]


def read_attribute(name: str, value: Value) -> Reading | None:
    meaning = meaning_of(value, name)
    return Reading(value.attrs.get(name), meaning) if meaning.is_known else None


def match_reading(
    wanted: AttributePattern, subject: str, reading: Reading | None, value: Value, state: State
) -> States:
    """Match one property of `value`, and record a miss if it has no way to."""
    is_matched = False
    for after in wanted.match_attribute(reading, state) if reading else ():
        is_matched = True
        yield after.advanced()
    if is_matched or not state.recorder:
        return
    found = "not known" if reading is None else reading.value
    earlier = [
        f"{name} is {show(state.bound[name])}"
        for name in sorted(wanted.names())
        if name in state.bound
    ]
    for option in wanted.options(reading) if reading else [str(wanted)]:
        option += f", where {' and '.join(earlier)}" if earlier else ""
        state.miss(value, subject, found, option)


def pattern_for(subject: str, spec: Any) -> AttributePattern:
    """The pattern for one attribute or property. A dtype in it has to exist."""
    pattern = as_attribute_pattern(spec)
    return _with_known_dtypes(pattern) if subject in ("dtype", "out_dtype") else pattern


def _with_known_dtypes(pattern: AttributePattern) -> AttributePattern:
    match pattern:
        case OneOf(choices):
            return OneOf(tuple(map(_with_known_dtypes, choices)))
        case Equal(str(name)):
            return Equal(_known_dtype(name))
    return pattern


def _known_dtype(name: str) -> str:
    try:
        return str(tvm.DataType(name))
    except ValueError:
        common = [f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (16, 32, 64)]
        raise ValueError(unknown_name("dtype", name, common)) from None


def as_attribute_pattern(spec: Any) -> AttributePattern:
    if isinstance(spec, AttributeLike):
        return spec.for_attributes()
    if spec is Ellipsis or isinstance(spec, Rest):
        spec = (spec,)
    if isinstance(spec, list | tuple) and any(map(is_pattern, spec)):
        return Array(tuple(map(_as_element, spec)))
    return satisfies(spec) if _is_function(spec) else Equal(plain(spec, SizeContext()))


def is_pattern(item: Any) -> bool:
    return item is Ellipsis or isinstance(item, AttributeLike | Rest) or _is_function(item)


def _is_function(item: Any) -> bool:
    """Whether `item` is a test. TVM's expressions and NumPy's types are callable values."""
    return callable(item) and not hasattr(item, "same_as") and not isinstance(item, type)


def _as_element(spec: Any) -> AttributePattern | Rest:
    if isinstance(spec, Rest):
        each = None if spec.each is None else as_attribute_pattern(spec.each)
        return Rest(spec.name, each, _values_of)
    return Rest() if spec is Ellipsis else as_attribute_pattern(spec)


def _values_of(readings: Sequence[Reading]) -> tuple[Any, ...]:
    return tuple(reading.written for reading in readings)


def names_in(patterns: Iterable[Any]) -> set[str]:
    """The names that some patterns, among which may be rests, can capture."""
    names: set[str] = set()
    for pattern in patterns:
        if isinstance(pattern, Rest):
            names |= {pattern.name} if pattern.name else set()
            pattern = pattern.each
        names |= set() if pattern is None else pattern.names()
    return names


@dataclass(frozen=True)
class Equal(AttributePattern):
    wanted: Any

    def match_attribute(self, reading: Reading, state: State) -> States:
        if _are_equal(reading.normal(self.wanted), reading.value):
            yield state

    def options(self, reading: Reading) -> list[str]:
        return [show(reading.normal(self.wanted))]

    def __str__(self) -> str:
        return show(self.wanted)


@dataclass(frozen=True)
class Array(AttributePattern):
    items: tuple[AttributePattern | Rest, ...]

    def match_attribute(self, reading: Reading, state: State) -> States:
        def match_one(pattern: AttributePattern, element: Reading, state: State) -> States:
            return pattern.match_attribute(element, state)

        if (elements := reading.elements) is not None:
            match = match_in_any_order if reading.meaning.is_set else match_in_order
            readings = [Reading(each, reading.meaning, at) for at, each in enumerate(elements)]
            yield from match(self.items, readings, state, match_one)

    def names(self) -> set[str]:
        return names_in(self.items)

    def __str__(self) -> str:
        return show(self.items)


@dataclass(frozen=True)
class OneOf(AttributePattern):
    choices: tuple[AttributePattern, ...]

    def match_attribute(self, reading: Reading, state: State) -> States:
        for choice in self.choices:
            yield from choice.match_attribute(reading, state)

    def names(self) -> set[str]:
        return names_in(self.choices)

    def options(self, reading: Reading) -> list[str]:
        return [option for choice in self.choices for option in choice.options(reading)]

    def __str__(self) -> str:
        return f"one of {', '.join(map(str, self.choices))}"


def one_of(*choices: Any) -> AttributePattern:
    """Any of these values or attribute patterns."""
    return OneOf(tuple(map(as_attribute_pattern, choices)))


@dataclass(frozen=True)
class AttributeTest(AttributePattern):
    holds: Callable[[Reading], object]
    label: str

    def match_attribute(self, reading: Reading, state: State) -> States:
        if self.holds(reading):
            yield state

    def __str__(self) -> str:
        return self.label


def satisfies(test: Callable[[Any], object], label: str | None = None) -> AttributePattern:
    """A value, in its normal spelling, that passes `test`. A bare function means the same."""
    name = getattr(test, "__name__", "a test")

    def holds(reading: Reading) -> object:
        try:
            return proved(test, lambda: test(for_user(reading.value)))
        except Inexpressible:
            return False

    return AttributeTest(holds, label or f"a value that satisfies {name}")
