"""One Trainer run on one task, shared by `train` and `compare`."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from ..models.graphs import use_cuda_graphs
from ..utils.internals import TrainerInternalsMixin
from .column_options import ColumnOptions
from .data import Collator, Example, get_row_indices, hash_examples, make_holdout_mask
from .evaluation import run_model
from .models import ModelOptions
from .resuming import CheckpointCallback
from .tasks import Task
from .tasks.base import Batch, NotFiniteError, Outputs

# These Trainer options do not affect the weights, so they may change when a run is resumed.
_NON_TRAINING_PREFIXES = ("hub_", "push_to_hub", "log", "report_to", "disable_tqdm", "save_total_limit", "local_rank")


@dataclass(frozen=True)
class TrainingOptions:
    """The options that `train_model` and `compare` share.

    Attributes:
        task: A key of `TASKS`. None infers the task from the labels.
        columns: The text and label columns.
        model: The initial model and its tokenizer.
        validation_fraction: The fraction of rows to hold out if the data has no validation split.
        balance: The exponent of the class weights: 0 weights all rows equally, and 1 all classes.
        trainer: Fields of `TrainingArguments`.
        cuda_graphs: Whether to replay the encoder layers as CUDA graphs.
    """

    task: str | None = None
    columns: ColumnOptions = field(default_factory=ColumnOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    validation_fraction: float = 0.1
    balance: float = 0.5
    trainer: dict[str, Any] = field(default_factory=dict)
    cuda_graphs: bool = False

    @property
    def seed(self) -> int:
        return self.trainer.get("seed", TrainingArguments.seed)

    def split_examples(self, task: Task, examples: list[Example]) -> tuple[list[Example], list[Example]]:
        """Return the remaining and the held-out `examples`, stratified by `task`. The examples of a row stay together.

        Raises:
            ValueError: There are too few rows to hold any out.
        """
        row_indices = get_row_indices(examples)
        is_held_out = make_holdout_mask(task.compute_strata(examples), self.validation_fraction, self.seed)[row_indices]
        if not is_held_out.any():
            raise ValueError(f"There are too few rows ({row_indices[-1] + 1}) for a held-out split. Add rows.")
        held_out = [example for example, is_selected in zip(examples, is_held_out, strict=True) if is_selected]
        return [
            example for example, is_selected in zip(examples, is_held_out, strict=True) if not is_selected
        ], held_out

    def get_settings(self, task: Task, train: Sequence[Example], validation: Sequence[Example]) -> dict[str, Any]:
        """Return every setting that affects the trained weights, except the attention type."""
        return {
            "task": task.name,
            "classes": task.classes,
            "data": hash_examples([*train, *validation]),
            "validation_rows": len(validation),
            "balance": self.balance,
            **asdict(self.model),
            **{name: value for name, value in self.trainer.items() if not name.startswith(_NON_TRAINING_PREFIXES)},
        }


class _StepTimer(TrainerCallback):
    """Logs the cumulative time spent in training steps, excluding validation and checkpointing."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.seconds = get_step_seconds(state)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start_time = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds += time.perf_counter() - self.start_time

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.log_history[-1]["step_seconds"] = self.seconds


def get_step_seconds(state: TrainerState) -> float:
    """Return the total time in training steps that `state` has logged."""
    return max((log.get("step_seconds", 0.0) for log in state.log_history), default=0.0)


