import pytest

from wiener_bert_cli.main import main


@pytest.fixture
def detect(capsys):
    def run_detect_command(*arguments, status=0):
        assert main(["detect", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run_detect_command
