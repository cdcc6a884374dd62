"""The cost model groups only large scatters, and random programs are small."""

from contextlib import nullcontext
from unittest import mock

from regraft.rewrites.rules.fusing import segments


def always_grouping(is_on=True):
    """A context in which every scatter that can be grouped is."""
    return mock.patch.object(segments, "saving_by_groups", lambda *_: 1) if is_on else nullcontext()
