"""A module's entry points, and which of their parameters may be overwritten."""

import warnings
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import tvm
from tvm import relax

from regraft.tvm_helpers.caches import APPEND
from regraft.tvm_helpers.names import parameters_matching

Donation: TypeAlias = str | int | Iterable[str | int]

DONATED = "regraft.donate"
"""A function attribute: the names of parameters that are donated without being asked."""

UPDATES = "regraft.updates"
"""A function attribute: the position among the results of each such parameter's new value."""


class UnusedDonationWarning(UserWarning):
    """A donated parameter is not written in place."""


def as_list(donate: Donation) -> list[str | int]:
    listed = [donate] if isinstance(donate, str | int) else list(donate)
    for each in listed:
        if isinstance(each, bool) or not isinstance(each, str | int):
            raise TypeError(f"donate takes names or positions of parameters, not {each!r}")
    return listed


def entry_points(mod: tvm.IRModule) -> dict[str, relax.Function]:
    """The functions that nothing in the module calls. Only their parameters can be donated."""
    functions = {
        str(name.name_hint): function
        for name, function in mod.functions_items()
        if isinstance(function, relax.Function)
    }
    referred = (relax.analysis.all_global_vars(each) for each in functions.values())
    called = {str(name.name_hint) for names in referred for name in names} - {APPEND}
    return {name: function for name, function in functions.items() if name not in called}


def entry_name(mod: tvm.IRModule) -> str:
    """The function to run: `main`, or else the only entry point."""
    names = list(entry_points(mod))
    if "main" not in names and len(names) != 1:
        needed = "to be run, a module needs a `main` or only one entry point"
        raise ValueError(f"{needed}; it has {', '.join(names) or 'none'}")
    return "main" if "main" in names else names[0]


def requested(
    entries: Mapping[str, relax.Function], donate: Iterable[str | int]
) -> dict[str, set[relax.Var]]:
    """The parameters that `donate` names, for each entry point.

    A name counts in every entry point that has it; a position in `main`, if there is one. In a
    name, `*` stands for anything.
    """
    found: dict[str, set[relax.Var]] = {name: set() for name in entries}
    for wanted in donate:
        matches = [
            (name, parameter)
            for name, function in entries.items()
            if isinstance(wanted, str) or name == "main" or "main" not in entries
            for parameter in _meant_by(wanted, function)
        ]
        if not matches:
            raise ValueError(f"cannot donate {wanted!r}: {_parameters(entries)}")
        for name, parameter in matches:
            found[name].add(parameter)
    return found


def _meant_by(wanted: str | int, function: relax.Function) -> list[relax.Var]:
    names = [str(parameter.name) for parameter in function.params]
    keys = {*parameters_matching(wanted, names)} if isinstance(wanted, str) else {wanted}
    return [parameter for at, parameter in enumerate(function.params) if keys & {at, names[at]}]


def declared(function: relax.Function) -> set[relax.Var]:
    """The parameters that `function` lists under `DONATED`."""
    names = {str(name) for name in (function.attrs or {}).get(DONATED, None) or ()}
    return {parameter for parameter in function.params if str(parameter.name) in names}


def declaring(function: relax.Function, parameters: set[relax.Var]) -> relax.Function:
    """`function`, with `parameters` among those that are donated without being asked."""
    if parameters <= (earlier := declared(function)):
        return function
    names = [str(each.name) for each in function.params if each in earlier | parameters]
    return function.with_attr(DONATED, names)


def updates(function: relax.Function) -> dict[str, int]:
    return {str(name): int(at) for name, at in (function.attrs or {}).get(UPDATES, {}).items()}


def warn_of_unused(function: str, parameters: Iterable[relax.Var]) -> None:
    if names := sorted(str(parameter.name) for parameter in parameters):
        warnings.warn(
            f"`{function}` writes nothing in place into the donated {', '.join(names)}; "
            "`regraft explain` says why",
            UnusedDonationWarning,
            stacklevel=2,
        )


def _parameters(entries: Mapping[str, relax.Function]) -> str:
    described = [
        f"the parameters of `{name}` are {', '.join(str(p.name) for p in each.params) or 'none'}"
        for name, each in entries.items()
    ]
    return "; ".join(described) or "no function is called only from outside the module"
