import numpy as np
import pandas as pd
import pytest

from wiener_bert.commands.checkpoints import read_texts
from wiener_bert.tables import TableOptions
from wiener_bert.text.arguments import make_training_arguments
from wiener_bert.text.cells import parse_list_cells, parse_numeric_cells
from wiener_bert.text.column_options import ColumnOptions
from wiener_bert.text.data import make_holdout_mask
from wiener_bert.text.labels import encode_labels, find_classes
from wiener_bert.text.sources import DataSource
from wiener_bert.text.tasks import TASKS, Classification, infer_task_from_table
from wiener_bert_cli import training_flags
from wiener_bert_cli.training_flags import parse_trainer_flags


@pytest.mark.parametrize(
    ("labels", "classes", "ids"),
    [
        (["Pos", "neg", "Pos", "POS.", "ｎｅｇ", "neg"], ["neg", "Pos"], [1, 0, 1, 1, 0, 0]),
        (["10", "2.0", "-1", "2", "+2", "2"], ["-1", "2", "10"], [2, 1, 0, 1, 1, 1]),
        (["010", "001", "01", "002"], ["001", "01", "002", "010"], [3, 0, 1, 2]),
        (pd.Categorical(["a", "z"], ["z", "unused", "a"]), ["z", "unused", "a"], [2, 0]),
    ],
)
def test_label_spellings_map_to_expected_classes(labels, classes, ids):
    assert find_classes(pd.Series(labels)) == classes
    assert encode_labels(pd.Series(labels), classes) == ids


def test_numeric_labels_map_to_placeholder_class_names():
    assert encode_labels(pd.Series(["1", "0"]), ["LABEL_0", "LABEL_1"]) == [1, 0]


def test_zero_padded_labels_match_integer_classes():
    assert encode_labels(pd.Series(["010", "001"]), ["1", "10"]) == [1, 0]


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        (["a", 1], ["a", "1"]),
        ('["a, b", "c"]', ["a, b", "c"]),
        ("""['a', "it's"]""", ["a", "it's"]),
        ("['a' 'b']", ["a", "b"]),
        ("[0 1]", ["0", "1"]),
        ("[]", []),
        ("[urgent]", None),
        ("[1] comes first", None),
    ],
)
def test_serialized_lists_are_parsed(cell, items):
    assert parse_list_cells(pd.Series([cell])) == (None if items is None else [items])


def test_comma_is_decimal_mark_only_if_unambiguous():
    assert parse_numeric_cells(pd.Series(["1,5", "1,250"])).tolist() == [1.5, 1.25]
    assert parse_numeric_cells(pd.Series(["1,500", "inf"])).isna().all()


def test_majority_of_cells_determines_the_decimal_mark():
    assert parse_numeric_cells(pd.Series(["1,5", "2,5", "3.5"])).isna().tolist() == [False, False, True]


def test_numeric_labels_accept_currencies_and_percentages():
    assert parse_numeric_cells(pd.Series(["$1,200.50", "($3)", "1E-2"])).tolist() == [1200.5, -3, 0.01]
    assert parse_numeric_cells(pd.Series(["12,5%", "50%"])).tolist() == [0.125, 0.5]
    assert parse_numeric_cells(pd.Series(["$1.50", "1.50 €"])).isna().all()


@pytest.mark.parametrize(
    ("table", "task"),
    [
        ({"label": ["1.0", "2"]}, "classification"),
        ({"label": ["v1.5", "v2"]}, "classification"),
        ({"label": ["10%", "20%"]}, "classification"),
        ({"label": ["[urgent]", "[later]"]}, "classification"),
        ({"score": ["$1.50", "$2"]}, "regression"),
        ({"score": ["1.5", "2"]}, "regression"),
        ({"label": [["a"], []]}, "multi-label"),
        ({"label": ["['a', 'b']", None]}, "multi-label"),
        ({"tokens": [["a"], ["b"]], "ner_tags": [["O"], ["B-X"]]}, "tokens"),
    ],
)
def test_task_is_inferred_from_labels(table, task):
    assert infer_task_from_table(pd.DataFrame({"text": ["a", "b"]} | table), ColumnOptions()).name == task


def test_task_flag_lists_every_task():
    assert tuple(TASKS) == training_flags.TASKS


def test_holdout_mask_is_stratified():
    labels = np.array([0] * 100 + [1] * 3 + [2])
    is_held_out = make_holdout_mask(labels, 0.1, seed=0)
    assert np.bincount(labels[is_held_out], minlength=3).tolist() == [10, 1, 0]
    assert (is_held_out == make_holdout_mask(labels, 0.1, seed=0)).all()
    assert (is_held_out != make_holdout_mask(labels, 0.1, seed=1)).any()


@pytest.mark.parametrize(
    ("names", "texts"),
    [
        (["id", "Review", "Sentiment"], ["Review"]),
        (["sentence2", "sentence1", "label"], ["sentence1", "sentence2"]),
        (["tweet", "label"], ["tweet"]),
    ],
)
def test_conventional_column_names_are_detected(names, texts):
    frame = pd.DataFrame(columns=names)
    assert ColumnOptions().find_label_column(frame) == names[-1]
    assert ColumnOptions().find_text_columns(frame, names[-1]) == texts


def test_shards_are_concatenated_and_ambiguous_files_rejected(tmp_path):
    for shard in "01":
        (tmp_path / f"train-{shard}.csv").write_text(f"text,label\n{shard},x\n")
    assert DataSource(str(tmp_path)).read_split()["text"].tolist() == ["0", "1"]
    (tmp_path / "train-old.csv").write_text("text,label\nold,x\n")
    with pytest.raises(ValueError, match="could be any of"):
        DataSource(str(tmp_path)).read_split()


def test_flags_override_the_defaults(tmp_path):
    assert make_training_arguments(tmp_path, Classification, 10**5, False, {}).learning_rate == 1e-3
    assert make_training_arguments(tmp_path, Classification, 10**5, True, {}).learning_rate == 5e-5
    overrides = parse_trainer_flags(["--learning-rate", "2e-5", "--eval_strategy", "no"])
    assert overrides == {"learning_rate": 2e-5, "eval_strategy": "no"}
    arguments = make_training_arguments(tmp_path, Classification, 10**5, False, overrides)
    assert (arguments.learning_rate, arguments.load_best_model_at_end) == (2e-5, False)


def test_line_mode_does_not_split_lines(tmp_path):
    lines = ["text, they said", "yes, it was", "no, it was not"]
    (tmp_path / "train.txt").write_text("\n".join(lines))
    for location in (tmp_path, tmp_path / "train.txt"):
        assert DataSource(str(location)).with_line_mode().read_split().to_numpy().tolist() == [[line] for line in lines]
    assert read_texts(tmp_path / "train.txt", None, TableOptions()) == lines
