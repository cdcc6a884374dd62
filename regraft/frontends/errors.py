"""The one exception that reading, importing and writing a model raise."""

import contextlib
import re
import textwrap
from collections.abc import Iterator

# TVM prints an operator with all its fields, which would push the reason out of the message.
_OPERATOR = re.compile(r'ir\.Op\(.*?name="([\w.]+)".*?support_level=\d+\)')


class ModelError(ValueError):
    """A model cannot be read, imported or written. The message is one line, and says why."""

    culprit: object = None
    """The node of the source graph that could not be imported, if one is to blame."""


def needs_code(reason: str) -> ModelError:
    """The refusal of a file that can only be read by running code from it."""
    return ModelError(
        f"{reason}, so loading it can run any code; "
        "if you trust the file, pass --allow-code (allow_code=True)"
    )


@contextlib.contextmanager
def blaming(subject: object, culprit: object = None) -> Iterator[None]:
    """Turn a failure into a ModelError about `subject`: a file, a node, a step.

    The libraries underneath raise every class there is on bad input, so none is singled out.
    """
    try:
        yield
    except Exception as error:
        failure = ModelError(" ".join(f"{subject}: {_cause(error)}".splitlines()))
        failure.culprit = culprit
        raise failure from error


def _cause(error: Exception) -> str:
    if isinstance(error, ModelError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, KeyError):
        return f"{error} is missing"
    text = _OPERATOR.sub(r"\1", str(error)[:4000])
    return textwrap.shorten(text, 300, placeholder=" ...") or type(error).__name__
