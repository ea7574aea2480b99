import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wiener_bert.tables import TableOptions, find_column, read_table, write_table

REFERENCE_CSV = 'text,label,score\n"good, really",pos,1.5\ncafé,neg,-2\nNA,pos,1234.25\n'
EXPECTED = {
    "text": ["good, really", "café", "NA"],
    "label": ["pos", "neg", "pos"],
    "score": [1.5, -2, 1234.25],
}


@pytest.mark.parametrize(
    "content",
    [
        REFERENCE_CSV,
        "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
        REFERENCE_CSV.replace("\n", "\r"),
        REFERENCE_CSV.replace("\n", "\r\n", 2),
        REFERENCE_CSV.replace("\n", ",\n"),
        REFERENCE_CSV.replace("\n", "\n\n  \n"),
        "Reviews\n\n" + REFERENCE_CSV,
        "Reviews,,\nExported,today,\n,,\n" + REFERENCE_CSV,
        "# one, two, three\n#four\n" + REFERENCE_CSV,
        "# " + REFERENCE_CSV,
        REFERENCE_CSV.encode("cp1252"),
        REFERENCE_CSV.replace("\n", "\r\n").encode("utf-16"),
        REFERENCE_CSV.replace("1234.25", '"1,234.25"').replace("-2", "−2"),
        "text;label;score\ngood, really;pos;1,5\ncafé;neg;-2\nNA;pos;1.234,25\n",
        "sep=;\ntext;label;score\ngood, really;pos;1,5\ncafé;neg;-2\nNA;pos;1\u00a0234,25\n",
        "text\tlabel\tscore\ngood, really\tpos\t1.5\ncafé\tneg\t-2\nNA\tpos\t1234.25",
        'text | label | score\n"good, really"| pos | 1.5\ncafé | neg | -2\nNA | pos | 1234.25\n',
        'text   label score\n"good, really" pos 1.5\n café   neg  -2 \nNA pos 1234.25\n',
    ],
)
def test_csv_dialects_parse_to_the_same_table(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize("name", ["data.parquet", "data.jsonl", "data.json", "data.XLSX"])
def test_file_formats_parse_to_the_same_table(tmp_path, name):
    frame, path = pd.DataFrame(EXPECTED), tmp_path / name
    if "json" in name:
        frame.to_json(path, orient="records", lines=name.endswith("l"))
    elif "parquet" in name:
        frame.to_parquet(path)
    else:
        frame.to_excel(path, index=False, startrow=2, startcol=1, engine="openpyxl")
    assert read_table(path).to_dict("list") == EXPECTED
    assert read_table(path, as_text=True)["score"][0] == "1.5"


@pytest.mark.parametrize(
    "content",
    [
        "1.5,2\n3,4.5\n",
        "1.5, 2\n3, 4.5\n",
        "1,5;2\n3;4,5\n",
        "1,5;2,0\n3,0;4,5\n",
        " 1.5   2\n 3 \t 4.5\n",
        "# Run 3\n1.5,2\n3,4.5\n",
    ],
)
def test_missing_header_is_detected(read, content):
    assert read(content) == {"column_1": [1.5, 3], "column_2": [2, 4.5]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("value\n1\n2\n", {"value": [1, 2]}),
        ("text\nso, so\nvery good\nbad\n", {"text": ["so, so", "very good", "bad"]}),
        ('text,label\n"a\r\n\r\nb",x\n#tag,y\n', {"text": ["a\n\nb", "#tag"], "label": ["x", "y"]}),
        ('text\tlabel\n"so" good\tx\n"bad\ty\n', {"text": ['"so" good', '"bad'], "label": ["x", "y"]}),
        ("#a,x\nb,x\nc,y\nd,y\ne,x\n", {"column_1": ["#a", *"bcde"], "column_2": list("xxyyx")}),
        ("zip,id\n007,9007199254740993\n123,1\n", {"zip": ["007", "123"], "id": ["9007199254740993", "1"]}),
        (
            "text\ngood, very good\nbad, very bad\nok, sure\n",
            {"text": ["good, very good", "bad, very bad", "ok, sure"]},
        ),
        ("land,1/22/20\nChad,1\nPeru,2\n", {"land": ["Chad", "Peru"], "1/22/20": [1, 2]}),
        ("unit price\n12 €\n13 €\n", {"unit price": [12, 13]}),
        ("due on\n15 March 2024\n", {"due on": [pd.Timestamp("2024-03-15")]}),
        ("# of items,price\n1,2\n", {"# of items": [1], "price": [2]}),
        ("price\n1,5\n2,25\n", {"price": [1.5, 2.25]}),
        ("Reviews\ntext,label\ngood,x\nbad,y\n", {"text": ["good", "bad"], "label": ["x", "y"]}),
        ("0,1,2,3\n5,6,7,8\n", {"0": [5], "1": [6], "2": [7], "3": [8]}),
        (",a\n0,5\n1,6\n", {"column_1": [0, 1], "a": [5, 6]}),
    ],
)
def test_layout_detection_preserves_rows_and_values(read, content, expected):
    assert read(content) == expected


