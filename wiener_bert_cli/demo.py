"""Train a Wiener BERT on scikit-learn's digits, then find the most anomalous ones. Needs no download."""

import argparse
import itertools
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: demo-output, or demo-output-2 and so on")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier demo in DIR")
    parser.add_argument(
        "--steps", type=int, help="training steps for each model, where fewer are faster and less accurate"
    )


def run_command(args: argparse.Namespace) -> None:
    from wiener_bert.commands.demo import classify_digits, find_anomalous_digits
    from wiener_bert.saving.atomic import LOCK_FILE, list_directory_entries
    from wiener_bert.saving.contents import write_model_directory

    if args.steps is not None and args.steps < 1:
        raise ValueError("--steps must be at least 1.")
    default_paths = (Path("demo-output" + (f"-{number}" if number > 1 else "")) for number in itertools.count(1))
    # A killed demo leaves a directory with a lock file and no results. Reusing that directory cleans it up.
    available_paths = (
        path
        for path in default_paths
        if not path.exists() or ((path / LOCK_FILE).exists() and not list_directory_entries(path))
    )
    output = args.output or next(available_paths)
    with write_model_directory(output, args.overwrite) as staging_directory:
        print("Training a Wiener BERT to classify digits...", file=sys.stderr)
        print(f"Held-out accuracy: {classify_digits(staging_directory, args.steps):.1%}", flush=True)
        print("Training the anomaly detector...", file=sys.stderr)
        for index, label, score in find_anomalous_digits(staging_directory, args.steps):
            print(f"Anomalous digit: image {index}, labelled {label}, score {score:.1f}")
    print(f"Plots: {output / 'attention.png'}, {output / 'oddest_digits.png'}")
