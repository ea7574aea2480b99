"""The flags that `train` and `compare` share, including Trainer's flags and the YAML config file."""

import argparse
import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wiener_bert_cli.text_flags import add_cuda_graphs_argument, add_data_arguments, get_column_options, get_data_source

if TYPE_CHECKING:
    from wiener_bert.text.fitting import TrainingOptions
    from wiener_bert.text.sources import DataSource

TASKS = ("classification", "multi-label", "regression", "tokens", "masked-lm")
ATTENTIONS = ("wiener", "dot", "none")
ARM_NAMES = ("wiener", "matched-dot", "dot", "none")
_REPLACEMENT_FLAGS = {"output_dir": "--output", "resume_from_checkpoint": "--resume", "label_names": "--label-names"}


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `train` and `compare` share to `parser`."""
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE.yaml", help="options, Trainer's included; flags take precedence")
    add("--task", choices=TASKS, help="default: inferred from the labels")
    add("--pretrained", metavar="MODEL", help="the initial checkpoint: a directory or a Hub name")
    add("--tokenizer", metavar="NAME", help="default: that of --pretrained, or of bert-base-uncased")
    add("--model-config", type=_parse_yaml, default={}, metavar="YAML", help="such as '{hidden_size: 128}'")
    add(
        "--validation-fraction",
        type=float,
        default=0.1,
        metavar="F",
        help="fraction of the rows held out if DATA has no validation split (default: 0.1)",
    )
    add(
        "--balance",
        type=float,
        default=0.5,
        metavar="B",
        help="class weighting: 0 weights all rows equally, 1 all classes (default: 0.5)",
    )
    add_cuda_graphs_argument(parser)
    add_data_arguments(parser)
    parser.epilog = (
        "After DATA, every field of transformers.TrainingArguments is a flag too, such as --learning_rate, "
        "--num_train_epochs, --per_device_train_batch_size, --seed and --bf16."
    )
    parser.set_defaults(argv=[])


def parse_training_arguments(
    args: argparse.Namespace, add_arguments: Callable[[argparse.ArgumentParser], None]
) -> "tuple[argparse.Namespace, TrainingOptions]":
    """Parse the command line again, with the options in --config as defaults.

    Args:
        args: The result of the first parse, with the raw arguments in `args.argv`.
        add_arguments: The function that declares the command's flags.

    Returns:
        The parsed arguments and the training options.

    Raises:
        ValueError: An option is unknown or invalid.
    """
    from wiener_bert.text.fitting import TrainingOptions
    from wiener_bert.text.models import ModelOptions

    config = (_parse_yaml(args.config.read_text(encoding="utf-8-sig")) if args.config else None) or {}
    if not isinstance(config, dict):
        raise ValueError(f"{args.config} must contain a mapping, such as `learning_rate: 2e-5`.")
    parser = argparse.ArgumentParser(prog=f"wiener-bert {args.command}", allow_abbrev=False)
    add_arguments(parser)
    config_flags = []
    for key, value in config.items():
        name = str(key).replace("-", "_")
        if name in args:
            parser.set_defaults(**{name: value})
        elif value is not None:
            config_flags += [f"--{name}", *map(_format_flag_value, ensure_list(value))]
    parser.set_defaults(command=args.command)
    args, flags = parser.parse_known_args([flag for flag in args.argv if flag != "--traceback"])
    _validate_arguments(args)
    model = ModelOptions(args.pretrained, args.tokenizer, args.max_length, args.model_config)
    trainer = parse_trainer_flags(config_flags + flags)
    settings = args.validation_fraction, args.balance, trainer, args.cuda_graphs
    return args, TrainingOptions(args.task, get_column_options(args), model, *settings)


def get_training_source(args: argparse.Namespace, location: str | None = None) -> "DataSource":
    """Like `get_data_source`, but for masked LM read `.txt` files as one text per line."""
    source = get_data_source(args, location)
    return source.with_line_mode() if args.task == "masked-lm" else source


def ensure_list(value: Any) -> list[Any]:
    """Return `value` if it is a list, and otherwise a list that contains it."""
    return value if isinstance(value, list) else [value]


def _validate_arguments(args: argparse.Namespace) -> None:
    # The YAML options are passed as defaults, which argparse does not validate against `choices`.
    if args.task not in (None, *TASKS):
        raise ValueError(f"--task is one of {', '.join(TASKS)}, not {args.task!r}.")
    choices = ARM_NAMES if args.command == "compare" else ATTENTIONS
    if not all(name in choices for name in ensure_list(args.attention or [])):
        raise ValueError(f"--attention is one of {', '.join(choices)}, not {args.attention!r}.")
    if not isinstance(args.model_config, dict):
        raise ValueError("--model-config takes a mapping, such as '{hidden_size: 128}'.")
    if not 0 < args.validation_fraction < 1:
        raise ValueError("--validation-fraction must be above 0 and below 1.")
    if not 0 <= args.balance <= 1:
        raise ValueError("--balance must be between 0 and 1.")


def parse_trainer_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Return the fields of `TrainingArguments` that `flags` set, and no others."""
    from transformers import HfArgumentParser, TrainingArguments

    unset = object()
    names = [field.name for field in dataclasses.fields(TrainingArguments)]
    parser = HfArgumentParser(TrainingArguments, allow_abbrev=False, exit_on_error=False)
    try:
        parsed, unknown = parser.parse_known_args(flags, argparse.Namespace(**dict.fromkeys(names, unset)))
    except argparse.ArgumentError as error:
        raise ValueError(error) from error
    if unknown:
        raise ValueError(f"Neither this command nor Trainer has the option {' '.join(unknown)}.")
    overrides = {name: value for name in names if (value := getattr(parsed, name)) is not unset}
    for name in _REPLACEMENT_FLAGS.keys() & overrides.keys():
        raise ValueError(f"Use {_REPLACEMENT_FLAGS[name]} instead of --{name}.")
    return overrides


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    # YAML 1.1, which PyYAML follows, reads 2e-5 as text.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?[0-9.]+[eE][-+]?[0-9]+$"), None)
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"The options are not valid YAML: {error}") from error


def _format_flag_value(value: object) -> str:
    # YAML parses an unquoted `no` as False. Trainer accepts "no" for both booleans and strategies.
    return "no" if value is False else json.dumps(value) if isinstance(value, dict) else str(value)
