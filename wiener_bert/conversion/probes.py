"""Find inputs that reach every attention module of a model, and compare two models on them."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from ..attention.caching import CACHE_KEYWORDS
from ..models.families import get_family
from ..models.injection import find_attention_modules
from .calibration import run_model, use_eval_mode
from .inputs import Batch, iter_input_choices, make_synthetic_batch


class Probe(NamedTuple):
    """Inputs for the submodule at `path`, such as the base model or one tower."""

    path: str
    batch: Batch


def _iter_candidates(model: PreTrainedModel, pending: set[nn.Module]) -> Iterator[tuple[str, list[str] | None]]:
    """Yield the path and input names of each submodel with `pending` modules. None selects `make_inputs`."""
    if get_family(model.config.model_type).make_inputs is not None:
        yield "", None
    parts = [(path, part) for path, part in model.named_modules() if isinstance(part, PreTrainedModel)]
    for path, part in sorted(parts, key=lambda item: item[1] is not model.base_model):
        for names in iter_input_choices(part):
            if not pending.isdisjoint(part.modules()):
                yield path, names


def find_probes(model: PreTrainedModel) -> list[Probe]:
    """Return probes that together call every attention module of the stock `model`, or raise a ValueError."""
    family, probes, errors = get_family(model.config.model_type), [], []
    pending, reached = set(find_attention_modules(model, family)), set[nn.Module]()
    with ExitStack() as hooks, use_eval_mode(model):
        for attention in pending:
            hooks.enter_context(attention.register_forward_hook(lambda module, *_: reached.add(module)))
        for path, names in _iter_candidates(model, pending):
            part = model.get_submodule(path)
            reached.clear()
            try:
                batch = family.make_inputs(model) if names is None else make_synthetic_batch(part, names=names)  # type: ignore[misc]
                run_model(part, batch)
            except Exception as error:  # A model may raise any exception type for unsupported synthetic inputs.
                errors.append(error)
            else:
                probes += [Probe(path, batch)] if reached & pending else []
                pending -= reached
    if pending:
        path = next(path for path, module in model.named_modules() if module in pending)
        cause = f" ({type(errors[0]).__name__}: {errors[0]})" if errors else ""
        raise ValueError(
            f"No synthetic input reaches `{path}` of this {type(model).__name__}{cause}. Pass `make_inputs` to "
            "`register_family`."
        ) from (errors[0] if errors else None)
    return probes


def _list_tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() and output.ndim > 1 and output.numel() else []
    items = output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else ()
    return [x for item in items for x in _list_tensors(item)]


def compute_cosines(outputs: Sequence[Any]) -> list[Tensor]:
    """Return the cosines along the last dimension, for each floating-point tensor in the `outputs` of two models."""
    expected_tensors, actual_tensors = map(_list_tensors, outputs)
    if not expected_tensors or [x.shape for x in expected_tensors] != [x.shape for x in actual_tensors]:
        raise ValueError("The two models do not return floating-point tensors of the same shapes.")
    return [
        torch.cosine_similarity(x.float(), y.float(), -1, eps=1e-30)
        .masked_fill((x == y).all(-1), 1)
        .nan_to_num(0)
        .cpu()
        for x, y in zip(expected_tensors, actual_tensors, strict=True)
    ]


def compute_min_cosine(outputs: Sequence[Any], mask: Tensor | None = None) -> float:
    """Return the minimum, over the tensors in `outputs`, of the mean cosine of their unmasked vectors."""
    return min(
        (cosines if mask is None or mask.shape != cosines.shape else cosines[mask.cpu() != 0]).mean().item()
        for cosines in compute_cosines(outputs)
    )


def _iter_padding_variants(batch: Batch) -> Iterator[Batch]:
    """Yield `batch`, and a padded copy: without padding, Transformers passes no mask, which is another code path."""
    yield batch
    if (mask := batch.get("attention_mask")) is not None and mask.ndim == 2 and mask.shape[1] > 1 and mask.all():
        yield batch | {"attention_mask": mask * (torch.arange(mask.shape[1], device=mask.device) < mask.shape[1] // 2)}


def measure_min_cosine(stock: PreTrainedModel, wiener: PreTrainedModel, probes: Sequence[Probe]) -> float:
    """Return the lowest `compute_min_cosine` of two models over `probes`, with and without padding."""
    with use_eval_mode(stock), use_eval_mode(wiener):
        return min(
            compute_min_cosine(
                [run_model(x.get_submodule(path), batch) for x in (stock, wiener)], batch.get("attention_mask")
            )
            for path, unpadded in probes
            for batch in _iter_padding_variants(unpadded)
        )


def run_cached_step(model: PreTrainedModel, probe: Probe) -> Any:
    """Return the output for one more token after filling a cache with `probe`, or None if the model has no cache."""
    part, name = (
        model.get_submodule(probe.path),
        "decoder_input_ids" if "decoder_input_ids" in probe.batch else "input_ids",
    )
    keywords = [keyword for keyword in CACHE_KEYWORDS if keyword in inspect.signature(part.forward).parameters]
    if not keywords or name not in probe.batch:
        return None
    batch = {key: x for key, x in probe.batch.items() if key != "attention_mask"}
    with use_eval_mode(model):
        output = run_model(part, batch | {name: batch[name][:, :-1]}, use_cache=True)
        caches = [x for x in output.values() if isinstance(x, Cache)] if isinstance(output, dict) else []
        options = {keywords[0]: caches[0], "use_cache": True} if caches else None
        return options and run_model(part, batch | {name: batch[name][:, -1:]}, **options)
