"""Rules for encoding errors and spelling variants."""

import html
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import ftfy
import numpy as np
import pandas as pd
from rapidfuzz import process
from rapidfuzz.distance import OSA

from ...tables.columns import match_pattern, replace_patterns
from ..findings import Diagnosis, IssueType
from ..formatting import format_cell, format_occurrences
from .base import Rule

MAX_SPELLINGS, MAX_TYPO_TARGETS, MAX_LENGTH = 10_000, 2000, 300
# Words shorter than MIN_WORD_LENGTH are not checked for typos, because valid ones are often one edit apart.
MIN_WORD_LENGTH, WORD = 4, r"[^\W_]+"
# The minimum ratio of the correct spelling's count to the typo's: RARE_TYPO_RATIO for a count of 1 or 2,
# REPEATED_TYPO_RATIO for one insertion, deletion or transposition, and SUBSTITUTION_RATIO for other edits, which often
# give a valid word.
RARE_TYPO_RATIO, REPEATED_TYPO_RATIO, SUBSTITUTION_RATIO = 3, 2, 25


@dataclass
class EncodingRule(Rule):
    """Detects mojibake, HTML entities and Unicode replacement characters."""

    def find_violations(self, texts: pd.Series) -> dict[int, Diagnosis]:
        violations = {}
        for index, text in texts[match_pattern(texts, r"(?s).*(?:[^[:ascii:]]|&#?\w+;).*")].items():
            repaired = ftfy.fix_encoding(re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), text))
            if repaired != text or "\ufffd" in text:
                suggestion = None if "\ufffd" in repaired else repaired
                violations[index] = Diagnosis(IssueType.DAMAGED_ENCODING, "has a damaged encoding", suggestion)
        return violations


def compute_fingerprints(texts: pd.Series) -> pd.Series:
    """Return `texts` without case, accents and separators. Signs and separators between digits are preserved."""
    if not match_pattern(texts, "[[:ascii:]]*").all():
        texts = texts.str.normalize("NFKD").str.replace("[\u0300-\u036f]", "", regex=True)
    replacements = ("([0-9])[-.,_/ ]([0-9])", "\\1\x1f\\2"), (r"(.)-+([^-])", r"\1\2"), (r"[\s_,.'’]", "")
    return replace_patterns(texts.str.lower().str.strip(), *replacements)


