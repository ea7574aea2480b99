"""Parse formatted numbers, such as 1,234.5, 1.234,5 €, ($12), 12-, 28%."""

import re
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa

from .columns import match_pattern

_CURRENCY_CODES = "usd|eur|gbp|chf|jpy|cny|inr|cad|aud|nzd|brl|mxn|sek|nok|dkk|pln|czk|zar|kr|zł|kč"
_CURRENCY = rf"(?:(?:us|ca?|au?|nz|hk|r)?\$|[€£¥₹₩₽₺₪฿₫₴₦₱]|{_CURRENCY_CODES})"
_THOUSANDS_SEPARATORS = {".": ", '’", ",": ". '’"}  # By decimal mark.


def _build_pattern(decimal: str) -> str:
    # The third alternative is India's 12,34,567.
    integer = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{_THOUSANDS_SEPARATORS[decimal]}][0-9]{{3}})+"
    integer += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if decimal == "." else ""
    digits = rf"(?:(?:{integer})(?:[{decimal}][0-9]+|[.])?|[{decimal}][0-9]+)(?:e[+-]?[0-9]+)?"
    before, after = rf"{_CURRENCY} *", rf"(?: *(?:{_CURRENCY}|%))?"
    positive = rf"(?:{before})?{digits}{after}"
    negative = rf"{before}-{digits}|{positive}-|\({positive}\){after}|{before}\({digits}\)"
    return rf"(?:[+-]?(?:{positive}|inf|infinity)|{negative})"


# By decimal mark, for cells in the form that `normalize_cell` gives.
PATTERNS = {mark: _build_pattern(mark) for mark in ".,"}
ANY_NUMBER = f"(?:{'|'.join(PATTERNS.values())})"


def normalize_cell(cell: str) -> str:
    # NFKC would turn 10² into 102.
    if len(cell) > 100 or re.search("[¹²³⁰-₉]", cell):
        return cell
    return unicodedata.normalize("NFKC", cell).strip().lower().replace("−", "-")


def is_number(cell: str) -> bool:
    return len(cell) <= 100 and bool(re.fullmatch(ANY_NUMBER, normalize_cell(cell)))


def infer_decimal_mark(cells: pd.Series) -> str | None:
    """Return the decimal mark that most `cells` require, if any: 1.5 and 1,234,567 need a point, and 1.234 neither."""
    fits_point, fits_comma = (match_pattern(cells, PATTERNS[mark]) for mark in ".,")
    point_count = (fits_point & (~fits_comma | match_pattern(cells, r"[-(]*[$£].*"))).sum()
    comma_count = (fits_comma & ~fits_point).sum()
    return "." if point_count > comma_count else "," if comma_count else None


def find_currencies(cells: pd.Series) -> list[str]:
    return sorted(set(cells.str.replace(r"[-+()0-9.,'’ %]|e[+-]?[0-9]|inf(inity)?", "", regex=True).unique()) - {""})


def split_units(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return the numbers and the suffixes of the normalized `cells` that are a number with a unit, such as "12 kg"."""
    # Without a space, a long suffix makes a code, such as 2013fail, and some make an ordinal.
    cells = cells[match_pattern(cells, rf"{ANY_NUMBER}(?: [^0-9]{{1,24}}|[a-z°µμ]{{1,3}}\.?)")]
    cells = cells[~match_pattern(cells, "[0-9]+(?:st|nd|rd|th)")]
    return cells.str.replace("[^0-9]+$", "", regex=True), cells.str.replace("^.*[0-9]", "", regex=True)


def parse_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Return the floats of cells that match `PATTERNS[decimal]`."""
    plain = cells.str.replace(f"{_CURRENCY}|[{_THOUSANDS_SEPARATORS[decimal]})]", "", regex=True).str.replace(",", ".")
    plain = plain.str.replace(r"^(.*)-$", r"-\1", regex=True).str.replace("(", "-")
    numbers = cast_to_float(plain.str.removesuffix("%"))
    return numbers.mask(plain.str.endswith("%"), numbers / 100)


def cast_to_float(cells: pd.Series) -> pd.Series:
    return pd.Series(np.asarray(pa.array(cells).cast(pa.float64())), cells.index)
