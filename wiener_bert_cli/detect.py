"""Find the faulty cells and anomalous rows of a table, or the anomalous images of a directory."""

import argparse
import io
import sys
from pathlib import Path

from wiener_bert_cli.table_flags import add_table_arguments, get_table_options

ROLES = ("measurement", "category", "identifier", "running", "text")
SETTINGS = "image_shape scoring attention steps random_state contamination false_alarm_rate assume_clean encoder"
TABLE_OUTPUTS = ("output", "issues", "corrected")
GATE_FAILED_STATUS = 3


def _parse_role(text: str) -> tuple[str, str]:
    column, _, role = text.rpartition("=")
    if not column or role not in ROLES:
        raise argparse.ArgumentTypeError(f"{text!r} is not COLUMN=ROLE, with one of {', '.join(ROLES)}")
    return column, role


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="PATH", help="a table, an .npy array or a directory of images; - is standard input")
    add("--model", type=Path, metavar="DIR", help="use the detector in DIR; if DIR is new, fit one and save it there")
    add("--issues", type=Path, metavar="FILE", help="write the findings: .csv, .tsv, .jsonl, .parquet or .xlsx")
    add("--corrected", type=Path, metavar="FILE", help="write a copy of the table with the suggested values")
    add("--output", type=Path, metavar="FILE", help="write every row with its score")
    add("--report", type=Path, metavar="FILE.html", help="write a filterable HTML report")
    add("--accept", type=Path, metavar="FILE", help="an issues file of findings to suppress; --model saves them")
    add(
        "--fail-on-issues",
        action="store_true",
        help="exit with 3 on a column finding or a significant excess of findings",
    )
    add("--top", type=int, default=10, metavar="N", help="the number of rows to list (default: 10)")
    add("--image-shape", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="read each row as an image of this shape")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column to exclude from scoring, such as a label (repeatable)",
    )
    add("--role", action="append", type=_parse_role, metavar="COLUMN=ROLE", help=f"{', '.join(ROLES)} (repeatable)")
    add("--assume-clean", action="store_true", default=None, help="the input contains no anomalies; use with --model")
    add("--encoder", metavar="MODEL", help="the pretrained model for photographs or free text")
    add("--scoring", choices=["auto", "reconstruction", "rare_group"])
    add("--attention", choices=["wiener", "dot"])
    add("--steps", type=int, help="training steps (default: derived from the row count)")
    add("--seed", type=int, dest="random_state")
    add_threshold = parser.add_mutually_exclusive_group().add_argument
    add_threshold("--contamination", type=float, metavar="FRACTION", help="flag this fraction of the training rows")
    add_threshold(
        "--false-alarm-rate",
        type=float,
        metavar="FRACTION",
        help="the fraction of normal rows that may be flagged (default: 0.01)",
    )
    add_table_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    import transformers

    from wiener_bert.anomaly.encoders import cache_embeddings
    from wiener_bert.commands.detect import outputs
    from wiener_bert.commands.detect.analysis import analyze_source
    from wiener_bert.commands.detect.summary import format_summary
    from wiener_bert.saving.atomic import atomic_file
    from wiener_bert.tables import TableOptions, open_table, read_table, write_table

    if args.top < 1:
        raise ValueError("--top must be at least 1.")
    _check_outputs(args)
    accepted = read_table(args.accept, TableOptions(header=True, skip_rows=0), as_text=True) if args.accept else None
    source = args.file if args.file.is_dir() else open_table(args.file, get_table_options(args))
    if args.corrected and (isinstance(source, Path) or len(source.row_shape) > 1):
        raise ValueError("--corrected needs a table, and the input contains images.")
    settings = {name: getattr(args, name) for name in SETTINGS.split() if getattr(args, name) is not None}
    settings |= {"roles": dict(args.role)} if args.role else {}
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with cache_embeddings():
        analysis = analyze_source(source, args.ignore, args.model, settings, accepted)
        builders = outputs.build_score_table, outputs.build_issue_table, outputs.build_corrected_table
        for name, build_table in zip(TABLE_OUTPUTS, builders, strict=True):
            if path := getattr(args, name):
                is_copy = name == "corrected" and not isinstance(source, Path)
                write_table(build_table(analysis), path, source=source if is_copy else None)
        if args.report:
            from wiener_bert.commands.detect.report import render_report

            with atomic_file(args.report) as file:
                file.write_text(render_report(analysis, args.file.resolve().name, args.top), "utf-8", "replace")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # On Windows a pipe has cp1252, which cannot encode every reason.
        print(format_summary(analysis.result, analysis.cells, args.top))
    if args.fail_on_issues and (failure := analysis.result.gate_failure):
        print(f"The file fails the gate: {failure}.", file=sys.stderr)
        return GATE_FAILED_STATUS
    return 0


def _check_outputs(args: argparse.Namespace) -> None:
    """Raise an error if an output would replace an input, a file of the detector, or another output."""
    from wiener_bert.saving.atomic import check_output_file
    from wiener_bert.tables import STANDARD_INPUT, check_table_output

    # Standard input may be redirected from a file.
    source = Path("/dev/stdin") if str(args.file) == STANDARD_INPUT else args.file
    flags: dict[str, str] = {}
    for name in (*TABLE_OUTPUTS, "report"):
        if path := getattr(args, name):
            for protected in (source, args.accept):
                (check_output_file if name == "report" else check_table_output)(path, protected)
            # On Windows and macOS, names that differ only in letter case are one file.
            if (other := flags.setdefault(str(path.resolve()).casefold(), name)) != name:
                raise ValueError(f"--{other} and --{name} must be different files.")
