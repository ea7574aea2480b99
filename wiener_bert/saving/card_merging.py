"""Regenerate a model card without losing the text and the metadata that users added.

A card's body is a sequence of blocks: headings, code fences and paragraphs. The signature of a generated card lists a
checksum of each block, so every other block is user text.
"""

import functools
import re
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from .redaction import redact_card_metadata

SIGNATURE_PREFIX = "<!-- Written by wiener_bert."
SIGNATURE = SIGNATURE_PREFIX + " Uploads keep added text. Remove this line to stop all updates. Blocks: {checksums} -->"
BASE_MODEL_SENTENCE = "Converted from [{name}](https://huggingface.co/{name})."
# The others identify the cards of Transformers, Trainer and PEFT.
GENERATED_MARKERS = (
    SIGNATURE_PREFIX,
    "card has been automatically generated",
    "card has been generated automatically",
    "# Model Card for Model ID",
)
# The generated blocks of cards without checksums: those of earlier releases, Transformers, Trainer and PEFT.
GENERATED_BLOCK_PATTERNS = (
    r"A .+ model whose attention heads compare .+\nidentity\. Stock .+ classes refuse it\.",
    r"A small Transformer that encodes and reconstructs images or the rows of a table\.",
    r"Converted from \[\S+\]\(\S+\)\.",
    r"It uses custom callables, which `from_pretrained` must be given\.",
    r"```python\n(import wiener_bert  #|from wiener_bert import AnomalyDetector|import onnxruntime).*\n(.*\n){2,3}```",
    r"\| (Name \| Value \||Name \| precision \| recall \| f1 \| support \||Training Loss .+)(\n\|.+)+",
    r"This is the model card of a .+ automatically generated\.",
    r"<!-- This model card has been generated automatically .+\n.+ -->",
    r"This model (is a fine-tuned version of|was trained from scratch) .+ dataset\.(\nIt achieves .+(\n- .+)+)?",
    r"The following hyperparameters were used during training:(\n- .+)+",
    r"(\n?- (PEFT|Transformers|Pytorch|Datasets|Tokenizers) \d\S*)+",
    r"More information needed|## Training procedure",
)
FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
HEADING = re.compile(r"#{1,6} .*")
BLOCK = re.compile(r"^```(?s:.*?)^```.*|^#{1,6} .*|^.*\S.*(?:\n(?!```|#{1,6} ).*\S.*)*", re.MULTILINE)

# The blocks under each heading. A key is the heading, or "" before the first one, and its occurrence number.
Sections = dict[tuple[str, int], list[str]]


def read_card(path: Path | None) -> str:
    """Return the text of the card at `path`, or "" if it does not exist."""
    return path.read_text(encoding="utf-8-sig", errors="replace") if path and path.is_file() else ""


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """Return the metadata and the body of `card`. Invalid metadata raises a ValueError."""
    if not (match := FRONT_MATTER.match(card)):
        return {}, card
    try:
        return dict(yaml.safe_load(match[1]) or {}), card[match.end() :].lstrip("\n")
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ValueError(f"The metadata of README.md is not a valid YAML mapping: {error}") from error


def join_card(metadata: dict[str, Any], body: str) -> str:
    """Return the card with `metadata` as its YAML front matter."""
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n{body}" if metadata else body


def is_user_written(card: str) -> bool:
    """Return whether `card` has a body and none of `GENERATED_MARKERS`."""
    return bool(split_card(card)[1].strip()) and not any(marker in card for marker in GENERATED_MARKERS)


def _compute_block_checksum(block: str) -> str:
    return f"{zlib.crc32(' '.join(block.split()).encode()):08x}"


def append_block_checksums(card: str) -> str:
    """Return `card` with a signature that marks all its blocks as generated."""
    metadata, body = split_card(card)
    checksums = " ".join(dict.fromkeys(map(_compute_block_checksum, BLOCK.findall(body))))
    return join_card(metadata, f"{SIGNATURE.format(checksums=checksums)}\n\n{body}")


def _parse_sections(body: str) -> Sections:
    blocks, occurrences = list[str](), Counter[str]()
    sections = {("", 1): blocks}
    for block in BLOCK.findall(body):
        if HEADING.fullmatch(block):
            occurrences[block] += 1
            blocks = sections[block, occurrences[block]] = []
        else:
            blocks.append(block)
    return sections


@functools.cache
def _list_template_blocks() -> list[str]:
    return BLOCK.findall(ModelCard.from_template(ModelCardData()).text)


def _extract_user_sections(card: str) -> Sections:
    signature = re.search(f"{SIGNATURE_PREFIX}.*?(?:Blocks: (.*?))? -->", body := split_card(card)[1])
    checksums = signature and signature[1]

    def is_generated(block: str) -> bool:
        if checksums:
            return _compute_block_checksum(block) in checksums
        return block in _list_template_blocks() or any(re.fullmatch(each, block) for each in GENERATED_BLOCK_PATTERNS)

    sections = {}
    for (heading, number), blocks in _parse_sections(body.replace(signature[0], "") if signature else body).items():
        user_blocks = [block for block in blocks if not is_generated(block)]
        # Without checksums, a heading above generated blocks counts as generated.
        if user_blocks or (heading and not is_generated(heading) and (checksums or not blocks)):
            sections[heading, number] = user_blocks
    return sections


def _merge_bodies(body: str, cards: list[str]) -> str:
    """Return `body` with the user text of `cards`, each block under its original heading."""
    sections = _parse_sections(body)
    for card in cards:
        for key, blocks in _extract_user_sections(card).items():
            existing = sections.get(key, [])
            sections[key] = existing + [block for block in blocks if block not in existing]
    return (
        "\n\n".join(block for (heading, _), blocks in sections.items() for block in (heading, *blocks) if block) + "\n"
    )


def _merge_metadata(defaults: dict[str, Any], cards: list[str]) -> dict[str, Any]:
    """Return `defaults` updated with the metadata of each card in turn. Tags accumulate."""
    merged = redact_card_metadata(defaults)
    for card in cards:
        metadata = redact_card_metadata(split_card(card)[0])
        # A generated `base_model` describes the previous model.
        if not is_user_written(card) and BASE_MODEL_SENTENCE.format(name=metadata.get("base_model")) in card:
            del metadata["base_model"]
        tags = list(dict.fromkeys([*merged.get("tags", []), *metadata.get("tags", [])]))
        merged |= metadata | ({"tags": tags} if tags else {})
    return merged


def merge_cards(generated: str, *existing: str) -> str:
    """Return the card that replaces the `existing` ones, with no local path in its metadata.

    Args:
        generated: The new card. It receives the user text of `existing`, unless one of those is hand-written.
        *existing: Cards in increasing order of precedence. The last hand-written one provides the whole body.
    """
    cards = [card for card in existing if card]
    for index, card in reversed(list(enumerate(cards))):
        if is_user_written(card):
            metadata, body = split_card(card)
            merged = _merge_metadata({}, cards[: index + 1])
            return card if merged == metadata else join_card(merged, body)
    metadata, body = split_card(generated)
    return join_card(_merge_metadata(metadata, cards), _merge_bodies(body, cards))


def is_user_text_missing(previous: str, card: str) -> bool:
    """Return whether `card` lacks user text that the card `previous` has."""
    return any(block not in card for blocks in _extract_user_sections(previous).values() for block in blocks)
