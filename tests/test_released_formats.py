"""Backward compatibility: each release must load the fixtures and reproduce `expected.json`. Never regenerate them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from wiener_bert import AnomalyDetector

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"


def load_expected_outputs(directory):
    return json.loads((directory / "expected.json").read_text())


@pytest.mark.parametrize("directory", sorted(FIXTURES_DIRECTORY.glob("model-*")), ids=lambda directory: directory.name)
def test_released_model_reproduces_expected_logits(directory):
    expected = load_expected_outputs(directory)
    logits = AutoModelForSequenceClassification.from_pretrained(directory)(torch.tensor(expected["input_ids"])).logits
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "directory", sorted(FIXTURES_DIRECTORY.glob("detector-*")), ids=lambda directory: directory.name
)
@pytest.mark.parametrize("resave", [False, True])
def test_released_detector_reproduces_expected_outputs(directory, resave, tmp_path):
    detector, expected = AnomalyDetector.from_pretrained(directory), load_expected_outputs(directory)
    if resave:
        detector.save_pretrained(tmp_path)
        detector = AnomalyDetector.from_pretrained(tmp_path)
    rows = pd.DataFrame(expected["rows"])
    np.testing.assert_allclose(detector.decision_function(rows), expected["scores"], atol=1e-3, rtol=1e-3)
    np.testing.assert_allclose(detector.explain(rows), expected["explanations"], atol=1e-3, rtol=1e-3)
    assert detector.threshold_ == expected["threshold"]
    assert any(detector.reasons(rows))
    assert detector.reconstruct(rows).shape == rows.shape
