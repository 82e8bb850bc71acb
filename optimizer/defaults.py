"""Read a source for `optimize`, `build`, `deploy` or `bench`, whose defaults depend on what kind of source it is.

A checkpoint gives what it was published to do, packed if it can be. A bare ONNX model keeps its inputs and outputs.
"""

import os
from dataclasses import replace

from .compiler.pipeline import fuse
from .errors import Unsupported
from .formats.metadata import read_metadata
from .formats.profiles import LONGEST_BY_DEFAULT, ProfileSpec, default_seq, for_whole_texts
from .onnx_model.light_model import LightModel
from .onnx_model.read import Model
from .options import Settings
from .pooling import read_with_pooling, with_pooling, without_pooling
from .sources.configs import modules_of
from .sources.layout import has_tokenizer, purpose_of
from .sources.named import Named, is_file, read_named, repository_of
from .text.tokenizing import length_limit


def read_with_defaults(model: Model, settings: Settings) -> tuple[LightModel, Settings]:
    """The source with its pooling head, and the settings with a `varlen` that is not None."""
    if not isinstance(model, str | os.PathLike) or is_file(model):
        source, is_checkpoint = read_with_pooling(model, settings), False
    else:
        repository = repository_of(model, settings.revision)
        is_checkpoint = has_tokenizer(repository)
        if settings.pooling is None and is_checkpoint:
            source = _as_published(read_named(model, repository, settings, with_modules=True), settings)
        else:
            source = read_with_pooling(model, settings, repository)
    varlen = settings.varlen or ("auto" if is_checkpoint else "off")
    return _never_cut_unasked(_with_text_length(source, settings), settings), replace(settings, varlen=varlen)


def _as_published(named: Named, settings: Settings) -> LightModel:
    """With the modules that follow the encoder. A classifier lists none, and keeps its own head."""
    assert named.modules is not None
    if read_metadata(named.model.proto) or len(modules_of(named.modules)) < 2:
        return without_pooling(named, settings)
    try:
        return with_pooling(named, "auto", settings.normalize)
    except Unsupported as error:
        if purpose_of(named.modules) != "by token" or settings.normalize:
            raise Unsupported(f"{error}; --pooling none gives the outputs from before the modules") from None
        # It has no single answer for a text, so its rows for each token cannot be taken for one.
        named.model.notes.append(f"the outputs are those from before the modules in modules.json, since {error}")
        return named.model


def _with_text_length(source: LightModel, settings: Settings) -> LightModel:
    """Settle the length that texts are cut at, which gets a profile of its own if the usual one is too short."""
    if (earlier := read_metadata(source.proto)) and earlier.text:  # its engine must take the same texts as it does
        length = settings.max_length or length_limit(earlier.text, earlier.interface.longest)
        is_long = length is not None and length > default_seq(None).most
        return replace(source, text=replace(earlier.text, max_length=length), is_for_text=is_long)
    if source.text is None:
        return source
    if settings.max_length:
        return replace(source, text=replace(source.text, max_length=settings.max_length), is_for_text=True)
    for_text = replace(source, is_for_text=True)
    if source.is_for_text or settings.seq or (for_text.default_length or 0) <= default_seq(None).most:
        return for_text
    # Only the graph shows whether this ONNX file is there to score or embed texts, and how long they may be.
    profiles = for_whole_texts(Settings(), for_text.default_length)
    fused = fuse(source, Settings(before=settings.before), longest=ProfileSpec(profiles).longest)
    longest = fused.source.signature.longest
    if not (fused.source.text and fused.interface.pooled_outputs and longest):
        return source
    if longest >= LONGEST_BY_DEFAULT:  # the probes stopped there, and not the model
        return for_text
    return replace(for_text, text=replace(source.text, max_length=length_limit(source.text, longest)))


def _never_cut_unasked(source: LightModel, settings: Settings) -> LightModel:
    """Where the model would read more of a text than the default profiles hold, such a text is refused."""
    if source.text is None or not source.is_for_text or settings.max_length or ProfileSpec(settings).longest:
        return source
    if (limit := source.text.max_length) is None:  # only its library can say that it has no limit at all
        reads_more = source.answers is not None and source.answers.output is not None
    else:
        reads_more = limit > LONGEST_BY_DEFAULT
    return replace(source, text=replace(source.text, refuses_longer=True)) if reads_more else source
