"""Train a model for text classification, multi-label classification, regression, tagging or masked LM."""

import argparse
import json

from wiener_bert_cli.training_flags import (
    ATTENTIONS,
    add_training_arguments,
    get_training_source,
    parse_training_arguments,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", required=True, metavar="DIR", help="the directory for the model and its metrics")
    add("--resume", action="store_true", help="continue the unfinished run in DIR, if there is one")
    add("--overwrite", action="store_true", help="replace the model in DIR once training has succeeded")
    add("--attention", choices=ATTENTIONS, default="wiener", help="dot and none are baselines (default: wiener)")
    add_training_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    from accelerate import PartialState

    from wiener_bert.text.training import train_model

    args, options = parse_training_arguments(args, add_arguments)
    if options.trainer.get("push_to_hub") and args.attention == "dot":
        raise ValueError("--push_to_hub uploads Wiener models. Upload a dot-product one with `hf upload`.")
    source = get_training_source(args)
    report = train_model(source, args.output, options, args.attention, resume=args.resume, overwrite=args.overwrite)
    # Exiting with a live process group may abort, and the launcher would then kill the saving process.
    PartialState().destroy_process_group()
    if report:
        print(json.dumps(report, indent=2))
