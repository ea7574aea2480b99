import datetime

import numpy as np
import pandas as pd
import pytest

from wiener_bert.tables import TableOptions
from wiener_bert.tables.columns import TEXT_DTYPE
from wiener_bert.tables.formats import infer_formats


@pytest.fixture
def read_column(read):
    def read_cells(*cells, separator=";", **options):
        rows = "".join(f'x{index}{separator}"{cell}"\n' for index, cell in enumerate(cells))
        return read(f"id{separator}a\n{rows}", header=True, **options)["a"]

    return read_cells


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$1,234.50", "-$5", "$-6", "($7.25)", "$ (8)"], [1234.5, -5, -6, -7.25, -8]),
        (["1.234,50 €", "-5 €", "(7,25) €", "8"], [1234.5, -5, -7.25, 8]),
        (["$1,200", "$950"], [1200, 950]),
        (["CHF 1'234.50", "CHF 2’000"], [1234.5, 2000]),
        (["R$ 1.234,50", "R$ 3,00"], [1234.5, 3]),
        (["₹12,34,567", "₹1,000"], [1234567, 1000]),
        (["1\u202f234,5", "12,5-", "−3"], [1234.5, -12.5, -3]),
        (["1.200", "1.234.567"], [1200, 1234567]),
        (["1.200", "0.125"], [1.2, 0.125]),
        (["28%", "2,5 %", "(50%)"], [0.28, 0.025, -0.5]),
        (["Marketing 2024", "Junior 2023"], ["Marketing 2024", "Junior 2023"]),
        (["１２", " 3 ", "1E2"], [12, 3, 100]),
        (["1 day", "2 weeks"], ["1 day", "2 weeks"]),
        (["1.2.10", "1.2.11"], ["1.2.10", "1.2.11"]),
        (["40-47-84", "20-00-00"], ["40-47-84", "20-00-00"]),
    ],
)
def test_formatted_numbers_are_parsed(read_column, cells, expected):
    assert read_column(*cells) == expected


def test_other_columns_or_separator_determine_decimal_mark(read, read_column):
    assert read("a;b\n1.200;0,5\n950;2\n")["a"] == [1200, 950]
    assert read("a;b\n1.200;0.5\n950;2\n")["a"] == [1.2, 950]
    assert read("a;b\n1.5;0,5\n") == {"a": [1.5], "b": [0.5]}
    assert read_column("1,200", "950", separator=",") == [1200, 950]
    for currency in ("€", "EUR"):
        with pytest.raises(ValueError, match="is ambiguous"):
            read_column(f"1.200 {currency}", f"950 {currency}", separator=",")


def test_cell_outside_sample_determines_decimal_mark(read_column):
    assert read_column(*["1.200"] * 3001, "0,5")[-2:] == [1200, 0.5]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$5", "€6"], "mixes the currencies"),
        (["5", "6", "10²"], "row 3 has '10²'"),
        (["2024-03-04", "2024-03-05", "2024-04"], "row 3 has '2024-04'"),
        (["1.5", "2.5", "3,5"], "row 3 has '3,5'"),
        (["$5", "$6", "about $7"], r"row 3 has 'about \$7'"),
        (["2024-03-15", "2024-02-30"], r"holds dates, but data row 2 has '2024-02-30'.*keep_text"),
        (["15/03/2024", "16/03/2024", "03/17/2024"], "row 3 has '03/17/2024'"),
        (["01/01/2024", "01/02/2024"], "row 2 has '01/02/2024'.*`dates`"),
    ],
)
def test_error_names_invalid_or_ambiguous_cell(read_column, cells, message):
    with pytest.raises(ValueError, match=message):
        read_column(*cells)


@pytest.mark.parametrize("template", ["{:,.2f}", "${:,.2f}", "{:.2f} EUR", "{:e}"])
@pytest.mark.parametrize("marks", [",.", ".,", " ,", "'."])
def test_random_amounts_round_trip(read_column, template, marks):
    generator = np.random.default_rng(0)
    amounts = (generator.integers(-99_999, 99_999, 40) * 10.0 ** generator.integers(-2, 5, 40)).round(2).tolist()
    cells = [template.format(amount).translate(str.maketrans(",.", marks)) for amount in amounts]
    assert read_column(*cells) == amounts


