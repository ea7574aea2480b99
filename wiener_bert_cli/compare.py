"""Train with Wiener, dot-product and uniform attention under identical conditions, and test for a difference."""

import argparse

from wiener_bert_cli.training_flags import (
    ARM_NAMES,
    add_training_arguments,
    ensure_list,
    get_training_source,
    parse_training_arguments,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", required=True, metavar="DIR", help="the directory for the results and the plot")
    add("--seeds", type=int, default=5, metavar="N", help="runs per arm, with seeds from --seed upward (default: 5)")
    add("--test", action="append", metavar="FILE", help="an additional labeled test set (repeatable)")
    add("--metric", metavar="NAME", help="the metric of the verdict (default: --metric_for_best_model)")
    add("--attention", nargs="+", choices=ARM_NAMES, help="default: all, without matched-dot for --pretrained")
    add(
        "--wiener-share",
        type=float,
        default=0.1,
        metavar="S",
        help="target Wiener share of --pretrained (default: 0.1)",
    )
    add("--resume", action="store_true", help="keep the runs in DIR (the default without --overwrite)")
    add("--overwrite", action="store_true", help="discard the runs in DIR and start again")
    add_training_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    from transformers.utils.logging import disable_progress_bar

    from wiener_bert.text.comparison.runs import ComparisonOptions, run_comparison
    from wiener_bert.text.comparison.verdicts import format_summary

    args, training = parse_training_arguments(args, add_arguments)
    if args.seeds < 1:
        raise ValueError("--seeds must be at least 1.")
    if not 0 < args.wiener_share < 1:
        raise ValueError("--wiener-share must be above 0 and below 1.")
    if training.trainer.get("push_to_hub"):
        raise ValueError("compare saves no trained model, so it does not support --push_to_hub.")
    tests = [get_training_source(args, str(location)) for location in ensure_list(args.test or [])]
    # Omit "matched-dot" for a pretrained model: without normalization and phase shifts, it equals "dot".
    arms = ensure_list(args.attention or [arm for arm in ARM_NAMES if arm != "matched-dot" or not args.pretrained])
    options = ComparisonOptions(args.seeds, arms, tests, args.metric, args.wiener_share)
    disable_progress_bar()  # Saving each checkpoint would display a progress bar.
    source = get_training_source(args)
    results = run_comparison(source, args.output, training, options, resume=args.resume, overwrite=args.overwrite)
    print(format_summary(results))
