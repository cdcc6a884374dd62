"""Random descriptions with odd sizes, bad indices and random thresholds, between guard pages."""

from dataclasses import replace

import pytest

from regraft.indexing.access import Access, Coordinate, Load, Outside
from regraft.indexing.scalars import apply
from regraft.indexing.tensors.keys import select
from regraft.kernels.cpu.machine import Machine
from tests.kernels.cases import DTYPES, REDUCTIONS, Inputs, filled
from tests.kernels.cpu.harness import compiled

QUICK, ALL = 25, 1000


class Dice(Inputs):
    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def actual(self, size) -> int:
        return self._shape([size])[0]

    def length(self, *options: int):
        length = 0 if self.chance(0.02) else self.pick(*options)
        return self.size(length) if self.chance(0.2) else length


def random_key(new: Dice, shape):
    points = [new.length(1, 2, 9, 33) for _ in range(new.pick(0, 1, 1, 1, 2))]
    excess = new.pick(0, 0, 0, 0, 2)
    index_type = new.pick("int64", "int32")
    key = []
    for axis, size in enumerate(shape):
        if new.chance(0.2 if axis == len(shape) - 1 else 0.55):
            below = max(new.actual(size) + excess, 1)
            key.append(new.indices(*points, below=below, dtype=index_type))
        else:
            whole = slice(None)
            key.append(
                new.pick(*[whole] * 4, slice(1, -1), slice(None, None, -1), slice(1, None, 2))
            )
    return key


def random_source(new: Dice, loops, dtype) -> Access:
    """Values in order, transposed, broadcast, or themselves gathered."""
    order = list(loops)
    if new.chance(0.35):
        new.random.shuffle(order)
    positions = [loop for loop in order if not new.chance(0.1)]
    shape = [loop.extent for loop in positions]
    if positions and new.chance(0.25):
        row = Load(new.indices(shape[0], below=new.pick(7, 7, 8)), positions[0])
        positions[0], shape[0] = Coordinate(row, 7, outside=new.pick(*Outside)), 7
    return Access.at(new.values(*shape, dtype=dtype, special=True), positions)


def random_operation(new: Dice):
    shape = [new.length(1, 3, 8, 13) for _ in range(new.pick(0, 1, 1, 2))]
    dtype = new.pick("float32", new.pick(*DTYPES))
    data = new.values(*shape, new.length(1, 3, 16, 37, 64, 150, 700), dtype=dtype, special=True)
    selection = select(data, random_key(new, data.shape))
    outside = new.pick(Outside.FAULT, Outside.FAULT, *Outside)
    access = selection.access.substituted(
        lambda atom: replace(atom, outside=outside) if isinstance(atom, Coordinate) else None
    )
    selection = replace(selection, access=access)
    if new.chance(0.25):
        return selection.read()
    reduction = new.pick("update", new.pick(*REDUCTIONS))
    scatter = selection.write_from(random_source(new, selection.loops, dtype), reduction)
    if new.chance(0.15):
        scatter = replace(
            scatter, body=apply("multiply", scatter.body, random_source(new, scatter.loops, dtype))
        )
    return filled(new, scatter) if new.chance(0.3) else scatter


def random_machine(new: Dice) -> Machine:
    return Machine(
        worth_threads=new.pick(0, 0, 0, 2000),
        worth_streaming=new.pick(0, 0, 3000, None),
        long_run=new.pick(8, 200),
        page=new.pick(16, 64, 256),
        look_ahead=new.pick(64, 4096),
        cache=0,
        batch=new.pick(64, 200, 16384),
    )


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(at, marks=pytest.mark.slow) for at in range(QUICK, ALL))]
)
def test_agrees_with_numpy(seed):
    new = Dice(seed)
    case = new.case(random_operation(new))
    in_place = case.can_be_in_place and new.chance(0.35)
    bounds = new.pick("error", "error", "drop")
    compiled(case, random_machine(new), in_place=in_place, bounds=bounds).check()
