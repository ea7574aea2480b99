import re

import peft
import pytest
import tiny
from transformers import GPT2Config, Trainer, TrainingArguments
from transformers.utils.hub import create_and_tag_model_card

from wiener_bert import WienerBertConfig, make_bert_model
from wiener_bert.saving.card_merging import is_user_written, merge_cards, split_card
from wiener_bert.saving.cards import build_model_card
from wiener_bert.saving.checkpoints import PortableConfig


def test_card_contains_family_name_and_sizes():
    class Config(PortableConfig, GPT2Config):
        auto_classes = {"AutoConfig": "code.WienerGPT2Config", "AutoModelForCausalLM": "code.WienerGPT2LMHeadModel"}

    card = build_model_card(Config(n_embd=48, n_layer=3, wiener_metric={}, architectures=["WienerGPT2LMHeadModel"]))
    for part in ("# Wiener GPT2", "| hidden_size | 48 |", "| num_hidden_layers | 3 |", "import AutoModelForCausalLM"):
        assert part in card
    assert "BERT" not in card


def test_nested_metrics_are_tabulated_and_labels_are_escaped():
    metrics = {"accuracy": 0.75, "per_class": {"good": {"f1": 0.5, "rows": 3}, "<b>|[x](y)": {"f1": 1}}}
    card = build_model_card(WienerBertConfig(**tiny.SIZE), metrics=metrics)
    assert "| accuracy | 0.75 |" in card
    assert "## Per class\n\n| Name | f1 | rows |\n| --- | --- | --- |\n| good | 0.5 | 3 |" in card
    assert "<b>" not in card
    assert "[x]" not in card


@pytest.mark.parametrize(
    ("card", "expected"),
    [("", False), ("---\nlicense: mit\n---\n", False), ("Mine", True), ("---\ntags: []\n---\nMine\n---\n", True)],
)
def test_card_with_body_and_no_marker_is_user_written(card, expected):
    assert is_user_written(card) == expected


def make_card(accuracy=0.5, **fields):
    return build_model_card(WienerBertConfig(**tiny.SIZE, **fields), metrics={"accuracy": accuracy})


@pytest.fixture(params=["current", "without checksums", "trainer", "transformers", "peft"])
def generated_card(request, tmp_path):
    if request.param == "current":
        return make_card(0.25, wiener_base_model="me/old")
    if request.param == "without checksums":
        signature = "<!-- Written by wiener_bert. Remove this line to keep your edits through the next upload. -->"
        return re.sub("<!--.*-->", signature, make_card(0.25, wiener_base_model="me/old"))
    if request.param == "transformers":
        request.getfixturevalue("hub").repos["me/model"] = {}
        return str(create_and_tag_model_card("me/model"))
    model, rows = make_bert_model(**tiny.SIZE), tiny.make_examples()
    if request.param == "peft":
        peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path)
    else:
        trainer = Trainer(
            model, TrainingArguments(tmp_path, max_steps=1, use_cpu=True, eval_strategy="epoch"), None, rows, rows
        )
        trainer.train()
        trainer.create_model_card()
    return (tmp_path / "README.md").read_text()


def test_merge_replaces_generated_text_and_preserves_added_text(generated_card):
    new_card = make_card()
    assert split_card(merge_cards(new_card, generated_card))[1] == split_card(new_card)[1]
    assert "me/old" not in merge_cards(new_card, generated_card)
    addition = "## Usage\n\n### Example\n\n```python\n# Comment\n\n\nrun()\n```\n\n### Example\n\nSame\n\nSame\n"
    merged = merge_cards(new_card, f"{generated_card}\n\n{addition}")
    assert split_card(merged)[1] == f"{split_card(new_card)[1]}\n{addition}"
    assert merge_cards(new_card, merged, merged) == merged


def test_added_table_with_name_column_is_preserved(generated_card):
    table = "| Name | Role |\n| --- | --- |\n| Ana | Author |"
    assert table in merge_cards(make_card(), f"{generated_card}\n\n## Contributors\n\n{table}\n")


def test_user_text_inside_generated_section_keeps_its_position():
    edited = make_card(0.25).replace("## Settings", "Needs 2 GB.\n\n## Settings").replace("refuse it.", "reject it.")
    merged = merge_cards(make_card(), edited)
    assert "```\n\nNeeds 2 GB.\n\n## Settings" in merged
    assert "reject it." in merged
    assert "| accuracy | 0.25 |" not in merged


def test_base_model_set_by_user_overrides_generated_one():
    edited = make_card(wiener_base_model="me/old").replace("base_model: me/old", "base_model: me/custom")
    assert split_card(merge_cards(make_card(wiener_base_model="me/new"), edited))[0]["base_model"] == "me/custom"


def test_invalid_metadata_is_rejected():
    with pytest.raises(ValueError, match="not a valid YAML mapping"):
        merge_cards(make_card(), "---\ntags: [\n---\n")
