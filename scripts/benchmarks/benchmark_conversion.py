"""Agreement between pretrained models and their conversions, and the run-time overhead of conversion.

Texts come from IMDB's test split (Maas et al., 2011), STS-B (Cer et al., 2017) and SST-2 (Socher et al., 2013). The
images are crops of the two photographs in scikit-learn.
"""

import argparse
import functools
import time

import torch
from benchmarking import load_named_split, load_texts, measure_median_seconds, print_header, print_row
from sklearn.datasets import load_sample_images
from transformers import AutoImageProcessor

from wiener_bert import convert_bert, make_bert_tokenizer
from wiener_bert.conversion.agreement import measure_agreement
from wiener_bert.conversion.pretrained import load_stock_model
from wiener_bert.models.families import get_max_sequence_length

MINILM, NER = "sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENCODERS = (
    MINILM,
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    "intfloat/e5-small-v2",
)
VISION = ("google/vit-base-patch16-224", "facebook/dinov2-small")
DECODERS = ("distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
MAX_LENGTH, NEW_TOKEN_COUNT = 1024, 24


@functools.cache
def load_long_reviews(data_directory: str | None) -> list[str]:
    return [text for text in load_texts(data_directory, "imdb", "test", 3000) if len(text.split()) > 900]


def make_review_batch(name: str, data_directory: str | None, count: int, length: int) -> dict[str, torch.Tensor]:
    return dict(
        make_bert_tokenizer(name)(
            load_long_reviews(data_directory)[:count], truncation=True, max_length=length, return_tensors="pt"
        )
    )


def make_image_batch(name: str) -> dict[str, torch.Tensor]:
    crops = [photo[:, left : left + 400].copy() for photo in load_sample_images().images for left in (0, 240)]
    return dict(AutoImageProcessor.from_pretrained(name)(crops, return_tensors="pt"))


def load_model_pair(name: str) -> tuple:
    original = load_stock_model(name).float()
    return original, convert_bert(original)


def format_mean_cosine(models: tuple, batch: dict[str, torch.Tensor]) -> str:
    before, after = (model.base_model(**batch)[0].double() for model in models)
    return f"{torch.cosine_similarity(before, after, dim=-1).mean():.5f}"


@torch.no_grad()
def benchmark_agreement(data_directory: str | None) -> None:
    print_header("Encoder", "Cosine at 16 tokens", "At the maximum length, up to 1,024")
    for name in ENCODERS:
        models = load_model_pair(name)
        max_length = min(get_max_sequence_length(models[0].config), MAX_LENGTH)
        print_row(
            name,
            format_mean_cosine(models, make_review_batch(name, data_directory, 16, 16)),
            format_mean_cosine(models, make_review_batch(name, data_directory, 2, max_length)),
        )

    print_header("Vision model", "Cosine")
    for name in VISION:
        print_row(name, format_mean_cosine(load_model_pair(name), make_image_batch(name)))

    print_header("Decoder", "Perplexity at 1,024 tokens", "Converted")
    for name in DECODERS:
        batch = make_review_batch(name, data_directory, 1, MAX_LENGTH)
        print_row(
            name, *(f"{model(**batch, labels=batch['input_ids']).loss.exp():.3f}" for model in load_model_pair(name))
        )

    print_header("Fine-tuned head", "Predictions", "Unchanged")
    before, after = (
        model(**make_review_batch(NER, data_directory, 10, 512)).logits.argmax(-1) for model in load_model_pair(NER)
    )
    for label, rows in (
        ("all tags", before >= 0),
        ("tags that either model predicts as an entity", before + after > 0),
    ):
        print_row(f"{NER}, {label}", int(rows.sum()), f"{(before == after)[rows].float().mean():.2%}")
    sentences = sorted(load_texts(data_directory, "sst2", "validation", 300), key=len)
    tokenizer, models = make_bert_tokenizer(SENTIMENT), load_model_pair(SENTIMENT)
    batches = [
        tokenizer(sentences[offset : offset + 30], padding=True, return_tensors="pt") for offset in range(0, 300, 30)
    ]
    before, after = (torch.cat([model(**batch).logits.argmax(-1) for batch in batches]) for model in models)
    print_row(SENTIMENT, len(before), f"{(before == after).float().mean():.2%}")


def make_generation_job(model, prompt: dict[str, torch.Tensor]):
    """Return a job that generates from a cache of the prompt, so that only the new tokens are timed."""
    cache = model(prompt["input_ids"][:, :-1], use_cache=True)[1]

    def generate_tokens() -> None:
        model.generate(
            **prompt,
            past_key_values=cache,
            max_new_tokens=NEW_TOKEN_COUNT,
            min_new_tokens=NEW_TOKEN_COUNT,
            do_sample=False,
        )
        cache.crop(-NEW_TOKEN_COUNT)

    return generate_tokens


def measure_time_ratio(jobs: list) -> str:
    stock, wiener = measure_median_seconds(dict(enumerate(jobs)), min_seconds=3).values()
    return f"{wiener / stock:.2f}"


@torch.no_grad()
def benchmark_speed(data_directory: str | None) -> None:
    print_header(
        "Model",
        "Conversion, s",
        "Inference over stock, 4 x 128 tokens or 2 images",
        "Generation after 32 / 512 tokens",
    )
    for name in (*ENCODERS[1:7], *VISION, *DECODERS):
        original, start = load_stock_model(name).float(), time.perf_counter()
        models, seconds = (original, convert_bert(original)), time.perf_counter() - start
        batch = (
            {"pixel_values": make_image_batch(name)["pixel_values"][:2]}
            if name in VISION
            else make_review_batch(name, data_directory, 4, 128)
        )
        inference = measure_time_ratio([functools.partial(model.base_model, **batch) for model in models])
        prompts = (
            [make_review_batch(name, data_directory, 1, length) for length in (32, 512)]
            if name in DECODERS[::2]
            else []
        )
        per_token = [measure_time_ratio([make_generation_job(model, prompt) for model in models]) for prompt in prompts]
        print_row(name, f"{seconds:.1f}", inference, " / ".join(per_token))


def benchmark_wiener_share(data_directory: str | None, shares: list[float]) -> None:
    original, tokenizer = load_stock_model(MINILM), make_bert_tokenizer(MINILM)
    # Truncate to mixed lengths, as in real datasets.
    texts = [
        text[: 40 * 2 ** (index % 7)] for index, text in enumerate(load_texts(data_directory, "imdb", "train", 4000))
    ]
    stsb_sentences = load_named_split(data_directory, "stsb", "validation")[::15]["sentence1"]
    held_out = [[make_review_batch(MINILM, data_directory, count, length)] for count, length in ((32, 64), (4, 512))]
    held_out.append([dict(tokenizer(text, return_tensors="pt")) for text in stsb_sentences])
    print_header(
        "Requested Wiener share", "Minutes", "Reviews of 64 tokens: share, cosine", "Of 512 tokens", "STS-B sentences"
    )
    for requested_wiener_share in shares:
        start = time.perf_counter()
        converted = convert_bert(original, texts=texts, tokenizer=tokenizer, wiener_share=requested_wiener_share)
        minutes = (time.perf_counter() - start) / 60
        agreements = [measure_agreement(original, converted, batches) for batches in held_out]
        print_row(
            requested_wiener_share,
            f"{minutes:.1f}",
            *(f"{each.wiener_share:.3f}, {each.cosine:.5f}" for each in agreements),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["agreement", "speed", "share"])
    parser.add_argument("--data", help="a directory with imdb/, stsb/ and sst2/ (default: the Hub)")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 0.25, 0.3])
    args = parser.parse_args()
    if args.part == "share":
        benchmark_wiener_share(args.data, args.shares)
    else:
        {"agreement": benchmark_agreement, "speed": benchmark_speed}[args.part](args.data)


if __name__ == "__main__":
    main()
