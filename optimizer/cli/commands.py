"""The commands. Each imports what it needs when it runs, so that `--help` starts at once."""

from pathlib import Path
from typing import Annotated, Any

import typer

import trtfuse

from ..files import json_bytes, require_writable, write_bytes
from . import flags
from .console import progress_bar, say, say_rows

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"trtfuse {version('trtfuse')}")
        raise typer.Exit


@app.callback()
def options(version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    """Turn a transformer's ONNX file into a fused, padding-free, verified TensorRT engine.

    Exit status: 0 done, 1 a check or verification failed, 2 bad usage or input, 3 the build failed.
    """


def _read(model: str, writes: list[str | None], reads: str | None = None) -> Any:
    """The model, once it is clear that no output would overwrite an input or another output."""
    from ..onnx_model.read import read_model

    source, paths = read_model(model), [path for path in writes if path is not None]
    for index, path in enumerate(paths):
        require_writable(path, *source.paths, reads, *paths[:index])
    return source


def _pass_options(samples: str | None, keep_fp32: list[str] | None, no_verify: bool, **more: Any) -> dict[str, Any]:
    return {"samples": samples, "keep_fp32": keep_fp32, "verify": not no_verify, **more}


def _finish(result: "trtfuse.Result", output: str, report: str | None) -> None:
    from .summary import say_report

    if report is not None:
        result.report.save(report)
    say_report(result.report, output)


@app.command()
def build(
    model: flags.Model,
    output: flags.Output,
    precision: flags.Precision = None,
    varlen: flags.Varlen = "off",
    target: flags.BuildTarget = None,
    batch: flags.Batch = None,
    seq: flags.Seq = None,
    tokens: flags.Tokens = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    gpu: flags.Gpu = None,
    workspace: flags.Workspace = None,
    timing_cache: flags.TimingCache = None,
    jit: flags.Jit = False,
    samples: flags.Samples = None,
    keep_fp32: flags.KeepFp32 = None,
    skip: flags.Skip = None,
    dump: flags.Dump = None,
    report: flags.Report = None,
    no_verify: flags.NoVerify = False,
) -> None:
    """Optimize, verify, and build a TensorRT engine."""
    source = _read(model, [output, f"{output}.json", report, timing_cache], samples)
    sizes: dict[str, Any] = {"batch": batch, "seq": seq, "tokens": tokens}
    sizes |= {"min_shapes": min_shapes, "opt_shapes": opt_shapes, "max_shapes": max_shapes}
    builder: dict[str, Any] = {"gpus": gpu or (), "workspace": workspace, "timing_cache": timing_cache, "jit": jit}
    passes = _pass_options(samples, keep_fp32, no_verify, skip=skip, dump=dump)
    with progress_bar() as progress:
        result = trtfuse.build(
            source, output, precision or "fp16", varlen, target, **sizes, **builder, **passes, progress=progress
        )
    _finish(result, output, report)
    if timing_cache and result.report.engine and result.report.engine["tensorrt"]["flavour"] != "tensorrt":
        say("TensorRT-RTX times nothing while it builds, so the timing cache was not used.")


@app.command()
def optimize(
    model: flags.Model,
    output: flags.Output,
    precision: flags.Precision = None,
    varlen: flags.Varlen = "off",
    target: flags.Target = None,
    seq: flags.Seq = None,
    jit: flags.Jit = False,
    samples: flags.Samples = None,
    keep_fp32: flags.KeepFp32 = None,
    skip: flags.Skip = None,
    dump: flags.Dump = None,
    report: flags.Report = None,
    no_verify: flags.NoVerify = False,
) -> None:
    """Optimize and verify, and stop at the ONNX graph."""
    source = _read(model, [output, report], samples)
    passes = _pass_options(samples, keep_fp32, no_verify, skip=skip, dump=dump)
    with progress_bar() as progress:
        result = trtfuse.optimize(
            source, precision, varlen, target or "plugin", seq=seq, jit=jit, **passes, progress=progress
        )
        result.save(output)
    _finish(result, output, report)


@app.command()
def check(
    model: flags.Model,
    expect: flags.Expect,
    update: flags.Update = False,
    report: flags.Report = None,
    no_verify: flags.NoVerify = False,
) -> None:
    """Fail if fewer nodes fuse than a counts file expects."""
    from ..counts import compare
    from .github_actions import report_to_actions
    from .summary import say_comparison

    comparison = compare(_read(model, [report], expect), expect, update, not no_verify)
    if report is not None:
        comparison.report.save(report)
    say_comparison(comparison, expect)
    report_to_actions(comparison, model, expect)
    raise typer.Exit(int(comparison.failed))


@app.command()
def explain(model: flags.Model, html: flags.Html = None, skip: flags.Skip = None, report: flags.Report = None) -> None:
    """Show what fused in each layer, what did not, and why."""
    from ..compiler.explain import layers_of
    from ..compiler.pipeline import Pipeline
    from ..options import Options
    from .html_report import page
    from .summary import say_layers

    pipeline = Pipeline(_read(model, [html, report]), Options(precision="fp32", skip=skip or ()))
    pipeline.fuse()
    layers = layers_of(pipeline)
    found = pipeline.report(pipeline.finish())
    if html is not None:
        write_bytes(html, page(Path(model).name, layers, found).encode())
    if report is not None:
        found.save(report)
    say_layers(layers, found)


@app.command()
def verify(
    source: flags.Model,
    result: Annotated[str, typer.Argument(help="A fused ONNX file or an engine.")],
    runtime: flags.Runtime = None,
    samples: flags.Samples = None,
) -> None:
    """Run a result beside its source, and compare them."""
    from .summary import verification_rows

    found = trtfuse.verify(source, result, runtime, samples=samples)
    others = " or ".join(
        f"the {what}" for what in {"graph": ("kernels", "engine"), "kernels": ("engine",)}.get(found.ran, ())
    )
    say_rows(verification_rows(found) + [("Not run", others)] * bool(others))


@app.command()
def bench(
    model: flags.Model,
    precision: flags.Precision = None,
    varlen: flags.Varlen = "off",
    batch: flags.Batch = None,
    seq: flags.Seq = None,
    samples: flags.Samples = None,
    runs: flags.Runs = 50,
    report: flags.Report = None,
) -> None:
    """Time the source and the result side by side, on the best runtime here."""
    from ..bench import compare_speed
    from .summary import say_race

    source = _read(model, [report], samples)
    with progress_bar() as progress:
        found = compare_speed(source, precision, varlen, batch, seq, samples, runs, progress)
    if report is not None:
        write_bytes(report, json_bytes(found))
    say_race(found)


@app.command()
def deploy(
    model: flags.Model,
    output: flags.Output,
    name: flags.Name = None,
    backend: flags.Backend = None,
    precision: flags.Precision = None,
    varlen: flags.AnyVarlen = None,
    target: flags.BuildTarget = None,
    gpu: flags.Gpu = None,
    batch: flags.Batch = None,
    seq: flags.Seq = None,
    samples: flags.Samples = None,
    keep_fp32: flags.KeepFp32 = None,
    report: flags.Report = None,
    no_verify: flags.NoVerify = False,
) -> None:
    """Write a model repository for Triton Inference Server."""
    from ..serving.repository import default_name, write_repository

    source, name = _read(model, [report], samples), name or default_name(model)
    settings = _pass_options(samples, keep_fp32, no_verify)
    with progress_bar() as progress:
        result, chosen = write_repository(
            source, output, name, backend, precision, varlen, batch, seq, progress, target, gpu or (), **settings
        )
    _finish(result, str(Path(output) / name), report)
    say(f"Serve {name!r} on the {chosen} backend with: tritonserver --model-repository {output}")
