"""The steps of `trtfuse embed`. The quick checks come first, so that a mistake costs no time."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtfuse.plugins.launch.gpu import require_gpu

from ..corpus.blocks import Embed, embed_corpus
from ..corpus.embedder import require_embedder, require_options_fit
from ..corpus.texts import open_corpus
from ..corpus.vectors import writing_vectors
from ..driver.local import files_of_result, optimize_to_run, require_no_source_flags
from ..driver.loop import open_source
from ..errors import Error
from ..files import require_writable
from ..options import Settings
from ..result import Result
from ..runtime.session import Session, load
from ..sources.resolve import resolve
from .console import plain_warnings, say_rows
from .long_progress import long_progress
from .summary import source_rows


@dataclass(frozen=True, kw_only=True)
class EmbedJob:
    """The command's arguments of these names."""

    model: str
    texts: str
    output: str
    field: str | None
    prompt_name: str | None
    prompt: str | None
    normalize: bool
    dimensions: int | None
    device: int | None
    threads: int | None


def embed_file(job: EmbedJob, settings: Settings, source_flags: Sequence[str]) -> None:
    """`source_flags` are those given that only a source can take. `settings` has their values."""
    if job.output == "-":
        raise Error("cannot write to standard output, since an .npy file's header is written last; give a file name")
    require_writable(job.output, job.texts, job.model, settings.samples)
    if job.device:
        require_gpu(job.device)
    if job.threads:
        os.environ.setdefault("RAYON_NUM_THREADS", str(job.threads))  # the tokenizer's

    with contextlib.ExitStack() as stack:
        stack.enter_context(plain_warnings())
        corpus = stack.enter_context(open_corpus(job.texts, job.field))
        if corpus.is_read_from(job.output):
            raise Error(f"cannot write {job.output}: the texts are read from it; choose another name")
        location, session = resolve(job.model, settings.revision), None
        if result_files := files_of_result(location):
            require_writable(job.output, *result_files)
            session = stack.enter_context(_load_result(result_files[0], job, source_flags))
        else:
            require_embedder(location, settings.pooling)

        vectors = stack.enter_context(writing_vectors(job.output))
        with long_progress() as progress:
            total = corpus.check(progress.lines)
        if session is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="trtfuse-"))
            session = stack.enter_context(load(_optimized(job, settings, Path(folder)), None, job.device, job.threads))
        with long_progress() as progress:
            embed_corpus(_embed_with(session, job), corpus, total, vectors, progress.lines)
    say_rows([("Wrote", f"{job.output} (float32, shape {list(vectors.shape)})"), ("Ran in", session.runs_on)])


def _embed_with(session: Session, job: EmbedJob) -> Embed:
    return functools.partial(
        session.embed,
        prompt_name=job.prompt_name,
        prompt=job.prompt,
        normalize=job.normalize,
        dimensions=job.dimensions,
    )


@contextlib.contextmanager
def _load_result(file: Path, job: EmbedJob, source_flags: Sequence[str]) -> Iterator[Session]:
    with load(file, None, job.device, job.threads) as session:
        require_no_source_flags(job.model, source_flags)
        _embed_with(session, job)([])  # refuses a model that cannot embed, and options that it cannot take
        yield session


def _optimized(job: EmbedJob, settings: Settings, folder: Path) -> Result:
    """Says what was verified at once, since embedding may take hours."""
    with long_progress() as progress:
        settings = replace(settings, progress=progress.stage)
        bundle = open_source(job.model, settings)
        require_writable(job.output, *bundle.model.paths)
        require_options_fit(bundle, job.prompt_name, job.prompt, job.dimensions)
        result = optimize_to_run(bundle, settings, job.device or 0, folder)
    say_rows(source_rows(job.model, result.report))
    return result
