"""The shape of the tree. `make lint` checks the direction of imports."""

import ast
import re
import tomllib
from collections import Counter

import pytest

from tests.support import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGE_OF = {folder: package for package, folder in PYPROJECT["tool"]["setuptools"]["package-dir"].items()}
MAX_MODULES = 15


def modules(*folders):
    return [path.relative_to(ROOT) for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]


def absolute_imports(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name != "trtfuse")


def folder_of(dotted):
    """The top-level folder that holds a dotted name of trtfuse's."""
    packages = [(len(package), folder) for folder, package in PACKAGE_OF.items() if dotted.startswith(f"{package}.")]
    return max(packages, default=(0, None))[1]


SOURCE_FOLDERS = {path.parent for path in modules(*PACKAGE_OF)}


def test_no_folder_is_too_large():
    sizes = Counter(path.parent for path in modules(*PACKAGE_OF, "tests", "benchmarks"))
    assert {folder: size for folder, size in sizes.items() if size > MAX_MODULES} == {}


def test_every_folder_is_packaged():
    packages = {".".join([PACKAGE_OF[folder.parts[0]], *folder.parts[1:]]) for folder in SOURCE_FOLDERS}
    assert packages == set(PYPROJECT["tool"]["setuptools"]["packages"])


@pytest.mark.parametrize("folder", PACKAGE_OF)
def test_imports_within_a_top_level_folder_are_relative(folder):
    assert [
        (path, name) for path in modules(folder) for name in absolute_imports(path) if folder_of(name) == folder
    ] == []


def test_tests_share_code_only_through_support():
    imported = {name for path in modules("tests") for name in absolute_imports(path)}
    own = {name for name in imported if name.startswith(("tests.", "benchmarks"))}
    assert {name for name in own if not name.startswith("tests.support")} == set()


def test_the_folders_of_tests_mirror_the_source():
    folders = {path.parent.relative_to("tests") for path in modules("tests") if path.name.startswith("test_")}
    assert {folder for folder in folders if folder.parts} <= SOURCE_FOLDERS


def test_the_diagram_of_layers_is_the_one_that_is_enforced():
    (diagram,) = re.findall(r"## Layers\n.*?```\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    drawn = [re.split(r" {2,}", line)[0].split(" | ") for line in diagram.splitlines()]
    layers = PYPROJECT["tool"]["importlinter"]["contracts"][0]["layers"]
    assert drawn == [[name.removeprefix("trtfuse.") for name in layer.split(" | ")] for layer in layers]
    layered = tuple(f"trtfuse.{name}." for line in drawn for name in line)
    for path in modules(*PACKAGE_OF):
        dotted = ".".join([PACKAGE_OF[path.parts[0]], *path.with_suffix("").parts[1:]])
        assert f"{dotted}.".startswith(layered) or path.parts[1:] == ("__init__.py",), f"{path} is in no layer"
