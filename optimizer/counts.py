"""`check`: hold a model's fused node counts to a counts file."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtfuse.passes.ir.declined import Missed
from trtfuse.plugins.ops.catalog import FAMILIES

from .api import optimize
from .errors import CheckFailed, Error
from .files import PathLike, json_bytes, require_writable, write_bytes
from .formats.report import Report
from .onnx_model.read import Model, read_model
from .options import UserPass
from .text_files import parse_json, read_text


@dataclass(frozen=True)
class Comparison:
    expected: dict[str, int]
    report: Report
    updated: bool = False

    @property
    def drops(self) -> list[str]:
        return [family for family, count in self.expected.items() if self.report.counts[family] < count]

    @property
    def rises(self) -> list[str]:
        return [family for family, count in self.expected.items() if self.report.counts[family] > count]

    @property
    def failed(self) -> bool:
        return bool(self.drops) and not self.updated

    @property
    def missed(self) -> list[Missed]:
        """Those of the families that dropped come first."""
        return sorted(self.report.missed, key=lambda miss: miss.family not in self.drops)

    def change(self, family: str) -> str:
        verb = "fell" if family in self.drops else "rose"
        return f"{family} {verb} from {self.expected[family]} to {self.report.counts[family]}"


def check(
    model: Model,
    expect: PathLike | Mapping[str, int],
    *,
    update: bool = False,
    verify: bool = True,
    before: Sequence[UserPass] = (),
    after: Sequence[UserPass] = (),
) -> Report:
    """Raises `CheckFailed` if fewer nodes fuse than `expect`, a counts file or a mapping. `update` rewrites it."""
    comparison = compare(model, expect, update, verify, before, after)
    if comparison.failed:
        lines = [*map(comparison.change, comparison.drops), *map(str, comparison.missed)]
        raise CheckFailed("\n".join(lines))
    return comparison.report


def compare(
    model: Model,
    expect: PathLike | Mapping[str, int],
    update: bool,
    verify: bool,
    before: Sequence[UserPass] = (),
    after: Sequence[UserPass] = (),
) -> Comparison:
    if isinstance(expect, Mapping):
        if update:
            raise Error("update needs the path of a counts file")
        expected = _valid(dict(expect), "the expected counts")
    elif update and (not os.path.exists(expect) or (os.path.isfile(expect) and not os.path.getsize(expect))):
        expected = {}
    else:
        expected = read_counts(expect, may_be_empty=update)
    source = read_model(model)
    if update and not isinstance(expect, Mapping):
        require_writable(expect, *source.paths)
    report = optimize(source, verify=verify, before=before, after=after).report
    if update and not isinstance(expect, Mapping) and expected != report.counts:
        write_bytes(expect, json_bytes(report.counts))
    return Comparison(expected, report, update)


def read_counts(path: PathLike, may_be_empty: bool = False) -> dict[str, int]:
    if not Path(path).exists():
        raise Error(f"{path}: no such counts file; write it with --update")
    counts = parse_json(read_text(path), str(path))
    return {} if may_be_empty and counts == {} else _valid(counts, str(path))


def _valid(counts: object, where: str) -> dict[str, int]:
    if not isinstance(counts, dict) or not counts:
        raise Error(f'{where} must be a JSON object from family to count, such as {{"FusedAttention": 12}}')
    for family, count in counts.items():
        if family not in FAMILIES:
            raise Error(f"{where} names the unknown family {family!r}; the families are {', '.join(FAMILIES)}")
        if not (type(count) is int or (isinstance(count, float) and count.is_integer())) or count < 0:
            shown = json.dumps(count, default=repr)
            raise Error(f"{where} gives {family} the count {shown}; it must be a whole number, 0 or more")
    return {family: int(count) for family, count in counts.items()}
