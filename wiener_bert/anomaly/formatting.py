"""Format cells and numbers for the reason of a finding."""

import datetime
import textwrap

import numpy as np

MAX_QUOTE_LENGTH = 80
UNIT_SECONDS = {"years": 365.25 * 86400, "days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


def format_cell(cell: object) -> str:
    """Return the cell as text. A string is quoted, and truncated to `MAX_QUOTE_LENGTH`."""
    if isinstance(cell, str):
        is_short = len(cell) <= MAX_QUOTE_LENGTH
        return f"`{cell if is_short else ''.join(textwrap.wrap(cell[:200], MAX_QUOTE_LENGTH)[:1]) + '…'}`"
    if isinstance(cell, float | np.floating):
        return f"{cell:.{7 if isinstance(cell, np.float32) else 12}g}"
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime.date) else str(cell)


def format_rounded(number: float, other: float | None = None) -> str:
    """Format `number` with 3 to 12 significant digits, for a rounding error of at most `abs(number - other) / 10`."""
    digits = 3
    while other is not None and digits < 12 and abs(float(f"{number:.{digits}g}") - number) > abs(number - other) / 10:
        digits += 1
    rounded = float(f"{number:.{digits}g}") + 0.0
    return f"{rounded:,.12g}" if 1e-4 <= abs(rounded) < 1e12 else f"{rounded:g}"


def format_timestamp(seconds: float, other: float | None = None) -> str:
    """Return the date, with the time in UTC unless `other` is equal or at least two days away."""
    text = str(np.datetime64(round(np.clip(seconds, -1e12, 1e12)), "s"))
    has_time = other is None or 0 < abs(seconds - other) < 2 * UNIT_SECONDS["days"]
    return text.replace("T", " ").removesuffix(" 00:00:00") if has_time else text.partition("T")[0]


def format_duration(seconds: float) -> str:
    unit = next((unit for unit, length in UNIT_SECONDS.items() if abs(seconds) >= 2 * length), "seconds")
    return f"{seconds / UNIT_SECONDS[unit]:.3g} {unit}"


def format_occurrences(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a percentage, rounded down so that 100% is exact."""
    return f"{np.floor(1000 * fraction + 1e-6) / 10:g}%"
