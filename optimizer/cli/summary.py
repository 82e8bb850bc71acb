"""What each command prints."""

from collections import defaultdict
from typing import Any

from trtfuse.plugins.ops.base import PluginOp
from trtfuse.plugins.ops.catalog import OPS

from ..counts import Comparison
from ..driver.candidates import PACKED_ATTENTION, PLAIN
from ..driver.explain import Explanation, explanation_lines, explicit_bias_lines, padded_again_lines
from ..formats.distributions import DISTRIBUTIONS
from ..formats.report import EightBitCheck, LibraryCheck, Report, Verification
from .console import say, say_rows

_FAMILIES_WITH_KERNELS = {op.family for op in OPS.values() if isinstance(op, PluginOp)}
_STYLES = {"heading": "bold", "miss": "red", "plain": ""}
_SHOWN = 4  # the most lines to print of any list


def say_report(report: Report, output: object) -> None:
    if report.race:
        say_race(report.race)
        say()
    head = f", pooling {report.pooling}" if report.pooling else ""
    head += ", normalized" if report.normalize else ""
    head += ", an encoder and a step" if report.task == "generate" else ""
    rows = [
        ("Wrote", f"{output} ({report.precision}, varlen {report.varlen}, {report.target} target{head})"),
        *_labelled(
            "Chose", [f"{report.precision}, since {report.precision_reason}"] if report.precision_reason else []
        ),
        *_labelled("From", _origin(report)),
        ("Nodes", f"{report.nodes_before} before, {report.nodes_after} after"),
        ("Fused", _fused(report)),
        *_labelled("Missed", _misses(report)),
        *_labelled("Costly", explicit_bias_lines(report)),
        *_labelled("Padded", _padded_again(report)),
        *_labelled("In fp32", _precision(report)),
        *_labelled("8 bits", _quantization(report)),
        *_labelled("Assumes", ["; ".join(report.assumes)] if report.assumes else []),
        *_labelled("Tasks", [", ".join(report.methods)] if report.methods else []),
        *_labelled("Text", _text(report)),
        *_labelled("Engine", _engine(report)),
    ]
    rows += verification_rows(report.verification)
    if report.text and report.verification and not report.verification.library:
        needs = "a checkpoint and the export extra"
        rows.append(("Not run", f"any comparison from text with the model's own library, which needs {needs}"))
    if report.engine:
        if not report.verification or report.verification.ran != "engine":
            rows.append(("Not run", "the engine itself; on a GPU, `trtfuse verify SOURCE ENGINE` runs it"))
    elif report.target == "plugin" and any(report.counts.get(family) for family in _FAMILIES_WITH_KERNELS):
        rows.append(
            ("Not run", "the kernels, or any engine; `trtfuse verify SOURCE RESULT --runtime kernels` runs the kernels")
        )
    rows += [("Note", note) for note in report.notes]
    if report.varlen == "off" and report.varlen_applies:
        rows.append(("Tip", "this model masks its padding, so --varlen packed can skip that work"))
    say_rows(rows)


def _origin(report: Report) -> list[str]:
    if (origin := report.origin) is None:
        return []
    lines = [f"{origin.repository} at commit {origin.commit}"] if origin.repository else []
    if origin.route:
        lines.append(f"the route {origin.route} of its Router; for another, make a second result with --route")
    return lines


def _fused(report: Report) -> str:
    if report.built == PLAIN:
        return "nothing: the plain engine leaves that to TensorRT"
    if not any(report.counts.values()):
        return "nothing to fuse: no attention, norm or projection could be fused"
    return ", ".join(f"{count} {family}" for family, count in report.counts.items())


def _padded_again(report: Report) -> list[str]:
    lines = padded_again_lines(report)[:_SHOWN]
    is_packed = report.varlen != "off" and report.counts["FusedAttention"]
    if is_packed and report.target == "native" and report.built != PACKED_ATTENTION:
        lines.append("around each attention, since ONNX's Attention takes padded rows; the plugin target does not")
    return lines


