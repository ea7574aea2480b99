"""The parameters of `AnomalyDetector` that fitting reads."""

from typing import Any, Protocol

from ..saving.atomic import StrPath


class Settings(Protocol):
    image_shape: tuple[int, ...] | None
    attention: str
    scoring: str
    false_alarm_rate: float
    steps: int | None
    max_reference_rows: int
    model_config: dict[str, Any] | None
    assume_clean: bool
    encoder: StrPath | None
    roles: dict[Any, str] | None
