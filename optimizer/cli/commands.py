"""The commands. Each imports what it needs when it runs, so that `--help` starts at once."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import trtfuse

from ..files import json_bytes, require_writable, write_bytes
from ..options import Settings
from . import flags, serve_flags
from .console import progress_bar, say, say_rows

if TYPE_CHECKING:
    from ..sources.bundle import Bundle

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

# The options of `embed` and `serve` that a result cannot take. A Hugging Face id may hold one, so it takes `revision`.
_FOR_A_SOURCE = (
    *("route", "stock_classes", "pooling", "max_length", "precision", "dtype", "varlen", "quantize"),
    *("target", "batch", "seq", "samples", "keep_fp32", "tolerance", "no_verify"),
)
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}  # by TEI's names


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"trtfuse {version('trtfuse')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
    verbose: flags.Verbose = False,
) -> None:
    """Turn a transformer's checkpoint or ONNX file into a fused, padding-free, verified TensorRT engine.

    Exit status: 0 done, 1 a check or verification failed, 2 bad usage or input, 3 the build failed.
    """


def _open(
    model: str, settings: Settings, writes: list[str | None], reads: str | None = None, *, as_published: bool = True
) -> "Bundle":
    """Read the model, and check that no output would overwrite an input or another output."""
    from ..driver.loop import open_source

    paths = [path for path in writes if path is not None]
    for index, path in enumerate(paths):  # before an export takes its time
        require_writable(path, reads, *paths[:index])
    bundle = open_source(model, settings, as_published=as_published)
    for path in paths:
        require_writable(path, *bundle.model.paths)
    return bundle


def _settings(arguments: Mapping[str, Any], **overrides: Any) -> Settings:
    """The settings among a command's arguments, which it passes as `locals()`."""
    given = {name: value for name, value in arguments.items() if value is not None}  # a flag left out is None
    return Settings.from_arguments(given, **{"verify": not given.get("no_verify")} | overrides)


def _source_flags(arguments: Mapping[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in _FOR_A_SOURCE if arguments.get(name) not in (None, False, [])]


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
    varlen: flags.Varlen = None,
    target: flags.BuildTarget = None,
    task: flags.Task = None,
    revision: flags.Revision = None,
    route: flags.Route = None,
    stock_classes: flags.StockClasses = False,
    pooling: flags.Pooling = None,
    normalize: flags.Normalize = False,
    max_length: flags.MaxLength = None,
    quantize: flags.Quantize = None,
    batch: flags.Batch = None,
    seq: flags.Seq = None,
    tokens: flags.Tokens = None,
    min_shapes: flags.MinShapes = None,
    opt_shapes: flags.OptShapes = None,
    max_shapes: flags.MaxShapes = None,
    gpus: flags.Gpus = None,
    workspace: flags.Workspace = None,
    timing_cache: flags.TimingCache = None,
    jit: flags.Jit = False,
    samples: flags.Samples = None,
    keep_fp32: flags.KeepFp32 = None,
    skip: flags.Skip = None,
    dump: flags.Dump = None,
    report: flags.Report = None,
    tolerance: flags.Tolerance = None,
    no_verify: flags.NoVerify = False,
    verbose: flags.Verbose = False,
) -> None:
    """Optimize, verify, and build a TensorRT engine."""
    from ..driver.write import write_engine

    with progress_bar() as progress:
        settings = _settings(locals(), progress=progress, precision=precision or "auto", varlen=varlen)
        bundle = _open(model, settings, [output, f"{output}.json", report, timing_cache], samples)
        result = write_engine(bundle, output, settings, settings.precision)
    _finish(result, output, report)
    if timing_cache and result.report.engine and result.report.engine["tensorrt"]["flavour"] != "tensorrt":
        say("TensorRT-RTX times nothing while it builds, so the timing cache was not used.")


@app.command()
def optimize(
    model: flags.Model,
    output: flags.Output,
    precision: flags.Precision = None,
    varlen: flags.Varlen = None,
    target: flags.Target = None,
    task: flags.Task = None,
    revision: flags.Revision = None,
    route: flags.Route = None,
    stock_classes: flags.StockClasses = False,
    pooling: flags.Pooling = None,
    normalize: flags.Normalize = False,
    max_length: flags.MaxLength = None,
    quantize: flags.Quantize = None,
    seq: flags.Seq = None,
    jit: flags.Jit = False,
    samples: flags.Samples = None,
    keep_fp32: flags.KeepFp32 = None,
    skip: flags.Skip = None,
    dump: flags.Dump = None,
    report: flags.Report = None,
    tolerance: flags.Tolerance = None,
    no_verify: flags.NoVerify = False,
    verbose: flags.Verbose = False,
) -> None:
    """Optimize and verify, and stop at the ONNX graph."""
    from ..driver.write import optimize_graph

    with progress_bar() as progress:
        settings = _settings(locals(), progress=progress, varlen=varlen)
        result = optimize_graph(_open(model, settings, [output, report], samples), settings)
        result.save(output)
    _finish(result, output, report)


