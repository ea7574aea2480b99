"""The package's version and requirements."""

import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

import wiener_bert

ROOT = Path(__file__).parent.parent


def test_version_matches_distribution_and_latest_changelog_entry():
    assert wiener_bert.__version__ == version("wiener-bert")
    assert f"# Changelog\n\n## {wiener_bert.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_oldest_requirements_are_the_declared_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["onnx"]])
    declared = {each.name: min(Version(bound.version) for bound in each.specifier) for each in requirements}
    pins = [line.split("==") for line in (ROOT / ".ci/oldest-requirements.txt").read_text().splitlines()[1:]]
    assert {name: Version(pin) for name, pin in pins} | {"torch": declared["torch"]} == declared
