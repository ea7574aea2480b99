"""Print a model's scores on labeled texts, with those of a constant baseline."""

import argparse
import json

from wiener_bert_cli.text_flags import add_inference_arguments, load_inference_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_inference_arguments(parser, labels=True)
    parser.add_argument(
        "--metric-module",
        action="append",
        default=[],
        metavar="NAME_OR_PATH",
        help="also report the scores of this module of the evaluate library, whose code is run; repeatable",
    )


def run_command(args: argparse.Namespace) -> None:
    from wiener_bert.text.metric_modules import load_external_metric

    metric_modules = [load_external_metric(name) for name in args.metric_module]
    predictor, frame = load_inference_inputs(args)
    # A module may return NumPy scalars and arrays.
    print(json.dumps(predictor.evaluate_table(frame, metric_modules), indent=2, default=lambda value: value.tolist()))
