"""The `regraft` command. TVM takes seconds to import, so only a running subcommand imports it."""

from regraft.cli.commands import main

__all__ = ["main"]
