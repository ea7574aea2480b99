"""Read and write tabular files, with detection of their format, layout and column types."""

from .columns import find_column, normalize_name
from .options import TableOptions
from .reading import TABLE_SUFFIXES, open_table, read_table
from .source import STANDARD_INPUT
from .table import Table
from .writing import check_table_output, write_csv, write_table

__all__ = [
    "STANDARD_INPUT",
    "TABLE_SUFFIXES",
    "Table",
    "TableOptions",
    "check_table_output",
    "find_column",
    "normalize_name",
    "open_table",
    "read_table",
    "write_csv",
    "write_table",
]