@app.command()
def embed(
    model: flags.Embedder,
    texts: flags.Texts,
    output: flags.Output,
    field: flags.Field = None,
    prompt_name: flags.PromptName = None,
    prompt: flags.Prompt = None,
    normalize: flags.UnitLength = False,
    dimensions: flags.Dimensions = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    revision: flags.Revision = None,
    route: flags.Route = None,
    stock_classes: flags.StockClasses = False,
    pooling: flags.Pooling = None,
    max_length: flags.MaxLength = None,
    precision: flags.Precision = None,
    varlen: flags.Varlen = None,
    quantize: flags.Quantize = None,
    samples: flags.Samples = None,
    tolerance: flags.Tolerance = None,
    no_verify: flags.NoVerify = False,
    verbose: flags.Verbose = False,
) -> None:
    """Embed each line of a file of any size, and write the vectors as an .npy file.

    A source is optimized and verified first. The options from --revision to --no-verify are for that.
    """
    given = dict(locals())
    from .embedding import EmbedJob, embed_file

    job = EmbedJob(**{own.name: given[own.name] for own in fields(EmbedJob)})
    settings = _settings(given, varlen=varlen, normalize=False)  # vectors are normalized once they are cut
    embed_file(job, settings, _source_flags(given))


@app.command(cls=serve_flags.ServeCommand)
def serve(
    model: serve_flags.Model = None,
    model_id: serve_flags.ModelId = None,
    host: serve_flags.Host = None,
    port: serve_flags.Port = None,
    api_key: serve_flags.ApiKey = None,
    served_model_name: serve_flags.Name = None,
    auto_truncate: serve_flags.AutoTruncate = None,
    default_prompt: serve_flags.DefaultPrompt = None,
    default_prompt_name: serve_flags.DefaultPromptName = None,
    max_batch_tokens: serve_flags.BatchTokens = None,
    max_batch_requests: serve_flags.BatchRequests = None,
    max_client_batch_size: serve_flags.ClientBatchSize = None,
    max_concurrent_requests: serve_flags.ConcurrentRequests = None,
    payload_limit: serve_flags.PayloadLimit = None,
    tokenization_workers: serve_flags.Workers = None,
    cache_tokens: serve_flags.CacheTokens = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    revision: serve_flags.Revision = None,
    task: serve_flags.Task = None,
    route: flags.Route = None,
    stock_classes: flags.StockClasses = False,
    pooling: serve_flags.Pooling = None,
    max_length: flags.MaxLength = None,
    precision: flags.Precision = None,
    dtype: serve_flags.Dtype = None,
    varlen: serve_flags.Varlen = None,
    quantize: flags.Quantize = None,
    target: flags.BuildTarget = None,
    batch: flags.Batch = None,
    seq: flags.Seq = None,
    samples: flags.Samples = None,
    keep_fp32: flags.KeepFp32 = None,
    tolerance: flags.Tolerance = None,
    no_verify: flags.NoVerify = False,
    verbose: flags.Verbose = False,
) -> None:
    """Serve a model over HTTP, as OpenAI's embeddings API and Text Embeddings Inference do.

    A source is optimized and verified for this machine once, and cached. The options from --revision to --no-verify
    are for that.
    """
    given = dict(locals())
    from .serving import serve_model, server_options

    settings = _settings(
        given,
        pooling="last" if pooling == "last-token" else pooling,
        precision=precision or _PRECISIONS.get(dtype or ""),
        varlen=varlen or "auto",
    )
    serve_model(server_options(given), settings, _source_flags(given), device, threads, cache_tokens)


@app.command()
def check(
    model: flags.Model,
    expect: flags.Expect,
    update: flags.Update = False,
    varlen: flags.CheckedVarlen = "off",
    task: flags.Task = None,
    revision: flags.Revision = None,
    route: flags.Route = None,
    stock_classes: flags.StockClasses = False,
    pooling: flags.CheckedPooling = None,
    report: flags.Report = None,
    tolerance: flags.Tolerance = None,
    no_verify: flags.NoVerify = False,
    verbose: flags.Verbose = False,
) -> None:
    """Fail if fewer nodes fuse than a counts file expects, or if packing is lost."""
    from ..counts import compare_counts
    from .github_actions import report_to_actions
    from .summary import say_comparison

    with progress_bar() as progress:
        settings = _settings(locals(), progress=progress)
        bundle = _open(model, settings, [report], expect, as_published=False)
        comparison = compare_counts(bundle, expect, settings, update=update)
    if report is not None:
        comparison.report.save(report)
    say_comparison(comparison, expect)
    report_to_actions(comparison, model, expect)
    raise typer.Exit(int(comparison.failed))


