"""Read the splits of a file, a directory or a Hub dataset as tables of text."""

import logging
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pandas as pd

from ..tables import STANDARD_INPUT, TABLE_SUFFIXES, TableOptions, normalize_name, read_table
from ..tables.columns import TEXT_DTYPE
from .labels import format_items

if TYPE_CHECKING:
    import datasets

logger = logging.getLogger(__name__)

_SPLIT_ALIASES = {"training": "train", "valid": "validation", "val": "validation", "dev": "validation"}


def get_text_file_options(file: Path, table: TableOptions) -> TableOptions:
    """Return options that read a `.txt` `file` as one text per line, unless `table` specifies a separator."""
    if ".txt" not in map(str.lower, file.suffixes) or table.separator:
        return table
    return replace(table, separator="none", header=bool(table.header), skip_rows=table.skip_rows or 0)


def drop_blank_rows(frame: pd.DataFrame, description: str) -> pd.DataFrame:
    """Remove the rows in which every cell is missing, and log their row numbers.

    Args:
        frame: The rows of one split.
        description: The name of the split in messages.

    Returns:
        The other rows, indexed by their position in `frame`, so that errors report the original row numbers.

    Raises:
        ValueError: Every row is blank.
    """
    frame = frame.reset_index(drop=True)
    is_blank = frame.isna().all(axis="columns")
    if is_blank.all():
        raise ValueError(f"Every row of {description} is blank.")
    if row_numbers := [str(index + 1) for index in frame.index[is_blank]]:
        noun = "row" if len(row_numbers) == 1 else "rows"
        logger.warning("Skipped blank data %s %s of %s.", noun, format_items(row_numbers), description)
    return frame[~is_blank]


@dataclass(frozen=True)
class DataSource:
    """The splits of a dataset.

    Attributes:
        location: A file, a directory of files named after their splits, or the name of a Hub dataset.
        subset: The configuration of a Hub dataset.
        table: The options for reading files.
        txt_as_lines: Whether a `.txt` file has one text per line.
    """

    location: str
    subset: str | None = None
    table: TableOptions = field(default_factory=TableOptions)
    txt_as_lines: bool = False

    def with_line_mode(self) -> Self:
        """Return a copy that reads `.txt` files as one text per line."""
        return replace(self, txt_as_lines=True)

    def read_optional_split(self, split: str) -> pd.DataFrame | None:
        """Return `split`, or None if the dataset does not have it."""
        return self._load_split(split) if split in self._splits else None

    def read_split(self, split: str | None = None) -> pd.DataFrame:
        """Return one split, including its blank rows.

        Args:
            split: The split name. The default is the only split, or else `test`, or else `validation`.

        Raises:
            ValueError: The split does not exist or cannot be parsed.
            OSError: `location` does not exist.
        """
        splits = self._splits
        default = next(iter(splits)) if len(splits) == 1 else "test" if "test" in splits else "validation"
        return self._load_split(_SPLIT_ALIASES.get(normalize_name(split), split) if split else default)

    @cached_property
    def _splits(self) -> "dict[str, list[Path] | datasets.Dataset]":
        path = Path(self.location)
        if path.is_dir():
            return _find_split_files(path)
        if path.exists() or self.location == STANDARD_INPUT:
            return {"train": [path]}
        if path.suffix.lower() in TABLE_SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.location):
            raise FileNotFoundError(f"{path} does not exist.")
        import datasets  # Imported lazily, because `datasets` is slow to import and local files do not need it.

        try:
            splits = datasets.load_dataset(self.location, self.subset)
        except OSError as error:
            raise OSError(f"{path} is not a file or directory, and the Hub did not provide it: {error}") from error
        return {_SPLIT_ALIASES.get(name, name): split for name, split in splits.items()}

    def _load_split(self, name: str) -> pd.DataFrame:
        if name not in self._splits:
            raise ValueError(f"{self.location} has no {name!r} split. Its splits are {list(self._splits)}.")
        split = self._splits[name]
        if not isinstance(split, list):
            return _convert_dataset_to_frame(split)
        frames = [
            read_table(file, get_text_file_options(file, self.table) if self.txt_as_lines else self.table, as_text=True)
            for file in split
        ]
        if len({frozenset(frame) for frame in frames}) > 1:
            raise ValueError(f"The files {[file.name for file in split]} have different columns.")
        return pd.concat(frames, ignore_index=True)


def _find_split_files(directory: Path) -> dict[str, list[Path]]:
    """Group files such as `train.csv`, `reviews_dev.tsv` and `test-00000-of-00002.parquet` by split."""
    splits: dict[str, list[Path]] = {}
    for file in sorted(directory.iterdir()):
        words = [_SPLIT_ALIASES.get(word, word) for word in re.findall("[a-z]+", file.stem.lower())]
        names = {"train", "validation", "test"}.intersection(words)
        if len(names) == 1 and file.suffix.lower() in TABLE_SUFFIXES and not file.name.startswith((".", "~")):
            splits.setdefault(names.pop(), []).append(file)
    if not splits:
        raise FileNotFoundError(f"{directory} has no file named after a split, such as train.csv or test.parquet.")
    for name, files in splits.items():
        if len({re.sub("[0-9]+", "", file.name) for file in files}) > 1:
            raise ValueError(
                f"The {name} split could be any of {[file.name for file in files]}. Keep one in the directory, "
                "or pass a file."
            )
    return splits


def _convert_dataset_to_frame(dataset: "datasets.Dataset") -> pd.DataFrame:
    import datasets

    frame = dataset.to_pandas()
    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.ClassLabel):
            # The code -1 marks a withheld label and becomes a missing value.
            frame[name] = pd.Categorical.from_codes(frame[name].fillna(-1).astype(int), feature.names)
        elif isinstance(feature, datasets.List | datasets.LargeList):
            convert_list = feature.feature.int2str if isinstance(feature.feature, datasets.ClassLabel) else list
            frame[name] = [None if cell is None else convert_list(cell) for cell in dataset[name][:]]
        else:
            frame[name] = frame[name].astype(TEXT_DTYPE)
    return frame
