"""Tests of the documentation: code samples, links and notebooks."""

import re
from pathlib import Path

import build_api_reference
import nbclient
import nbformat
import pandas as pd
import pytest
import tiny
from transformers import BertModel

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
UPLOAD_LINE = re.compile(r".*\.push_to_hub\(.*\n")


def extract_code_samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_samples(page)], ids=lambda page: page.name)
def test_code_samples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for sample in extract_code_samples(page):
        exec(UPLOAD_LINE.sub("", sample), namespace)
    # Uploads run last and on the mock Hub, which has no pretrained models to download.
    hub = request.getfixturevalue("hub")
    exec("".join(UPLOAD_LINE.findall("".join(extract_code_samples(page)))), namespace)
    assert any(getattr(value, "__module__", "").startswith("wiener_bert") for value in namespace.values())
    if page.name == "README.md":
        assert namespace["trainer"].evaluate()["eval_accuracy"] > 0.9
        assert hub.private_repos == {"me/my-model"}
        assert {"model.safetensors", "tokenizer.json", "README.md"} < hub.repos["me/my-model"].keys()
        assert "training_args.bin" not in hub.repos["me/my-model"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_api_reference_is_current():
    actual = build_api_reference.OUTPUT_FILE.read_text(encoding="utf-8")
    assert actual == build_api_reference.build_reference(), "Run `python scripts/build_api_reference.py`."


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_outputs_a_plot(path, tmp_path):
    BertModel(tiny.make_stock_config()).save_pretrained(tmp_path / "bert")
    tiny.make_tokenizer().save_pretrained(tmp_path / "bert")
    (tmp_path / "data").mkdir()
    for split in ("train", "validation"):
        pd.DataFrame({"sentence": ["bad", "good"], "label": [0, 1]}).to_parquet(tmp_path / f"data/{split}.parquet")
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", []):
            cell.source += "\ncheckpoint, data, steps = 'bert', 'data', 3"
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
