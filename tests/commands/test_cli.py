import re
import subprocess
import sys
from pathlib import Path

import pytest

import wiener_bert
from wiener_bert.tables import TableOptions
from wiener_bert_cli import evaluate
from wiener_bert_cli.main import COMMANDS, build_parser, main
from wiener_bert_cli.messages import translate_parameters
from wiener_bert_cli.table_flags import get_table_options


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_does_not_import_heavy_dependencies(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "wiener_bert_cli", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("usage: wiener-bert")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "pandas", "numpy", "wiener_bert"}


def test_unknown_option_is_rejected(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["predict", "model", "data.csv", "--outptu", "out.csv"])
    assert "--outptu" in capsys.readouterr().err


def test_traceback_is_printed_only_on_request(monkeypatch, capsys):
    def raise_error(_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(evaluate, "run_command", raise_error)
    assert main(["evaluate", "model", "data.csv"]) == 1
    assert capsys.readouterr() == ("", "wiener-bert evaluate: error: RuntimeError: out of memory\n")
    with pytest.raises(RuntimeError):
        main(["evaluate", "model", "data.csv", "--traceback"])


def test_table_flags_set_table_options():
    args = build_parser().parse_args(["predict", "model", "data.csv", "--no-header", "--skip-rows", "0"])
    assert get_table_options(args) == TableOptions(header=False, skip_rows=0)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `skip_rows=2` or `header=False`.", "Pass --skip-rows 2 or --no-header."),
        ("Pass `keep_text=['a b']`, `quotes=True` or `sheet`.", "Pass --keep-text 'a b', --quotes or --sheet."),
        ("Pass `sheet='Orders'` or `sheet='Q1 $'`.", "Pass --sheet Orders or --sheet 'Q1 $'."),
        ("`max_steps` and `sheet=False` have no flag.", "`max_steps` and `sheet=False` have no flag."),
    ],
)
def test_parameters_in_messages_become_flags(message, expected):
    parser = build_parser().parse_args(["detect", "data.csv"]).command_parser
    assert translate_parameters(message, parser) == expected


@pytest.mark.parametrize("pattern", [r"--[a-z]", r"\bprint\(", r"warnings\.warn\("])
def test_library_has_no_flag_names_and_reports_through_logging(pattern):
    package_directory = Path(wiener_bert.__file__).parent
    files = list(package_directory.glob("**/*.py"))
    assert files
    assert [file.name for file in files if re.search(pattern, file.read_text(encoding="utf-8"))] == []
