"""The `npusim` command. Each subcommand is a module here with `add_arguments(parser)` and `execute(args) -> int`."""

from npusim.cli.dispatch import main

__all__ = ["main"]
