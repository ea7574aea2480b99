"""Compare variants of Wiener attention with the same variants of the matched dot product, on four small tasks.

The data are IMDB's training split (Maas et al., 2011), scikit-learn's digits (Alpaydin and Kaynak, 1998) and a
synthetic recall task.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import recall_task
import torch
from benchmark_learning import SEQUENCE_LENGTH, VOCABULARY_SIZE, train_subword_tokenizer
from benchmarking import format_mean_and_range, load_texts, print_header, print_row
from sklearn.datasets import load_digits
from transformers import DataCollatorForLanguageModeling, get_linear_schedule_with_warmup

from wiener_bert import WienerBertConfig, WienerBertLMHeadModel, WienerSelfAttention, make_bert_model, make_model
from wiener_bert.commands import demo
from wiener_bert.text.matched_dot import MatchedDotAttention

LANGUAGE_MODEL_SIZE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 128}
BATCH_SIZE, STEP_COUNT, VALIDATION_ROWS, TRAINING_DIGITS = 32, 1000, 1000, 1200
LAG_PENALTY = {
    "wiener_metric": {"penalty_function": "gaussian", "std": 1.0},
    "wiener_qk_norm": True,
    "wiener_relative_positions": True,
}


def apply_identity(model: Any) -> None:
    pass


def freeze_gains(model: Any) -> None:
    for heads in model.get_wiener_heads():
        heads.log_gains.requires_grad_(False)


def zero_biases(model: Any) -> None:
    for heads in model.get_wiener_heads():
        heads.query.bias.data.zero_()
        heads.key.bias.data.zero_()


def increase_scale(model: Any) -> None:
    for heads in model.get_wiener_heads():
        heads.scaling *= 1.5


# Maps each variant to its config fields and a function that modifies the initialized model.
VARIANTS: dict[str, tuple[dict[str, Any], Callable[[Any], None]]] = {
    "Defaults": ({}, apply_identity),
    "1.5 times the scale": ({}, increase_scale),
    "Fixed gains": ({}, freeze_gains),
    "Zero biases": ({}, zero_biases),
    "Gaussian lag penalty": (LAG_PENALTY, apply_identity),
}


def train_model(
    model: Any, rows: torch.Tensor, compute_loss: Callable[..., torch.Tensor], learning_rate: float
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, STEP_COUNT // 10, STEP_COUNT)
    model.train()
    for indices in torch.randint(len(rows), (STEP_COUNT, BATCH_SIZE)):
        compute_loss(rows[indices]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.eval()


@functools.cache
def load_token_rows(data_directory: str | None) -> tuple[Any, torch.Tensor]:
    texts = load_texts(data_directory, "imdb", "train", 8000)
    tokenizer = train_subword_tokenizer(texts)
    ids = torch.tensor([token for row in tokenizer(texts)["input_ids"] for token in row])
    return tokenizer, ids[: len(ids) - len(ids) % SEQUENCE_LENGTH].view(-1, SEQUENCE_LENGTH)


def score_language_model(
    is_causal: bool, data_directory: str | None, attention: type, variant: str, seed: int
) -> float:
    (tokenizer, rows), (fields, change_model) = load_token_rows(data_directory), VARIANTS[variant]
    fields, collator = (
        fields | LANGUAGE_MODEL_SIZE | {"vocab_size": VOCABULARY_SIZE},
        DataCollatorForLanguageModeling(tokenizer),
    )
    torch.manual_seed(seed)
    if is_causal:
        model = WienerBertLMHeadModel(
            WienerBertConfig(is_decoder=True, use_cache=False, **fields), wiener_attention=attention
        )
    else:
        model = make_model("MaskedLM", attention, **fields)
    change_model(model)

    def compute_loss(ids: torch.Tensor) -> torch.Tensor:
        if is_causal:
            return model(ids, labels=ids).loss
        inputs, labels = collator.torch_mask_tokens(ids.clone(), ids < len(tokenizer.all_special_ids))
        return model(inputs, labels=labels, labeled_logits_only=True).loss

    train_model(model, rows[VALIDATION_ROWS:], compute_loss, 1e-3)
    torch.manual_seed(0)
    with torch.no_grad():
        return compute_loss(rows[:VALIDATION_ROWS]).item()


def score_digits(attention: type, variant: str, seed: int) -> float:
    (images, labels), (fields, change_model) = load_digits(return_X_y=True), VARIANTS[variant]
    torch.manual_seed(seed)
    rows = torch.cat([demo.tokenize_images(images), torch.tensor(labels)[:, None]], 1)[torch.randperm(len(labels))]
    change_model(model := make_bert_model(attention, num_labels=10, **demo.CLASSIFIER_CONFIG | fields))
    train_model(model, rows[:TRAINING_DIGITS], lambda x: model(x[:, :-1], labels=x[:, -1]).loss, 2e-3)
    held_out = rows[TRAINING_DIGITS:]
    return (model(held_out[:, :-1]).logits.argmax(1) == held_out[:, -1]).float().mean().item()


def score_recall(attention: type, variant: str, seed: int) -> float:
    fields, change_model = VARIANTS[variant]
    return recall_task.train_to_target_accuracy(seed, 500, change_model, wiener_attention=attention, **fields)[0] or 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a directory with imdb/ (default: the Hub)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--tasks", nargs="+", choices=["Masked", "Causal", "Recall", "Digits"], help="default: all")
    args = parser.parse_args()
    tasks = {
        "Masked LM, loss": (functools.partial(score_language_model, False, args.data), 3),
        "Causal LM, loss": (functools.partial(score_language_model, True, args.data), 3),
        "Recall, steps to 99%": (score_recall, 0),
        "Digits, accuracy": (score_digits, 3),
    }
    tasks = {name: task for name, task in tasks.items() if name.startswith(tuple(args.tasks or [""]))}
    print_header("Variant", "Attention", *tasks)
    for variant in args.variants:
        for name, attention in {"Wiener": WienerSelfAttention, "Matched dot": MatchedDotAttention}.items():
            if attention is WienerSelfAttention or "wiener_metric" not in VARIANTS[variant][0]:
                cells = [
                    format_mean_and_range([score(attention, variant, seed) for seed in args.seeds], digits)
                    for score, digits in tasks.values()
                ]
                print_row(variant, name, *cells)


if __name__ == "__main__":
    main()