class TaskTrainer(TrainerInternalsMixin, Trainer):
    """A Trainer that uses the task's loss, and validates with the code of the `evaluate` command."""

    def __init__(
        self,
        model: PreTrainedModel,
        arguments: TrainingArguments,
        task: Task,
        train: list[Example],
        validation: list[Example],
    ) -> None:
        # Trainer would delete an old checkpoint before the new one is marked complete.
        self.max_checkpoints, arguments.save_total_limit = arguments.save_total_limit, None
        collator = Collator(model.config, task.labels_per_token)
        super().__init__(model, arguments, collator, train, task.prepare_evaluation(validation), callbacks=[_StepTimer])
        self.task = task
        # The task's loss is a mean, so Trainer must divide it under gradient accumulation.
        self.model_accepts_loss_kwargs = False
        self._outputs_by_step: dict[int, Outputs] = {}

    def compute_loss(self, model: Any, inputs: Batch, *_: Any, **__: Any) -> Tensor:
        return self.task.compute_loss(model, inputs, self.args, self.state.global_step)

    def floating_point_ops(self, *_: Any) -> int:
        """Return 0, because Trainer would count the parameters at every step for an unused statistic."""
        return 0

    def compute_outputs(self, examples: Sequence[Example]) -> Outputs:
        """Return the model's output for each of `examples`, or raise `NotFiniteError` if training has diverged."""
        try:
            return run_model(self.model, self.task, examples, self.args.per_device_eval_batch_size)
        except NotFiniteError as error:
            raise NotFiniteError("Training diverged, and no model was kept. Try a lower learning rate.") from error

    def evaluation_loop(self, *_: Any, **__: Any) -> EvalLoopOutput:
        try:
            outputs = self.compute_outputs(self.eval_dataset)
        except NotFiniteError:
            # Report NaN scores instead of raising, because an earlier checkpoint may be usable.
            scores = dict.fromkeys(self.task.metrics, math.nan)
        else:
            scores = self.task.compute_scores(outputs, self.task.get_targets(self.eval_dataset))
            best_outputs = {
                step: step_outputs
                for step, step_outputs in self._outputs_by_step.items()
                if step == self.state.best_global_step
            }
            self._outputs_by_step = best_outputs | {self.state.global_step: outputs}
        metrics = {f"eval_{name}": scores[name] for name in self.task.metrics}
        return EvalLoopOutput(None, None, metrics, len(self.eval_dataset))

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Validate, breaking metric ties by the loss instead of by the earliest checkpoint. Logs are unaffected."""
        metrics = super().evaluate(*args, **kwargs)
        name, tie_breaker = f"eval_{self.args.metric_for_best_model}", 1e-8 * math.atan(metrics["eval_loss"])
        return metrics | {name: metrics[name] + (-tie_breaker if self.args.greater_is_better else tie_breaker)}

    def fit(self, options: TrainingOptions, settings: dict[str, Any], checkpoint: Path | None) -> Outputs:
        """Train the model and load the weights of the best checkpoint.

        Args:
            options: The training options.
            settings: The settings to save with each checkpoint.
            checkpoint: The checkpoint to resume from, if any.

        Returns:
            The model's outputs on the validation examples.

        Raises:
            ValueError: `checkpoint` is corrupted or has different `settings`, or training diverged.
        """
        callback = CheckpointCallback(settings, checkpoint, self.max_checkpoints)
        self.add_callback(callback)
        is_head_trained = options.model.has_trained_head(self.task)
        # `DataParallel` replicas would share the graphs of the first device, and `torch.compile` makes its own.
        graphs = use_cuda_graphs(
            self.model, options.cuda_graphs and self.args.n_gpu == 1 and not self.args.torch_compile
        )
        with self.task.prepare_training(self.model, self.train_dataset, options.balance, is_head_trained), graphs:
            try:
                self._train_or_load_model(checkpoint)
            except Exception as error:
                if checkpoint and not callback.has_started:
                    raise ValueError(
                        f"Cannot resume from {checkpoint}, which may be truncated or corrupted: {error}. "
                        "Delete that directory to resume from the previous checkpoint."
                    ) from error
                raise
        return self._outputs_by_step.get(self.selected_step) or self.compute_outputs(self.eval_dataset)

    @property
    def selected_step(self) -> int:
        """The step of the checkpoint that becomes the final model."""
        return (self.args.load_best_model_at_end and self.state.best_global_step) or self.state.global_step

    def _train_or_load_model(self, checkpoint: Path | None) -> None:
        state = checkpoint and TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
        if state and state.global_step >= state.max_steps:
            # Trainer would run one extra step when resuming from the final checkpoint.
            self.state = state
            self.load_checkpoint_weights(str(Path(self.args.output_dir, f"checkpoint-{self.selected_step}")))
        else:
            self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
