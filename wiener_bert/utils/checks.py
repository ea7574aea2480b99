"""Argument validation. Each error message names the argument."""

import math
from numbers import Real
from typing import Any


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Raise `ValueError` unless `value` is in `choices`.

    Args:
        name: The argument name, for the error message.
        value: The value to validate.
        choices: The allowed values.
    """
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_number(name: str, value: Any, *, above: float = -math.inf, at_least: float = -math.inf) -> None:
    """Raise `ValueError` unless `value` is a finite real number within the bounds. A bool is rejected.

    Args:
        name: The argument name, for the error message.
        value: The value to validate.
        above: The exclusive lower bound.
        at_least: The inclusive lower bound.
    """
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and above < value < math.inf and value >= at_least):
        bound = f" above {above}" if above > -math.inf else ""
        bound += f" of at least {at_least}" if at_least > -math.inf else ""
        raise ValueError(f"`{name}` must be a finite number{bound}; got {value!r}.")


def check_count(name: str, value: Any, at_least: int = 1) -> None:
    """Raise `ValueError` unless `value` is an integer within the bound. A bool is rejected.

    Args:
        name: The argument name, for the error message.
        value: The value to validate.
        at_least: The inclusive lower bound.
    """
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < at_least:
        raise ValueError(f"`{name}` must be an integer of at least {at_least}; got {value!r}.")