def test_missing_markers_become_nan(read):
    table = read("red,1,\nblue,n/a,2\nred,?,3\n,4,5\n")
    np.testing.assert_equal(table["column_1"], ["red", "blue", "red", np.nan])
    np.testing.assert_equal(table["column_2"], [1, np.nan, np.nan, 4])
    np.testing.assert_equal(table["column_3"], [np.nan, 2, 3, 5])


def test_rows_after_the_sample_affect_type_inference(read):
    rows = "a,b\n" + "1,2\n" * 12_000  # More than a sample, and than one chunk of the reader.
    assert read(rows + "3,0.5\n")["b"] == [2] * 12_000 + [0.5]
    with pytest.raises(ValueError, match="data row 12001 has 'oops'"):
        read(rows + "3,oops\n")


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("a;b\n1,234;x\n5;y\n", "row 1 has '1,234'.*decimal", {"decimal": ","}, [1.234, 5]),
        ("a\tb\n1,234\tx\n5\ty\n", "decimal", {"decimal": "."}, [1234, 5]),
        ("a\n1\n2\n3b\n", "row 3 has '3b'.*keep.text", {"keep_text": ("A",)}, ["1", "2", "3b"]),
        ("a\nплохо\n".encode("cp1251"), "`encoding=", {"encoding": "cp1251"}, ["плохо"]),
        ("a;b\n950;x\n1.200;y\n", "row 2 has '1.200'.*decimal", {"decimal": ","}, [950, 1200]),
        ('a,b\n"so" good,x\nbad,y\n', "line 2 .*`quotes=False`", {"quotes": False}, ['"so" good', "bad"]),
        ("x,x\na,b\n1,2\n", "`skip_rows=N`", {"skip_rows": 1}, [1]),
    ],
)
def test_ambiguity_error_names_the_resolving_option(read, content, message, options, expected):
    with pytest.raises(ValueError, match=message):
        read(content)
    assert read(content, **options)["a"] == expected


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "data.csv", "no data rows"),
        ("a,b\n", "data.csv", "no data rows"),
        ("a,b\n1,2\n1,2,3\n4,5\n", "data.csv", "line 3 has 3 fields"),
        ("a,b\n1,2\n1,2,3\n4,5,6\n7,8,9\n", "data.csv", "line 3 has 3 fields"),
        ('a,b\nw,x\ny,z\n"open,x\nnext,y\n', "data.csv", "line 4 has an unmatched quotation"),
        ("a,b\nx,y\na,b\nz,w\n", "data.csv", "line 3 repeats the header"),
        ("a b c\n1 2 3\n4   6\n7 8 9\n", "data.txt", "line 3 has fewer than 3 fields"),
        ("a,b\n".encode("utf-16-le"), "data.csv", "`encoding="),
        ("a\ncafé\n".encode() + b"caf\xe9\n", "data.csv", "`encoding="),
        ("truncated", "data.csv.gz", "Cannot read"),
        ("truncated", "data.csv.xz", "Cannot read"),
        ("truncated", "data.zip", "Cannot read"),
        ("truncated", "data.npy", "Cannot read"),
        ('{"columns": ["a", "b"], "data": [[1, 2], 3]}', "data.json", "array of 2 values"),
        ('{"a": 1}\n{"a":', "data.jsonl", "line 2"),
        ("truncated", "data.parquet", "Cannot read"),
        ("truncated", "data.xlsx", "Cannot read"),
    ],
)
def test_malformed_files_raise_value_error(read, content, name, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


def test_find_column_ignores_case_and_whitespace():
    frame = pd.DataFrame(columns=[" Text", "Label", "LABEL"])
    assert find_column(frame, "text ") == " Text"
    assert find_column(frame, "Label") == "Label"
    with pytest.raises(ValueError, match="Several columns"):
        find_column(frame, "label")
    with pytest.raises(ValueError, match=r"no column 'id'.*Text"):
        find_column(frame, "id")


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_list_cells_are_preserved(tmp_path, name):
    rows = {"tokens": [["a", "b"], ["c"]], "tags": [[0, 1], []], "text": ["a b", "c"]}
    write_table(pd.DataFrame(rows), tmp_path / name)
    assert read_table(tmp_path / name, as_text=True).to_dict("list") == rows


def test_short_rows_are_padded(read):
    rows = ["day;price;note", "1;2,5", "2;3,5", "3;4,5;late", "4;5,5", "5"]
    padded_rows = [row + ";" * (2 - row.count(";")) for row in rows]
    table = read("\n".join(rows))
    np.testing.assert_equal(table, read("\n".join(padded_rows)))
    assert table["price"][:4] == [2.5, 3.5, 4.5, 5.5]


def test_short_last_row_logs_a_warning(read, caplog):
    np.testing.assert_equal(read("a;b;c\n1;2;3\n4;5;6\n7;8")["c"], [3, 6, np.nan])
    assert "first on line 4" in caplog.text


def test_whitespace_separator_logs_a_warning(read, caplog):
    read("product name\nPhone 12\nTablet 7\n")
    assert "`separator='none'`" in caplog.text


def test_large_cell_is_read_and_field_size_limit_is_restored(read):
    text, limit = "so, so\n" + "word " * 600_000, csv.field_size_limit()
    assert read(f'text,label\n"{text}",a\nshort,b\n', as_text=True) == {"text": [text, "short"], "label": ["a", "b"]}
    assert csv.field_size_limit() == limit


def test_byte_order_mark_is_removed_with_explicit_encoding(read):
    assert read("\ufeff" + REFERENCE_CSV, encoding="UTF8") == EXPECTED


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress), ("XZ", lzma.compress)])
def test_compressed_files_are_decompressed(read, suffix, compress):
    assert read(compress(REFERENCE_CSV.encode()), f"data [1].csv.{suffix}") == EXPECTED
    assert read(compress(b'{"a": 1}\n'), f"data.jsonl.{suffix}") == {"a": [1]}


