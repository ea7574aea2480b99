"""Convert a pretrained model to Wiener attention, and print how well it agrees with the original."""

import argparse
from pathlib import Path

from wiener_bert_cli.table_flags import add_table_arguments, get_table_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a directory")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace a model in DIR")
    parser.add_argument(
        "--texts", type=Path, metavar="FILE", help="texts to calibrate and distill on: a table, or one per .txt line"
    )
    parser.add_argument("--text-column", metavar="NAME", help="the column of --texts (default: detected)")
    parser.add_argument(
        "--wiener-share",
        type=float,
        metavar="SHARE",
        help="target fraction of attention due to the Wiener terms, such as 0.1 (requires --texts)",
    )
    add_table_arguments(parser, numbers=False)


def run_command(args: argparse.Namespace) -> None:
    from wiener_bert.commands.checkpoints import read_texts
    from wiener_bert.commands.convert import convert_checkpoint

    if args.wiener_share is not None and not args.texts:
        raise ValueError("--wiener-share requires --texts.")
    texts = read_texts(args.texts, args.text_column, get_table_options(args)) if args.texts else None
    agreement = convert_checkpoint(args.model, args.output, texts, args.overwrite, args.wiener_share)
    print(f"Cosine of last hidden states: {agreement.cosine:.4f}")
    if agreement.same_predictions is not None:
        print(f"Predictions unchanged: {agreement.same_predictions:.1%}")
    print(f"Wiener share: {agreement.wiener_share:.4f}")
