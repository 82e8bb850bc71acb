"""What `check` adds in GitHub Actions: annotations on the counts file, and a summary in Markdown."""

import os
import re

from ..counts import Comparison
from .console import printable, say


def report_to_actions(comparison: Comparison, model: str, counts_file: str) -> None:
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    file = _escaped(counts_file).replace(":", "%3A").replace(",", "%2C")
    notes = [("error" if comparison.failed else "notice", comparison.change(family)) for family in comparison.drops]
    notes += [("error", comparison.packing_lost)] if comparison.packing_lost else []
    notes += [("notice", comparison.change(family)) for family in (*comparison.merged, *comparison.rises)]
    notes += [("warning", str(miss)) for miss in comparison.missed if comparison.failed]
    for level, text in notes:
        say(f"::{level} file={file},title=trtfuse::{_escaped(text)}")
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as summary:
                summary.write(_markdown(comparison, model))
        except OSError as error:  # the check's own verdict matters more
            say(f"warning: cannot write the summary to {path}: {error.strerror}", stderr=True)


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25")


def _markdown(comparison: Comparison, model: str) -> str:
    lines = [f"### trtfuse check {'failed' if comparison.failed else 'passed'}: {_plain(model)}"]
    lines += ["", "| Family | Expected | Fused | |", "|---|--:|--:|---|"]
    for family in comparison.families:
        count = comparison.found(family)
        change = "**fell**" if family in comparison.drops else "rose" if family in comparison.rises else ""
        change = "merged" if family in comparison.merged else change
        lines.append(f"| {family} | {comparison.expected.get(family, '')} | {count} | {change} |")
    if comparison.packing_lost:
        lines += ["", f"**Packing is lost**: {_plain(comparison.packing_lost)}"]
    if comparison.missed:
        lines += ["", "| Missed | Node | Reason | What to do |", "|---|---|---|---|"]
        lines += [
            f"| {m.family} | {_plain(m.node)} | {_plain(m.cause)} | {_plain(m.advice)} |" for m in comparison.missed
        ]
    return "\n".join(lines) + "\n\n"


def _plain(text: str) -> str:
    """Escape text with HTML entities, so that neither Markdown nor HTML reads it as markup."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#:!]", lambda found: f"&#{ord(found[0])};", printable(text))