def test_zip_archive_must_contain_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data.csv", REFERENCE_CSV)
        archive.writestr("__MACOSX/._data.csv", "")
    assert read_table(tmp_path / "data.zip").to_dict("list") == EXPECTED
    with zipfile.ZipFile(tmp_path / "data.zip", "a") as archive:
        archive.writestr("more.csv", REFERENCE_CSV)
    with pytest.raises(ValueError, match="contains 2 files"):
        read_table(tmp_path / "data.zip")


@pytest.mark.parametrize("content", [REFERENCE_CSV, pd.DataFrame(EXPECTED).to_json(orient="records", lines=True)])
def test_dash_reads_standard_input(monkeypatch, content):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode()), "ascii"))
    assert read_table("-").to_dict("list") == EXPECTED


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_pandas_json_orients_are_read(read, orient):
    index = False if orient == "table" else None
    assert read(pd.DataFrame(EXPECTED).to_json(orient=orient, index=index, indent=2), "data.json") == EXPECTED


def test_single_object_is_columns_in_json_and_a_row_in_jsonl(read):
    assert read(json.dumps(EXPECTED), "data.json") == EXPECTED
    assert read('{"tokens": ["a", "b"]}', "data.jsonl", as_text=True) == {"tokens": [["a", "b"]]}


def test_row_labels_in_json_are_kept(read):
    assert read('{"price": {"tea": 1, "jam": 2}}', "data.json") == {"index": ["tea", "jam"], "price": [1, 2]}


def test_arrays_are_read_without_pickle(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(4.0).reshape(2, 1, 2))
    assert read_table(tmp_path / "rows.npy").to_dict("list") == {"column_1": [0, 2], "column_2": [1, 3]}
    np.save(tmp_path / "rows.npy", np.array([{}]))
    with pytest.raises(ValueError, match="Object arrays"):
        read_table(tmp_path / "rows.npy")


UNESCAPED_QUOTE_TEXTS = ['"Great film he said', "awful", "dull", 'only 12"', "fine"]


@pytest.mark.parametrize("texts", [UNESCAPED_QUOTE_TEXTS, [UNESCAPED_QUOTE_TEXTS[0], *UNESCAPED_QUOTE_TEXTS[3:]]])
@pytest.mark.parametrize("line", ["{},pos\n", "pos;{}\n", "7,{},pos\n", "{}, pos\n"])
def test_unescaped_quotes_do_not_merge_rows(read, line, texts):
    content = line.replace("pos", "label").replace("7", "id").format("text") + "".join(map(line.format, texts))
    with pytest.raises(ValueError, match=r"line 2 joins . lines.*`quotes=False`"):
        read(content)
    assert read(content, quotes=False)["text"] == texts
    assert len(read(content, quotes=True)["text"]) == 2


def test_unescaped_quotes_are_literal_in_tsv_and_txt(read):
    assert (
        read("text\tlabel\n" + "".join(f"{text}\tpos\n" for text in UNESCAPED_QUOTE_TEXTS), "data.tsv")["text"]
        == UNESCAPED_QUOTE_TEXTS
    )
    assert read("\n".join(UNESCAPED_QUOTE_TEXTS), "data.txt", separator="none", header=False) == {
        "column_1": UNESCAPED_QUOTE_TEXTS
    }


