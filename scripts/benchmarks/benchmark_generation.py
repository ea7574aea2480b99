"""Benchmark the tokens and the generation time of converted t5-small, whisper-tiny and wav2vec2, and `revert`.

The texts are from SST-2 (Socher et al., 2013) and IMDB (Maas et al., 2011). The speech is SST-2 sentences read by the
`flite` program (Black and Lenzo, 2001), which must be installed.
"""

import argparse
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from benchmark_conversion import MINILM, load_model_pair, measure_time_ratio
from benchmarking import load_named_split, load_texts, make_silent_trainer, print_header, print_row
from scipy.io import wavfile
from transformers import AutoProcessor

from wiener_bert import make_bert_model, make_bert_tokenizer, revert_model

T5, WHISPER, WAV2VEC2 = "google-t5/t5-small", "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
VOICES, SAMPLE_RATE = ("slt", "rms", "awb"), 16_000
TIMED_TOKEN_COUNT = 32


def synthesize_speech(text: str, voice: str) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "speech.wav")
        subprocess.run(["flite", "-voice", voice, "-t", text, "-o", file], check=True)
        return wavfile.read(file)[1] / 2**15


def make_inputs(name: str, data_directory: str | None, count: int) -> list[dict[str, torch.Tensor]]:
    """Return `count` batches of one input each."""
    processor, sentences = AutoProcessor.from_pretrained(name), load_texts(data_directory, "sst2", "validation", count)
    if name != T5:
        clips = [synthesize_speech(text, VOICES[index % len(VOICES)]) for index, text in enumerate(sentences)]
        return [dict(processor.feature_extractor(x, sampling_rate=SAMPLE_RATE, return_tensors="pt")) for x in clips]
    reviews = load_texts(data_directory, "imdb", "test", count)
    prompts = [
        f"summarize: {x}" if index % 2 else f"translate English to German: {sentences[index]}"
        for index, x in enumerate(reviews)
    ]
    return [dict(processor(prompt, truncation=True, max_length=512, return_tensors="pt")) for prompt in prompts]


def generate_greedy_tokens(model: Any, inputs: dict[str, torch.Tensor], **options: Any) -> torch.Tensor:
    if not model.can_generate():
        return model(**inputs).logits.argmax(-1)[0]
    options = {"max_new_tokens": 64, "do_sample": False, "num_beams": 1} | options
    return model.generate(**inputs, **options, **({"language": "en"} if "input_features" in inputs else {}))[0]


@torch.no_grad()
def report_tokens(data_directory: str | None) -> None:
    print_header("Model", "Greedy tokens", "Unchanged", "Identical outputs")
    for name in (T5, WHISPER, WAV2VEC2):
        models, matches = load_model_pair(name), []
        for inputs in make_inputs(name, data_directory, 40):
            tokens = torch.nn.utils.rnn.pad_sequence(
                [generate_greedy_tokens(x, inputs) for x in models], padding_value=-1
            )
            matches.append(tokens[:, 0] == tokens[:, 1])
        identical = f"{sum(x.all().item() for x in matches)} of {len(matches)}"
        print_row(name, len(torch.cat(matches)), f"{torch.cat(matches).float().mean():.2%}", identical)


@torch.no_grad()
def report_times(data_directory: str | None) -> None:
    print_header("Model", "Input", "Forward pass over stock", "Generation over stock")
    for name in (T5, WHISPER, WAV2VEC2):
        models = load_model_pair(name)
        batches = sorted(make_inputs(name, data_directory, 12), key=lambda x: next(iter(x.values())).numel())
        for inputs in batches[:1] if name == WHISPER else (batches[0], batches[-1]):
            forward_inputs, generation = inputs, ""
            if models[0].can_generate():
                counts = dict.fromkeys(("min_new_tokens", "max_new_tokens"), TIMED_TOKEN_COUNT)
                forward_inputs = inputs | {
                    "decoder_input_ids": generate_greedy_tokens(models[0], inputs, **counts)[None]
                }
                generation = measure_time_ratio(
                    [functools.partial(generate_greedy_tokens, x, inputs, **counts) for x in models]
                )
            forward = measure_time_ratio([functools.partial(x, **forward_inputs) for x in models])
            print_row(name, tuple(next(iter(inputs.values())).shape), forward, generation)


def report_revert(data_directory: str | None) -> None:
    torch.manual_seed(0)
    model, tokenizer = make_bert_model(pretrained=MINILM), make_bert_tokenizer(MINILM)
    train, validation = (
        load_named_split(data_directory, "sst2", split).map(lambda row: tokenizer(row.get("text") or row["sentence"]))
        for split in ("train", "validation")
    )
    with tempfile.TemporaryDirectory() as directory:
        trainer_options = {"train_dataset": train, "processing_class": tokenizer}
        make_silent_trainer(model, directory, trainer_options, max_steps=400, learning_rate=1e-4).train()
        wiener, stock = (
            make_silent_trainer(x, directory, trainer_options).predict(validation) for x in (model, revert_model(model))
        )
    labels = [x.predictions.argmax(1) for x in (wiener, stock)]
    print_header("Predictions", "Accuracy", "Unchanged by `revert_model`")
    print_row(
        len(validation), f"{(labels[0] == wiener.label_ids).mean():.3f}", f"{(labels[0] == labels[1]).mean():.2%}"
    )


def main() -> None:
    reports = {"tokens": report_tokens, "times": report_times, "revert": report_revert}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=reports)
    parser.add_argument("--data", help="a directory with imdb/ and sst2/ (default: the Hub)")
    args = parser.parse_args()
    reports[args.part](args.data)


if __name__ == "__main__":
    main()
