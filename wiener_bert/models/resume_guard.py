"""Prevent a weights file from loading into a model with different attention.

Trainer resumes with `load_state_dict(weights, strict=False)`, which ignores `config.json` and unexpected keys. So the
file itself holds two guards: normalization weights have the shape `(size, 1)`, which a stock model rejects, and one
tensor holds the attention settings, which a Wiener model compares with its own. `state_dict()` has neither.
"""

import json
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter

from ..attention.heads import get_distance_scale
from .configuration import FROM_SCRATCH_FIELDS
from .families import Family

SETTINGS_KEY = "wiener_settings"
GUARDED_FIELDS = (
    "model_type",
    "num_attention_heads",
    "wiener_metric",
    "wiener_gamma",
    "wiener_carrier",
    "wiener_custom",
    *FROM_SCRATCH_FIELDS,
)


def _encode_settings(config: Any) -> str:
    scale = config.wiener_scale if config.family.kind == "derived" else get_distance_scale(config)
    settings = {name: getattr(config, name, None) for name in GUARDED_FIELDS} | {"wiener_scale": scale}
    return json.dumps(settings, default=lambda number: number.item())


def _restore_guard_shape(weight: Tensor) -> Tensor:
    return weight[:, 0] if weight.shape[1:] == (1,) else weight


def add_resume_guards(state: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """Return `state` with the guard weights reshaped to `(size, 1)`, and `config`'s settings under `SETTINGS_KEY`."""
    names = [name for name, x in state.items() if name.endswith(config.family.guard_weights) and x.ndim == 1]
    settings = torch.tensor(list(_encode_settings(config).encode()), dtype=torch.uint8, device="cpu")
    return state | {name: state[name][:, None] for name in names} | {SETTINGS_KEY: settings}


def check_resume_guards(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """`load_state_dict` pre-hook that removes both guards, and raises a ValueError if the settings differ."""
    if (encoded := state.pop(prefix + SETTINGS_KEY, None)) is not None:
        saved, current = json.loads(bytes(encoded.tolist())), json.loads(_encode_settings(model.config))
        for name, value in (saved | {name: saved.get(name, False) for name in FROM_SCRATCH_FIELDS}).items():
            if current.get(name) != value:
                raise ValueError(
                    f"These weights were saved with `{name}={value!r}`, but this model has {current.get(name)!r}. To "
                    "resume, build the model with the same settings. To change them, pass them to `from_pretrained`."
                )
    for name in [
        name for name in state if name.startswith(prefix) and name.endswith(model.config.family.guard_weights)
    ]:
        state[name] = _restore_guard_shape(state[name])


def reject_wiener_weights(_: Any, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """`load_state_dict` pre-hook of a stock model that rejects Wiener weights with an explicit error message."""
    if prefix + SETTINGS_KEY in state:
        raise ValueError("These weights were saved by a Wiener model, but this model has dot-product attention.")


class _RestoreGuardShape(ConversionOps):
    """The weight conversion that undoes the shape guard in `from_pretrained`.

    Its reverse, used on saving, is a no-op.
    """

    def __init__(self, is_reversed: bool = False) -> None:
        self.is_reversed = is_reversed

    def convert(
        self, input_dict: dict[str, Any], target_patterns: list[str], model: Any = None, **_: Any
    ) -> dict[str, Tensor]:
        (weights,) = input_dict.values()
        weight = weights[0] if isinstance(weights, list) else weights
        # A stock class that loads a Wiener config.json also runs this conversion, and must keep the guarded shape.
        is_loading = not self.is_reversed and any(hasattr(module, "get_wiener_heads") for module in model.modules())
        return {target_patterns[0]: _restore_guard_shape(weight) if is_loading else weight}

    @property
    def reverse_op(self) -> ConversionOps:
        return _RestoreGuardShape(not self.is_reversed)


def register_guard_conversion(family: Family) -> None:
    """Make `from_pretrained` restore the shape of `family.guard_weights`."""
    converters = [WeightConverter(name, name, operations=[_RestoreGuardShape()]) for name in family.guard_weights]
    register_checkpoint_conversion_mapping(family.wiener_type, converters, overwrite=True)
