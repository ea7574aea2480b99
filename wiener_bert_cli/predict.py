"""Write each input row with the model's prediction and its probability."""

import argparse
from pathlib import Path

from wiener_bert_cli.text_flags import add_inference_arguments, load_inference_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_inference_arguments(parser, labels=False)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help=".csv, .tsv, .jsonl, .parquet or .xlsx (default: stdout)"
    )


def run_command(args: argparse.Namespace) -> None:
    from wiener_bert.tables import STANDARD_INPUT, check_table_output, write_table

    if args.output:
        # The shell may have redirected a file to standard input.
        check_table_output(args.output, source="/dev/stdin" if args.data == STANDARD_INPUT else args.data)
    predictor, frame = load_inference_inputs(args)
    write_table(predictor.predict_table(frame), args.output)
