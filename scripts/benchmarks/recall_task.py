"""Associative recall, a task that requires attention: look up the value that was stored under a key.

Sixteen tokens carry distinct keys (word ids, of 32) and values (token-type ids, of 8). Token 0 repeats one key
with a ninth type, and the label is that key's value.
"""

from collections.abc import Callable
from typing import Any

import torch

from wiener_bert import make_bert_model

KEY_COUNT, VALUE_COUNT, PAIR_COUNT = 32, 8, 16
HEAD_SIZE = 64


def make_batch(size: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    keys = torch.rand(size, KEY_COUNT, generator=generator).argsort(1)[:, :PAIR_COUNT]
    values = torch.randint(VALUE_COUNT, (size, PAIR_COUNT), generator=generator)
    query_indices = torch.randint(PAIR_COUNT, (size, 1), generator=generator)
    return {
        "input_ids": torch.cat([keys.gather(1, query_indices), keys], 1),
        "token_type_ids": torch.cat([torch.full((size, 1), VALUE_COUNT), values], 1),
        "labels": values.gather(1, query_indices)[:, 0],
    }


def train_to_target_accuracy(
    seed: int, max_steps: int, change_model: Callable[[Any], None] | None = None, **settings: Any
) -> tuple[int | None, float]:
    """Return the step at which accuracy on 1,000 held-out examples reaches 99% (or None), and the last accuracy."""
    torch.manual_seed(seed)
    model = make_bert_model(
        num_labels=VALUE_COUNT,
        vocab_size=KEY_COUNT,
        type_vocab_size=VALUE_COUNT + 1,
        pad_token_id=None,
        intermediate_size=64,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        **settings,
    )
    if change_model is not None:
        change_model(model)
    generator = torch.Generator().manual_seed(seed)
    held_out = make_batch(1000, generator)
    # Trainer is not used, because the result is a step count at a constant learning rate.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    accuracy = 0.0
    for step in range(1, max_steps + 1):
        model.train()(**make_batch(64, generator)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or accuracy > 0.5:
            with torch.no_grad():
                accuracy = (model.eval()(**held_out).logits.argmax(1) == held_out["labels"]).float().mean().item()
            if accuracy >= 0.99:
                return step, accuracy
    return None, accuracy
