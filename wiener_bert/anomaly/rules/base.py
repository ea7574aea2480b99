"""The interface of a rule, and the application of a column's rules in sequence."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import pandas as pd

from ...tables.formats import ValueFormat
from ..findings import Diagnosis
from ..formatting import format_cell


class Rule(ABC):
    """The base class of rules. Each subclass is a dataclass, whose fields are serialized."""

    @abstractmethod
    def find_violations(self, texts: pd.Series) -> dict[int, Diagnosis]:
        """Return the diagnoses of the faulty `texts` by index. Each reason omits its subject, the column name."""

    def replace_format(self, value_format: ValueFormat) -> Self:
        """Return a rule that uses the decimal mark and date order of `value_format`."""
        return replace(self, value_format=value_format) if hasattr(self, "value_format") else self  # type: ignore[type-var]


def apply_rules(rules: Sequence[Rule], texts: pd.Series) -> tuple[pd.Series, dict[int, Diagnosis]]:
    """Return `texts` with the suggestions applied, and the diagnoses. Each rule receives the previous output."""
    diagnoses: dict[int, Diagnosis] = {}
    repaired = texts.copy()
    for rule in rules:
        violations = rule.find_violations(repaired)
        suggestions = {index: each.suggestion for index, each in violations.items() if each.suggestion is not None}
        if suggestions:
            repaired[list(suggestions)] = list(suggestions.values())
        diagnoses = violations | diagnoses
    originals = texts[list(diagnoses)].to_dict()
    return repaired, {
        index: Diagnosis(each.issue_type, f"{format_cell(text)} {each.reason}", None if repair == text else repair)
        for (index, each), text, repair in zip(
            diagnoses.items(), originals.values(), repaired[list(diagnoses)], strict=True
        )
    }
