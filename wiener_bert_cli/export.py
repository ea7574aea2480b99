"""Write a Wiener model for ONNX Runtime, with its tokenizer, and check it against the model."""

import argparse
from pathlib import Path

from wiener_bert_cli.check_flags import add_check_arguments, read_check_texts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Wiener model: a directory or a Hub name")
    add("--output", type=Path, required=True, metavar="DIR")
    add("--overwrite", action="store_true", help="replace an export in DIR")
    add("--int8", action="store_true", help="quantize the linear layers to 8 bits: smaller, faster and less accurate")
    add_check_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    from wiener_bert.commands.export import check_onnx_installed, export_checkpoint

    check_onnx_installed()  # Check the dependencies before reading --texts, which can be slow.
    texts = read_check_texts(args)
    check = export_checkpoint(args.model, args.output, args.int8, texts, args.overwrite)
    print(f"Relative error of the outputs: {check.error:.2g}")
    print(f"Cosine of the outputs: {check.cosine:.4f}")
    if check.same_predictions is not None:
        print(f"Predictions unchanged: {check.same_predictions:.1%}")
