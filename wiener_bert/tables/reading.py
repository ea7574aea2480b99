"""Dispatch a file to the reader for its format."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from ..saving.atomic import StrPath
from .columns import clean_names, get_default_column_name
from .delimited import read_delimited
from .errors import wrap_reading_errors
from .options import TableOptions
from .parquet import read_parquet
from .records import read_json
from .source import DECOMPRESSORS, STANDARD_INPUT, open_text, read_bytes
from .table import Table
from .workbooks import read_workbook

_JSON_SUFFIXES, _PARQUET_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_JSON_SUFFIXES, *_PARQUET_SUFFIXES, *_WORKBOOK_SUFFIXES, *DECOMPRESSORS)
_DEFAULT_OPTIONS = TableOptions()


def read_table(path: StrPath, options: TableOptions = _DEFAULT_OPTIONS, *, as_text: bool = False) -> pd.DataFrame:
    """Read a table, and parse its numeric and date columns.

    Args:
        path: A file, whose suffix selects the format, or `"-"` for standard input.
        options: Overrides for the detected encoding, layout and value formats.
        as_text: Return every cell as text. List cells stay lists.

    Returns:
        The data rows in file order, including rows in which every cell is missing. Without a header, the columns are
        named `column_1`, `column_2`, ...

    Raises:
        FileNotFoundError: `path` does not exist, or is a directory.
        ValueError: The file is malformed, ambiguous or empty, or exceeds a limit.
    """
    table = open_table(path, options)
    return table.to_texts() if as_text else table.to_values()


def open_table(path: StrPath, options: TableOptions = _DEFAULT_OPTIONS) -> Table:
    """Read a table without parsing numbers or dates.

    Args:
        path: A file, whose suffix selects the format, or `"-"` for standard input.
        options: Overrides for the detected encoding, layout and value formats.

    Returns:
        A `Table` of the cells as the file stores them.

    Raises:
        FileNotFoundError: `path` does not exist, or is a directory.
        ValueError: The file is malformed, ambiguous or empty, or exceeds a limit.
    """
    path = Path(path)
    if str(path) != STANDARD_INPUT and (path.is_dir() or not path.exists()):
        raise FileNotFoundError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    with wrap_reading_errors(path):
        data, suffix, max_bytes = read_bytes(path)
        separator = None
        row_shape: tuple[int, ...] = ()
        if suffix in _PARQUET_SUFFIXES:
            cells = read_parquet(data, max_bytes)
        elif suffix == ".npy":
            array = np.atleast_1d(np.lib.format.read_array(io.BytesIO(data), allow_pickle=False))
            cells, row_shape = _convert_array_to_frame(array), array.shape[1:]
        elif suffix in _WORKBOOK_SUFFIXES:
            cells = read_workbook(data, options, max_bytes)
        elif suffix in _JSON_SUFFIXES or (
            not suffix and not options.separator and re.match(rb'\s*\[?\s*\{\s*["}]', data)
        ):
            cells = read_json(open_text(data, options.encoding).read(), suffix)
        else:
            cells, separator = read_delimited(open_text(data, options.encoding), suffix, options)
        has_types = suffix in (*_PARQUET_SUFFIXES, ".npy")
        cells = cells.set_axis(clean_names(cells.columns), axis="columns").reset_index(drop=True)
        if not has_types:
            # Drop the empty columns that come from trailing separators or a sheet's margin.
            unnamed = [name for index, name in enumerate(cells) if name == get_default_column_name(index)]
            cells = cells.drop(columns=[name for name in unnamed if cells[name].isna().all()])
        if cells.empty:
            raise ValueError("it has no data rows.")
        return Table(path, cells, options, has_types, row_shape, separator)


def _convert_array_to_frame(array: np.ndarray) -> pd.DataFrame:
    if array.dtype.names:
        return pd.DataFrame(array)
    frame = pd.DataFrame(array.reshape(len(array), array[:1].size), copy=False)
    return frame.rename(columns=get_default_column_name)
