"""Parse durations, and dates such as 2024-03-15, 15.03.2024, 3/15/24 1:05 PM, 15-Mar-24, March 15th, 2024."""

import datetime
import re

import pandas as pd

from .columns import match_pattern

_MONTH = (
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec"
    r"|january|february|march|april|june|july|august|september|october|november|december)\.?"
)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_DAY, _YEAR = r"[0-9]{1,2}(?:st|nd|rd|th|\.)?", r"(?:[0-9]{2}){1,2}"
# With dots, a short year needs a padded day and month, or the version 1.2.10 would be a date.
_YEAR_LAST = (
    rf"[0-9]{{1,2}}[-/][0-9]{{1,2}}[-/]{_YEAR}|(?:[0-9]{{1,2}}\. ?){{2}}[0-9]{{4}}|(?:[0-9]{{2}}\.){{2}}[0-9]{{2}}"
)
_DAY_FORMATS = (
    r"[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}",
    _YEAR_LAST,
    rf"{_DAY}[-/ ]{_MONTH},?[-/ ]{_YEAR}",
    rf"{_MONTH}[-/ ](?:{_DAY},?[-/ ]{_YEAR}|[0-9]{{4}})",
)
_TIME = r"(?:t|,? +)[0-9]{1,2}:[0-9:.]+(?: ?(?:[ap]m|z|utc|gmt|[+-][0-9:]+))?"
# These patterns are for cells in lower case.
DATE = rf"(?:{_WEEKDAY})?(?:{'|'.join(_DAY_FORMATS)})(?:{_TIME})?"
# A spreadsheet's count of days, from 1954 to 2091.
SERIAL_DATE = r"[2-6][0-9]{4}(?:\.[0-9]+)?"
_CLOCK = r"(?:([0-9]+) days?,? )?([0-9]{1,3}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))?(?: ?([ap])\.?m\.?)?"
_UNIT_DURATION = r"[0-9]+ ?[dhm][a-z]*(?: ?[0-9]+ ?[hms][a-z]*){1,3}"
# 7:30, 7:30 p.m., 1 day, 6:00:00 or 1h 30m.
DURATION = f"{_CLOCK}|{_UNIT_DURATION}"
_BEFORE_YEAR = r"^([0-9]{1,2}(?:st|nd|rd|th)?|[a-z]+)[-/., ]+(\w+)[-/., ]+"  # The day and the month.
_SHORT_DATE = r"^([0-9]{2})[-/]([0-9]{1,2})[-/]([0-9]{2})\b"


def is_date(cell: str) -> bool:
    return bool(re.fullmatch(DATE, cell.strip().lower()))


def infer_date_order(cells: pd.Series) -> str | None:
    """Return the order that most cells need: day-first for 15/03/2024 and for dots, month-first for 03/15/2024."""
    above_12 = "(?:1[3-9]|2[0-9]|3[01])"
    day_first_count = cells.str.match(rf"(?:{_WEEKDAY})?{above_12}[-/.] ?[0-9]").sum()
    month_first_count = cells.str.match(rf"(?:{_WEEKDAY})?[0-9]{{1,2}}[-/.]{above_12}[-/.]").sum()
    if day_first_count != month_first_count:
        return "day-first" if day_first_count > month_first_count else "month-first"
    return "day-first" if day_first_count or cells.str.match(r"[0-9]{1,2}\. ?[0-9]").any() else None


def may_be_year_first(cells: pd.Series) -> bool:
    """Return whether all cells look like 24-03-15, with fewer distinct first numbers than last ones."""
    if cells.empty or not match_pattern(cells, f"{_SHORT_DATE}.*").all():
        return False
    parts = cells.str.extract(_SHORT_DATE)
    return parts[0].nunique() < parts[2].nunique() and parse_dates(cells, "year-first").notna().all()


def parse_dates(cells: pd.Series, order: str) -> pd.Series:
    """Return the dates, in UTC if any cell has a time zone, and NaT for the other cells."""
    cells = cells.where(match_pattern(cells, DATE)).str.replace(f"^{_WEEKDAY}", "", regex=True)
    if order == "year-first":
        cells = cells.str.replace(_SHORT_DATE, r"\2-\3-\1", regex=True)  # Now month-first.
    # By default, pandas picks the century by today's date, and the order of day and month cell by cell.
    cells = cells.str.replace(rf"{_BEFORE_YEAR}(69|[7-9][0-9])\b", r"\1 \2 19\3", regex=True)
    cells = cells.str.replace(rf"{_BEFORE_YEAR}([0-9]{{2}})\b", r"\1 \2 20\3", regex=True)
    year_first = r"\3-\2-\1" if order == "day-first" else r"\3-\1-\2"
    cells = cells.str.replace(r"^([0-9]{1,2})[-/. ]+([0-9]{1,2})[-/. ]+([0-9]{4}),?", year_first, regex=True)
    dates = pd.to_datetime(cells.str.upper(), format="mixed", errors="coerce", utc=True).dt.as_unit("us")
    return dates if cells.str.contains(":.*(?:[z+-]|utc|gmt)").any() else dates.dt.tz_localize(None)


def parse_serial_dates(cells: pd.Series, time_zone: datetime.tzinfo | None) -> pd.Series:
    """Return the dates of those `cells` that match `SERIAL_DATE`."""
    days = cells[match_pattern(cells, SERIAL_DATE)].astype(float)
    return pd.to_datetime(days, unit="D", origin="1899-12-30").dt.round("s").dt.as_unit("us").dt.tz_localize(time_zone)


def parse_durations(cells: pd.Series) -> pd.Series:
    """Return the timedelta of each cell that matches `DURATION`, and NaT for the others."""
    parts = cells.str.extract(f"^{_CLOCK}$")
    days, hours, minutes, seconds = (pd.to_numeric(parts[index].astype(object), errors="coerce") for index in range(4))
    hours = hours.where(parts[4].isna(), hours % 12 + 12 * (parts[4] == "p"))
    total = (((days.fillna(0) * 24 + hours) * 60 + minutes) * 60 + seconds.fillna(0)).astype(float)
    with_units = pd.to_timedelta(cells[match_pattern(cells, _UNIT_DURATION)].astype(object), errors="coerce")
    return pd.to_timedelta(total.where(total < 1e9).fillna(with_units.dt.total_seconds()), unit="s")
