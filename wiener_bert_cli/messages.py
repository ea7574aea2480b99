"""Print the library's messages on stderr, with each parameter named by its flag."""

import argparse
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# The library writes a parameter as `name` or `name=value`.
PARAMETER_PATTERN = re.compile(r"`([a-z_]+)(?:=([^`]+))?`")
QUOTED_WORD_PATTERN = re.compile(r"^'([\w.-]+)'$")


def translate_parameters(message: str, parser: argparse.ArgumentParser) -> str:
    """Replace the parameters in `message` with flags of `parser`: `skip_rows=2` becomes --skip-rows 2."""
    flags = set(re.findall(r"--[a-z-]+", parser.format_usage()))

    def translate_match(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2]
        flag = f"--no-{name}" if value == "False" else f"--{name}"
        if flag not in flags:
            return match[0]
        if value in (None, "True", "False"):
            return flag
        return f"{flag} " + QUOTED_WORD_PATTERN.sub(r"\1", value.strip("[]"))

    return PARAMETER_PATTERN.sub(translate_match, message)


class _StderrHandler(logging.Handler):
    def __init__(self, parser: argparse.ArgumentParser) -> None:
        super().__init__()
        self.parser = parser

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        print(prefix + translate_parameters(record.getMessage(), self.parser), file=sys.stderr)


@contextmanager
def print_diagnostics(parser: argparse.ArgumentParser) -> Iterator[None]:
    """Within the block, print the package's log records from level INFO, and the warnings of any library."""
    logger, handler = logging.getLogger("wiener_bert"), _StderrHandler(parser)
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
