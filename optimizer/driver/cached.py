"""Optimize a source for this machine once, and keep the result for the next start.

An entry is a folder, optimized/REQUEST/STATE-SUFFIX, named after its `Key`. The suffix is random, so no two processes
write into one folder, and a damaged entry is never in the way of its successor. It counts once its manifest has the
checksums of its files. A process keeps that manifest locked until it ends, and only an unlocked entry is removed.
"""

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import msgspec
import onnx

from trtfuse.passes.ir.steps import DECODER_IDS

from ..errors import Error, Unsupported
from ..files import cache_folder
from ..formats.engine_metadata import metadata_path, size_and_sha256
from ..formats.profiles import ProfileSpec
from ..formats.report import Report
from ..onnx_model.read import read_model
from ..options import Settings
from ..result import Result
from ..sources.bundle import Bundle
from ..sources.generators import is_published_to_generate
from ..sources.hub import HubRepository
from ..sources.layout import reads_sound_or_images, require_tokenizer
from ..sources.resolve import Location, resolve
from .cache_key import Key, key_of
from .local import files_of_result, optimize_to_run, require_no_source_flags, toolchain_on
from .loop import open_source

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger(__name__)

_MANIFEST, _REPORT, _GRAPH = "manifest.json", "report.json", "model.onnx"
_FOR_TENSORS = "only a model of text can be served; for any other, use `trtfuse deploy` or `trtfuse.load`"
_until_exit = contextlib.ExitStack()  # the manifests of the entries that this process uses
atexit.register(_until_exit.close)


@dataclass(frozen=True)
class Runnable:
    path: Path  # a fused ONNX file or an engine, for `open_backend`
    report: Report | None  # None if the model was a result already
    is_from_cache: bool


class _Manifest(msgspec.Struct):
    model: str  # the file to open
    files: dict[str, tuple[int, str]]  # the size and the SHA-256 of each


def runnable(model: str, settings: Settings, device: int, source_flags: Sequence[str]) -> Runnable:
    """A result as it is, and a source optimized. `source_flags` are those given that only a source can take."""
    location = resolve(model, settings.revision)
    is_on_hub = isinstance(location.repository, HubRepository)
    if not is_on_hub and (given := _as_result(model, location, source_flags)):
        return given
    settings = _for_this_machine(settings, device)
    key = key_of(location, settings, device)
    found = _look_up(key)
    if found is None:
        # On the hub, telling a result from a source takes a download, which a hit can do without.
        if is_on_hub and (given := _as_result(model, location, source_flags)):
            return given
        _require_text_files(location)
        found = _optimize(model, location, settings, device, key)
    _remove_unused(key)
    return found


def _as_result(model: str, location: Location, source_flags: Sequence[str]) -> Runnable | None:
    if not (files := files_of_result(location)):
        return None
    if source_flags and not metadata_path(files[0]).exists():
        read_model(files[0])  # a file that cannot be read is no result, and this says why
    require_no_source_flags(model, source_flags)
    return Runnable(files[0], None, is_from_cache=False)


def _for_this_machine(settings: Settings, device: int) -> Settings:
    """One command line should do with a GPU and without. Precision "auto" is the fastest: on a CPU, not fp16."""
    ProfileSpec(settings)  # a range that is not valid is an error on any machine
    if toolchain_on(device):
        return settings
    precision = None if settings.precision == "auto" else settings.precision
    return replace(settings, batch=None, target=None, precision=precision)


def _optimize(model: str, location: Location, settings: Settings, device: int, key: Key) -> Runnable:
    with _new_entry(key) as (folder, manifest):
        bundle = open_source(model, with_task := _with_default_task(location, settings))
        _require_text_inputs(model, bundle)
        result = optimize_to_run(bundle, with_task, device, folder)
        _require_text_result(model, result)
        path = result.engine_path or folder / _GRAPH
        with _writing_cache():
            if result.engine_path is None:
                result.save(path)
            result.report.save(folder / _REPORT)
        if key_of(resolve(model, settings.revision), settings, device) == key:
            _complete(manifest, path)
        else:
            changed = "the source's files or the samples changed while it was optimized"
            result.report.notes.append(f"the result is not cached, since {changed}; start again for their new state")
    return Runnable(path, result.report, is_from_cache=False)


def _with_default_task(location: Location, settings: Settings) -> Settings:
    assert location.repository is not None
    is_open = settings.task is None and settings.pooling is None and location.file is None
    return replace(settings, task="generate") if is_open and is_published_to_generate(location.repository) else settings


