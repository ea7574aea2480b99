"""Raise the Wiener share, and train the query and key projections to preserve the original model's outputs."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..models.injection import find_attention_modules
from ..training.isolation import train_in_isolation
from .agreement import WienerShareMeter
from .calibration import Batch, attach_observer, make_padded_batch, run_model
from .gains import set_gains
from .key_power import center_keys, set_wiener_share

MAX_STEPS = 600
# More than MAX_EPOCHS epochs would overfit a small set of texts.
MAX_EPOCHS = 5
TOKENS_PER_BATCH = 512
LEARNING_RATE = 2.5e-4
# The query norm divided by the carrier amplitude. At this ratio, the frequency weights depend slightly on the query.
QUERY_TO_CARRIER_RATIO = 0.04
# Training tends to shrink the keys instead of compensating for their power, so the Wiener share is reset periodically.
STEPS_BETWEEN_CORRECTIONS = 50
# WIENER_SHARE_MARGIN raises the target, so that the Wiener share also holds on other texts and after fine-tuning.
WIENER_SHARE_MARGIN = 1.22
SAMPLE_BATCH_COUNT = 4
LOG_EPSILON = 1e-12


class _DistillationLoss(nn.Module):
    """Computes log(hidden-state error / Wiener share²), because the error grows with the squared Wiener share."""

    def __init__(
        self, student: Any, teacher: PreTrainedModel, sample_batches: list[Batch], wiener_share: float
    ) -> None:
        super().__init__()
        self.student, self.teacher = student, teacher
        self.sample_batches, self.wiener_share, self.step_count = sample_batches, wiener_share, 0

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, because dropout would only add noise to the loss."""
        return self

    def forward(self, **batch: Tensor) -> tuple[Tensor]:
        if self.step_count % STEPS_BETWEEN_CORRECTIONS == 0:
            set_wiener_share(self.student, self.sample_batches, self.wiener_share)
        self.step_count += 1
        with torch.no_grad():
            teacher_states = run_model(self.teacher, batch, output_hidden_states=True).hidden_states[1:]
        with attach_observer(self.student, meter := WienerShareMeter(batch)):
            student_states = run_model(self.student, batch, output_hidden_states=True).hidden_states[1:]
        token_mask = batch["attention_mask"] != 0
        errors = [
            _compute_relative_error(actual[token_mask], expected[token_mask])
            for actual, expected in zip(student_states, teacher_states, strict=True)
        ]
        error = sum(errors) / len(errors) + errors[-1]
        return ((error + LOG_EPSILON).log() - 2 * (torch.cat(meter.variation_distances).mean() + LOG_EPSILON).log(),)


def _compute_relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    return ((actual - expected).square().sum(-1) / expected.square().sum(-1)).mean()


def _bucket_by_length(token_ids: list[list[int]]) -> list[list[list[int]]]:
    batches: list[list[list[int]]] = [[]]
    for ids in sorted(token_ids, key=len):
        if batches[-1] and (len(batches[-1]) + 1) * len(ids) > TOKENS_PER_BATCH:
            batches.append([])
        batches[-1].append(ids)
    return batches


def distill_attention(converted: Any, token_ids: list[list[int]], wiener_share: float) -> None:
    """Update the query and key projections and the gains of `converted` in place, to reach `wiener_share`.

    Args:
        converted: A model from the closed-form conversion. It still matches the original, so it is the teacher.
        token_ids: The token IDs of each training text.
        wiener_share: The requested Wiener share.
    """
    teacher = copy.deepcopy(converted.base_model).float().eval().requires_grad_(False)
    student, family = copy.deepcopy(teacher), converted.config.family
    for attention in find_attention_modules(student, family):
        for name in family.projections[:2]:
            getattr(attention, name).requires_grad_()

    batches = _bucket_by_length(token_ids)
    sample_count = min(len(batches), SAMPLE_BATCH_COUNT)
    sample_batches = [
        make_padded_batch(batches[(2 * index + 1) * len(batches) // (2 * sample_count)])
        for index in range(sample_count)
    ]
    center_keys(student, sample_batches[sample_count // 2])
    set_gains(student, sample_batches[sample_count // 2], query_to_carrier_ratio=QUERY_TO_CARRIER_RATIO)
    train_in_isolation(
        _DistillationLoss(student, teacher, sample_batches, wiener_share * WIENER_SHARE_MARGIN),
        batches,
        lambda items: make_padded_batch(items[0]),
        device=converted.device,
        max_steps=min(MAX_STEPS, MAX_EPOCHS * len(batches)),
        per_device_train_batch_size=1,
        learning_rate=LEARNING_RATE,
        warmup_steps=0.05,
    )
    set_wiener_share(student, sample_batches, wiener_share * WIENER_SHARE_MARGIN)
    converted.base_model.load_state_dict(student.state_dict())
