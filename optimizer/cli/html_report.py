"""`explain --html`: one page that needs no other file and runs no script."""

import html
import itertools
import math

from trtfuse.plugins.ops.catalog import FAMILIES

from ..driver.explain import Group, Layer, Node, explicit_bias_lines, packing_line, padded_again_lines, tally
from ..formats.report import Report
from .console import printable

_PALETTE = ("#6b46c1", "#b7791f", "#2f855a", "#2b6cb0", "#0987a0", "#b83280", "#975a16")
_COLOURS = dict(zip(FAMILIES, itertools.cycle(_PALETTE)))
_PLAIN, _MISS = "#718096", "#d62828"
_COLUMNS, _WIDTH, _GAP, _CELL, _BOX = 5, 192, 14, 12, 26  # the last four in pixels
_STYLE = """
    body { font: 15px/1.5 system-ui, sans-serif; color: #1a202c; background: #fff; }
    body { max-width: 1090px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere; }
    h2 { font-size: 17px; margin: 1.4em 0 .5em; border-top: 1px solid #e2e8f0; padding-top: .8em; }
    h2 small, .note { color: #4a5568; font-weight: normal; }
    svg { width: 100%; font-size: 11px; }
    .key { color: #fff; padding: 2px 9px; border-radius: 4px; margin-right: 4px; display: inline-block; }
    .miss { border-left: 4px solid #d62828; background: #fff5f5; padding: .4em .8em; margin: .5em 0; }
"""


def page(title: str, layers: list[Layer], report: Report) -> str:
    keys = [(f"{count} {family}", _COLOURS[family]) for family, count in report.counts.items()]
    keys += [("left as it is", _PLAIN), (f"{len(report.missed)} missed", _MISS)]
    legend = " ".join(f'<span class="key" style="background: {colour}">{text}</span>' for text, colour in keys)
    notes = [packing_line(report), *explicit_bias_lines(report), *padded_again_lines(report)]
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(title)}: what fused</title>
<style>{_STYLE}</style>
<h1>{_text(title)}</h1>
<p>{report.nodes_before} nodes become {report.nodes_after}.</p>
<p>{legend}</p>
{"".join(f"<p>{_text(line)}.</p>" for line in notes)}
<p class="note">Each square is a node of the source, drawn above what it became. Point at one to see its name.</p>
{"".join(map(_section, layers))}
</html>
"""


def _text(value: str) -> str:
    return html.escape(printable(value))


def _section(layer: Layer) -> str:
    missed = {miss.node for miss in layer.missed}
    rows = [_row(layer.groups[start : start + _COLUMNS], missed) for start in range(0, len(layer.groups), _COLUMNS)]
    notes = [
        f'<p class="miss"><b>{miss.family} missed</b> at <code>{_text(miss.node)}</code>: {_text(miss.cause)}.'
        f"<br>What to do: {_text(miss.advice)}.</p>"
        for miss in layer.missed
    ]
    sizes = f"{len(layer.before)} nodes before, {len(layer.after)} after"
    return f"<h2>{layer.title} <small>{sizes}</small></h2>\n" + "\n".join([*rows, *notes])


def _row(groups: list[Group], missed: set[str]) -> str:
    per_line = _WIDTH // _CELL
    top = _CELL * max(1, *(math.ceil(len(group.before) / per_line) for group in groups))
    boxes = [_boxes(group.after, missed) for group in groups]
    height = top + 18 + (_BOX + 4) * max(map(len, boxes)) + 8
    parts = [f'<text y="{top - 2}">before</text><text y="{top + 35}">after</text>']
    for index, (group, own) in enumerate(zip(groups, boxes)):
        left = 48 + index * (_WIDTH + _GAP)
        colour = next((_COLOURS[n.family] for n in group.after[::-1] if n.family), _PLAIN)
        for place, node in enumerate(group.before):
            x = left + _CELL * (place % per_line)
            y = top - _CELL * (math.ceil(len(group.before) / per_line) - place // per_line)
            fill = f'fill="{_MISS}"' if node.name in missed else f'fill="{colour}" opacity=".55"'
            title = _text(f"{node.op} {node.name}")
            parts.append(f'<rect x="{x}" y="{y}" width="10" height="10" {fill}><title>{title}</title></rect>')
        span = _CELL * min(per_line, len(group.before)) - 2 if group.before else 0
        parts.append(
            f'<path d="M{left} {top}h{span}L{left + _WIDTH} {top + 18}H{left}z" fill="{colour}" opacity=".15"/>'
        )
        for line, (label, detail, fill) in enumerate(own):
            y, short = top + 18 + line * (_BOX + 4), label if len(label) <= 28 else f"{label[:27]}…"
            parts.append(
                f"<g><title>{_text(detail)}</title>"
                f'<rect x="{left}" y="{y}" width="{_WIDTH}" height="{_BOX}" rx="4" fill="{fill}"/>'
                f'<text x="{left + _WIDTH / 2}" y="{y + 17}" fill="#fff" text-anchor="middle">{_text(short)}</text></g>'
            )
    return f'<svg viewBox="0 0 {48 + _COLUMNS * (_WIDTH + _GAP)} {height}" role="img">{"".join(parts)}</svg>'


def _boxes(nodes: list[Node], missed: set[str]) -> list[tuple[str, str, str]]:
    """A label, a tooltip and a colour for each box. Nodes that are neither fused nor missed share one box."""
    boxes = [(node.op, node.name, _COLOURS[node.family]) for node in nodes if node.family]
    misses = {node.name: node for node in nodes if not node.family and node.name in missed and node.op != "Transpose"}
    boxes += [(f"✗ {node.op}", node.name, _MISS) for node in misses.values()]
    plain = [node for node in nodes if not node.family and misses.get(node.name) is not node]
    label = plain[0].op if len(plain) == 1 else f"{len(plain)} standard nodes"
    return [*boxes, (label, tally(plain), _PLAIN)] if plain else boxes