def _quantization(report: Report) -> list[str]:
    if (found := report.quantization) is None:
        return []
    scales = {"per token": "a scale for each token", "static": "static scales", "weights only": "float activations"}
    line = f"{int(100 * found.share)}% of the layers' projection weights are in {found.format}"
    line += f", with {scales[found.scaling]}"
    if found.from_source:
        line += ", as in the source"
    elif found.calibrated_on:
        line += f"; {'calibrated' if found.scaling == 'static' else 'smoothed'} on {found.calibrated_on}"
    lines = [line]
    if found.dropped:
        lines.append(f"dropped {found.dropped} of its quantizers that feed no projection, such as those in attention")
    names = [one.node + (f" ({one.share:.0%} of the loss)" if one.share else "") for one in found.left_out]
    return [*lines, f"left out: {', '.join(names)}"] if names else lines


def _text(report: Report) -> list[str]:
    if (text := report.text) is None:
        return ["no tokenizer came with the model, so it takes token ids"] if report.pooling else []
    line = "the tokenizer is included"
    if {"entities", "answer"} & set(report.methods) and text.truncates_at:
        line += f"; a text of over {text.truncates_at} tokens is read in overlapping windows"
    elif text.refuses_longer:
        line += f"; a text of over {text.truncates_at} tokens is an error, unless --max-length truncates it"
    elif text.truncates_at:
        line += f", and truncates at {text.truncates_at} tokens"
    line += "".join(f", a {name} at {length}" for name, length in text.mode_lengths.items())
    if text.truncates_at and text.max_length and text.truncates_at < text.max_length:
        line += f"; the model itself takes {text.max_length}, which --seq can ask for"
    prompts = [f"{name} (the default)" if name == text.default_prompt else name for name in text.prompts]
    return [line, f"prompts: {', '.join(prompts)}"] if prompts else [line]


def _engine(report: Report) -> list[str]:
    if not report.engine:
        return []
    tensorrt, gpus = report.engine["tensorrt"], ", ".join(report.engine["gpus"])
    lines = [f"the {report.built}, by {DISTRIBUTIONS[tensorrt['flavour']]} {tensorrt['version']} for {gpus}"]
    if (size := report.engine["activation_bytes"]) is not None:
        lines.append(f"{size / 1e6:,.1f} MB of GPU memory for activations")
    for name, plan in (report.engine["plans"] or {}).items():
        line = f"the {name} takes {plan['bytes'] / 1e6:,.1f} MB of the file"
        if (size := plan["activation_bytes"]) is not None:
            line += f", and {size / 1e6:,.1f} MB of the activations"
        lines.append(line)
    return lines


def say_race(found: dict[str, Any]) -> None:
    real = f"{found['real_fraction']:.0%} real tokens"
    say(f"{found['runs']} batches each, interleaved, with {real}; times include copies")
    rows = [["", "p50 ms", "p99 ms", "real tokens/s", "speed", "runtime"]]
    for one in found["results"]:
        times = f"{one['p50_ms']:.2f}", f"{one['p99_ms']:.2f}"
        rows.append([one["name"], *times, f"{one['tokens_per_second']:,.0f}", f"{one['speedup']:.2f}x", one["on"]])
    say_rows(rows)
    for note in found["notes"]:
        say(note)


def source_rows(model: str, report: Report) -> list[tuple[str, str]]:
    """For a command that optimizes a source only to run it."""
    rows = [("Model", f"{model} ({report.precision}, varlen {report.varlen})"), *verification_rows(report.verification)]
    return [*rows, *(("Note", note) for note in report.notes)]


def verification_rows(found: Verification | None) -> list[tuple[str, str]]:
    if found is None:
        return [("Verified", "nothing, as --no-verify asks")]
    measures = f"error {found.error:.2g} of the range (limit {found.tolerance:g}), lowest row cosine {found.cosine:.6f}"
    lines = [f"the {found.ran}, in {found.on}"]
    if found.eight_bits:
        lines += _loss(found, found.eight_bits)
    else:
        lines.append(f"{len(found.trials)} trials against the source: {measures}")
    if found.compared_up_to:
        lines.append(f"compared up to {found.compared_up_to} tokens; longer sequences rest on the graph's structure")
    if found.library:
        lines.append(_against_library(found.library, found))
    return _labelled("Verified", lines)


