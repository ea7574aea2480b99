import bz2
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest

from wiener_bert.tables import limits, read_table, write_table

MAX_BYTES = 2**20
SPARSE_ROWS = [{"text": "a", f"key{index}": 1} for index in range(2000)]


@pytest.fixture
def low_size_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", MAX_BYTES)


def compress_zip(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.csv", content)
    return buffer.getvalue()


def assert_raises_within_memory(path, message, max_bytes):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            read_table(path)
        assert tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("low_size_limit")
@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lambda content: lzma.compress(content, preset=0)),
        ("zip", compress_zip),
    ],
)
def test_oversized_compressed_file_raises_without_buffering_it(tmp_path, suffix, compress):
    path = tmp_path / f"data.csv.{suffix}"
    path.write_bytes(compress(b"a" * 8 * MAX_BYTES))
    assert_raises_within_memory(path, "decompressed size exceeds the limit", 4 * MAX_BYTES)


@pytest.mark.usefixtures("low_size_limit")
def test_large_file_with_an_ordinary_compression_ratio_is_read(read):
    text = np.random.default_rng(0).bytes(MAX_BYTES).hex()
    assert read(gzip.compress(f"text\n{text}\n".encode()), "data.csv.gz", as_text=True) == {"text": [text]}


@pytest.mark.usefixtures("low_size_limit")
@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("data.parquet", [0] * 200_000),
        ("data.parquet", ["a" * 1000] * 2000),
        ("data.parquet", [["a" * 1000]] * 2000),
        ("data.xlsx", [f"{index}{'a' * 30_000}" for index in range(100)]),
    ],
)
def test_oversized_parquet_or_workbook_raises(tmp_path, name, column):
    write_table(pd.DataFrame({"a": column}), tmp_path / name)
    with pytest.raises(ValueError, match="decompressed size exceeds the limit"):
        read_table(tmp_path / name)


@pytest.mark.parametrize("name", ["data.csv", "data.jsonl", "data.parquet", "data.xlsx"])
def test_column_limit_applies_to_every_format(tmp_path, monkeypatch, name):
    write_table(pd.DataFrame([[1, 2, 3]], columns=list("abc")), tmp_path / name)
    monkeypatch.setattr(limits, "MAX_COLUMNS", 3)
    assert read_table(tmp_path / name).shape == (1, 3)
    monkeypatch.setattr(limits, "MAX_COLUMNS", 2)
    with pytest.raises(ValueError, match="3 columns, and the limit is 2"):
        read_table(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.jsonl", "\n".join(map(json.dumps, SPARSE_ROWS))),
        ("data.json", json.dumps({"rows": SPARSE_ROWS})),
        ("data.json", json.dumps(dict(enumerate(SPARSE_ROWS)))),
        ("data.csv", ",".join(f"key{index}" for index in range(2000)) + "\n1,2" * 2000),
    ],
    ids=["lines", "nested_records", "index_orient", "short_csv_rows"],
)
def test_sparse_table_raises_without_allocating_its_cells(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert_raises_within_memory(tmp_path / name, "too sparse", 16 * 2**20)


def test_small_sparse_table_is_read(read):
    assert len(read(json.dumps(SPARSE_ROWS[:50]), "data.json", as_text=True)) == 51


def create_nested_row(depth):
    return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def test_json_at_the_nesting_limit_is_read(read):
    assert len(read(create_nested_row(limits.MAX_NESTING_DEPTH), "data.jsonl")["a"]) == 1


@pytest.mark.parametrize("depth", [limits.MAX_NESTING_DEPTH + 1, 100_000])
def test_json_above_the_nesting_limit_raises(read, depth):
    with pytest.raises(ValueError, match=r"data\.jsonl: its nesting depth exceeds the limit of 100"):
        read(create_nested_row(depth), "data.jsonl")


def test_array_larger_than_memory_raises_value_error(read):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<f8", "fortran_order": False, "shape": (2**55,)})
    with pytest.raises(ValueError, match=r"data\.npy: it does not fit in the available memory"):
        read(buffer.getvalue(), "data.npy")
