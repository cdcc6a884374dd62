"""A program written against a release keeps working."""

import json
import typing
from pathlib import Path

import pytest

from regraft.rewrites.options import Options
from tests.releases import interface


@pytest.fixture(
    params=sorted(Path(__file__).parent.glob("*/interface.json")), ids=lambda path: path.parent.name
)
def released(request):
    return json.loads(request.param.read_text())


def forwarded(item):
    """The parameters behind `**options: Unpack[...]`, whose defaults are those of `Options`."""
    hint = getattr(item, "__annotations__", {}).get("options")
    names = typing.get_args(hint)[0].__annotations__ if typing.get_origin(hint) else ()
    defaults = interface.parameters(Options)
    return {name: ["KEYWORD_ONLY", defaults[name][1]] for name in names if name in defaults}


def test_names_and_parameters(released):
    exports = dict(interface.exports())
    assert released["names"].keys() <= exports.keys()
    for path, old in released["names"].items():
        if old is None:
            continue
        new = interface.parameters(exports[path])
        new |= forwarded(exports[path]) if new else {}
        assert {name: new.get(name) for name in old} == old, path
        in_order = [name for name, (kind, _) in old.items() if kind.startswith("POSITIONAL")]
        assert list(new)[: len(in_order)] == in_order, path
        added = [new[name] for name in new.keys() - old.keys()]
        assert all(default or kind.startswith("VAR") for kind, default in added), path


def test_flags(released):
    flags = interface.flags()
    for command, old in released["flags"].items():
        assert set(old) <= set(flags[command])


def test_json_keys(released):
    assert set(released["json_keys"]) <= set(interface.json_keys())


def test_rule_names(released):
    """A rule that has gone has its step in the changelog."""
    steps = (interface.ROOT / "CHANGELOG.md").read_text()
    gone = set(released["rules"]) - set(interface.rule_names())
    assert [name for name in gone if name not in steps] == []
