"""The flags that select the verification texts of `export` and `revert`."""

import argparse
from pathlib import Path

from wiener_bert_cli.table_flags import add_table_arguments, get_table_options


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --texts and the flags for reading it to `parser`."""
    add = parser.add_argument
    add("--texts", type=Path, metavar="FILE", help="texts for comparing outputs (default: a few built-in sentences)")
    add("--text-column", metavar="NAME", help="the column of --texts (default: detected)")
    add_table_arguments(parser, numbers=False)


def read_check_texts(args: argparse.Namespace) -> list[str] | None:
    """Return the texts in the file `args.texts`, or None if it is not set."""
    from wiener_bert.commands.checkpoints import read_texts

    return read_texts(args.texts, args.text_column, get_table_options(args)) if args.texts else None
