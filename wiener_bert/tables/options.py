"""Options that override the table reader's detection."""

from dataclasses import dataclass

DATE_ORDERS = ("day-first", "month-first", "year-first")


@dataclass(frozen=True)
class TableOptions:
    """Options for reading a table. A field that is `None` is detected from the file.

    Args:
        separator: One character, `"tab"`, `"whitespace"`, or `"none"` for a single column.
        header: Whether the first row contains the column names.
        skip_rows: The number of lines above the table. Setting it disables title detection.
        decimal: The decimal mark, `"."` or `","`.
        encoding: The text encoding, such as `"cp1251"`.
        sheet: The name of the workbook sheet to read.
        keep_text: The columns to exclude from number and date parsing.
        quotes: Whether quotation marks enclose cells. If `False`, they are literal characters.
        dates: The order of ambiguous dates: `"day-first"`, `"month-first"` or `"year-first"`.

    Raises:
        ValueError: `separator`, `skip_rows`, `decimal` or `dates` is invalid.
    """

    separator: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    keep_text: tuple[str, ...] = ()
    quotes: bool | None = None
    dates: str | None = None

    def __post_init__(self) -> None:
        if self.separator not in (None, "tab", "whitespace", "none") and len(str(self.separator)) != 1:
            raise ValueError(
                f"`separator` must be one character, 'tab', 'whitespace' or 'none', not {self.separator!r}."
            )
        if self.separator in ('"', "\n", "\r"):
            raise ValueError(f"`separator` cannot be a quotation mark or a line break, got {self.separator!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"`decimal` must be '.' or ',', not {self.decimal!r}.")
        if self.dates not in (None, *DATE_ORDERS):
            raise ValueError(f"`dates` must be 'day-first', 'month-first' or 'year-first', not {self.dates!r}.")
        if self.skip_rows is not None and self.skip_rows < 0:
            raise ValueError(f"`skip_rows` must be at least 0, not {self.skip_rows}.")
