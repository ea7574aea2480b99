"""Read, decompress and decode a file."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from .limits import check_decompressed_size, get_decompression_limit

logger = logging.getLogger(__name__)

STANDARD_INPUT = "-"
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Four consecutive non-ASCII bytes indicate a non-Latin script. The other alternatives are common UTF-8 sequences.
_NOT_CP1252 = re.compile(rb"[\x80-\x9f\xa1-\xff]{4}|\xc3[\x80-\xbf]|\xe2\x80")


def read_bytes(path: Path) -> tuple[bytes, str, int]:
    """Read and decompress a file.

    Args:
        path: A file, or `STANDARD_INPUT`.

    Returns:
        The content, the suffix that identifies its format, and the file's limit on decompressed bytes.

    Raises:
        ValueError: The content exceeds that limit, or a zip archive does not contain exactly one file.
    """
    data = sys.stdin.buffer.read() if str(path) == STANDARD_INPUT else path.read_bytes()
    suffix, max_bytes = path.suffix.lower(), get_decompression_limit(len(data))
    if suffix in DECOMPRESSORS:
        with DECOMPRESSORS[suffix](io.BytesIO(data)) as stream:
            # Seeking discards the output, so the check takes constant memory.
            check_decompressed_size(stream.seek(max_bytes + 1), max_bytes)
            stream.seek(0)
            return stream.read(), Path(path.stem).suffix.lower(), max_bytes
    if suffix != ".zip":
        return data, suffix, max_bytes
    with ZipFile(io.BytesIO(data)) as archive:
        # macOS adds hidden files to an archive.
        members = [info for info in archive.infolist() if not (info.is_dir() or Path(info.filename).name[:1] == ".")]
        if len(members) != 1:
            raise ValueError(f"it contains {len(members)} files. Extract it, and pass one of them.")
        check_decompressed_size(members[0].file_size, max_bytes)
        return archive.read(members[0]), Path(members[0].filename).suffix.lower(), max_bytes


def open_text(data: bytes, encoding: str | None) -> io.TextIOWrapper:
    """Decode `data` as a seekable stream with LF line endings and no byte-order mark."""
    text = data.decode(encoding or _detect_encoding(data)).removeprefix("\ufeff")
    # CR CR LF is one line ending: csv.writer produces it on Windows without newline="".
    # StringIO would take four bytes per character.
    return io.TextIOWrapper(io.BytesIO(text.replace("\r\r\n", "\n").encode()), "utf-8")


def _detect_encoding(data: bytes) -> str:
    """Return UTF-16, UTF-8 or cp1252. Statistical detectors misidentify short files, and so corrupt their text."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in data[:4]:
        raise UnicodeError
    try:
        data.decode()
    except UnicodeError:
        if _NOT_CP1252.search(data):
            raise
        logger.warning("The file is not UTF-8, so it is read as cp1252 (`encoding` overrides this).")
        return "cp1252"
    return "utf-8"