@app.command()
def explain(
    model: flags.Model,
    html: flags.Html = None,
    task: flags.Task = None,
    revision: flags.Revision = None,
    route: flags.Route = None,
    stock_classes: flags.StockClasses = False,
    pooling: flags.CheckedPooling = None,
    skip: flags.Skip = None,
    report: flags.Report = None,
    verbose: flags.Verbose = False,
) -> None:
    """Show what fused in each layer, what did not, and why."""
    from ..driver.explain import explain_model
    from .html_report import page
    from .summary import say_explanation

    with progress_bar() as progress:
        settings = _settings(locals(), progress=progress, verify=False)
        explanation = explain_model(_open(model, settings, [html, report], as_published=False), settings)
    if html is not None:
        write_bytes(html, page(Path(model).name, explanation.layers, explanation.report).encode())
    if report is not None:
        explanation.report.save(report)
    say_explanation(explanation)


@app.command()
def verify(
    source: flags.Model,
    result: Annotated[str, typer.Argument(help="A fused ONNX file or an engine.")],
    runtime: flags.Runtime = None,
    revision: flags.Revision = None,
    pooling: flags.CheckedPooling = None,
    samples: flags.Samples = None,
    tolerance: flags.Tolerance = None,
    verbose: flags.Verbose = False,
) -> None:
    """Run a result and its source on the same inputs, and compare their outputs."""
    from .summary import verification_rows

    found = trtfuse.verify(
        source, result, runtime, revision=revision, pooling=pooling, samples=samples, tolerance=tolerance
    )
    rows = verification_rows(found)
    if found.ran != "engine":
        rows.append(("Not run", "the kernels or the engine" if found.ran == "graph" else "the engine"))
    say_rows(rows)


@app.command()
def bench(
    model: flags.Model,
    precision: flags.Precision = None,
    varlen: flags.Varlen = None,
    revision: flags.Revision = None,
    route: flags.Route = None,
    stock_classes: flags.StockClasses = False,
    pooling: flags.Pooling = None,
    normalize: flags.Normalize = False,
    max_length: flags.MaxLength = None,
    quantize: flags.Quantize = None,
    batch: flags.Batch = None,
    seq: flags.Seq = None,
    samples: flags.Samples = None,
    runs: flags.Runs = 50,
    report: flags.Report = None,
    tolerance: flags.Tolerance = None,
    verbose: flags.Verbose = False,
) -> None:
    """Time the source and the result side by side, on the best runtime here."""
    from ..bench import compare_speed
    from .summary import say_race

    with progress_bar() as progress:
        # The samples choose the batches to time, and serve for nothing else but calibration.
        settings = _settings(locals(), progress=progress, varlen=varlen, samples=samples if quantize else None)
        found = asdict(compare_speed(_open(model, settings, [report], samples), settings, runs, samples))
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
    varlen: flags.ServedVarlen = None,
    target: flags.BuildTarget = None,
    task: flags.Task = None,
    revision: flags.Revision = None,
    route: flags.Route = None,
    stock_classes: flags.StockClasses = False,
    pooling: flags.Pooling = None,
    normalize: flags.Normalize = False,
    max_length: flags.MaxLength = None,
    quantize: flags.Quantize = None,
    gpus: flags.Gpus = None,
    batch: flags.Batch = None,
    seq: flags.Seq = None,
    samples: flags.Samples = None,
    keep_fp32: flags.KeepFp32 = None,
    skip: flags.Skip = None,
    report: flags.Report = None,
    tolerance: flags.Tolerance = None,
    no_verify: flags.NoVerify = False,
    verbose: flags.Verbose = False,
) -> None:
    """Write a model repository for Triton Inference Server."""
    from ..serving.repository import default_name, default_varlen, require_backend_for, write_repository

    require_backend_for(task, backend)
    name, backend = name or default_name(model), backend or "python"
    with progress_bar() as progress:
        settings = _settings(locals(), progress=progress, varlen=varlen or default_varlen(backend))
        result = write_repository(_open(model, settings, [report], samples), output, name, backend, settings)
    _finish(result, str(Path(output) / name), report)
    say(f"Serve {name!r} on the {backend} backend with: tritonserver --model-repository {output}")
