"""The Hypothesis strategy of whole programs."""

import itertools

import hypothesis
from hypothesis import strategies as st

from tests.fuzz import idioms, operands
from tests.fuzz.draft import Code, Draft
from tests.fuzz.oracle import Undefined, is_defined
from tests.fuzz.program import Program, Settings
from tests.fuzz.shrinking import without_dead_lines

SHARES = {"pipeline": 14, "simplify": 10, "saved": 6, "saved_fused": 8, "opencl": 1, "npu": 1}
"""How often each of `paths.PATHS` is taken. "cuda" needs a GPU, and is taken only on request."""

_DTYPES = (*["float32"] * 9, "float64", "float16", "int32", "int64", "int8", "uint8", "bool")
_DEVICE_DTYPES = ("float32", "float32", "int32", "int64")
_SIZES = ([2, 1, 3], [3, 0, 1], [4, 2, 3], [1, 5, 0], [3, 5, 2])
_ATTEMPTS = 12


def _begin(draw, paths):
    path = draw(st.sampled_from([path for path in paths for _ in range(SHARES.get(path, 1))]))
    d = Draft(draw, Settings(path, sizes=draw(st.sampled_from(_SIZES))))
    on_device = d.settings.on_gpu or path == "npu"
    d.settings.drop = path != "simplify" and d.one_in(4)
    d.settings.strays = path != "simplify" and not d.settings.drop and d.one_in(5)
    d.settings.distinct = path != "simplify" and not d.settings.strays and d.one_in(10)
    d.settings.deterministic = d.settings.on_gpu and d.one_in(2)
    d.settings.eager = path != "simplify" and not on_device and d.one_in(5)
    d.settings.grouped = path != "simplify" and not d.settings.on_gpu and d.one_in(2)
    d.settings.finite = d.one_in(16)
    d.settings.dataflow = not d.one_in(6)
    d.settings.cse = path.startswith("saved") and d.one_in(3)
    d.settings.optimise = d.one_in(12)
    d.dtype = d.pick(*(_DEVICE_DTYPES if path in ("opencl", "npu") else _DTYPES))
    d.is_symbolic = d.one_in(4)
    d.calls_functions = d.one_in(8)
    d.flavour = ", special=True" * (not d.settings.finite and d.one_in(2))
    d.flavour += ", inexact=True" * (not on_device and d.one_in(3))
    if d.is_symbolic:
        # TVM learns `n` from the first parameter that has it for a size.
        operands.parameter(d, tuple(d.shuffled([Code("n"), *d.shape(0, 2)])))
    return d


def _step(d, idiom):
    x = operands.base(d)
    result = d.share(idiom(d, x))
    d.results[:] = [each for each in d.results if each is not x or d.one_in(4)]
    d.results.append(result)
    return result


def _interrupt(d):
    """End the dataflow block, perhaps with a call that has side effects."""
    if d.pool and d.one_in(7):
        d.say(d.pick("cut()", "check()", f"note({d.pick(*d.pool)})"))


def _outputs(d):
    outputs = d.shuffled([*d.results, *(d.pick(*d.pool) for _ in range(d.pick(0, 0, 0, 1, 2)))])
    if len(outputs) > 2 and d.one_in(3):
        return (outputs[0], tuple(outputs[1:]))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@st.composite
def programs(draw, paths=tuple(SHARES)):
    try:
        d = _begin(draw, paths)
    except Undefined:
        hypothesis.reject()
    if d.settings.finite:
        d.attempt(_step, idioms.blend_position)
    wanted = d.pick(1, 1, 1, 2, 2, 3) - len(d.results)
    for _ in range(_ATTEMPTS):
        if wanted > 0 and d.attempt(_step, d.pick(*idioms.STEPS)):
            wanted -= 1
            _interrupt(d)
    hypothesis.assume(d.results)
    lines = [str(d.settings), *d.parameters, *d.lines, f"result = {_outputs(d)}"]
    program = without_dead_lines(Program.parse("\n".join(lines)))
    if program.settings.path != "simplify" and not d.one_in(5):
        program.settings.donate = [x for x in program.parameter_names if not d.one_in(4)]
    hypothesis.assume(is_defined(program))
    return program


def for_each_program(visit, count, seed, paths=tuple(SHARES)):
    """Call `visit` with `count` different programs, which depend only on `seed`."""
    seen = set()

    @hypothesis.settings(
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        # After ten examples Hypothesis starts to vary earlier ones, which is a poor use of a
        # compilation.
        max_examples=10,
    )
    @hypothesis.given(programs(paths))
    def explore(program):
        text = str(program)
        if len(seen) < count and text not in seen:
            seen.add(text)
            visit(program)

    for attempt in itertools.count():
        if len(seen) == count:
            return
        hypothesis.seed(f"{seed}/{attempt}")(explore)()
