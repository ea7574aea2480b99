import pytest

from wiener_bert.tables import TableOptions, read_table


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="data.csv", as_text=False, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, TableOptions(**options), as_text=as_text).to_dict("list")

    return write_and_read
