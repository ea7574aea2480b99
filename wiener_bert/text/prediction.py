"""Apply a saved model to a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
from transformers import PreTrainedModel

from ..loading import load_config, load_tokenizer, load_trained_model, set_tokenizer_max_length
from ..models.graphs import use_cuda_graphs
from .column_options import ColumnOptions
from .data import Example
from .evaluation import add_module_scores, compute_report, run_model
from .reader import ExampleReader
from .sources import drop_blank_rows
from .tasks import infer_task_from_config
from .tasks.base import Outputs


@dataclass(frozen=True)
class Predictor:
    """A trained model with the reader that encodes tables for it."""

    model: PreTrainedModel
    reader: ExampleReader
    cuda_graphs: bool = False

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        columns: ColumnOptions,
        max_length: int | None = None,
        device: str | None = None,
        cuda_graphs: bool = False,
    ) -> Self:
        """Load a trained model and its tokenizer.

        Args:
            name: A Hub name or a local directory.
            columns: The columns to read. The default is those that the model was trained on.
            max_length: The truncation length in tokens. The default is the saved one.
            device: The target device. The default is an accelerator, if one is available.
            cuda_graphs: Whether to replay the encoder layers as CUDA graphs.

        Returns:
            The predictor.

        Raises:
            ValueError: The checkpoint is corrupted or has no trained head.
            OSError: `name` is neither a directory nor available on the Hub.
        """
        model = load_trained_model(name, infer_task_from_config(load_config(name)).head, device)
        tokenizer = load_tokenizer(name)
        set_tokenizer_max_length(tokenizer, model, max_length)
        if getattr(model.config, "pad_token_id", None) is None:
            # A decoder requires `pad_token_id` for batches of more than one text.
            model.config.pad_token_id = tokenizer.pad_token_id or tokenizer.eos_token_id
        return cls(model, ExampleReader.from_config(model.config, tokenizer, columns), cuda_graphs)

    def compute_outputs(self, examples: list[Example]) -> Outputs:
        """Return the model's output for each of `examples`."""
        with use_cuda_graphs(self.model, self.cuda_graphs):
            return run_model(self.model, self.reader.task, examples)

    def predict_table(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Predict every row of a table.

        Args:
            frame: The table. A missing text is treated as an empty text.

        Returns:
            `frame` with the column `prediction` and, except for regression, `probability`. If either name exists
            already, both get the prefix `new_`.

        Raises:
            ValueError: The text column is missing, or the model's outputs are not finite.
        """
        task, texts = self.reader.task, self.reader.select_texts(frame)
        new_columns = task.format_predictions(
            self.compute_outputs(self.reader.encode_unlabeled_rows(frame.reset_index(drop=True))), texts
        )
        while any(name in frame for name in new_columns):
            new_columns = {f"new_{name}": values for name, values in new_columns.items()}
        return frame.assign(**{name: pd.Series(values, frame.index) for name, values in new_columns.items()})

    def evaluate_table(self, frame: pd.DataFrame, metric_modules: Sequence[Any] = ()) -> dict[str, Any]:
        """Score the model on a labeled table.

        Args:
            frame: The table. Blank rows are skipped.
            metric_modules: `evaluate` modules whose scores are added.

        Returns:
            The number of `rows` and the scores of `compute_report`.

        Raises:
            ValueError: A column or a label is missing, or a label matches no class.
        """
        task, frame = self.reader.task, drop_blank_rows(frame, "the evaluation data")
        examples = task.prepare_evaluation(self.reader.encode_labeled_rows(frame))
        outputs, targets = self.compute_outputs(examples), task.get_targets(examples)
        report = {"rows": len(frame)} | compute_report(task, outputs, targets)
        for module in metric_modules:
            add_module_scores(report, module, task, outputs, targets)
        return report
