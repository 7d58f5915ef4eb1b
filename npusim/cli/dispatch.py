"""Chooses the subcommand, and turns whatever happens in it into a message and an exit status."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import NoReturn

from npusim import __version__
from npusim.cli.output import JsonReply, as_error, failure_json, prints_to_stderr
from npusim.errors import InputError, error, suggest

COMMANDS = {
    "run": "Simulate a run file, check it and print a summary",
    "explain": "Say where the cycles go, and what would help",
    "compare": "Say why two runs take different times",
    "dump": "Print a run as a stream file, one instruction to a line",
    "tune": "Search the parameters that a run file leaves unset",
    "sweep": "Run a grid over the keys of kernels, models and hardware",
    "model": "Time a whole language model, or run its checkpoint",
    "triton": "Run a script, and simulate each Triton kernel that it launches",
    "mirror": "Run the simulator and the Triton mirror side by side",
    "validate": "Compare the presets with measured chips",
    "calibrate": "Fit a hardware file to measurements",
    "list": "Show presets, kernels and examples, or the keys that files take",
    "copy": "Copy an example or a preset out to edit",
    "schema": "Print the JSON Schema of run files or hardware files",
}
INTERRUPTED, BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


class _CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise error("input", f"{message}\nSee '{self.prog} --help'.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        # A run makes many objects and frees few, so frequent collections would cost a tenth of its time.
        gc.set_threshold(700_000, 20, 20)
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # or it searches every installed package for some
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = _answer(words)
        sys.stdout.flush()
    except OSError as failure:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains when it exits
        if isinstance(failure, BrokenPipeError):
            return BROKEN_PIPE
        print(as_error(failure), file=sys.stderr)
        return InputError.exit_status
    return status


def _answer(words: list[str]) -> int:
    # Known before parsing, since a usage error must be answered in JSON too.
    wants_json = "--json" in words and not {"-h", "--help"} & set(words)
    reply = JsonReply()
    try:
        args = _parse(words)
        if args is None:
            return 0
        args.reply = reply
        with prints_to_stderr() if wants_json else nullcontext():
            status = int(args.execute(args))
    except BrokenPipeError:
        raise
    except (Exception, KeyboardInterrupt, SystemExit) as cause:
        failure = as_error(cause)
        status = INTERRUPTED if isinstance(cause, KeyboardInterrupt) else failure.exit_status
        reply(failure_json(failure, of_run=words[:1] == ["run"]))
        if not wants_json:
            print(failure, file=sys.stderr)
    if wants_json:
        print(reply.text)
    return status


# CPython keeps frames in chunks of 16 KB, and maps and unmaps one for each call that crosses the end of the last. Deep
# imports do that thousands of times, a tenth of a small run. A frame this large starts a chunk with room for the rest.
_answer.__code__ = _answer.__code__.replace(co_stacksize=1 << 14)


def _parse(words: list[str]) -> argparse.Namespace | None:
    """The arguments of the one subcommand that is named, or None when help or the version was all that was asked."""
    try:
        if not words or words[0].startswith("-"):
            overview = _overview()
            overview.parse_args(words or ["--help"])
            overview.error("the command comes first")
        name = words[0]
        if name not in COMMANDS:
            hint = f"To simulate it: npusim run {name}" if os.path.isfile(name) else suggest(name, COMMANDS)
            raise error("input", f"unknown command '{name}'. {hint}")
        command = import_module(f"npusim.cli.{name}")
        parser = _CommandParser(prog=f"npusim {name}", description=f"{COMMANDS[name]}.", allow_abbrev=False)
        command.add_arguments(parser)
        args, unknown = parser.parse_known_args(words[1:], argparse.Namespace(execute=command.execute))
    except SystemExit:
        return None
    if unknown:
        option = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
        if option:
            options = [flag for action in parser._actions for flag in action.option_strings]
            is_key = option in ("--hardware", "--cores", "--l2", "--seed") and "--set" in options
            hint = f"Write it as --set {option[2:]}=VALUE" if is_key else suggest(option, options)
            parser.error(f"unknown option '{option}'. {hint}")
        parser.error(f"unexpected argument '{unknown[0]}'. Put quotes round a value that holds spaces")
    return args


def _overview() -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    parser = _CommandParser(
        prog="npusim",
        usage="npusim COMMAND [options]",
        description=f"A cycle-approximate simulator of a Da Vinci-like NPU.\n\ncommands:\n{commands}",
        epilog="Start with 'npusim list'. 'npusim COMMAND --help' shows a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"npusim {__version__}")
    parser.add_argument("command", nargs="*", help=argparse.SUPPRESS)
    return parser
