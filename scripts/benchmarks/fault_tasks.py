"""Tables with known faulty cells: published data-cleaning benchmarks, and frequent faults injected into real tables."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

BENCHMARKS = ("beers", "flights", "hospital")
FAULT_RATES = (0.02, 0.1, 0.3)
Corruption = Callable[[pd.Series, np.random.Generator], pd.Series]


class Fault(NamedTuple):
    kind: str
    file: str
    column: str
    corrupt: Corruption  # `corrupt` returns a faulty version of every cell; `inject_fault` uses a fraction of them.


def read_cells(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def read_benchmark(directory: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    dirty, clean = (read_cells(directory / f"{name}_{version}.csv") for version in ("dirty", "clean"))
    return dirty, clean.set_axis(dirty.columns, axis=1)


def map_cells(*functions: Callable[[str], str]) -> Corruption:
    """Return a corruption that applies one of `functions`, chosen at random, to each cell."""

    def corrupt_cells(cells: pd.Series, generator: np.random.Generator) -> pd.Series:
        return cells.map(lambda cell: cell and functions[generator.integers(len(functions))](cell))

    return corrupt_cells


def scale_cells(factor: float, suffix: str = "") -> Corruption:
    return map_cells(lambda cell: f"{float(cell) * factor:.12g}{suffix}")


def reformat_dates(date_format: str) -> Corruption:
    return lambda cells, _: pd.to_datetime(cells).dt.strftime(date_format)


def add_typos(cells: pd.Series, generator: np.random.Generator) -> pd.Series:
    def add_typo(cell: str) -> str:
        index = generator.integers(len(cell) - 1)
        edits = (
            cell[index + 1] + cell[index],
            cell[index + 1],
            cell[index] + cell[index : index + 2],
            "q" + cell[index + 1],
        )
        return cell[:index] + edits[generator.integers(4)] + cell[index + 2 :]

    return cells.map(lambda cell: add_typo(cell) if len(cell) > 1 else cell)


def sample_other_values(cells: pd.Series, generator: np.random.Generator) -> pd.Series:
    return pd.Series(generator.choice(cells[cells != ""].unique(), len(cells))).where(cells != "", "")


def duplicate_earlier_keys(cells: pd.Series, generator: np.random.Generator) -> pd.Series:
    """Copy the key of an earlier even-indexed row to each odd-indexed row, so that every duplicate has an original."""
    rows = np.arange(len(cells))
    return pd.Series(
        cells.to_numpy()[np.where(rows % 2, (generator.random(len(rows)) * rows).astype(int) // 2 * 2, rows)]
    )


def scale_cells_randomly(cells: pd.Series, generator: np.random.Generator) -> pd.Series:
    return (cells.astype(float) * generator.uniform(0.3, 0.9, len(cells))).map("{:.2f}".format)


VARIANTS = map_cells(str.upper, str.lower, "{} ".format, lambda cell: cell.replace(" ", "-"))
MOJIBAKE = map_cells(
    lambda cell: cell.encode().decode("latin-1"),
    lambda cell: cell.encode("latin-1", "replace").decode(errors="replace"),
)
MALFORMED = map_cells(
    lambda key: key[:-2], lambda key: key[2:], lambda key: f"{key[:4]} {key[4:]}", lambda key: key[:-1] + "O"
)
# Settings were tuned on DEVELOPMENT_FAULTS. TEST_FAULTS is held out.
DEVELOPMENT_FAULTS = [
    Fault("Mixed units", "taxis", "distance", scale_cells(1000)),
    Fault("Mixed units", "weather", "Stn Press (kPa)", scale_cells(10)),
    Fault("Mixed formats", "taxis", "pickup", reformat_dates("%m/%d/%Y %H:%M:%S")),
    Fault("Mixed formats", "weather", "Rel Hum (%)", scale_cells(1, "%")),
    Fault("Spelling variants", "taxis", "pickup_zone", VARIANTS),
    Fault("Spelling variants", "taxis", "dropoff_borough", add_typos),
    Fault("Damaged encodings", "taxis", "pickup_zone", MOJIBAKE),
    Fault("Malformed keys", "hospital_clean", "PhoneNumber", MALFORMED),
    Fault("Repeated keys", "hospital_clean", "index", duplicate_earlier_keys),
    Fault("Broken dependencies", "taxis", "pickup_borough", sample_other_values),
    Fault("Broken dependencies", "hospital_clean", "City", sample_other_values),
]
TEST_FAULTS = [
    Fault("Mixed units", "sales", "unit price", scale_cells(100)),
    Fault("Mixed units", "films", "budget", scale_cells(1e-6)),
    Fault("Mixed formats", "sales", "date", reformat_dates("%d.%m.%Y %H:%M:%S")),
    Fault("Mixed formats", "sales", "ext price", map_cells(lambda cell: f"${float(cell):,.2f}")),
    Fault("Spelling variants", "sales", "name", add_typos),
    Fault("Spelling variants", "films", "clean_test", VARIANTS),
    Fault("Damaged encodings", "sales", "name", MOJIBAKE),
    Fault("Malformed keys", "films", "imdb", MALFORMED),
    Fault("Malformed keys", "sales", "sku", MALFORMED),
    Fault("Repeated keys", "films", "imdb", duplicate_earlier_keys),
    Fault("Broken dependencies", "sales", "name", sample_other_values),
    Fault("Broken dependencies", "films", "binary", sample_other_values),
    Fault("Broken dependencies", "sales", "ext price", scale_cells_randomly),
]


def inject_fault(directory: Path, fault: Fault, rate: float, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a table in which about `rate` of one column's cells are faulty, and the table without the fault."""
    clean, generator = read_cells(directory / f"{fault.file}.csv"), np.random.default_rng(seed)
    if fault.corrupt is MOJIBAKE:  # Mojibake leaves ASCII unchanged, so add non-ASCII characters first.
        clean[fault.column] = clean[fault.column].str.replace("e", "é")
    rate *= 2 if fault.corrupt is duplicate_earlier_keys else 1
    corrupted = fault.corrupt(clean[fault.column], generator)
    return clean.assign(
        **{fault.column: corrupted.where(generator.random(len(clean)) < rate, clean[fault.column])}
    ), clean


def iter_column_faults(frame: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the kind of fault, and `frame` with that fault in one of its numeric columns."""
    for name, column in frame.select_dtypes("number").items():
        yield "Missing", frame.assign(**{name: np.nan})
        yield "Constant", frame.assign(**{name: column.median()})
        for factor in (100, 0.001):
            yield "Rescaled", frame.assign(**{name: column * factor})