@pytest.mark.parametrize("rows", ['1,"Great,pos\n2,bad\n3,12",pos\n', '1,"Great,pos\n2,bad,neg\n3,long,12"\n'])
def test_unescaped_quotes_around_ragged_rows_log_a_warning(read, caplog, rows):
    read(f"id,text,label\n{rows}4,fine,pos\n5,dull,neg\n")
    assert "Quotes join line 2" in caplog.text


def test_quoted_multiline_text_is_one_cell(read, caplog):
    assert read('text,label\n"well, yes\nand no",a\n"1,000 times\nno",b\n')["label"] == ["a", "b"]
    assert read('text\n"yes\nand no"\nfine\n') == {"text": ["yes\nand no", "fine"]}
    assert "Quotes join line 2" in caplog.text


CELLS = st.text("ab é好,;|\t\n\"'=@#\\.", min_size=1, max_size=12).map(lambda text: f"x{text}")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(CELLS, min_size=1, max_size=6), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]))
def test_csv_writer_output_round_trips(tmp_path_factory, texts, separator, encoding):
    path = tmp_path_factory.mktemp("written") / "data.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert read_table(path, as_text=True)["text"].tolist() == texts


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(CELLS | st.sampled_from(["=A1", " 007 ", "_x0041_", "a\x0bb\r", "#N/A"]), min_size=1, max_size=6))
@pytest.mark.parametrize("name", ["data.xlsx", "data.jsonl", "data.parquet"])
def test_written_text_round_trips(tmp_path_factory, name, texts):
    path = tmp_path_factory.mktemp("written") / name
    write_table(pd.DataFrame({"id": range(len(texts)), "text": texts}), path)
    assert read_table(path, as_text=True)["text"].tolist() == texts


def test_nullable_parquet_integers_keep_their_precision(tmp_path):
    write_table(pd.DataFrame({"id": [2**60 + 1, None], "mixed": [1, "a"]}, dtype=object), tmp_path / "data.parquet")
    assert read_table(tmp_path / "data.parquet", as_text=True).iloc[0].tolist() == [str(2**60 + 1), "1"]


def test_header_with_unnamed_last_column_is_not_a_title(read):
    table = read("name,city,\nAda,Oslo,new\nBo,Lima,old\nCy,Pune,lost\nDi,Rome,found\n")
    assert (list(table), table["name"][0]) == (["name", "city", "column_3"], "Ada")


def test_the_first_sentence_of_a_text_file_is_data(read):
    lines = ["Where is my new card?", "I was charged twice for one coffee", "Can I pay by phone"]
    assert read("\n".join(lines), "texts.txt") == {"column_1": lines}


@pytest.mark.parametrize(
    ("name", "value"), [("separator", "ab"), ("separator", '"'), ("decimal", ";"), ("dates", "iso"), ("skip_rows", -1)]
)
def test_invalid_option_error_names_the_parameter(name, value):
    with pytest.raises(ValueError, match=f"^`{name}` .*{value}"):
        TableOptions(**{name: value})


def test_cell_with_long_indentation_is_read(read):
    texts = ["good", " " * 200 + "good", "bad"]
    assert read("\n".join(["text", *texts]), as_text=True) == {"text": texts}


@pytest.mark.parametrize("titles", [",,2017\n,SURVEY,\nU.S.,U.S.,\n", "2017\n", ",,Confidential\n"])
def test_numeric_or_right_aligned_titles_are_skipped(read, titles):
    rows = "weight,length,depot\n" + "42.8,137,south\n49.6,105,north\n" * 3
    assert read(titles + rows) == read(rows)


def test_header_with_unnamed_index_is_not_a_title(read):
    assert list(read(",score\nAnn,absent\nBo,3\nCy,4\nDi,5\n", as_text=True)) == ["column_1", "score"]


def test_lone_surrogates_in_json_are_replaced(read, caplog):
    lines = [r'{"text": "\ud83d\ude00 \\ud83d"}', r'{"text": "a\ud83d"}', r'{"text": "\uDE00\\\ud83db"}']
    assert read("\n".join(lines), "data.jsonl") == {"text": ["😀 \\ud83d", "a\ufffd", "\ufffd\\\ufffdb"]}
    assert "first on line 2" in caplog.text


def test_parquet_int96_timestamps_do_not_overflow(tmp_path):
    dates = [datetime.datetime(9999, 12, 31, 0, 0, 0, 1), datetime.datetime(1500, 1, 1)]
    pq.write_table(pa.table({"date": dates}), tmp_path / "data.parquet", use_deprecated_int96_timestamps=True)
    assert read_table(tmp_path / "data.parquet")["date"].tolist() == dates


def test_named_parquet_index_becomes_a_column(tmp_path):
    pd.DataFrame(EXPECTED).set_index("text").to_parquet(tmp_path / "data.parquet")
    assert read_table(tmp_path / "data.parquet").to_dict("list") == EXPECTED
