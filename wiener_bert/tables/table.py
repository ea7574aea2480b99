"""The cells of a file that has been read, and their interpretation."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from .columns import convert_to_text, find_column
from .delimited import WHITESPACE
from .errors import wrap_reading_errors
from .formats import infer_formats
from .options import TableOptions
from .values import convert_column, has_totals_row

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """The raw cells of a file, before type conversion.

    Args:
        path: The path of the file.
        cells: The unconverted cells.
        options: The options with which the file was read.
        has_types: Whether the file format gives each column a type, which is then kept.
        row_shape: The shape of one row of an array.
        separator: The field separator of delimited text, and None for other formats.
    """

    path: Path
    cells: pd.DataFrame
    options: TableOptions
    has_types: bool = False
    row_shape: tuple[int, ...] = ()
    separator: str | None = None

    @property
    def default_decimal(self) -> str | None:
        """The decimal mark that the file format, or a column that is already parsed to floats, implies."""
        # Locales with a decimal comma use another separator.
        return "." if self.separator in (None, ",", WHITESPACE) or np.float64 in list(self.cells.dtypes) else None

    def to_texts(self) -> pd.DataFrame:
        """Return every cell as text, except that a list stays a list."""
        return self.cells.apply(convert_to_text, keep_lists=True)

    def drop_totals_row(self) -> Self:
        """Return the table without its last non-blank row if that holds the totals of the others."""
        last = None if self.has_types else self.cells.last_valid_index()
        if last is None or last < 2 or not has_totals_row(self.cells.iloc[: last + 1], self.options.decimal):
            return self
        logger.warning("Data row %d holds the totals of the others, and is left out.", last + 1)
        return replace(self, cells=self.cells.iloc[:last])

    def to_values(self) -> pd.DataFrame:
        """Return the cells with numbers and dates converted, and without a row of totals."""
        with wrap_reading_errors(self.path):
            texts = {find_column(self.cells, name) for name in self.options.keep_text}
            if self.has_types:
                return self.cells.assign(**{name: convert_to_text(self.cells[name]) for name in texts})
            cells = self.drop_totals_row().cells
            formats = infer_formats(cells.drop(columns=list(texts)), self.options, self.default_decimal)
            columns = {
                name: convert_to_text(column) if name in texts else convert_column(column, formats.get(name))
                for name, column in cells.items()
            }
        return pd.DataFrame(columns, copy=False)
