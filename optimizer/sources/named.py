"""Read the model that a path or a Hugging Face id names, with its tokenizer."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import Error, Unsupported
from ..formats.metadata import KEY
from ..onnx_model.light_model import LightModel
from ..onnx_model.read import read_model
from ..options import Origin, Settings
from ..text.spec import TextSpec
from .configs import modules_of, transformer_of
from .exports import INSTALL_EXTRA, earlier_export, lacking_packages, new_export
from .hub import HubRepository, open_on_hub
from .job import MODULES, Findings, Job
from .layout import has_tokenizer, purpose_of, weight_files
from .planning import plan_job, require_same_weights, require_stock_tokenizer
from .pooling_modules import EMBEDDING, pools_prompt
from .repository import Repository, repository_around
from .tokenizer_files import NeedsLibrary, read_text_spec

Name = str | os.PathLike[str]
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")
KEEP_THE_HEAD = "leave out --pooling, or to pool the encoder anyway, save that alone with transformers' AutoModel"


@dataclass(frozen=True)
class Named:
    model: LightModel
    modules: Repository | None  # has the modules.json of what follows the model
    text_fault: str | None = None  # why its tokenizer cannot be used


def is_file(name: Name) -> bool:
    return os.path.exists(name) and not os.path.isdir(name)


def repository_of(name: Name, revision: str | None = None) -> Repository:
    """The folder or the hub's repository that `name` refers to, or for a file the folder around it."""
    path = Path(name)
    if os.path.exists(path):
        if revision is not None:
            raise Error(f"revision chooses among those of a Hugging Face id, and {path} is on this machine")
        return repository_around(path) if is_file(path) else Repository(path)
    is_id = isinstance(name, str) and _HUB_ID.fullmatch(name) and path.suffix.lower() != ".onnx"
    if is_id and not os.path.isdir(path.parent):
        return open_on_hub(str(name), revision)
    advice = "give an ONNX file, a model's folder, or a Hugging Face id as OWNER/NAME"
    raise Error(f"{path}: no such file or folder; {advice}")


def locate(name: Name, encoder_only: bool = False) -> Path:
    """The ONNX file that `name` refers to. It is downloaded or exported if necessary."""
    files = read_named(name, repository_of(name), Settings(), encoder_only=encoder_only).model.files
    assert files is not None
    return files.model


def read_to_run(name: Name) -> LightModel:
    """A folder that holds a result stands for that, even if it also holds the checkpoint."""
    repository = repository_of(name)
    if not is_file(name) and (shipped := repository.onnx_file()):
        model = read_model(repository.onnx_path(shipped))
        if _is_result(model):
            return model
    return read_named(name, repository, Settings()).model


def read_named(
    name: Name, repository: Repository, settings: Settings, *, encoder_only: bool = False, with_modules: bool = False
) -> Named:
    """`encoder_only` exports a checkpoint without its head. `with_modules` says that its modules will be applied."""
    if is_file(name):
        if settings.route:
            raise Error(f"route chooses among those of a checkpoint's Router, and {name} is a file")
        return _read_file(Path(name), repository, settings, with_modules)
    shipped = repository.onnx_file()
    model = read_model(repository.onnx_path(shipped)) if shipped else None
    if model and _is_result(model):
        if not weight_files(repository, transformer_of(repository)):
            return Named(model, repository)
        model = shipped = None  # it was made from these weights, or from earlier ones
    job = plan_job(repository, shipped, settings, encoder_only, with_modules)
    if export := job and (earlier_export(repository, job) or _export_if_installed(repository, job, settings)):
        findings, folder = export
        model = read_model(folder / "model.onnx") if findings.is_exported else model
        modules = Repository(folder / MODULES) if (folder / MODULES).is_dir() else repository
    else:
        assert model is not None and shipped is not None
        require_same_weights(repository, shipped, model)
        findings, modules = _read_tokenizer(model, repository, settings, is_required=True), repository
    assert model is not None
    if encoder_only and findings.unread_head:
        cause = f"{repository} has a head of its own, with the weight {findings.unread_head}"
        raise Unsupported(f"{cause}, and pooling would drop it; {KEEP_THE_HEAD}")
    origin = Origin(route=findings.route, stock_classes=settings.stock_classes)
    if isinstance(repository, HubRepository):
        origin = replace(origin, repository=repository.id, commit=repository.commit)
    model = replace(model, is_for_text=findings.is_exported, origin=None if origin == Origin() else origin)
    return _with_findings(model, findings, modules, with_modules)


def _read_file(file: Path, repository: Repository, settings: Settings, with_modules: bool) -> Named:
    """The user has chosen this graph, so any weights beside it do not count."""
    model = read_model(file)
    if _is_result(model):
        return Named(model, repository)
    findings = _read_tokenizer(model, repository, settings, is_required=False)
    return _with_findings(model, findings, repository, with_modules)


def _is_result(model: LightModel) -> bool:
    """Whether trtfuse wrote it. It then has its own tokenizer, or none."""
    return any(entry.key == KEY for entry in model.proto.metadata_props)


def _export_if_installed(repository: Repository, job: Job, settings: Settings) -> tuple[Findings, Path] | None:
    if not (lacking := lacking_packages()):
        return new_export(repository, job, settings.progress)
    if job.shipped is None:
        needs = f"exporting it needs {', '.join(lacking)}"
        raise Unsupported(f"{repository} has no ONNX file that gives its answers, and {needs}; {INSTALL_EXTRA}")
    return None


def _read_tokenizer(model: LightModel, repository: Repository, settings: Settings, is_required: bool) -> Findings:
    """From its files if they leave no doubt, and else through `transformers`.

    If that is not installed, it is an error where the tokenizer `is_required`, and otherwise a fault to note.
    """
    try:
        if not has_tokenizer(repository):
            return Findings()
        text, notes = read_text_spec(repository, any(info.name == "token_type_ids" for info in model.inputs))
        return Findings(text=text, notes=notes)
    except NeedsLibrary as doubt:
        fault = f"{doubt}; to have transformers read it, {INSTALL_EXTRA}"
    except Error as error:
        return Findings(text_fault=str(error))
    if lacking_packages():
        if is_required:
            raise Unsupported(fault)
        return Findings(text_fault=fault)
    try:
        require_stock_tokenizer(repository, settings)
        job = Job(loader=None, has_weights=False)
        return (earlier_export(repository, job) or new_export(repository, job, settings.progress))[0]
    except Error as error:
        return Findings(text_fault=str(error))


def _with_findings(model: LightModel, findings: Findings, modules: Repository, with_modules: bool) -> Named:
    text, fault = findings.text, findings.text_fault
    if text and not with_modules:
        try:
            text = _text_without_modules(text, model, modules)
        except Error as error:
            text, fault = None, str(error)
    notes = [*model.notes, *findings.notes, *([f"the result takes no text, since {fault}"] if fault else [])]
    return Named(replace(model, text=text, answers=findings.answers, notes=notes), modules, fault)


def _text_without_modules(text: TextSpec, model: LightModel, modules: Repository) -> TextSpec:
    """For a graph that keeps its own outputs. `embed` and `score` must not take those for the modules' answers."""
    purpose = purpose_of(modules)
    if purpose == "reranker" and len(modules_of(modules)) > 1:
        raise Unsupported("its scores come from modules that only --pooling auto applies")
    if purpose == "embedder" and any(info.name == EMBEDDING for info in model.proto.graph.output):
        return replace(text, pools_prompt=pools_prompt(modules))  # the graph has those modules in it
    return text
