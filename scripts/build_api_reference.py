"""Write docs/api.md from the signatures and docstrings of the public names.

    python scripts/build_api_reference.py

The source is parsed and not imported, so the output does not depend on the installed library versions.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OUTPUT_FILE = ROOT / "docs/api.md"
MAX_LINE_LENGTH = 100
HEADER = """# API reference

`python scripts/build_api_reference.py` generates this page from the docstrings. [Python interface](interface.md) has
the examples. Each class lists the methods that it defines, and not those that it inherits."""
GENERATED_CLASSES_HEADER = """## Model and config classes

`WienerBertConfig`, `WienerBertModel`, `WienerBertForMaskedLM` and the other [`Wiener…` classes](interface.md#classes)
are created at run time. Each derives from its stock class and from the base classes below."""
GENERATED_CLASS_BASES = {
    "WienerConfig": "wiener_bert/models/configuration.py",
    "WienerModelBase": "wiener_bert/models/pretrained.py",
    "WienerPreTrainedModel": "wiener_bert/models/pretrained.py",
}


def find_definition(file: Path, name: str) -> ast.stmt:
    """Return the top-level statement that defines `name`, following relative imports from `file`."""
    module = ast.parse(file.read_text(encoding="utf-8"))
    for node in module.body:
        targets = node.targets if isinstance(node, ast.Assign) else []
        if getattr(node, "name", None) == name or name in map(ast.unparse, targets):
            return node
    for node in ast.walk(module):  # Lazy exports are imported under `if TYPE_CHECKING`.
        if isinstance(node, ast.ImportFrom) and node.level and name in (alias.name for alias in node.names):
            path = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            return find_definition(path / "__init__.py" if path.is_dir() else path.with_suffix(".py"), name)
    raise LookupError(f"{file} neither defines nor imports {name!r}.")


def format_signature(name: str, function: ast.FunctionDef) -> str:
    """Return the signature without `self` or `cls`, with one parameter per line if it exceeds `MAX_LINE_LENGTH`."""
    # Only commas outside brackets and string literals separate parameters.
    parameters, depth = [""], 0
    for token in re.findall(r"'[^']*'|.", ast.unparse(function.args)):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            parameters.append("")
        else:
            parameters[-1] += " = " if token == "=" and not depth else token
    parameters = [each.strip() for each in parameters if each not in ("self", "cls")]
    suffix = f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    if "property" in map(ast.unparse, function.decorator_list):
        return name + suffix.replace(" ->", ":")
    line = f"{name}({', '.join(parameters)}){suffix}"
    if len(line) <= MAX_LINE_LENGTH:
        return line
    return "\n".join([f"{name}(", *(f"    {each}," for each in parameters), f"){suffix}"])


def format_class_signature(node: ast.ClassDef) -> str:
    """Return the constructor's signature, or else the class statement with its annotated fields."""
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            return format_signature(node.name, member)
    fields = [ast.unparse(member) for member in node.body if isinstance(member, ast.AnnAssign)]
    fields = [field for field in fields if "ClassVar" not in field and not field.startswith("_")]
    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
    return "\n    ".join([f"class {node.name}{bases}:", *(fields or ["..."])])


def format_docstring(docstring: str) -> str:
    """Convert the Google-style sections of `docstring` to Markdown lists."""

    def format_section(match: re.Match[str]) -> str:
        title, body = match[1], re.sub(r"(?m)^    ", "", match[2])
        if title in ("Returns", "Yields"):
            return f"**{title}:** {body}"
        return f"**{title}:**\n\n" + re.sub(r"(?m)^(\S[^:\n]*):", r"- `\1`:", body)

    return re.sub(r"(?m)^(Args|Attributes|Raises|Returns|Yields):\n((?:    .*\n?)+)", format_section, docstring)


def iter_blocks(name: str, node: ast.stmt, level: int = 3) -> Iterator[str]:
    """Yield the heading, signature and docstring of `node`, and those of its public methods."""
    yield f"{'#' * level} `{name}`"
    # The code fence language is `text`: tests/test_docs.py executes `python` blocks, and ruff reformats `py` blocks.
    if not isinstance(node, ast.ClassDef | ast.FunctionDef):
        yield f"```text\n{ast.unparse(node)}\n```"
        return
    signature = format_class_signature(node) if isinstance(node, ast.ClassDef) else format_signature(node.name, node)
    yield f"```text\n{signature}\n```"
    if docstring := ast.get_docstring(node):
        yield format_docstring(docstring)
    for member in node.body if isinstance(node, ast.ClassDef) else ():
        if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            yield from iter_blocks(f"{name}.{member.name}", member, level + 1)


def iter_package_blocks(package: str) -> Iterator[str]:
    """Yield the blocks of each name in the literal `__all__` of `package`."""
    file = ROOT.joinpath(*package.split("."), "__init__.py")
    yield f"## `{package}`"
    for name in ast.literal_eval(find_definition(file, "__all__").value):
        yield from iter_blocks(name, find_definition(file, name))


def build_reference() -> str:
    """Return the content of docs/api.md."""
    blocks = [HEADER, *iter_package_blocks("wiener_bert"), GENERATED_CLASSES_HEADER]
    for name, path in GENERATED_CLASS_BASES.items():
        blocks += iter_blocks(name, find_definition(ROOT / path, name))
    return "\n\n".join([*blocks, *iter_package_blocks("wiener_bert.tables")]) + "\n"


if __name__ == "__main__":
    OUTPUT_FILE.write_text(build_reference(), encoding="utf-8")
