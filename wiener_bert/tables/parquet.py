"""Read Parquet files."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from .limits import check_column_count, check_decompressed_size

_BATCH_ROWS = 1024
_BYTES_PER_VALUE = 8


def read_parquet(data: bytes, max_bytes: int) -> pd.DataFrame:
    """Read a Parquet file with its column types. A named index becomes a column.

    Args:
        data: The content of the file.
        max_bytes: The limit on the decoded size.

    Returns:
        The cells.

    Raises:
        ValueError: The file is malformed, or exceeds a limit.
    """
    # INT96 timestamps default to nanoseconds, which overflow outside the years 1677 to 2262.
    file = pq.ParquetFile(pa.BufferReader(data), coerce_int96_timestamp_unit="us")
    check_column_count(len(file.schema_arrow))
    _check_decoded_size(file, max_bytes)
    # Integers in a column with nulls would lose precision as floats.
    cells = file.read().to_pandas(integer_object_nulls=True)
    return cells.reset_index(drop=not any(cells.index.names))


def _check_decoded_size(file: pq.ParquetFile, max_bytes: int) -> None:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    byte_count = sum(max(chunk.total_uncompressed_size, _BYTES_PER_VALUE * chunk.num_values) for chunk in chunks)
    check_decompressed_size(byte_count, max_bytes)
    # The metadata counts a repeated string once, so decode the strings batch by batch to measure them.
    paths = [column.path for column in file.schema if column.physical_type.endswith("BYTE_ARRAY")]
    byte_count = 0
    for batch in file.iter_batches(_BATCH_ROWS, columns=paths):
        byte_count += sum(column.nbytes for column in batch.columns if not pa.types.is_dictionary(column.type))
        check_decompressed_size(byte_count, max_bytes)
