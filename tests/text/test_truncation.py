import random

import pandas as pd
import pytest
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, SentencePieceUnigramTokenizer
from transformers import PreTrainedTokenizerFast

from wiener_bert.text.data import tokenize_texts
from wiener_bert.text.truncation import truncate_texts

RNG = random.Random(0)
LONG_TEXT = " ".join("".join(RNG.choices("abcdé'.", k=RNG.randint(1, 9))) for _ in range(5000))
TEXTS = [
    LONG_TEXT,
    LONG_TEXT[::-1][:25_000],
    "a" * 50_001 + " b",
    "ab中" * 9000,
    "ab" + " \0" * 20_000 + LONG_TEXT,
    "b a",
    "",
]


@pytest.fixture(params=[BertWordPieceTokenizer, ByteLevelBPETokenizer, SentencePieceUnigramTokenizer])
def tokenizer(request):
    backend = request.param()
    unknown = {"unk_token": "?", "special_tokens": ["?"]} if request.param is SentencePieceUnigramTokenizer else {}
    backend.train_from_iterator([LONG_TEXT[:3000]], vocab_size=300, show_progress=False, **unknown)
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, model_max_length=33)


def test_truncated_texts_give_identical_token_ids(tokenizer):
    texts = TEXTS[:-1]
    expected = tokenizer(texts, truncation=True)["input_ids"]
    assert [example["input_ids"].tolist() for example in tokenize_texts(pd.DataFrame(texts), tokenizer)] == expected


def test_truncated_pairs_give_identical_token_ids(tokenizer):
    # The tokenizer builds every pair of overflow windows, so a small `model_max_length` would exhaust the memory.
    tokenizer.model_max_length = 2001
    for pair in [
        (LONG_TEXT, LONG_TEXT),
        (LONG_TEXT, TEXTS[1]),
        (TEXTS[1], LONG_TEXT),
        (TEXTS[2], LONG_TEXT),
        (LONG_TEXT, ""),
    ]:
        (example,) = tokenize_texts(pd.DataFrame([pair]), tokenizer)
        assert example["input_ids"].tolist() == tokenizer([pair], truncation=True)["input_ids"][0]


def test_long_text_is_truncated_before_tokenization(tokenizer):
    assert len(truncate_texts([LONG_TEXT * 100], tokenizer)[0]) < 10_000
    assert len(truncate_texts(["a b", LONG_TEXT * 100], tokenizer)[1]) < 10_000