@pytest.mark.parametrize("time", ["", " %H:%M", ", %I:%M:%S %p"])
@pytest.mark.parametrize(
    "day",
    ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%y", "%m-%d-%Y", "%d-%b-%y", "%d %B %Y", "%A, %B %d, %Y"],
)
def test_random_dates_round_trip(read_column, day, time):
    minutes = np.random.default_rng(0).integers(0, 20_000_000, 30).tolist()
    dates = [datetime.datetime(1990, 1, 1) + datetime.timedelta(minutes=each) for each in minutes]
    expected = dates if time else [date.replace(hour=0, minute=0) for date in dates]
    assert read_column(*(date.strftime(day + time) for date in dates)) == expected


@pytest.mark.parametrize("cell", ["1.9.2024", "1. 9. 2024", "Sept. 1st, 2024", "1 SEP 2024", "Sep 2024", "2024-9-1"])
def test_date_formats_parse_to_same_date(read_column, cell):
    assert read_column(cell, "2024-09-01") == [pd.Timestamp("2024-09-01")] * 2


def test_the_century_of_a_short_year_is_fixed(read_column):
    dates = read_column("3/15/69", "15-Mar-70", "1st March 05", "March 5, 68 1:05 PM")
    assert [date.year for date in dates] == [1969, 1970, 2005, 2068]


def test_option_or_other_column_determines_date_order(read, read_column):
    assert read_column("01/02/2024", dates="month-first") == [pd.Timestamp("2024-01-02")]
    assert read("start,end\n01/02/2024,13/02/2024\n")["start"] == [pd.Timestamp("2024-02-01")]


def test_dates_with_zones_become_utc(read_column):
    cells = ["2024-03-15T10:30:00+01:00", "2024-03-15T09:30:00Z", "2024-03-15 09:30:00 UTC", "15/03/2024 10:30 +01:00"]
    assert set(read_column(*cells)) == {pd.Timestamp("2024-03-15 09:30", tz="UTC")}


@pytest.mark.parametrize("last", ["Total,,6.66", ",Sum:,6.66", ",,6.66"])
def test_totals_row_is_dropped_with_warning(read, caplog, last):
    rows = "id,who,amount\n1,a,1.11\n2,b,2.22\n3,c,3.33\n"
    assert read(rows + last) == read(rows)
    assert "Data row 4 holds the totals" in caplog.text


@pytest.mark.parametrize(
    ("rows", "total", "options"),
    [
        ("x;950;0,5\ny;1.200;1\n", "2.150", {}),
        ("x;$950;\ny;$1.200;\n", "$2.150", {"decimal": ","}),
        ("".join(f"x{index};{index},5 kg;\n" for index in range(6)), "18 kg", {}),
    ],
    ids=["mark_of_other_column", "mark_of_option", "unit"],
)
def test_formatted_totals_row_is_dropped(read, rows, total, options):
    assert "Total" not in read(f"a;b;c\n{rows}Total;{total};\n", header=True, **options)["a"]


@pytest.mark.parametrize("content", ["a,b\nx,1\ny,2\nz,3\nTotal,7\n", "a,b\nx,1\ny,2\nz,3\nw,6\n", "b\n1\n2\n3\n6\n"])
def test_row_that_only_resembles_totals_is_kept(read, content):
    assert len(read(content)["b"]) == 4


def test_row_that_is_a_sum_only_with_the_other_decimal_mark_is_kept(read):
    assert read("a;b\nx;950\ny;1.200\nTotal;2.150\n", decimal=".")["b"] == [950, 1.2, 2.15]


def test_possible_year_first_order_raises_error(read_column):
    cells = ["24-03-15", "24-03-16", "24-04-02 10:30"]
    with pytest.raises(ValueError, match="dates=year-first"):
        read_column(*cells)
    assert read_column(*cells, dates="year-first")[::2] == [
        pd.Timestamp("2024-03-15"),
        pd.Timestamp("2024-04-02 10:30"),
    ]
    assert read_column("15-03-24", "16-03-24")[0] == pd.Timestamp("2024-03-15")


def test_serial_numbers_among_dates_are_parsed_as_dates(read_column):
    expected = pd.to_datetime(["2023-06-02 00:00", "2023-06-03 12:00", "2023-06-15 00:00"]).tolist()
    assert read_column("45079", "45080.5", "15/06/2023") == expected
    assert read_column("45079", "45080") == [45079, 45080]


def test_durations_and_times_of_day_are_parsed_as_timedeltas():
    cells = pd.Series(["7:30", "12:05 a.m.", "7:30:15 PM", "1 day, 6:00:00", "1h 30m", "7:75"], dtype=TEXT_DTYPE)
    durations = infer_formats(cells.to_frame("a"), TableOptions())["a"].parse_column(cells)
    np.testing.assert_array_equal(durations.dt.total_seconds(), [27000, 300, 70215, 108000, 5400, np.nan])
