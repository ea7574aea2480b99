"""Add the file name to errors raised while reading it."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

from pyarrow import ArrowException
from python_calamine import CalamineError

from .source import STANDARD_INPUT

# zipfile raises RuntimeError for an encrypted member or an unsupported compression method.
_READ_ERRORS = (
    *(ValueError, LookupError, EOFError, OSError, RuntimeError),
    *(ArrowException, BadZipFile, CalamineError, lzma.LZMAError, zlib.error),
)


@contextmanager
def wrap_reading_errors(path: Path) -> Iterator[None]:
    """Re-raise decoding, parsing and I/O errors as a `ValueError` that names `path`."""
    name = "standard input" if str(path) == STANDARD_INPUT else path
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"Cannot read {name}: it is not text in the expected encoding. Pass its encoding, such as "
            "`encoding='cp1252'` (Western European), `encoding='cp1251'` or `encoding='shift_jis'`, or save it as "
            "UTF-8 CSV, xlsx or Parquet."
        ) from error
    except MemoryError as error:
        raise ValueError(f"Cannot read {name}: it does not fit in the available memory.") from error
    except _READ_ERRORS as error:
        raise ValueError(f"Cannot read {name}: {error}") from error
