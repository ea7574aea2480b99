"""Integration with PEFT, which has no entries for the Wiener model types."""

import functools
import logging
from importlib import import_module
from typing import Any

from .families import Family

BERT_PROJECTIONS = ("query", "key", "value")


@functools.cache
def _patch_peft_upload() -> None:
    """Route `PeftModel.push_to_hub` through this package if the base model is a Wiener model.

    PEFT has no hook for this. Its method publishes the local path of the base model, and overwrites the card.
    """
    peft_class = import_module("peft").PeftModel
    original_method = peft_class.push_to_hub

    @functools.wraps(original_method)
    def push_to_hub(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.get_base_model(), "push_wrapper_to_hub", original_method)(self, *args, **kwargs)

    peft_class.push_to_hub = push_to_hub


def register_peft_targets(family: Family) -> None:
    """Add `family.wiener_type` to PEFT's tables of default target modules and patch its upload, if installed."""
    try:
        tables = vars(import_module("peft.utils.constants"))
    except ImportError:
        return
    _patch_peft_upload()
    for name, table in tables.items():
        if not name.startswith("TRANSFORMERS_MODELS_TO_") or family.wiener_type in table:
            continue
        bert_targets = table.get("bert", [""])
        # PEFT has no entry for some families, and outdated module names for others.
        if family.kind != "derived" and set(bert_targets) <= set(BERT_PROJECTIONS):
            projection_names = dict(zip(BERT_PROJECTIONS, family.projections * 3, strict=False))
            table[family.wiener_type] = sorted({projection_names[target] for target in bert_targets})
        elif family.model_type in table:
            table[family.wiener_type] = table[family.model_type]


def warn_if_base_is_unsaved(model: Any) -> None:
    """Warn that an adapter of `model` cannot record its base model, because that has no `name_or_path`."""
    if not model.name_or_path:
        logging.getLogger(__name__).warning(
            "This model has no `name_or_path`, so its adapter will name no base model, and `AutoPeftModel` cannot load "
            "it. Call `save_pretrained` and `from_pretrained` before you add the adapter, or load the adapter with "
            "`PeftModel.from_pretrained(model, adapter_directory)`."
        )
