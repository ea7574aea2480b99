"""Train a Wiener BERT classifier with a plain Trainer. This script is a template to copy and modify.

    python scripts/train_classifier.py stanfordnlp/imdb my-model

The dataset, on the Hub or in a directory, needs a `train` split with the columns `text` and `label`.
"""

import argparse

from datasets import ClassLabel, load_dataset
from transformers import Trainer, TrainingArguments, set_seed

from wiener_bert import make_bert_model, make_bert_tokenizer, make_compute_metrics
from wiener_bert.saving.atomic import check_output_folder


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a Wiener BERT classifier with a plain Trainer.")
    parser.add_argument("data")
    parser.add_argument("output")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--epochs", type=float, default=3)
    args = parser.parse_args(argv)
    check_output_folder(args.output)
    set_seed(0)

    tokenizer = make_bert_tokenizer(args.tokenizer)
    tokenizer.model_max_length = args.max_length
    dataset = load_dataset(args.data, split="train")
    if not isinstance(dataset.features["label"], ClassLabel):
        dataset = dataset.class_encode_column("label")
    classes = dataset.features["label"].names
    dataset = dataset.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
    splits = dataset.train_test_split(test_size=0.1, stratify_by_column="label", seed=0)

    model = make_bert_model(
        num_labels=len(classes),
        id2label=dict(enumerate(classes)),
        label2id={name: index for index, name in enumerate(classes)},
        vocab_size=len(tokenizer),
    )
    arguments = TrainingArguments(
        args.output,
        learning_rate=1e-3,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=32,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="accuracy",
    )
    # Given the tokenizer, Trainer pads each batch to its longest text and saves the tokenizer too.
    trainer = Trainer(
        model,
        arguments,
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        processing_class=tokenizer,
        compute_metrics=make_compute_metrics("classification"),
    )
    trainer.train()
    trainer.save_model()
    print(trainer.evaluate())


if __name__ == "__main__":
    main()