def _require_text_files(location: Location) -> None:
    """What a source's small files show, before its weights download."""
    repository = location.repository
    assert repository is not None
    if location.file is None and reads_sound_or_images(repository):
        raise Unsupported(f"{repository} reads sound or images, and {_FOR_TENSORS}")
    require_tokenizer(repository, location.file or repository)


def _require_text_inputs(model: str, bundle: Bundle) -> None:
    """What it shows once it is read. A tokenizer gives rows of integers."""
    if bundle.takes_tensors or not any(map(_holds_ids, bundle.model.inputs)):
        raise Unsupported(f"{model} has no input of token ids, and {_FOR_TENSORS}")
    if bundle.text is None:
        raise Unsupported(f"{model} takes no text, since {bundle.text_fault or 'it has no tokenizer'}")
    if bundle.generation_config is None and any(info.name == DECODER_IDS for info in bundle.model.inputs):
        raise Unsupported(f"{model} has the input {DECODER_IDS}, which no tokenizer fills; give --task generate")


def _holds_ids(info: onnx.ValueInfoProto) -> bool:
    tensor = info.type.tensor_type
    return tensor.elem_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def _require_text_result(model: str, result: Result) -> None:
    """Only fusing shows whether the tokenizer suits the inputs. A note then says why not."""
    if result.report.text is None:
        cause = next(note for note in result.report.notes if "takes no text" in note)
        raise Unsupported(f"cannot serve {model}: {cause}; give a folder with a tokenizer.json that suits it")


def _entries_of(key: Key) -> Path:
    return cache_folder().absolute() / "optimized" / key.request


def _look_up(key: Key) -> Runnable | None:
    for folder in sorted(_entries_of(key).glob(f"{key.state}-*")):
        try:
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(open(folder / _MANIFEST, "rb"))
                _hold(file)
                manifest = msgspec.json.decode(file.read(), type=_Manifest)
                if manifest.model not in manifest.files:
                    continue
                if any(size_and_sha256(folder / name) != stored for name, stored in manifest.files.items()):
                    continue
                report = msgspec.json.decode((folder / _REPORT).read_bytes(), type=Report)
                _until_exit.push(stack.pop_all())
        except (OSError, Error, ValueError, msgspec.DecodeError):  # it is unfinished, damaged or being removed
            continue
        logger.info("using the result in %s", folder)
        return Runnable(folder / manifest.model, report, is_from_cache=True)
    return None


@contextlib.contextmanager
def _new_entry(key: Key) -> Iterator[tuple[Path, BinaryIO]]:
    """A folder and its empty manifest, which is held. They are removed if the block raises."""
    with _writing_cache():
        while not (made := _held_folder(_entries_of(key) / f"{key.state}-{secrets.token_hex(4)}")):
            pass
    folder, manifest = made
    try:
        yield folder, manifest
    except BaseException:
        manifest.close()
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _held_folder(folder: Path) -> tuple[Path, BinaryIO] | None:
    """None if another process has removed it in the moment before it was held."""
    folder.mkdir(parents=True)
    try:
        manifest = _until_exit.enter_context(open(folder / _MANIFEST, "w+b", buffering=0))  # noqa: SIM115
    except FileNotFoundError:
        return None
    _hold(manifest)
    return (folder, manifest) if os.fstat(manifest.fileno()).st_nlink else None


def _complete(manifest: BinaryIO, model: Path) -> None:
    with _writing_cache():
        files = {path.name: size_and_sha256(path) for path in model.parent.iterdir() if path.name != _MANIFEST}
        manifest.write(msgspec.json.encode(_Manifest(model.name, files)))


@contextlib.contextmanager
def _writing_cache() -> Iterator[None]:
    advice = "set TRTFUSE_CACHE to a writable folder"
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write in {cache_folder()}: {error.strerror}; {advice}") from None
    except Error as error:
        raise Error(f"{error}; {advice}") from None


def _hold(manifest: BinaryIO) -> None:
    """Keep its entry from being removed while it is open. On Windows, being open does that."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # a file system without locks, on which nothing is removed either
            fcntl.flock(manifest, fcntl.LOCK_SH)


def _remove_unused(key: Key) -> None:
    """The request's entries that no process holds: outdated, damaged or abandoned ones, and a second of one state."""
    for folder in _entries_of(key).glob("*"):
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                (folder / _MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(folder)
                continue
            with open(folder / _MANIFEST, "ab") as manifest:
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
