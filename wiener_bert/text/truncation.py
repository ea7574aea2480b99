"""Truncate long strings before tokenization, to bound the tokenizer's memory use."""

import re
from collections.abc import Sequence

from tokenizers.models import Unigram, WordPiece
from transformers import PreTrainedTokenizerBase

# String truncation changes only the last _MARGIN_TOKENS tokens: in WordPiece, one word of at most 100 tokens.
_MARGIN_TOKENS = 256
_CHARACTERS_PER_TOKEN = 8
# Texts below _MIN_TRUNCATED_CHARACTERS are not truncated, because finding a prefix costs a second tokenization.
_MIN_TRUNCATED_CHARACTERS = 20_000


def truncate_texts(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return prefixes that give the same token ids as the full texts after the tokenizer's truncation.

    Args:
        texts: One text or a text pair.
        tokenizer: The tokenizer, whose `model_max_length` applies.
    """
    if (
        max(map(len, texts)) < _MIN_TRUNCATED_CHARACTERS
        or not tokenizer.is_fast
        or tokenizer.truncation_side != "right"
    ):
        return list(texts)
    max_length = tokenizer.model_max_length
    if len(texts) == 1:
        return [_find_prefix(texts[0], max_length, tokenizer)]
    # Pair truncation may keep one more token of the longer text, so its prefix must remain the longer one.
    shorter_index, longer_index = (1, 0) if _is_first_text_longer(texts, tokenizer) else (0, 1)
    prefixes = list(texts)
    prefixes[shorter_index] = _find_prefix(texts[shorter_index], max_length, tokenizer)
    prefixes[longer_index] = _find_prefix(
        texts[longer_index], max(max_length, len(_compute_word_ids(prefixes[shorter_index], tokenizer))), tokenizer
    )
    return prefixes if _is_first_text_longer(prefixes, tokenizer) == (longer_index == 0) else list(texts)


def _is_first_text_longer(pair: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> bool:
    """Compare the token counts of `pair`, tokenizing only a prefix of the longer string."""
    shorter, longer = sorted(pair, key=len)
    token_count = len(_compute_word_ids(shorter, tokenizer))
    extra_token_count = len(_compute_word_ids(_find_prefix(longer, token_count, tokenizer), tokenizer)) - token_count
    return extra_token_count > 0 if len(pair[0]) > len(pair[1]) else extra_token_count < 0


def _compute_word_ids(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).word_ids()


def _find_prefix(text: str, min_tokens: int, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a prefix of `text` that preserves its first `min_tokens` tokens and has more, or else `text`."""
    model = tokenizer.backend_tokenizer.model
    prefix_length = _CHARACTERS_PER_TOKEN * (min_tokens + _MARGIN_TOKENS)
    while prefix_length < len(text):
        word_ids = _compute_word_ids(text[:prefix_length], tokenizer)
        # Unigram segments a word as a unit, so the last retained word must be complete.
        if len(word_ids) > min_tokens + _MARGIN_TOKENS and not (
            isinstance(model, Unigram) and word_ids[min_tokens] == word_ids[-1]
        ):
            return text[:prefix_length]
        if isinstance(model, WordPiece) and prefix_length > _MIN_TRUNCATED_CHARACTERS:
            # WordPiece maps a word above `max_input_chars_per_word` to one unknown token.
            text = re.sub(f"(?<![A-Za-z])([A-Za-z]{{{model.max_input_chars_per_word + 1}}})[A-Za-z]+", r"\1", text)
        prefix_length *= 4
    return text
