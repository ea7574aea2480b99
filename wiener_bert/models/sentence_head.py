"""The modules with which sentence-transformers turns hidden states into one embedding, read from their saved files."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

# Older configs have one flag per mode. The results are concatenated in this order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
DENSE_FIELDS = {"in_features", "out_features", "bias", "activation_function"}


def _pool_tokens(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """Reduce `(batch, length, width)` to `(batch, width)`. `mask` is 1 at tokens, and 0 at padding on either side."""
    mask = mask.to(states.dtype)[..., None]
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).amax(1)
    ranks, count = mask.cumsum(1) * mask, mask.sum(1, keepdim=True).clamp_min(1)
    weights = {
        "cls": (ranks == 1).to(states.dtype),
        "lasttoken": (ranks == count).to(states.dtype),
        "mean": mask / count,
        "mean_sqrt_len_tokens": mask / count.sqrt(),
        "weightedmean": ranks / (count * (count + 1) / 2),
    }
    return (states * weights[mode]).sum(1)


class _Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return functional.normalize(embeddings, dim=-1)


def _load_dense(directory: Path, config: dict[str, Any]) -> nn.Module:
    activation = getattr(nn, config["activation_function"].rpartition(".")[2], None)
    options = {name for name, value in config.items() if value not in (False, "sentence_embedding")} - DENSE_FIELDS
    if options or activation is None:
        raise NotImplementedError(f"a Dense module with the config {config}")
    linear = nn.Linear(config["in_features"], config["out_features"], config["bias"], device="meta")
    weights = load_file(directory / "model.safetensors")
    linear.load_state_dict({name.removeprefix("linear."): x.float() for name, x in weights.items()}, assign=True)
    return nn.Sequential(linear, activation())


class SentenceHead(nn.Module):
    """The Pooling module of a saved sentence-transformers model, and the Dense and Normalize modules after it.

    Args:
        directory: The directory with `modules.json`.

    Raises:
        NotImplementedError: If the model has other modules. The message names them.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__()
        modules = json.loads((directory / "modules.json").read_bytes())
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize", "Dropout"}:
            raise NotImplementedError(f"the modules {', '.join(kinds)}")
        self.layers = nn.Sequential()
        for kind, module in zip(kinds, modules, strict=True):
            path = directory / Path(module["path"]).name
            config = json.loads((path / "config.json").read_bytes()) if kind in ("Pooling", "Dense") else {}
            if kind == "Pooling":
                modes = config.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)]
                self.modes = [modes] if isinstance(modes, str) else modes or ["mean"]
                self.includes_prompt = config.get("include_prompt", True)
            elif kind in ("Dense", "Normalize"):
                self.layers.append(_load_dense(path, config) if kind == "Dense" else _Normalize())

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """Return the embeddings `(batch, width)` of `states` `(batch, length, hidden_size)`."""
        return self.layers(torch.cat([_pool_tokens(states, mask, mode) for mode in self.modes], -1))
