"""Write a converted model as a stock checkpoint, for servers that run only stock architectures."""

import argparse
from pathlib import Path

from wiener_bert_cli.check_flags import add_check_arguments, read_check_texts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a converted Wiener model: a directory or a Hub name")
    add("--output", type=Path, required=True, metavar="DIR")
    add("--overwrite", action="store_true", help="replace a model in DIR")
    add_check_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    from wiener_bert.commands.revert import revert_checkpoint

    texts = read_check_texts(args)
    print(f"Cosine of the outputs: {revert_checkpoint(args.model, args.output, texts, args.overwrite):.4f}")
