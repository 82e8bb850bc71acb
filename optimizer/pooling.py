"""Read a source and, if the settings ask for it, give it a head. Everything after this sees one graph."""

import contextlib
import os
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from trtfuse.passes.ir.signature import Padding

from .compiler.pipeline import fuse
from .errors import Error, Unsupported
from .formats.metadata import read_metadata
from .onnx_model.light_model import LightModel
from .onnx_model.read import Model
from .options import Settings
from .result import read_source
from .sources.configs import modules_of
from .sources.layout import purpose_of
from .sources.named import KEEP_THE_HEAD, Named, is_file, read_named, repository_of
from .sources.pooling_graph import Start, with_head
from .sources.pooling_modules import EMBEDDING, LOGITS, Head, Normalize, read_head
from .sources.repository import Repository
from .text.answers import Answers

_STATES, _MASK = ("last_hidden_state", "token_embeddings"), "attention_mask"


def read_with_pooling(model: Model, settings: Settings, repository: Repository | None = None) -> LightModel:
    """`repository` is that of `model`, if it is open already."""
    pooling = None if settings.pooling == "none" else settings.pooling
    if not isinstance(model, str | os.PathLike):
        if given := [name for name in ("revision", "route") if getattr(settings, name) is not None]:
            raise Error(f"{given[0]} chooses among those of a checkpoint, and this model is an object in memory")
        named = Named(read_source(model), None)
    else:
        repository = repository or repository_of(model, settings.revision)
        is_own_pooling = pooling not in (None, "auto")
        if is_own_pooling and not is_file(model):
            _require_no_head(repository, str(pooling))
        named = read_named(model, repository, settings, encoder_only=is_own_pooling, with_modules=pooling == "auto")
    return without_pooling(named, settings) if pooling is None else with_pooling(named, pooling, settings.normalize)


def _require_no_head(repository: Repository, pooling: str) -> None:
    """The states under a reranker's head, or a ColBERT's, were never trained to be pooled."""
    kinds = {"reranker": "scores or classifies texts", "by token": "has a head that works on each token"}
    if kind := kinds.get(purpose_of(repository)):
        raise Unsupported(f"{repository} {kind}, and pooling {pooling} would drop its head; {KEEP_THE_HEAD}")


def without_pooling(named: Named, settings: Settings) -> LightModel:
    """The source with its own outputs. Unless the user declined pooling, a note says where it would apply."""
    source = named.model
    earlier = read_metadata(source.proto)
    if settings.normalize and earlier and earlier.pooling:
        return with_pooling(named, earlier.pooling, normalize=True)
    if settings.normalize:
        raise Error("normalize applies to pooled vectors; give --pooling mean, cls, last or max with it")
    if earlier or named.modules is None:
        return source
    outputs = {info.name for info in source.proto.graph.output}
    if settings.pooling is None and EMBEDDING not in outputs and outputs & set(_STATES):
        with contextlib.suppress(Error):  # files that are not needed cannot fail the run
            if mode := {"embedder": "auto", "plain": "mean, cls, last or max"}.get(purpose_of(named.modules)):
                advice = f"--pooling {mode} gives an embedding of each text"
                source.notes.append(f"the output has a row for each token; {advice}")
    return source


def with_pooling(named: Named, pooling: str, normalize: bool) -> LightModel:
    source = named.model
    if earlier := read_metadata(source.proto):
        if earlier.pooling == pooling and (earlier.normalize or not normalize):
            return source
        step = "normalize" if earlier.pooling == pooling else "pooling"
        raise Unsupported(f"this model is optimized already, and {step} joins a graph before that; give its source")
    if pooling != "auto":
        head, source = Head([pooling]), _without_modules(named, pooling)
    elif named.modules is None:
        raise Error("pooling auto follows a repository's modules; give its folder or id, or mean, cls, last or max")
    else:
        head = read_head(named.modules)
    if named.text_fault:
        raise Unsupported(named.text_fault)
    if normalize and head.output != EMBEDDING:
        raise Error("normalize applies to pooled vectors, and this model gives scores")
    if normalize and not (head.steps and isinstance(head.steps[-1], Normalize)):
        head = replace(head, steps=[*head.steps, Normalize()])
        source = replace(source, answers=source.answers and _normalized(source.answers))
    text = source.text and replace(source.text, pools_prompt=head.pools_prompt, pads_on_left=False)
    if head.modes or head.steps:
        source = with_head(source, head, _start_of(source, head))
    return replace(source, text=text, pooling=pooling, normalize=normalize, is_for_text=True)


def _without_modules(named: Named, pooling: str) -> LightModel:
    """For a pooling of the user's own. The library's answers are then no longer those of the graph."""
    source = named.model
    notes = [*source.notes]
    with contextlib.suppress(Error):
        kinds = [module.kind for module in modules_of(named.modules)[1:]] if named.modules else []
        if set(kinds) - {"Pooling"}:
            notes.append(f"pooling {pooling} replaces the checkpoint's {', '.join(kinds)}, which auto would apply")
    return replace(source, answers=source.answers and replace(source.answers, output=None), notes=notes)


def _normalized(answers: Answers) -> Answers:
    examples = []
    for example in answers.examples:
        if example.answer is not None:
            vector = np.array(example.answer)
            example = replace(example, answer=(vector / max(float(np.linalg.norm(vector)), 1e-12)).tolist())
        examples.append(example)
    return replace(answers, examples=examples)


def _start_of(source: LightModel, head: Head) -> Start:
    if head.modes:
        names = (LOGITS,) if head.reads_logits else _STATES
        return _by_usual_names(source, names) or _by_analysis(source, names)
    for info in source.proto.graph.output:
        dims = info.type.tensor_type.shape.dim
        if info.name == LOGITS and len(dims) == 2 and dims[1].dim_value > 0:
            return Start(LOGITS, dims[1].dim_value)
    raise Unsupported(f"the modules in modules.json take the output {LOGITS} of each text, and the model has none")


def _by_usual_names(source: LightModel, names: tuple[str, ...]) -> Start | None:
    masks = [info.type.tensor_type for info in source.inputs if info.name == _MASK]
    if not masks or len(masks[0].shape.dim) != 2 or masks[0].elem_type not in (TensorProto.INT64, TensorProto.INT32):
        return None
    for info in source.proto.graph.output:
        dims = info.type.tensor_type.shape.dim
        if info.name in names and len(dims) == 3 and dims[2].dim_value > 0:
            return Start(info.name, dims[2].dim_value, padding=Padding(_MASK))
    return None


def _by_analysis(source: LightModel, usual: tuple[str, ...]) -> Start:
    """The same for any other export, at the cost of fusing it once more."""
    found = fuse(source, Settings()).source
    states = {name: t for name, t in found.token_outputs.items() if len(t.rest) == 1 and t.dtype.kind not in "iub"}
    names = [name for name in states if name in usual]
    if not names and LOGITS not in usual:
        names = [name for name in states if LOGITS not in name]
    if len(names) != 1:
        outputs = ", ".join(info.name for info in source.proto.graph.output)
        advice = f"export the encoder with its output named {usual[0]}"
        raise Unsupported(
            f"pooling needs one output with a vector for each token, and the model has {outputs}; {advice}"
        )
    if not found.signature.paddings:
        raise Unsupported("pooling needs an input that marks padding, and the model's attention reads none")
    return Start(names[0], states[names[0]].rest[0], states[names[0]].order, found.signature.paddings[0])
