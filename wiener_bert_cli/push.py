"""Upload a saved model or detector to the Hugging Face Hub, with its card."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument("repo", metavar="REPO", help="such as your-name/your-model")
    parser.add_argument("--private", action="store_true", default=None, help="fail if the repository is public")
    parser.add_argument("--revision", metavar="BRANCH", help="default: main. A new branch is created")
    parser.add_argument("--include-rows", action="store_true", help="publish a detector's training rows and scores")


def run_command(args: argparse.Namespace) -> None:
    from wiener_bert.saving.hub import push_directory

    options = {"include_rows": args.include_rows, "private": args.private, "revision": args.revision}
    print(push_directory(args.directory, args.repo, **options))
