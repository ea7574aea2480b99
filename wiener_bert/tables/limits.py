"""Limits that keep the reader's time and memory proportional to the size of the file."""

MAX_DECOMPRESSED_BYTES = 2**30
MAX_COMPRESSION_RATIO = 50  # Applies only above MAX_DECOMPRESSED_BYTES.
MAX_COLUMNS = 16_384
MAX_NESTING_DEPTH = 100
MAX_SPARSE_CELLS = 1_000_000
MAX_CELLS_PER_VALUE = 200  # Applies only above MAX_SPARSE_CELLS.


def get_decompression_limit(file_size: int) -> int:
    """Return the number of bytes to which a file of `file_size` bytes may decompress."""
    return max(MAX_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * file_size)


def check_decompressed_size(byte_count: int, max_bytes: int) -> None:
    """Raise a `ValueError` if `byte_count` exceeds `max_bytes`."""
    if byte_count > max_bytes:
        raise ValueError(
            f"its decompressed size exceeds the limit of {max_bytes:,} bytes. Split it, or save it as uncompressed CSV."
        )


def check_column_count(column_count: int) -> None:
    """Raise a `ValueError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise ValueError(f"it has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}.")


def check_table_size(row_count: int, column_count: int, value_count: int, advice: str) -> None:
    """Raise a `ValueError` if a table has too many columns, or with `advice` if it is both large and almost empty."""
    check_column_count(column_count)
    if row_count * column_count > max(MAX_SPARSE_CELLS, MAX_CELLS_PER_VALUE * value_count):
        raise ValueError(
            f"it is too sparse: {row_count:,} rows by {column_count:,} columns contain {value_count:,} values, "
            f"and the limit is {MAX_CELLS_PER_VALUE} cells per value. {advice}"
        )
