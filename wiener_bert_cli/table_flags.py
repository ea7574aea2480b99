"""The flags of every command that reads a table."""

import argparse
from dataclasses import fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wiener_bert.tables import TableOptions


def add_table_arguments(parser: argparse.ArgumentParser, numbers: bool = True) -> None:
    """Add the table flags to `parser`. `numbers=False` omits those that apply only to numeric columns."""
    add = parser.add_argument_group("reading files (detected unless given)").add_argument
    add("--separator", help="one character, tab, whitespace, or none for a single column")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--quotes", action=argparse.BooleanOptionalAction, help="whether quotation marks enclose cells, or are text")
    add("--skip-rows", type=int, metavar="N", help="number of lines above the table")
    add("--encoding", help="the text encoding, such as cp1251 or shift_jis")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    if numbers:
        add("--decimal", metavar="MARK", help="the decimal mark: . or ,")
        add(
            "--dates",
            choices=["day-first", "month-first", "year-first"],
            help="the day and month order of dates such as 01/02/24",
        )
        add("--keep-text", action="append", metavar="COLUMN", help="read this column as text (repeatable)")


def get_table_options(args: argparse.Namespace) -> "TableOptions":
    """Return the table options that `args` specifies."""
    from wiener_bert.tables import TableOptions

    values = {field.name: getattr(args, field.name, None) for field in fields(TableOptions)}
    overrides: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    return TableOptions(keep_text=tuple(overrides.pop("keep_text", ())), **overrides)
