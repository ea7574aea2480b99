"""The flags that `train`, `evaluate`, `predict` and `compare` share."""

import argparse
from typing import TYPE_CHECKING

from wiener_bert_cli.table_flags import add_table_arguments, get_table_options

if TYPE_CHECKING:
    import pandas as pd

    from wiener_bert.text.column_options import ColumnOptions
    from wiener_bert.text.prediction import Predictor
    from wiener_bert.text.sources import DataSource


def add_data_arguments(parser: argparse.ArgumentParser, labels: bool = True) -> None:
    """Add DATA and the flags for reading it. `labels=False` omits the label flags."""
    parser.add_argument("data", metavar="DATA", help="a file, a directory of splits, or a dataset on the Hub")
    add = parser.add_argument_group("data").add_argument
    add("--subset", metavar="NAME", help="the configuration of a Hub dataset")
    add("--text-column", metavar="NAME", help="default: text, sentence, or another conventional name")
    add("--text-pair-column", metavar="NAME", help="the second text of a pair")
    add("--token-type-column", metavar="NAME", help="a column of integer lists that replace token_type_ids")
    if labels:
        add("--label-column", metavar="NAME", help="default: label, or another conventional name")
        add("--label-names", nargs="+", metavar="NAME", help="the class names of the labels 0, 1, ...")
        add("--class-columns", nargs="+", metavar="NAME", help="for multi-label data with a 0/1 column for each class")
    add("--max-length", type=int, metavar="N", help="truncate to N tokens (default: the model's limit)")
    add_table_arguments(parser, numbers=False)


def add_cuda_graphs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cuda-graphs", action="store_true", help="on a GPU, replay the encoder layers as CUDA graphs")


def add_inference_arguments(parser: argparse.ArgumentParser, labels: bool) -> None:
    """Add the arguments of `evaluate` and `predict`. `labels=False` omits the label flags."""
    parser.add_argument("model", metavar="MODEL", help="a trained model: a directory or a Hub name")
    add_data_arguments(parser, labels)
    parser.add_argument("--split", help="default: the only one, or else test, or else validation")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: an accelerator if there is one)")
    add_cuda_graphs_argument(parser)


def get_data_source(args: argparse.Namespace, location: str | None = None) -> "DataSource":
    """Return the data source for `location`, by default `args.data`."""
    from wiener_bert.text.sources import DataSource

    return DataSource(location or args.data, args.subset, get_table_options(args))


def get_column_options(args: argparse.Namespace) -> "ColumnOptions":
    """Return the columns that `args` specifies, or raise `ValueError` for conflicting flags."""
    from wiener_bert.text.column_options import ColumnOptions

    if args.text_pair_column and not args.text_column:
        raise ValueError("--text-pair-column requires --text-column.")
    label_names = tuple(map(str, getattr(args, "label_names", None) or ()))
    label_column = getattr(args, "label_column", None)
    class_columns = tuple(map(str, getattr(args, "class_columns", None) or ()))
    if class_columns and (label_column or label_names):
        raise ValueError("--class-columns cannot be combined with --label-column or --label-names.")
    return ColumnOptions(
        args.text_column, args.text_pair_column, label_column, label_names, args.token_type_column, class_columns
    )


def load_inference_inputs(args: argparse.Namespace) -> "tuple[Predictor, pd.DataFrame]":
    """Load the model and read the requested split."""
    from wiener_bert.text.prediction import Predictor

    predictor = Predictor.from_pretrained(
        args.model, get_column_options(args), args.max_length, args.device, args.cuda_graphs
    )
    source = get_data_source(args)
    return predictor, (source if predictor.reader.task.has_labels else source.with_line_mode()).read_split(args.split)