def _against_library(check: LibraryCheck, found: Verification) -> str:
    if check.generated or check.ties:
        line = f"from text to text, against {check.library}: {check.generated} texts are generated alike"
        line += f", and {check.ties} otherwise at a tie" if check.ties else ""
        return line + (", without 8-bit rounding" if found.eight_bits else "")
    if check.output is None:
        return f"from text to tokens, and no further: {check.texts} texts as in {check.library}"
    line = f"from text to {check.output}, against {check.library}"
    line += ", without 8-bit rounding" if found.eight_bits else ""
    return f"{line}: error {check.error:.2g} of the range (limit {check.tolerance:g})"


def _loss(found: Verification, check: EightBitCheck) -> list[str]:
    line = f"in 8 bits, on {check.measured_on}: loss {found.error:.2g} against the source (limit {found.tolerance:.2g})"
    if check.mean_cosine is not None:
        line += f", mean cosine {check.mean_cosine:.4f}, lowest {found.cosine:.4f}"
    others = [f"on {kind}: loss {loss:.2g}" for kind, loss in check.losses.items() if kind != check.measured_on]
    lines = [line, "; ".join([*others, f"the worst of all sequences loses {check.worst_sequence:.2g}"])]
    if check.unrounded_error is None:
        return lines
    error = f"error {check.unrounded_error:.2g} of the range (limit {check.unrounded_tolerance:g})"
    return [f"without 8-bit rounding: {error}", *lines]


def _labelled(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _misses(report: Report) -> list[str]:
    alike = defaultdict(list)
    for miss in report.missed:
        alike[miss.family, miss.reason].append(miss)
    lines = [f"{first} (and {len(more)} more)" if more else str(first) for first, *more in alike.values()]
    if len(lines) > _SHOWN:
        return [*lines[:_SHOWN], f"{len(report.missed)} in all; `trtfuse explain` lists them"]
    return lines or ["none"]


def _precision(report: Report) -> list[str]:
    if report.precision == "fp16" and report.ranges_from is None:
        return ["ranges were not measured, since the graph does not run here; bf16 cannot overflow"]
    lines = [kept.tensor + (f" (reaches {kept.peak:.3g})" if kept.peak else "") for kept in report.kept_fp32]
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"and {len(lines) - _SHOWN} more, which --report lists"]
    if any(kept.peak for kept in report.kept_fp32):
        lines.append("those with a peak come too near fp16's limit, which bf16 does not have")
    return lines


def say_comparison(comparison: Comparison, path: object) -> None:
    rows = [("Family", "Expected", "Fused")]
    for family in comparison.families:
        rows.append((family, str(comparison.expected.get(family, "-")), str(comparison.found(family))))
    say_rows(rows)
    for family in comparison.drops:
        say(comparison.change(family), "red")
    for miss in comparison.missed if comparison.drops else ():
        say(f"  {miss}")
    if comparison.drops and not any(miss.family in comparison.drops for miss in comparison.missed):
        say("  No candidate of that family was declined, so the model itself has fewer.")
    for family in comparison.merged:
        say(comparison.change(family) + ("" if comparison.updated else "; --update records it"), "green")
    for family in comparison.rises:
        say(comparison.change(family) + ("" if comparison.updated else "; --update records it"), "green")
    verdict = "The check failed." if comparison.failed else "The check passed."
    if comparison.packing_lost:
        say(comparison.packing_lost, "red")
    if comparison.updated:
        say(f"{path} holds these counts.")
    if comparison.failed or not comparison.updated:
        say(verdict)


def say_explanation(explanation: Explanation) -> None:
    for line in explanation_lines(explanation):
        say(line.text, _STYLES[line.kind])
