"""The `wiener-bert` command. It lives outside `wiener_bert` so that `--help` does not import torch."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from wiener_bert_cli.messages import print_diagnostics, translate_parameters

# Each command is a module of this package with a docstring, `add_arguments(parser)` and `run_command(args)`, which may
# return an exit status.
COMMANDS = ("demo", "train", "evaluate", "predict", "compare", "convert", "revert", "export", "detect", "push")
# With Python's default threshold, garbage collection takes a tenth of the time of importing torch and Transformers.
GC_THRESHOLD = 50_000


def build_parser() -> argparse.ArgumentParser:
    """Return the argument parser, with one subparser per command."""
    parser = argparse.ArgumentParser(
        prog="wiener-bert", description="Wiener attention for Transformers models, and anomaly detection."
    )
    parser.add_argument("--version", action="version", version=version("wiener-bert"))
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"wiener_bert_cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show the traceback of an error")
        command.set_defaults(run=module.run_command, command_parser=command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after the program name. The default is `sys.argv[1:]`.

    Returns:
        The exit status.
    """
    if argv is None:  # The command owns the process.
        gc.set_threshold(GC_THRESHOLD)
    parser = build_parser()
    argv = list(sys.argv[1:] if argv is None else argv)
    args, unknown = parser.parse_known_args(argv)
    # A command that declares `argv` accepts undeclared flags, and parses them itself.
    if "argv" in args:
        args.argv = argv[1:]
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        with print_diagnostics(args.command_parser):
            return args.run(args) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The consumer, such as `head`, closed the pipe. Redirect stdout, so that the flush at exit succeeds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if args.traceback:
            raise
        message = error if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: {error}"
        print(
            f"wiener-bert {args.command}: error: {translate_parameters(str(message), args.command_parser)}",
            file=sys.stderr,
        )
        return 1
