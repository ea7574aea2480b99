"""Read JSON Lines, and the JSON orients that pandas writes."""

import json
import logging
import re
from typing import Any

import pandas as pd

from .limits import MAX_NESTING_DEPTH, check_column_count, check_table_size

logger = logging.getLogger(__name__)

_WHITESPACE = re.compile(r"\s*")
# Escaped backslashes and surrogate pairs are consumed first, so the group captures only lone surrogates.
_SURROGATE_ESCAPE = re.compile(r"(?i)\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))")
_NESTING_MESSAGE = f"its nesting depth exceeds the limit of {MAX_NESTING_DEPTH}."
_SPARSITY_ADVICE = "Use the same keys in every row, or nest the varying keys under one key."


def read_json(text: str, suffix: str) -> pd.DataFrame:
    """Parse JSON or JSON Lines. `pandas.read_json` would convert "007" to 7, and nullable integers to floats.

    Args:
        text: The content of the file.
        suffix: The file's suffix. With `.jsonl` or `.ndjson`, a single object is a row.

    Returns:
        The cells, with their JSON types.

    Raises:
        ValueError: `text` is not valid JSON, is not a table, or exceeds a limit.
    """
    rows = _decode_documents(_replace_lone_surrogates(text))
    _check_nesting_depth(rows)
    if len(rows) == 1 and isinstance(rows[0], list):
        rows = rows[0]
    elif len(rows) == 1 and isinstance(rows[0], dict) and suffix not in (".jsonl", ".ndjson"):
        return _read_object(rows[0])
    return _build_frame(rows)


def _replace_lone_surrogates(text: str) -> str:
    """JSON allows a lone surrogate, such as half of a truncated emoji, but UTF-8 cannot encode one."""
    first_match = next((match for match in _SURROGATE_ESCAPE.finditer(text) if match[1]), None)
    if not first_match:
        return text
    line = text.count("\n", 0, first_match.start()) + 1
    logger.warning("Lone surrogates such as %s are replaced with U+FFFD, first on line %d.", first_match[0], line)
    return _SURROGATE_ESCAPE.sub(lambda match: "\ufffd" if match[1] else match[0], text)


def _decode_documents(text: str) -> list[Any]:
    documents, position, decoder = [], 0, json.JSONDecoder()
    try:
        while (whitespace := _WHITESPACE.match(text, position)) and whitespace.end() < len(text):
            document, position = decoder.raw_decode(text, whitespace.end())
            documents.append(document)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg}).") from error
    except RecursionError as error:
        raise ValueError(_NESTING_MESSAGE) from error
    return documents


def _check_nesting_depth(documents: list[Any]) -> None:
    containers: list[Any] = [documents]
    for _ in range(MAX_NESTING_DEPTH + 1):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in containers)
        containers = [child for values in children for child in values if isinstance(child, (dict, list))]
    if containers:
        raise ValueError(_NESTING_MESSAGE)


def _build_frame(rows: list[Any]) -> pd.DataFrame:
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError('each row must be a JSON object, such as {"text": "..."}.')
    check_table_size(len(rows), len(set().union(*rows)), sum(len(row) or 1 for row in rows), _SPARSITY_ADVICE)
    return pd.DataFrame(rows, dtype=object)


def _read_object(document: dict[str, Any]) -> pd.DataFrame:
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    if {"columns", "data"} <= set(document) <= {"columns", "data", "index"} and len(lists) == len(values):
        names, rows = document["columns"], document["data"]
        check_column_count(len(names))
        if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
            raise ValueError(f'each row of "data" must be an array of {len(names)} values, one for each of "columns".')
        return pd.DataFrame(rows, columns=names, dtype=object)
    # Rows under one key, as in {"count": 2, "data": [{...}, {...}]}.
    if len(lists) == 1 and lists[0] and all(isinstance(row, dict) for row in lists[0]):
        return _build_frame(lists[0])
    if all(isinstance(value, dict) for value in values):
        inner_keys = set().union(*values)
        is_row_oriented = all(map(str.isdigit, document)) and not all(map(str.isdigit, inner_keys))
        column_count, row_count = (len(inner_keys), len(values)) if is_row_oriented else (len(values), len(inner_keys))
        check_table_size(row_count, column_count, sum(map(len, values)), _SPARSITY_ADVICE)
        frame = pd.DataFrame(values, list(document), dtype=object)
        frame = frame if is_row_oriented else frame.T
        # Row labels other than 0, 1, 2, ... become a column.
        return frame.reset_index(drop=all(map(str.isdigit, frame.index)))
    check_column_count(len(document))
    return pd.DataFrame(document if len(lists) == len(values) else [document], dtype=object)
