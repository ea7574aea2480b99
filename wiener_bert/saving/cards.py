"""Generate model cards."""

import html
import json
import re
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedConfig

from .card_merging import BASE_MODEL_SENTENCE, append_block_checksums, join_card

SIZE_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads")
AUTOENCODER_FIELDS = ("attention", "decoder", "loss", "num_features", "image_shape", "hidden_size")

WIENER_SUMMARY = """# Wiener {family}

A {family} model whose attention heads compare a query and a key by how far the Wiener filter between them is from the
identity. Stock {family} classes refuse it."""
AUTOENCODER_SUMMARY = """# Transformer autoencoder

A small Transformer that encodes and reconstructs images or the rows of a table."""
LOAD_MODEL = """```python
import wiener_bert  # or, without the package, pass trust_remote_code=True below
from transformers import {auto}

model = {auto}.from_pretrained("{repo_id}")
```"""
LOAD_DETECTOR = """```python
from wiener_bert import AnomalyDetector

scores = AnomalyDetector.from_pretrained("{repo_id}").decision_function(rows)
```"""
LOAD_ONNX = """```python
import onnxruntime
from huggingface_hub import snapshot_download

session = onnxruntime.InferenceSession(snapshot_download("{repo_id}") + "/model.onnx")
```"""
LOAD_ADAPTER = """```python
from peft import PeftModel

model = PeftModel.from_pretrained(base_model, "{repo_id}")
```"""
LOADING_SAMPLES = {"model": LOAD_MODEL, "adapter": LOAD_ADAPTER, "detector": LOAD_DETECTOR, "onnx": LOAD_ONNX}


def _escape_cell(value: Any) -> str:
    """Return `value` as the text of a table cell, with HTML and Markdown escaped."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    escaped = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[\\`*|\[\]~$]|(?<!\w)_", lambda mark: f"&#{ord(mark[0])};", escaped)


def _format_table(title: str, rows: dict[str, dict[str, Any]]) -> str:
    """Return a Markdown section with a table. `rows` maps each row name to its cells by column."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    header = ["Name", *columns]
    body = [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
    lines = [f"| {' | '.join(map(_escape_cell, cells))} |" for cells in (header, ["---"] * len(header), *body)]
    return "\n".join([f"## {title}", "", *lines]) if rows else ""


def _format_metric_tables(metrics: dict[str, Any]) -> list[str]:
    """Return one table of the scalar metrics, and one for each nested dict, such as the per-class scores."""
    plain = {name: {"Value": value} for name, value in metrics.items() if not isinstance(value, dict)}
    tables = [_format_table("Validation metrics", plain)]
    for title, group in metrics.items():
        if isinstance(group, dict):
            rows = {name: row if isinstance(row, dict) else {"Value": row} for name, row in group.items()}
            tables.append(_format_table(_escape_cell(title.replace("_", " ").capitalize()), rows))
    return tables


def build_model_card(
    config: PreTrainedConfig,
    repo_id: str | None = None,
    metrics: dict[str, Any] | None = None,
    kind: str = "model",
    tags: Iterable[str] = (),
) -> str:
    """Return the signed card of a Wiener model or an autoencoder.

    Args:
        config: The config of the model.
        repo_id: The name in the loading example.
        metrics: Validation metrics. Each nested dict becomes a separate table.
        kind: A key of `LOADING_SAMPLES`.
        tags: Additional tags for the metadata.
    """
    saved = config.to_dict()
    # Families store these under different names, which the config's attributes map.
    settings = {name: getattr(config, name) for name in SIZE_FIELDS if hasattr(config, name)}
    if "wiener_metric" in saved:
        settings |= {name: saved[name] for name in saved if name.startswith("wiener_") and name != "wiener_metric"}
        settings |= saved["wiener_metric"]
        family = saved["auto_map"]["AutoConfig"].rpartition(".")[2].removeprefix("Wiener").removesuffix("Config")
        summary = WIENER_SUMMARY.format(family=family.replace("Bert", "BERT"))
    else:
        settings |= {name: saved[name] for name in AUTOENCODER_FIELDS}
        summary = AUTOENCODER_SUMMARY
    architecture = (saved.get("architectures") or [""])[0]
    auto = next((auto for auto, target in saved["auto_map"].items() if target.endswith(f".{architecture}")), None)
    # The base of an adapter is the Wiener model, not the stock model from which that was converted.
    base_model = None if kind == "adapter" else saved.get("wiener_base_model")
    metadata: dict[str, Any] = {"base_model": base_model} if base_model else {}
    metadata["library_name"] = "peft" if kind == "adapter" else "transformers"
    metadata["tags"] = sorted({"wiener-bert", *tags, *(["anomaly-detection"] if kind == "detector" else [])})
    sections = [
        summary,
        BASE_MODEL_SENTENCE.format(name=base_model) if base_model else "",
        "## How to load",
        LOADING_SAMPLES[kind].format(auto=auto or "AutoModel", repo_id=repo_id or "NAME_OR_DIRECTORY"),
        "It uses custom callables, which `from_pretrained` must be given." if saved.get("wiener_custom") else "",
        _format_table("Settings", {name: {"Value": value} for name, value in settings.items()}),
        *_format_metric_tables(metrics or {}),
    ]
    return append_block_checksums(join_card(metadata, "\n\n".join(filter(None, sections)) + "\n"))
