"""Making a failing program smaller, by editing its text.

Hypothesis shrinks through hundreds of candidates, and each costs a compilation. Edits of whole
lines need a few dozen, and also work on a program that was saved to a file.
"""

import ast
from dataclasses import replace

import numpy as np

from tests.fuzz import oracle
from tests.fuzz.program import Program, Settings, assigned, names_read


def _live(statements, needed):
    kept = []
    for statement in reversed(statements):
        name = assigned(statement)
        if name is None or name in needed:
            if isinstance(statement, ast.If):
                arms = (_live(arm, {name}) for arm in (statement.body, statement.orelse))
                statement = ast.fix_missing_locations(ast.If(statement.test, *arms))
            kept.insert(0, statement)
            needed = needed | names_read(statement)
    return kept


def without_dead_lines(program):
    body = _live(program.body, {"result"})
    parameters = _live(program.parameters, names_read(*body))
    if "n" in names_read(*parameters, *body) and program.parameters[0] not in parameters:
        parameters.insert(0, program.parameters[0])
    donate = [name for name in program.settings.donate if name in map(assigned, parameters)]
    return Program(replace(program.settings, donate=donate), parameters, body)


def _spliced(program, at, statements, parameters=()):
    body = [*program.body[:at], *statements, *program.body[at + 1 :]]
    return Program(program.settings, [*program.parameters, *parameters], body)


def _fewer_outputs(program):
    last = len(program.body) - 1
    names = [name for name in map(assigned, program.body[:-1]) if name]
    returned = sorted(names_read(program.body[-1]))
    groups = [[other for other in returned if other != name] for name in returned]
    for outputs in [*([name] for name in names), *filter(None, groups)]:
        yield _spliced(program, last, ast.parse(f"result = {', '.join(outputs)}").body)


def _as_parameter(name, calls):
    arrays = [call.names[name] for call in calls]
    if not all(isinstance(each, np.ndarray | np.generic) for each in arrays):
        return None
    if len({each.shape for each in arrays}) > 1:
        return None
    head = f"{arrays[0].shape}, {arrays[0].dtype.name!r}"
    if oracle.is_float(arrays[0]):
        return f"{name} = data({head}, seed={name[1:]})"
    return f"{name} = given({head}, {', '.join(str(a.ravel().tolist()) for a in arrays)})"


def _fewer_steps(program):
    calls = oracle.evaluate(program)
    for at, statement in reversed(list(enumerate(program.body[:-1]))):
        name = assigned(statement)
        if name is None:
            yield _spliced(program, at, [])
        elif isinstance(statement, ast.If):
            yield _spliced(program, at, statement.body)
            yield _spliced(program, at, statement.orelse)
        elif line := _as_parameter(name, calls):
            yield _spliced(program, at, [], ast.parse(line).body)


def _plainer_settings(program):
    plain = Settings()
    for name in sorted(vars(plain).keys() - {"path", "sizes"}):
        settings = replace(program.settings, **{name: getattr(plain, name)})
        yield replace(program, settings=settings)


def _weight(program):
    nodes = sum(1 for statement in program.body for _ in ast.walk(statement))
    return nodes, len(str(program.settings))


def shrink(program, still_fails):
    tried = set()
    while True:
        edits = (*_fewer_outputs(program), *_fewer_steps(program), *_plainer_settings(program))
        for candidate in sorted(map(without_dead_lines, edits), key=_weight):
            if _weight(candidate) < _weight(program) and str(candidate) not in tried:
                tried.add(str(candidate))
                if oracle.is_defined(candidate) and still_fails(candidate):
                    program = candidate
                    break
        else:
            return program
