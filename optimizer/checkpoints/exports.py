"""Export a checkpoint to ONNX in a child process, once for each revision."""

import hashlib
import importlib.util
import json
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from ..errors import Error, Unsupported, one_line
from ..files import cache_folder
from ..options import Progress
from .configs import ModelConfig, transformer_config, transformer_of
from .repository import HubRepository, Repository

logger = logging.getLogger(__name__)

CHILD = [sys.executable, "-P", "-m", "trtfuse.checkpoints.export_process"]
_VERSION = 1  # raise it when the export changes, so that cached ones are made again
_EXTRA = ("torch", "transformers", "onnxscript")
_HEADS = ("SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM")
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".codes")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def exported(repository: Repository, encoder_only: bool, progress: Progress) -> Repository:
    """The folder with the export's `model.onnx` and, if there is one, its tokenizer."""
    transformer = transformer_of(repository)
    if not repository.has(transformer.file("config.json")):
        raise Error(f"{repository} has no ONNX file, and no config.json of a checkpoint")
    config = repository.read(transformer.file("config.json"), ModelConfig)
    architecture = next(iter(config.architectures or ()), "")
    head = "" if encoder_only else next((head for head in _HEADS if architecture.endswith(f"For{head}")), "")
    folder = _cache_entry(repository, head)
    if (folder / "model.onnx").is_file():
        logger.info("using the export in %s", folder)
        return Repository(folder)
    weights = _weight_files(repository, config)
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        command = "in trtfuse's clone, run: pip install '.[export]'"
        raise Unsupported(f"{repository} has no ONNX file, and exporting it needs {', '.join(missing)}; {command}")
    for name in (*weights, *(n for n in repository.names_in(transformer.path) if n.endswith(_TOKENIZER_SUFFIXES))):
        repository.path(name)
    own = transformer_config(repository)
    job = {"checkpoint": str((repository.folder / transformer.path).absolute()), "head": head}
    _export_into(folder, job | {"overrides": own.config_kwargs or own.config_args or {}}, repository, progress)
    return Repository(folder)


def _cache_entry(repository: Repository, head: str) -> Path:
    """exports/SOURCE/REVISION. A folder's revision is the size and the times of its files."""
    if isinstance(repository, HubRepository):
        source, revision = repository.id, repository.folder.name
    else:
        names = repository.names_in(transformer_of(repository).path)
        ours = (name for name in names if name.endswith((".safetensors", *_TOKENIZER_SUFFIXES)))
        stats = {name: repository.path(name).stat() for name in ours if repository.has(name)}
        source = str(repository.folder.resolve())
        revision = _digest({name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()})
    return cache_folder() / "exports" / _digest([source, head]) / f"{revision}-{_VERSION}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _weight_files(repository: Repository, config: ModelConfig) -> list[str]:
    """Refuses what `transformers` would unpickle, or would fetch from elsewhere."""
    file = transformer_of(repository).file
    if config.quantization_config:
        raise Unsupported(f"{repository} is quantized; start from the float checkpoint")
    if repository.has(file("adapter_config.json")):
        raise Unsupported(f"{repository} is an adapter; merge it into its base model, and save that")
    names = [file(config.transformers_weights or "model.safetensors")]
    if not repository.has(names[0]) and repository.has(index := file("model.safetensors.index.json")):
        names = sorted({file(name) for name in repository.read(index, _Index).weight_map.values()})
    if lacking := [name for name in names if not name.endswith(".safetensors") or not repository.has(name)]:
        advice = "trtfuse loads no pickle, so save a .bin checkpoint again with save_pretrained"
        raise Unsupported(f"{repository} has no ONNX file, and no safetensors file {lacking[0]}; {advice}")
    return names


def _export_into(folder: Path, job: dict[str, object], repository: Repository, progress: Progress) -> None:
    """The entry appears whole or not at all, and replaces those of earlier revisions."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as temporary:
            (made := Path(temporary, "export")).mkdir()
            _run_child(job | {"output": str(made.absolute())}, repository, progress)
            for earlier in folder.parent.glob("[!.]*"):
                if earlier != folder or not (folder / "model.onnx").is_file():
                    shutil.rmtree(earlier, ignore_errors=True)
            if not folder.exists():  # another process may have been faster
                made.rename(folder)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror}; set TRTFUSE_CACHE to a writable folder") from None


def _run_child(job: dict[str, object], repository: Repository, progress: Progress) -> None:
    """A child keeps PyTorch's memory and its warnings out of this process."""
    progress("Starting PyTorch", 0, 0)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(
            [*CHILD, json.dumps(job)], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as child:
            try:
                assert child.stdout is not None
                last = {}
                for line in child.stdout:
                    if "step" in (last := json.loads(line)):
                        logger.info("%s", last["step"])
                        progress(last["step"], 0, 0)
            except BaseException:
                child.kill()
                raise
        log.seek(0)
        logger.debug("the exporter wrote: %s", text := log.read())
    if child.returncode:
        cause = last.get("error") or f"it ended with status {child.returncode}: {one_line(text[-300:])}"
        raise Unsupported(f"cannot export {repository}: {cause}")
