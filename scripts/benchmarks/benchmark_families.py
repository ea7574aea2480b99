"""List the model types that convert: a tiny random model of each is converted, saved, loaded, compared and reverted."""

import argparse
import tempfile
import warnings

import benchmarking  # noqa: F401  The import disables Transformers' logging.
import torch
import transformers
from tiny_models import build_tiny_model
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from wiener_bert import convert_bert, revert_model
from wiener_bert.conversion.inputs import get_input_names, make_synthetic_batch
from wiener_bert.conversion.probes import find_probes, measure_min_cosine
from wiener_bert.models.families import get_family


def check_model_type(model_type: str) -> tuple[str, str]:
    """Return the status and details for `model_type`. Outputs are compared on inputs that calibration did not use."""
    try:
        get_family(model_type)
    except (ValueError, ImportError):
        return "no attention interface", ""
    torch.manual_seed(0)
    try:
        original = build_tiny_model(model_type)
    except Exception as error:
        return "no tiny model", repr(error)
    try:
        converted = convert_bert(original)
    except ValueError as error:
        return "refused", str(error)
    with tempfile.TemporaryDirectory() as directory:
        converted.save_pretrained(directory)
        loaded = type(converted).from_pretrained(directory, config=transformers.AutoConfig.from_pretrained(directory))
    probes = []
    for probe in find_probes(original):
        part = original.get_submodule(probe.path)
        names = [name for name in get_input_names(part) if name in probe.batch]
        probes.append(probe._replace(batch=make_synthetic_batch(part, 1, names)))
    cosine = measure_min_cosine(original, loaded, probes)
    torch.testing.assert_close(revert_model(loaded).state_dict(), original.state_dict(), rtol=0, atol=0, equal_nan=True)
    return "converts" if cosine >= 0.998 else "disagrees", f"{cosine:.5f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all of Transformers")
    warnings.simplefilter("ignore")
    outcomes: dict[str, list[str]] = {}
    for model_type in parser.parse_args().model_types or sorted(CONFIG_MAPPING_NAMES):
        try:
            outcome, details = check_model_type(model_type)
        except Exception as error:
            outcome, details = "fails", repr(error)
        outcomes.setdefault(outcome, []).append(model_type)
        print(model_type, outcome, details[:230], sep="\t", flush=True)
    for outcome, model_types in outcomes.items():
        print(f"\n{outcome} ({len(model_types)}): {', '.join(model_types)}")


if __name__ == "__main__":
    main()