def find_nearest_spelling(text: str, candidates: list[str]) -> int | None:
    """Return the index of a candidate within a few edits of `text`, ignoring those that differ only in digits."""
    max_edits = 1 if len(text) <= 5 else max(2, len(text) // 6)
    for other, _, index in process.extract(text, candidates, scorer=OSA.distance, score_cutoff=max_edits, limit=3):
        if len(other) > 1 and re.sub("[0-9]+", "0", text) != re.sub("[0-9]+", "0", other):
            return index
    return None


def are_spellings_distinct(spellings: list[str]) -> bool:
    """Return False if most of the frequent `spellings` are within a few edits of another, as in a code column."""
    indices = range(1, min(len(spellings), 200))
    close_count = sum(find_nearest_spelling(spellings[index], spellings[:index]) is not None for index in indices)
    return close_count <= max(len(indices) / 2, 1)


class _TypoIndex:
    """Correct spellings in descending frequency, and their words."""

    def __init__(self) -> None:
        self.spellings: list[str] = []
        self.counts: list[int] = []
        self.words: set[str] = set()

    def add_spelling(self, text: str, count: int) -> None:
        if len(self.spellings) < MAX_TYPO_TARGETS and count >= RARE_TYPO_RATIO:
            self.spellings.append(text[:MAX_LENGTH].lower())
            self.counts.append(count)
            self.words.update(re.findall(WORD, self.spellings[-1]))

    def find_correct_spelling(self, text: str, count: int) -> int | None:
        """Return the index of the spelling of which `text`, with `count` occurrences, is a typo."""
        text = text[:MAX_LENGTH].strip().lower()
        index = find_nearest_spelling(text, self.spellings)
        if index is None or min(len(text), len(correct := self.spellings[index])) < MIN_WORD_LENGTH:
            return None
        words, ratio = set(re.findall(WORD, text)), self.counts[index] / count
        # A text of only known words, such as "Yorkville East" and "Yorkville West", is not a typo.
        if words <= self.words:
            return None
        edit_count, changed_length = OSA.distance(text, correct), sum(map(len, set(re.findall(WORD, correct)) - words))
        if edit_count > max(changed_length // MIN_WORD_LENGTH, 1):
            return None
        is_substitution = len(text) == len(correct) and sorted(text) != sorted(correct)
        # "Plan B", "Engineer II" and "unemployed" are not typos of "Plan A", "Engineer I" and "employed".
        is_label = changed_length < MIN_WORD_LENGTH - 1 and sorted(text) != sorted(correct)
        if is_label or (edit_count > 1 and (text.endswith(correct) or correct.endswith(text))):
            return None
        # A further last letter often gives another valid word, such as "Daniela" or "Austrian".
        is_valid_edit = is_substitution or text[:-1] == correct or correct[:-1] == text
        is_keying_error = edit_count == 1 and changed_length >= MIN_WORD_LENGTH and not is_valid_edit
        min_ratio = RARE_TYPO_RATIO if count <= 2 else REPEATED_TYPO_RATIO if is_keying_error else SUBSTITUTION_RATIO
        return index if ratio >= min_ratio else None


@dataclass
class SpellingRule(Rule):
    """Detects cells that have the fingerprint of a more frequent spelling, or are within a few edits of one."""

    spellings: list[str]  # The repeated values that are correct, most frequent first.
    counts: list[int]
    finds_typos: bool

    @classmethod
    def fit(cls, texts: pd.Series, counts: np.ndarray, is_clean: bool) -> Self:
        """Choose one spelling per fingerprint, as in OpenRefine's key collision clustering, and exclude typos."""
        table = pd.DataFrame(
            {"text": texts, "count": counts, "key": texts if is_clean else compute_fingerprints(texts)}
        )
        # Weight each count by the frequency of its case and separator style, because a variant can be the majority of a
        # small cluster.
        styles = [texts.str.isupper(), texts.str.islower(), texts == texts.str.strip(), texts.str.contains("[-_]")]
        table["weight"] = table["count"] * table["count"].groupby(styles).transform("sum")
        table["total"] = table.groupby("key")["count"].transform("sum")
        table = table[(table["total"] >= 2 - is_clean) & (table["key"] != "")]
        table = table.sort_values(["total", "weight", "text"], ascending=False).drop_duplicates("key")[:MAX_SPELLINGS]
        index, rule = _TypoIndex(), cls([], [], table["total"][table["total"] > 2].sum() > counts.sum() / 2)
        for text, count in zip(table["text"], table["count"].tolist(), strict=True):
            if is_clean or not rule.finds_typos or index.find_correct_spelling(text, count) is None:
                index.add_spelling(text, count)
                rule.spellings.append(text)
                rule.counts.append(count)
        rule.finds_typos = bool(rule.finds_typos and are_spellings_distinct(index.spellings))
        return rule

    @cached_property
    def _typo_index(self) -> tuple[_TypoIndex, list[int]]:
        """The index, and the position in `spellings` of each of its entries."""
        index, positions = _TypoIndex(), np.flatnonzero(np.array(self.counts) >= RARE_TYPO_RATIO).tolist()
        for position in positions if self.finds_typos else ():
            index.add_spelling(self.spellings[position], self.counts[position])
        return index, positions

    def find_violations(self, texts: pd.Series) -> dict[int, Diagnosis]:
        texts, violations = texts[~texts.isin(self.spellings) & (texts.str.strip() != "")], {}
        known = compute_fingerprints(pd.Series(self.spellings, dtype=texts.dtype)).drop_duplicates()
        positions = compute_fingerprints(texts).map(pd.Series(known.index, known.array)).astype(float)
        typo_index, typo_positions = self._typo_index
        for index, text in texts[positions.isna() & self.finds_typos].items():
            if (found := typo_index.find_correct_spelling(text, 1)) is not None:
                positions[index] = typo_positions[found]
        for index, position in positions.dropna().astype(int).items():
            correct, count = self.spellings[position], self.counts[position]
            reason = f"is a variant of {format_cell(correct)}, which occurs {format_occurrences(count)}"
            violations[index] = Diagnosis(IssueType.SPELLING_VARIANT, reason, correct)
        return violations
