from types import SimpleNamespace

import pytest
from text_helpers import FILLER_WORDS, SENTIMENT_WORDS, TINY_CONFIG, make_reviews, run_command
from transformers import BertTokenizer

from wiener_bert_cli.main import main


@pytest.fixture(scope="session")
def input_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("text")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER_WORDS, *SENTIMENT_WORDS.values()]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(directory / "tokenizer")
    make_reviews(72).to_csv(directory / "reviews.csv", index=False)
    (directory / "tiny.yaml").write_text(
        f"tokenizer: {directory / 'tokenizer'}\nmodel_config: {TINY_CONFIG}\nlearning_rate: 2e-2\nnum_train_epochs: 3\n"
        "per_device_train_batch_size: 8\nuse_cpu: true\n"
    )
    return SimpleNamespace(
        data=directory / "reviews.csv", config=directory / "tiny.yaml", tokenizer=directory / "tokenizer"
    )


@pytest.fixture(scope="session")
def make_train_command(input_files):
    def build_arguments(output, *flags, data=input_files.data):
        return ["train", data, "--output", output, "--config", input_files.config, *flags]

    return build_arguments


@pytest.fixture
def make_compare_command(make_train_command):
    return lambda *arguments, **data: ["compare", *make_train_command(*arguments, **data)[1:]]


@pytest.fixture(scope="session")
def trained_model(make_train_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    run_command(*make_train_command(directory, "--num_train_epochs", 6))
    return directory


@pytest.fixture
def run_failing_command(capsys):
    def get_error_message(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 1
        output, errors = capsys.readouterr()
        assert not output
        assert "Traceback" not in errors
        return errors.partition(": error: ")[2]

    return get_error_message
