"""The disjoint training, validation and test sets of a comparison."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from ..data import Example
from ..fitting import TrainingOptions
from ..overlap import hash_inputs, report_overlap
from ..reader import ExampleReader
from ..sources import DataSource, drop_blank_rows

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    """The examples for training, for checkpoint selection, and for scoring, by test set name."""

    train: list[Example]
    validation: list[Example]
    tests: dict[str, list[Example]]


def make_splits(
    train: list[Example],
    source: DataSource,
    test_sources: Sequence[DataSource],
    reader: ExampleReader,
    options: TrainingOptions,
) -> Splits:
    """Select the validation and test sets, holding out training rows where a split is missing.

    Args:
        train: The examples of the training split.
        source: The data, with its optional validation and test splits.
        test_sources: Additional test sets.
        reader: The reader that encoded `train`.
        options: The options that give the held-out fraction and the seed.

    Raises:
        ValueError: A test set is identical to the training data.
    """

    def encode_split(frame: pd.DataFrame, description: str) -> list[Example]:
        return reader.encode_labeled_rows(drop_blank_rows(frame, description), description)

    tests = {}
    if (frame := source.read_optional_split("test")) is not None:
        if reader.has_valid_labels(frame):
            tests["test"] = encode_split(frame, "the test split")
        else:
            logger.warning("The test split has no labels, so it is not used.")
    validation = None
    if (frame := source.read_optional_split("validation")) is not None:
        validation = encode_split(frame, "the validation split")
        if not tests:
            # Without test labels, published results use the validation split, so it becomes the test set.
            tests["validation"], validation = validation, None
    for test_source in test_sources:
        # Prefix a file named `test` or `validation`, so that it does not replace the split of that name.
        name = f"./{test_source.location}" if test_source.location in ("test", "validation") else test_source.location
        tests[name] = encode_split(test_source.read_split(), test_source.location)

    if not tests:
        train, tests["held out"] = options.split_examples(reader.task, train)
    if validation is None or any(_is_subset_or_superset(test, validation) for test in tests.values()):
        train, validation = options.split_examples(reader.task, train)
    _check_overlap(train, validation, tests)
    return Splits(train, validation, {name: reader.task.prepare_evaluation(test) for name, test in tests.items()})


def _is_subset_or_superset(first: list[Example], second: list[Example]) -> bool:
    smaller, larger = sorted((set(hash_inputs(first)), set(hash_inputs(second))), key=len)
    return smaller <= larger


def _check_overlap(train: list[Example], validation: list[Example], tests: dict[str, list[Example]]) -> None:
    training_hashes = set(hash_inputs(train + validation))
    for name, test in tests.items():
        overlap_count = report_overlap(test, repr(name), training_hashes, "training or validation")
        if overlap_count == len(test) == len(train) + len(validation):
            raise ValueError(f"The test set {name!r} is identical to the training data. Use other rows.")
