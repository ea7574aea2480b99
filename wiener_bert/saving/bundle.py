"""Concatenate a module and its transitive imports from this package into one source file, saved in a checkpoint.

Transformers cannot load remote code that has subpackages. Bundled modules therefore have two constraints: imports from
this package are top-level `from .module import name` statements, and no two modules define the same top-level name.
"""

import ast
import functools
from pathlib import Path

BUNDLE_HEADER = "# Written by wiener_bert from its own sources, for `trust_remote_code=True`. Apache License 2.0.\n"
# Substitutions that limit the bundle to running and saving the model: no model cards, uploads, bundling or Triton.
REPLACED_FILES = {"bundle.py": "standalone.py", "publishing.py": "standalone.py", "dispatch.py": "unavailable.py"}


def _resolve_import(importing_file: Path, statement: ast.ImportFrom) -> Path:
    file = importing_file.parents[statement.level - 1].joinpath(*str(statement.module).split(".")).with_suffix(".py")
    return file.with_name(REPLACED_FILES.get(file.name, file.name))


def collect_bundle_sources(file: Path, sources: dict[Path, str] | None = None) -> dict[Path, str]:
    """Return `sources` extended by the transitive relative imports of `file`, and then by `file` itself.

    Each value is the source of its key, with the relative imports removed.
    """
    sources = {} if sources is None else sources
    source = file.read_text(encoding="utf-8")
    relative_imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom) and node.level]
    for statement in relative_imports:
        if (imported_file := _resolve_import(file, statement)) not in sources:
            collect_bundle_sources(imported_file, sources)
    lines = source.splitlines(keepends=True)
    for statement in reversed(relative_imports):
        del lines[statement.lineno - 1 : statement.end_lineno]
    sources[file] = "".join(lines)
    return sources


@functools.cache
def build_bundle(entry_file: Path) -> str:
    """Return the source of `entry_file` and its imports as one module."""
    return BUNDLE_HEADER + "\n\n".join(collect_bundle_sources(entry_file).values())
