"""Finding a parameter by the name that it has in the user's own model."""

import re
from collections.abc import Collection


def parameter_named(name: str, parameters: Collection[str]) -> str | None:
    """The parameter called `name`, or what an importer makes of it: `past.0` as `past_0`."""
    return next((each for each in (name, _identifier(name)) if each in parameters), None)


def parameters_matching(text: str, parameters: Collection[str]) -> list[str]:
    """The parameter of this name, or all that fit it if `*` stands for anything."""
    if "*" not in text or text in parameters:
        return [name] if (name := parameter_named(text, parameters)) else []
    parts = (map(re.escape, each.split("*")) for each in (text, _identifier(text, keep="*")))
    pattern = "|".join(".*".join(each) for each in parts)
    return [name for name in parameters if re.fullmatch(pattern, name, re.DOTALL)]


def _identifier(name: str, keep: str = "") -> str:
    return re.sub(rf"[^\w{keep}]|^(?=\d)", "_", name, flags=re.ASCII)
