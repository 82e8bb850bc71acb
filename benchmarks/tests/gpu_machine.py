"""A checkout and a Python like those of a GPU machine, made of links to what is installed here."""

import importlib.metadata
import re
import sys
import venv
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def asked_for() -> list[str]:
    """The packages that the docs ask of the machine."""
    (sentence,) = re.findall(
        r"`PYTHON`\s+must\s+have\s(.*?)\.\s", (ROOT / "docs/performance.md").read_text(), re.DOTALL
    )
    return re.findall(r"`(.+?)`", sentence)


def fetched() -> list[str]:
    """The packages that `make gpu-wheels` fetches."""
    (names,) = re.findall(r"^GPU_WHEELS := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    return names.split()


def set_up(folder: Path) -> Path:
    """Makes `folder` a checkout after `make gpu-wheels`. Returns a Python that has only what the docs ask for."""
    for name in ("Makefile", "benchmarks", "models", "optimizer", "passes", "plugins", "tests"):
        (folder / name).symlink_to(ROOT / name)
    _link(map(_installed, fetched()), folder / "build/wheels/unpacked")  # they come without their dependencies
    venv.create(folder / "python", symlinks=True)
    site = folder / "python/lib/python{}.{}/site-packages".format(*sys.version_info)
    _link(_with_dependencies(asked_for()), site)
    return folder / "python/bin/python"


def _installed(name: str) -> importlib.metadata.Distribution:
    names = [name, "onnxruntime-gpu"] if name == "onnxruntime" else [name]
    return next(found for name in names for found in importlib.metadata.distributions(name=name))


def _with_dependencies(names: list[str]) -> list[importlib.metadata.Distribution]:
    found, wanted = {}, [(name, "") for name in names]
    while wanted:
        name, extra = key = wanted.pop()
        if key not in found:
            found[key] = _installed(name)
            for needed in map(Requirement, found[key].requires or ()):
                if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                    wanted += [(needed.name, extra) for extra in ("", *needed.extras)]
    return list(found.values())


def _link(distributions: Iterable[importlib.metadata.Distribution], site: Path) -> None:
    site.mkdir(parents=True, exist_ok=True)
    for distribution in distributions:
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():  # packages may share a folder
                (site / top).symlink_to(str(distribution.locate_file(top)))
