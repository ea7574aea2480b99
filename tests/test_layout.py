"""Import order of the package's layers, and constraints on the modules bundled into checkpoints."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedConfig, PreTrainedModel, Trainer

import wiener_bert
from wiener_bert.saving.bundle import collect_bundle_sources

PACKAGE_DIRECTORY = Path(wiener_bert.__file__).parent
# A layer may import only from layers that precede it in LAYERS. See docs/architecture.md.
LAYERS = "utils metric attention saving tables training models conversion factory loading plots text anomaly commands"
ALLOWED_DEPENDENCIES = {"tables": {"utils", "saving"}, "saving": {"utils"}, "anomaly": set(LAYERS.split()) - {"text"}}


def iter_imported_layers(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not (node.module or "").startswith("wiener_bert"), f"{file} uses an absolute import of wiener_bert"
            if node.level and file.parents[node.level - 1] == PACKAGE_DIRECTORY:
                yield from [node.module.partition(".")[0]] if node.module else [name.name for name in node.names]


def test_imports_follow_layer_order():
    layer_order = LAYERS.split()
    for file in set(PACKAGE_DIRECTORY.rglob("*.py")) - {PACKAGE_DIRECTORY / "__init__.py"}:
        layer = file.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")
        allowed_layers = set(layer_order[: layer_order.index(layer)]) & ALLOWED_DEPENDENCIES.get(
            layer, set(layer_order)
        )
        assert set(iter_imported_layers(file)) - {layer} <= allowed_layers, file


@pytest.mark.parametrize("entry_file", ["models/registry.py", "models/autoencoder/modeling.py"])
def test_bundled_modules_have_no_name_collisions(entry_file):
    bindings = set()
    for file, code in collect_bundle_sources(PACKAGE_DIRECTORY / entry_file).items():
        tree = ast.parse(code)
        assert not any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(tree)), file
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                bindings |= {(alias.asname or alias.name, getattr(node, "module", alias.name)) for alias in node.names}
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                bindings.add((node.name, file))
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                assigned_names = {
                    child.id for target in targets for child in ast.walk(target) if isinstance(child, ast.Name)
                }
                bindings |= {(name, file) for name in assigned_names}
    assert [name for name, count in Counter(name for name, _ in bindings).items() if count > 1] == []


@pytest.mark.parametrize("entry_file", ["models/registry.py", "models/autoencoder/modeling.py"])
def test_bundle_excludes_model_card_upload_and_training_code(entry_file):
    bundled_paths = {
        file.relative_to(PACKAGE_DIRECTORY).as_posix()
        for file in collect_bundle_sources(PACKAGE_DIRECTORY / entry_file)
    }
    non_model_paths = {
        path for path in bundled_paths if not path.startswith(("utils/", "metric/", "attention/", "models/"))
    }
    assert non_model_paths == {f"saving/{name}.py" for name in ("checkpoints", "checksums", "standalone", "visibility")}


def test_third_party_private_apis_are_used_only_in_internals_module():
    trees = {file: ast.parse(file.read_text(encoding="utf-8")) for file in PACKAGE_DIRECTORY.rglob("*.py")}
    del trees[PACKAGE_DIRECTORY / "utils/internals.py"]
    third_party_names = {
        *dir(torch),
        *dir(torch.nn.Module()),
        *dir(PreTrainedModel),
        *dir(Trainer),
        *dir(PreTrainedConfig),
    }
    private_names = {name for name in third_party_names if re.match("_[a-zA-Z]", name)} | {
        "_is_hf_initialized",
        "_shared_state",
    }
    # Transformers documents these attributes as extension points for model subclasses.
    private_names -= {"_init_weights", "_keys_to_ignore_on_load_unexpected"}
    for file, tree in trees.items():
        class_members = [node for parent in ast.walk(tree) if isinstance(parent, ast.ClassDef) for node in parent.body]
        attribute_names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert (attribute_names | {getattr(node, "name", "") for node in class_members}) & private_names == set(), file
